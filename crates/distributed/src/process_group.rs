//! A rank's coordinates in a parallel configuration, and the process groups that it belongs to.
//!
//! A TP group is `tp_size` consecutive ranks, which run attention on the same tokens and form one data-parallel rank.
//! An expert group is `ep_size * etp_size` consecutive ranks, which hold one copy of the routed experts and apply it to
//! the tokens of all their TP groups.

use ops::Shard;

use crate::parallel_config::ParallelConfig;

/// One rank of a parallel configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParallelRank {
    /// The configuration of all ranks.
    pub config: ParallelConfig,
    /// The global rank. Rank 0 is the driver.
    pub index: usize,
}

impl ParallelRank {
    /// The only rank of [`ParallelConfig::SINGLE_RANK`].
    pub const SINGLE_RANK: Self = Self { config: ParallelConfig::SINGLE_RANK, index: 0 };

    /// Returns whether this is rank 0.
    pub fn is_driver(self) -> bool {
        self.index == 0
    }

    /// Returns the index of this rank within its TP group.
    pub fn tp_rank(self) -> Shard {
        Shard { index: self.index % self.config.tp_size, count: self.config.tp_size }
    }

    /// Returns the index of this rank's TP group.
    pub fn dp_rank(self) -> Shard {
        Shard { index: self.index / self.config.tp_size, count: self.config.dp_size() }
    }

    /// Returns this rank's shard of a layer's routed experts.
    pub fn ep_rank(self) -> Shard {
        Shard { index: self.index / self.config.etp_size % self.config.ep_size, count: self.config.ep_size }
    }

    /// Returns this rank's shard of each routed expert's intermediate size.
    pub fn etp_rank(self) -> Shard {
        Shard { index: self.index % self.config.etp_size, count: self.config.etp_size }
    }

    /// Iterates over all ranks of the configuration.
    pub fn iter_ranks(self) -> impl Iterator<Item = Self> + Clone {
        self.iter_group(self.config.world_size)
    }

    /// Returns the global ranks of this rank's TP group.
    pub fn get_tp_group(self) -> Vec<usize> {
        self.iter_group(self.config.tp_size).map(|rank| rank.index).collect()
    }

    /// Iterates over the ranks of this rank's expert group.
    pub fn iter_expert_group(self) -> impl Iterator<Item = Self> + Clone {
        self.iter_group(self.config.expert_group_size())
    }

    /// Iterates over the aligned range of `group_size` ranks that contains this rank.
    fn iter_group(self, group_size: usize) -> impl Iterator<Item = Self> + Clone {
        let first_index = self.index / group_size * group_size;
        (first_index..first_index + group_size).map(move |index| Self { index, ..self })
    }
}
