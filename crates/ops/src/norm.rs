//! RMSNorm, fused with the residual addition.

use half::bf16;

use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// The parameters of `weight * x / sqrt(mean(x^2) + epsilon)`.
pub struct RmsNorm<D: TensorOps> {
    /// The norm weight, as one row.
    pub weight: Tensor<D, f32>,
    /// The term that is added to the mean square.
    pub epsilon: f32,
}

/// Tensors whose sum has one row per token. Each has one row per token, or `top_k` consecutive rows per token.
pub type PartialSums<'a, D> = [&'a Tensor<D, bf16>];

/// The result of [`NormOps::add_rms_norm`].
pub struct AddNormOutput<D: TensorOps> {
    /// The updated residual stream, which is the input of the norm.
    pub residual: Tensor<D, f32>,
    /// The output of the norm.
    pub hidden_states: Tensor<D, bf16>,
}

/// The fused residual addition and RMSNorm, and its gradients.
pub trait NormOps: TensorOps {
    /// Adds `residual_scale` times the sum of each token's rows of `sublayer_output` to `residual`, and applies `norm`.
    fn add_rms_norm(
        &self,
        residual: &Tensor<Self, f32>,
        sublayer_output: Option<&Tensor<Self, bf16>>,
        residual_scale: f32,
        norm: &RmsNorm<Self>,
    ) -> Result<AddNormOutput<Self>>;

    /// Backpropagates `output_gradient`, which has one or two tensors, through `norm` and adds the result to
    /// `residual_gradient`. `norm_input` is [`AddNormOutput::residual`].
    ///
    /// Returns the gradient of `sublayer_output`, with one row per token.
    fn add_rms_norm_backward(
        &self,
        residual_gradient: &mut Tensor<Self, f32>,
        output_gradient: &PartialSums<Self>,
        norm_input: &Tensor<Self, f32>,
        residual_scale: f32,
        norm: &RmsNorm<Self>,
    ) -> Result<Tensor<Self, bf16>>;

    /// Adds the gradient of `norm.weight` to `weight_gradient`. The other operands are those of
    /// [`NormOps::add_rms_norm_backward`].
    fn accumulate_norm_weight_gradient(
        &self,
        weight_gradient: &mut Tensor<Self, f32>,
        output_gradient: &PartialSums<Self>,
        norm_input: &Tensor<Self, f32>,
        norm: &RmsNorm<Self>,
    ) -> Result<()>;
}
