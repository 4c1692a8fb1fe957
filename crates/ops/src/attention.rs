//! Causal grouped-query attention over a paged KV cache.

use half::bf16;

use crate::attention_layout::GqaConfig;
use crate::batch::BatchOps;
use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// The operands of [`AttentionOps::attention_forward`].
pub struct AttentionInputs<'a, D: BatchOps> {
    /// The shape of the heads.
    pub config: GqaConfig,
    /// The `[token_count, query_width]` queries, after RoPE.
    pub queries: &'a Tensor<D, bf16>,
    /// The `[slot_count, kv_width]` KV cache.
    pub kv_cache: &'a Tensor<D, bf16>,
    /// The batch, uploaded for GQA with the same `config`.
    pub metadata: &'a D::BatchMetadata,
    /// The KV cache slot of each position of each segment.
    pub page_table: &'a Tensor<D, u32>,
}

/// The result of an attention forward pass.
pub struct AttentionOutput<D: TensorOps> {
    /// The attention output: `[token_count, query_width]` for GQA, `[token_count * head_count, kv_lora_rank]` for MLA.
    pub output: Tensor<D, bf16>,
    /// The `[token_count, head_count]` logarithms of the softmax denominators, in a base that the device chooses.
    pub logsumexp: Tensor<D, f32>,
}

/// Grouped-query attention and its gradient.
pub trait AttentionOps: BatchOps {
    /// Computes the attention of each row to the positions of its sequence up to and including its position.
    fn attention_forward(&self, inputs: AttentionInputs<Self>) -> Result<AttentionOutput<Self>>;

    /// Returns the concatenated gradients of the queries, keys and values. The keys and values of a shared prefix get
    /// the sum over its subtree.
    ///
    /// The batch must be made by [`Batch::push_tree_node`](crate::Batch::push_tree_node).
    fn attention_backward(
        &self,
        output_gradient: &Tensor<Self, bf16>,
        forward_output: &AttentionOutput<Self>,
        inputs: AttentionInputs<Self>,
    ) -> Result<Tensor<Self, bf16>>;
}
