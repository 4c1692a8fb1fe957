//! One of several equal parts.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// One of `count` equal parts: a rank in its process group, or that rank's slice of a dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// The index of this shard, below `count`.
    pub index: usize,
    /// The number of shards.
    pub count: usize,
}

impl Shard {
    /// The only shard of something that is not partitioned.
    pub const UNSHARDED: Self = Self { index: 0, count: 1 };

    /// Returns this shard's range of a dimension of size `global_length`, in global coordinates.
    pub fn get_range(self, global_length: usize) -> Range<usize> {
        global_length * self.index / self.count..global_length * (self.index + 1) / self.count
    }
}
