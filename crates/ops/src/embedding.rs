//! The token embedding.

use crate::batch::BatchOps;
use crate::error::Result;
use crate::matrix::{Matrix, MatrixOps};
use crate::tensor::Tensor;

/// The embedding lookup and its gradient.
pub trait EmbeddingOps: BatchOps + MatrixOps {
    /// Returns the rows of the bf16 matrix `weights` at the token ids of the batch, multiplied by `scale`.
    fn embed_tokens(
        &self,
        weights: &Matrix<Self>,
        metadata: &Self::BatchMetadata,
        scale: f32,
    ) -> Result<Tensor<Self, f32>>;

    /// Adds each row of `output_gradient`, multiplied by `scale`, to the row of `weight_gradient` at its token id.
    fn accumulate_embedding_gradient(
        &self,
        weight_gradient: &mut Tensor<Self, f32>,
        output_gradient: &Tensor<Self, f32>,
        metadata: &Self::BatchMetadata,
        scale: f32,
    ) -> Result<()>;
}
