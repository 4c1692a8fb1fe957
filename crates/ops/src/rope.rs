//! Rotary position embedding (RoPE) for GQA, fused with the QK norms and the KV cache write.

use half::bf16;

use crate::attention_layout::GqaConfig;
use crate::batch::BatchOps;
use crate::error::Result;
use crate::norm::RmsNorm;
use crate::tensor::{Tensor, TensorOps};

/// The norms that are applied to each head before RoPE.
pub struct QkNorms<'a, D: TensorOps> {
    /// The norm of each query head.
    pub query: &'a RmsNorm<D>,
    /// The norm of each key head.
    pub key: &'a RmsNorm<D>,
}

/// The gradients of the weights of [`QkNorms`].
pub struct QkNormGradients<'a, D: TensorOps> {
    /// The gradient of the query norm's weight.
    pub query: &'a mut Tensor<D, f32>,
    /// The gradient of the key norm's weight.
    pub key: &'a mut Tensor<D, f32>,
}

/// The transformation of queries and keys between the QKV projection and attention.
pub struct Rope<'a, D: TensorOps> {
    /// The shape of the heads.
    pub config: GqaConfig,
    /// The angle per position of each pair `(j, j + head_dim / 2)`.
    pub inverse_frequencies: &'a Tensor<D, f32>,
    /// The QK norms, if the model has them.
    pub qk_norms: Option<QkNorms<'a, D>>,
}

/// RoPE and its gradients.
pub trait RopeOps: BatchOps {
    /// Normalizes and rotates the queries and keys of `qkv`, writes keys and values to `kv_cache` at the batch's
    /// `slot_mapping`, and returns the queries.
    fn apply_rope_and_store_kv(
        &self,
        qkv: &Tensor<Self, bf16>,
        rope: &Rope<Self>,
        metadata: &Self::BatchMetadata,
        kv_cache: &mut Tensor<Self, bf16>,
    ) -> Result<Tensor<Self, bf16>>;

    /// Converts `gradient` in place from the gradient of the rotated queries, keys and values to that of `qkv`.
    fn apply_rope_backward(
        &self,
        gradient: &mut Tensor<Self, bf16>,
        qkv: &Tensor<Self, bf16>,
        rope: &Rope<Self>,
        metadata: &Self::BatchMetadata,
    ) -> Result<()>;

    /// Adds the gradients of the weights of `rope.qk_norms` to `weight_gradients`. `output_gradient` is the tensor
    /// that [`RopeOps::apply_rope_backward`] receives afterwards.
    fn accumulate_qk_norm_gradients(
        &self,
        weight_gradients: QkNormGradients<Self>,
        output_gradient: &Tensor<Self, bf16>,
        qkv: &Tensor<Self, bf16>,
        rope: &Rope<Self>,
        metadata: &Self::BatchMetadata,
    ) -> Result<()>;
}
