//! The token embedding.

use half::bf16;
use ops::{Batch, EmbeddingOps, Result};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::kernel::LANES;
use crate::math::convert_to_f32;
use crate::matrix::{Matrix, MatrixGroup, Panel};
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

impl EmbeddingOps for Cpu {
    fn embed_tokens(&self, weights: &Matrix, batch: &Batch, scale: f32) -> Result<Tensor<f32>> {
        let mut output = allocate_zeros(batch.tokens.len(), weights.shape.column_count)?;
        par_rows_mut(&mut output).for_each(|(row, output)| {
            let token_id = batch.tokens[row] as usize;
            let Panel::Bf16(steps) = MatrixGroup { matrix: weights, index: 0 }.get_panel(token_id / LANES) else {
                panic!("the embedding must be in bf16")
            };
            for (output, step) in output.as_chunks_mut().0.iter_mut().zip(steps) {
                let pair: [bf16; 2] = bytemuck::cast(step.0[token_id % LANES]);
                *output = pair.map(|value| convert_to_f32(value) * scale);
            }
        });
        Ok(output)
    }

    fn accumulate_embedding_gradient(
        &self,
        weight_gradient: &mut Tensor<f32>,
        output_gradient: &Tensor<f32>,
        batch: &Batch,
        scale: f32,
    ) -> Result<()> {
        for (row, &token_id) in batch.tokens.iter().enumerate() {
            let accumulators = &mut weight_gradient.buffer[token_id as usize * output_gradient.column_count()..];
            for (accumulator, gradient) in accumulators.iter_mut().zip(get_row(output_gradient, row)) {
                *accumulator += gradient * scale;
            }
        }
        Ok(())
    }
}
