//! Descriptions of an adapter without its values.

use checkpoint::peft::{LinearSpec, LoraRankConfig, SublayerKind};
use distributed::{ShardDimension, ShardedTensorSpec, TensorSlice};
use serde::{Deserialize, Serialize};

/// Which linear layers get LoRA weights, and how experts share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoraTargets {
    /// Whether every MLP and every expert is adapted.
    pub mlp: bool,
    /// Whether the attention projections are adapted.
    pub attention: bool,
    /// Whether the experts of a layer share the matrices on the side of the residual: A of gate and up, and B of down.
    pub shared_outer: bool,
}

impl Default for LoraTargets {
    fn default() -> Self {
        Self { mlp: true, attention: false, shared_outer: false }
    }
}

impl LoraTargets {
    /// Returns whether `linear` is adapted.
    pub fn includes(self, linear: &LinearSpec) -> bool {
        match linear.sublayer {
            SublayerKind::Attention => self.attention,
            SublayerKind::Mlp => self.mlp,
        }
    }
}

/// What an adapter is loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdapterMode {
    /// Sampling and scoring, which need only the bf16 weights.
    Inference,
    /// Training, which also needs f32 master weights.
    Training,
}

/// The global dimensions of the LoRA weights of one linear layer.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraSpec {
    /// The adapted layer.
    pub linear: LinearSpec,
    /// One entry, or one per module if the modules have separate A matrices. B is then block-diagonal.
    pub rank_configs: Vec<LoraRankConfig>,
    /// Whether all experts share the matrix on the side of the residual.
    pub shared_outer: bool,
}

/// The global tensors of A and B, under the names of the stored optimizer state.
pub(crate) struct LoraTensorSpecs {
    pub lora_a: ShardedTensorSpec,
    pub lora_b: ShardedTensorSpec,
}

impl LoraSpec {
    /// Returns the spec of a new adapter for `linear`, or `None` if `targets` does not include it.
    pub(crate) fn from_targets(linear: &LinearSpec, targets: LoraTargets, rank_config: LoraRankConfig) -> Option<Self> {
        targets.includes(linear).then(|| Self {
            linear: linear.clone(),
            rank_configs: vec![rank_config],
            shared_outer: targets.shared_outer && linear.group_count() > 1,
        })
    }

    /// Returns the sum of the ranks of [`Self::rank_configs`].
    pub fn total_rank(&self) -> usize {
        self.rank_configs.iter().map(|config| config.rank).sum()
    }

    /// Returns the tensors of A and B. The one that has the `shard_dimension` of the base weights is split like them.
    pub(crate) fn get_tensor_specs(&self, shard_dimension: ShardDimension) -> LoraTensorSpecs {
        let (lora_a_dimension, lora_b_dimension) = match shard_dimension {
            ShardDimension::Inputs => (ShardDimension::Inputs, ShardDimension::Replicated),
            other => (ShardDimension::Replicated, other),
        };
        let rank = self.total_rank();
        let group_counts = self.linear.get_lora_group_counts(self.shared_outer);
        let module_sizes = self.linear.modules.iter().map(|module| module.output_size).collect();
        LoraTensorSpecs {
            lora_a: self.build_tensor(
                "lora_A",
                group_counts.lora_a,
                vec![rank],
                self.linear.input_size,
                lora_a_dimension,
            ),
            lora_b: self.build_tensor("lora_B", group_counts.lora_b, module_sizes, rank, lora_b_dimension),
        }
    }

    /// Describes one stored tensor in which each group has one slice per entry of `slice_row_counts`.
    fn build_tensor(
        &self,
        suffix: &str,
        group_count: usize,
        slice_row_counts: Vec<usize>,
        column_count: usize,
        shard_dimension: ShardDimension,
    ) -> ShardedTensorSpec {
        let group_row_count: usize = slice_row_counts.iter().sum();
        let tensor_name = format!("{}.{suffix}", self.linear.qualified_name());
        let tensor = TensorSlice::from_matrix(tensor_name, group_count * group_row_count, column_count);
        ShardedTensorSpec::new(group_count, shard_dimension, self.linear.expert_count.is_some(), move |group| {
            let mut end_row = group * group_row_count;
            let build_slice = |&row_count: &usize| {
                end_row += row_count;
                TensorSlice { rows: end_row - row_count..end_row, ..tensor.clone() }
            };
            slice_row_counts.iter().map(build_slice).collect()
        })
    }
}
