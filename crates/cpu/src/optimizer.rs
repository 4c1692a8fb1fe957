//! The gradient norm and the AdamW update.

use ops::{AdamWUpdate, OptimizerOps, OptimizerState, Result};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::{sum_values, vectorized};
use crate::tensor::Tensor;

/// The number of elements per task. It is constant, so the summation order does not depend on the thread count.
const CHUNK_SIZE: usize = 1 << 14;

vectorized!(
    fn sum_chunk_squares(values: &[f32]) -> f32 {
        sum_values(values, |value| value * value)
    }

    fn update_chunk(
        weights: &mut [f32],
        gradients: &mut [f32],
        first_moments: &mut [f32],
        second_moments: &mut [f32],
        update: AdamWUpdate,
    ) {
        let moments = first_moments.iter_mut().zip(second_moments);
        for ((weight, gradient), (first_moment, second_moment)) in weights.iter_mut().zip(gradients).zip(moments) {
            let gradient = std::mem::take(gradient) * update.gradient_scale;
            *first_moment = update.beta1 * *first_moment + (1.0 - update.beta1) * gradient;
            *second_moment = update.beta2 * *second_moment + (1.0 - update.beta2) * gradient * gradient;
            let denominator = (*second_moment * update.inverse_bias_correction2).sqrt() + update.epsilon;
            *weight = *weight * update.weight_decay_scale - update.step_size * *first_moment / denominator;
        }
    }
);

impl OptimizerOps for Cpu {
    fn sum_squares(&self, tensors: &[&Tensor<f32>]) -> Result<f64> {
        let chunks: Vec<&[f32]> = tensors.iter().flat_map(|tensor| tensor.buffer.chunks(CHUNK_SIZE)).collect();
        let partials: Vec<f32> = chunks.into_par_iter().map(sum_chunk_squares).collect();
        Ok(partials.into_iter().map(f64::from).sum())
    }

    fn apply_adamw(
        &self,
        master_weights: &mut Tensor<f32>,
        state: &mut OptimizerState<Self>,
        update: AdamWUpdate,
    ) -> Result<()> {
        let chunks = (
            master_weights.buffer.par_chunks_mut(CHUNK_SIZE),
            state.gradient.buffer.par_chunks_mut(CHUNK_SIZE),
            state.first_moment.buffer.par_chunks_mut(CHUNK_SIZE),
            state.second_moment.buffer.par_chunks_mut(CHUNK_SIZE),
        );
        chunks.into_par_iter().for_each(|(weights, gradients, first_moments, second_moments)| {
            update_chunk(weights, gradients, first_moments, second_moments, update);
        });
        Ok(())
    }
}
