//! The tensor-, expert- and data-parallel sizes of a job.

use std::fmt;

use common::{ErrorKind, HasErrorKind};
use serde::{Deserialize, Serialize};

/// How a model is sharded over ranks.
///
/// Attention is replicated `world_size / tp_size` times, and each replica processes different tokens. The routed experts
/// are replicated `world_size / (ep_size * etp_size)` times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParallelConfig {
    /// The number of ranks.
    pub world_size: usize,
    /// The number of shards of the attention heads, and of the intermediate size of dense MLPs and shared experts.
    pub tp_size: usize,
    /// The number of shards of a layer's routed experts.
    pub ep_size: usize,
    /// The number of shards of each routed expert's intermediate size.
    pub etp_size: usize,
}

/// The parallel sizes that the user requested. A size that is `None` is selected automatically.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ParallelSizes {
    /// The required [`ParallelConfig::tp_size`].
    pub tp: Option<usize>,
    /// The required [`ParallelConfig::ep_size`].
    pub ep: Option<usize>,
    /// The required [`ParallelConfig::etp_size`].
    pub etp: Option<usize>,
}

/// The reason why a [`ParallelConfig`] is invalid for a model.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the fields")]
pub enum ParallelConfigError {
    /// A parallel size does not divide a number of heads, experts or ranks.
    #[error("{name} = {size} does not divide the {count} {unit}")]
    NotDivisible { name: &'static str, size: usize, count: usize, unit: &'static str },
    /// The shards of an intermediate size would not have the alignment that GEMMs require.
    #[error("{name} = {size} does not split the intermediate size {intermediate_size} into multiples of {alignment}")]
    MisalignedShard { name: &'static str, size: usize, intermediate_size: usize, alignment: usize },
    /// Expert parallelism was requested for a dense model.
    #[error("ep and etp split experts, and this model has none")]
    NoExperts,
}

impl ParallelConfig {
    /// The unsharded model on one rank.
    pub const SINGLE_RANK: Self = Self { world_size: 1, tp_size: 1, ep_size: 1, etp_size: 1 };

    /// Returns the number of data-parallel replicas of attention.
    pub fn dp_size(self) -> usize {
        self.world_size / self.tp_size
    }

    /// Returns the number of ranks that together hold one copy of the routed experts.
    pub fn expert_group_size(self) -> usize {
        self.ep_size * self.etp_size
    }

    /// Formats the sizes as a message suffix with a leading space. The suffix of a single rank is empty.
    pub fn format_label(self) -> String {
        match self.world_size {
            1 => String::new(),
            _ => format!(" (TP{}, EP{}, ETP{})", self.tp_size, self.ep_size, self.etp_size),
        }
    }

    /// Lists every configuration whose sizes each divide `world_size`, in order of preference.
    ///
    /// The order prefers `tp_size` and `etp_size` within one node, then fewer replicas of the experts, then fewer
    /// replicas of attention, then unsplit experts.
    pub fn list_candidates(world_size: usize) -> Vec<Self> {
        /// Tensor parallelism needs the bandwidth of the links within one node.
        const GPUS_PER_NODE: usize = 8;
        let divisors = Vec::from_iter((1..=world_size).filter(|&size| world_size.is_multiple_of(size)));
        let mut candidates = Vec::new();
        for &tp_size in &divisors {
            for &ep_size in &divisors {
                candidates.extend(divisors.iter().map(|&etp_size| Self { world_size, tp_size, ep_size, etp_size }));
            }
        }
        candidates.sort_by_key(|config| {
            let tensor_parallel_extent = config.tp_size.max(config.etp_size).max(GPUS_PER_NODE);
            let expert_replica_count = world_size / config.expert_group_size();
            (tensor_parallel_extent, expert_replica_count, config.dp_size(), config.etp_size)
        });
        candidates
    }

    /// Checks that the process groups partition the ranks, for a model with or without routed experts.
    pub fn validate_groups(self, has_experts: bool) -> Result<(), ParallelConfigError> {
        let expert_group_size = self.expert_group_size();
        validate_divisibility("tp", self.tp_size, self.world_size, "GPUs")?;
        validate_divisibility("ep x etp", expert_group_size, self.world_size, "GPUs")?;
        if has_experts {
            validate_divisibility("tp", self.tp_size, expert_group_size, "GPUs (ep x etp) that share a layer's experts")
        } else if expert_group_size > 1 {
            Err(ParallelConfigError::NoExperts)
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for ParallelConfig {
    /// Formats the configuration as command-line flags.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { world_size, tp_size, ep_size, etp_size } = self;
        write!(formatter, "--gpus {world_size} --tp {tp_size} --ep {ep_size} --etp {etp_size}")
    }
}

impl ParallelSizes {
    /// Returns whether `config` has every requested size.
    pub fn is_satisfied_by(self, config: ParallelConfig) -> bool {
        self.tp.is_none_or(|size| size == config.tp_size)
            && self.ep.is_none_or(|size| size == config.ep_size)
            && self.etp.is_none_or(|size| size == config.etp_size)
    }
}

impl HasErrorKind for ParallelConfigError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// Checks that the parallel size `name`, whose value is `size`, divides `count` items of `unit`.
pub fn validate_divisibility(
    name: &'static str,
    size: usize,
    count: usize,
    unit: &'static str,
) -> Result<(), ParallelConfigError> {
    if count.is_multiple_of(size) { Ok(()) } else { Err(ParallelConfigError::NotDivisible { name, size, count, unit }) }
}
