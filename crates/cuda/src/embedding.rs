//! [`EmbeddingOps`]: the embedding lookup and its gradient.

use ops::{EmbeddingOps, Result, TensorOps, WeightFormat};

use crate::batch::BatchMetadata;
use crate::device::{Cuda, Matrix, Tensor};
use crate::runtime::{DevicePointer, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

kernel_struct! {
    #[kernel(embed_tokens)]
    struct EmbedTokensArguments<'a> {
        output: &'a mut Tensor<f32>,
        weights: &'a Tensor<u8>,
        token_ids: DevicePointer<'a>,
        hidden_size: usize,
        scale: f32,
    }
}

kernel_struct! {
    #[kernel(embedding_gradient)]
    struct EmbeddingGradientArguments<'a> {
        weight_gradient: &'a mut Tensor<f32>,
        output_gradient: &'a Tensor<f32>,
        token_ids: DevicePointer<'a>,
        hidden_size: usize,
        scale: f32,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct EmbeddingProgram;

impl Program for EmbeddingProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("embedding.cu")
            .with_kernel::<EmbedTokensArguments>()
            .with_kernel::<EmbeddingGradientArguments>()
    }
}

impl EmbeddingOps for Cuda {
    fn embed_tokens(&self, weights: &Matrix, metadata: &BatchMetadata, scale: f32) -> Result<Tensor<f32>> {
        assert_eq!(weights.format, WeightFormat::Bf16);
        let hidden_size = weights.shape.column_count;
        let mut output = self.allocate_uninitialized(metadata.token_count(), hidden_size)?;
        let arguments = EmbedTokensArguments {
            output: &mut output,
            weights: &weights.data.bytes,
            token_ids: metadata.token_ids(),
            hidden_size,
            scale,
        };
        self.launch_kernel(EmbeddingProgram, LaunchConfig::per_row(metadata.token_count(), hidden_size), arguments)?;
        Ok(output)
    }

    fn accumulate_embedding_gradient(
        &self,
        weight_gradient: &mut Tensor<f32>,
        output_gradient: &Tensor<f32>,
        metadata: &BatchMetadata,
        scale: f32,
    ) -> Result<()> {
        let hidden_size = weight_gradient.column_count();
        assert_eq!(output_gradient.row_count(), metadata.token_count());
        assert_eq!(output_gradient.column_count(), hidden_size);
        let token_ids = metadata.token_ids();
        let arguments = EmbeddingGradientArguments { weight_gradient, output_gradient, token_ids, hidden_size, scale };
        self.launch_kernel(EmbeddingProgram, LaunchConfig::per_row(metadata.token_count(), hidden_size), arguments)
    }
}
