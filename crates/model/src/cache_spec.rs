//! What a layer caches between forward passes.

use ops::bf16;

/// The cache of one layer on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSpec {
    /// One slot for every token of a sequence, addressed through the page table.
    Paged {
        /// The number of bf16 elements in a slot.
        elements_per_token: usize,
    },
}

impl CacheSpec {
    /// Returns the number of bytes by which the cache grows for each token.
    pub fn bytes_per_token(self) -> usize {
        match self {
            Self::Paged { elements_per_token } => elements_per_token * size_of::<bf16>(),
        }
    }
}
