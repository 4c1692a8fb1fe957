//! Multi-head latent attention (MLA) over the keys that a DSA indexer selects.
//!
//! Only the absorbed form is implemented. All heads share one key per token: the KV latent, followed by
//! [`QK_ROPE_HEAD_DIM`] elements that encode the position. The KV latent is also the value. Grouped GEMMs apply each
//! head's key weights to its query before attention, and its value weights to its output afterwards.

use half::bf16;

use crate::attention::AttentionOutput;
use crate::batch::BatchOps;
use crate::error::Result;
use crate::moe::Routing;
use crate::norm::RmsNorm;
use crate::tensor::{Tensor, TensorOps};

/// The number of elements of a query or key to which RoPE is applied, in pairs `(2j, 2j + 1)`.
pub const QK_ROPE_HEAD_DIM: usize = 64;

/// The shape of MLA.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlaConfig {
    /// The number of heads, at most [`MlaConfig::MAX_HEAD_COUNT`].
    pub head_count: usize,
    /// The size of the latent from which queries are projected.
    pub q_lora_rank: usize,
    /// The size of the cached latent: one of [`MlaConfig::SUPPORTED_KV_LORA_RANKS`].
    pub kv_lora_rank: usize,
    /// The number of elements of a query head without RoPE.
    pub qk_nope_head_dim: usize,
    /// The size of an output head.
    pub v_head_dim: usize,
    /// The multiplier of the attention scores before the softmax.
    pub softmax_scale: f32,
}

impl MlaConfig {
    /// The values of `kv_lora_rank` for which every device has kernels.
    pub const SUPPORTED_KV_LORA_RANKS: [usize; 2] = [64, 512];
    /// The maximum of `head_count`.
    pub const MAX_HEAD_COUNT: usize = 64;

    /// Returns the number of elements of a key. A KV cache row starts with the key.
    pub fn key_width(self) -> usize {
        self.kv_lora_rank + QK_ROPE_HEAD_DIM
    }
}

/// The RoPE of an MLA layer.
pub struct MlaRope<D: TensorOps> {
    /// The shape of the heads.
    pub config: MlaConfig,
    /// The angle per position of each pair.
    pub inverse_frequencies: Tensor<D, f32>,
}

/// The norms of the two latents.
pub struct LatentNorms<'a, D: TensorOps> {
    /// The norm of the query latent.
    pub query: &'a RmsNorm<D>,
    /// The norm of the KV latent.
    pub kv: &'a RmsNorm<D>,
}

/// Queries or keys, or their gradients, split into the parts without and with RoPE.
///
/// Queries have one row per head of each token; keys have one row per token.
pub struct NopeRopePair<D: TensorOps> {
    /// The part without RoPE: `qk_nope_head_dim` columns, or `kv_lora_rank` once the key weights are absorbed.
    pub nope: Tensor<D, bf16>,
    /// The part with RoPE: [`QK_ROPE_HEAD_DIM`] columns.
    pub rope: Tensor<D, bf16>,
}

/// The shape of a DSA indexer. Token `t` scores position `s` as the sum over heads of `w[t] * relu(q[t] . k[s])`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexerConfig {
    /// The number of heads, at most [`IndexerConfig::MAX_HEAD_COUNT`].
    pub head_count: usize,
    /// The number of selected keys per token, at most [`IndexerConfig::MAX_TOP_K`].
    pub top_k: usize,
}

impl IndexerConfig {
    /// The size of an indexer key and of each query head. RoPE applies to the first [`QK_ROPE_HEAD_DIM`] elements. A
    /// KV cache row ends with the indexer key.
    pub const HEAD_DIM: usize = 128;
    /// The maximum of `head_count`.
    pub const MAX_HEAD_COUNT: usize = 32;
    /// The maximum of `top_k`.
    pub const MAX_TOP_K: usize = 1 << 14;
}

/// The operands of [`MlaOps::select_topk_keys`].
pub struct IndexerInputs<'a, D: TensorOps> {
    /// The shape of the indexer.
    pub config: IndexerConfig,
    /// The `[token_count, head_count * HEAD_DIM]` queries, before RoPE.
    pub queries: Tensor<D, bf16>,
    /// One row per token: the key before its norm, then the weight of each head, then padding.
    pub keys_and_weights: &'a Tensor<D, f32>,
    /// The weight and epsilon of the key's LayerNorm.
    pub key_norm: &'a RmsNorm<D>,
    /// The bias of the key's LayerNorm, as one row.
    pub key_norm_bias: &'a Tensor<D, f32>,
    /// The angle per position of each pair.
    pub inverse_frequencies: &'a Tensor<D, f32>,
}

/// The operands of [`MlaOps::mla_forward`].
pub struct MlaInputs<'a, D: BatchOps> {
    /// The shape of the heads.
    pub config: MlaConfig,
    /// The queries, with the key weights absorbed.
    pub queries: &'a NopeRopePair<D>,
    /// The KV cache, whose rows start with the keys.
    pub kv_cache: &'a Tensor<D, bf16>,
    /// The result of [`MlaOps::select_topk_keys`].
    pub topk_keys: &'a Tensor<D, u32>,
    /// The batch, uploaded for MLA.
    pub metadata: &'a D::BatchMetadata,
}

/// The result of [`MlaOps::mla_backward`].
pub struct MlaGradients<D: TensorOps> {
    /// The gradient of [`MlaInputs::queries`].
    pub queries: NopeRopePair<D>,
    /// The gradient of each token's key, including the contribution of its use as a value.
    pub keys: NopeRopePair<D>,
}

/// MLA, the DSA indexer and their gradients. Memory use is linear in the number of tokens.
pub trait MlaOps: BatchOps {
    /// Builds the routing with which a grouped GEMM multiplies each head of each token by that head's group.
    fn route_by_head(&self, token_count: usize, head_count: usize) -> Result<Routing<Self>>;

    /// Splits each row of `projection` into the query latent and the key, normalizes both latents and applies RoPE to
    /// the rest of the key. Writes the key to `kv_cache` at the batch's `slot_mapping` and returns the query latent.
    fn split_latents_and_store_kv(
        &self,
        projection: &Tensor<Self, bf16>,
        norms: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        metadata: &Self::BatchMetadata,
        kv_cache: &mut Tensor<Self, bf16>,
    ) -> Result<Tensor<Self, bf16>>;

    /// Returns the gradient of the `projection` of [`MlaOps::split_latents_and_store_kv`].
    fn split_latents_backward(
        &self,
        query_latent_gradient: &Tensor<Self, bf16>,
        key_gradient: &NopeRopePair<Self>,
        projection: &Tensor<Self, bf16>,
        norms: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        metadata: &Self::BatchMetadata,
    ) -> Result<Tensor<Self, bf16>>;

    /// Splits each head of `projection` into its first `qk_nope_head_dim` elements and the rest, and applies RoPE to
    /// the rest.
    fn split_queries(
        &self,
        projection: &Tensor<Self, bf16>,
        rope: &MlaRope<Self>,
        metadata: &Self::BatchMetadata,
    ) -> Result<NopeRopePair<Self>>;

    /// Returns the gradient of the `projection` of [`MlaOps::split_queries`].
    fn split_queries_backward(
        &self,
        query_gradient: &NopeRopePair<Self>,
        rope: &MlaRope<Self>,
        metadata: &Self::BatchMetadata,
    ) -> Result<Tensor<Self, bf16>>;

    /// Writes the indexer keys to `kv_cache` at the batch's `slot_mapping`, and returns the slots of each token's
    /// `top_k` highest-scoring causal positions in ascending position. Ties go to the lowest position.
    ///
    /// A token with fewer than `top_k` causal positions gets all of them, followed by padding.
    fn select_topk_keys(
        &self,
        inputs: IndexerInputs<Self>,
        metadata: &Self::BatchMetadata,
        page_table: &Tensor<Self, u32>,
        kv_cache: &mut Tensor<Self, bf16>,
    ) -> Result<Tensor<Self, u32>>;

    /// Computes the attention of each token's heads to its selected keys.
    fn mla_forward(&self, inputs: MlaInputs<Self>) -> Result<AttentionOutput<Self>>;

    /// Returns the gradients of the queries and keys.
    ///
    /// The batch must be made by [`Batch::push_tree_node`](crate::Batch::push_tree_node).
    fn mla_backward(
        &self,
        output_gradient: &Tensor<Self, bf16>,
        forward_output: &AttentionOutput<Self>,
        inputs: MlaInputs<Self>,
    ) -> Result<MlaGradients<Self>>;
}
