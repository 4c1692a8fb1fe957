//! The attention types, which determine the metadata that a batch needs on the device.

/// The shape of grouped-query attention (GQA).
///
/// A row of the QKV projection holds the queries, the keys and the values, in that order. A KV cache row holds the
/// keys and then the values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GqaConfig {
    /// The number of query heads.
    pub query_head_count: usize,
    /// The number of key and value heads.
    pub kv_head_count: usize,
    /// The size of a head: one of [`GqaConfig::SUPPORTED_HEAD_DIMS`].
    pub head_dim: usize,
    /// The multiplier of the attention scores before the softmax.
    pub softmax_scale: f32,
}

impl GqaConfig {
    /// The values of `head_dim` for which every device has kernels.
    pub const SUPPORTED_HEAD_DIMS: [usize; 2] = [64, 128];

    /// Returns the number of query elements per token.
    pub fn query_width(self) -> usize {
        self.query_head_count * self.head_dim
    }

    /// Returns the number of elements in a KV cache row.
    pub fn kv_width(self) -> usize {
        2 * self.kv_head_count * self.head_dim
    }

    /// Returns the number of query heads per KV head.
    pub fn group_size(self) -> usize {
        self.query_head_count / self.kv_head_count
    }
}

/// The attention kernels for which batch metadata is built.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionLayout {
    /// Grouped-query attention.
    Gqa(GqaConfig),
    /// Multi-head latent attention with a DSA indexer.
    Mla,
}
