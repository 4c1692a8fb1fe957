//! RMSNorm and the residual addition.

use half::bf16;
use ops::{AddNormOutput, NormOps, PartialSums, Result};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::{accumulate_bf16, convert_to_bf16, store_bf16, sum_pairs, sum_values, vectorized};
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

type RmsNorm = ops::RmsNorm<Cpu>;

#[inline(always)]
fn compute_inverse_rms(values: &[f32], norm: &RmsNorm) -> f32 {
    1.0 / (sum_values(values, |value| value * value) / values.len() as f32 + norm.epsilon).sqrt()
}

vectorized!(
    pub fn normalize_row(values: &mut [f32], norm: &RmsNorm) {
        let inverse_rms = compute_inverse_rms(values, norm);
        for (value, weight) in values.iter_mut().zip(&norm.weight.buffer) {
            *value = *value * inverse_rms * weight;
        }
    }

    /// Adds the contribution of the row `input` to `weight_gradient`.
    pub fn accumulate_row_weight_gradient(
        weight_gradient: &mut [f32],
        output_gradient: &[f32],
        input: &[f32],
        norm: &RmsNorm,
    ) {
        let inverse_rms = compute_inverse_rms(input, norm);
        for ((accumulator, gradient), value) in weight_gradient.iter_mut().zip(output_gradient).zip(input) {
            *accumulator += gradient * value * inverse_rms;
        }
    }

    /// Converts `gradient` in place from the gradient of the norm's output to that of `input`.
    pub fn normalize_row_backward(gradient: &mut [f32], input: &[f32], norm: &RmsNorm) {
        let inverse_rms = compute_inverse_rms(input, norm);
        gradient.iter_mut().zip(&norm.weight.buffer).for_each(|(gradient, weight)| *gradient *= weight);
        let dot = sum_pairs(gradient, input, |gradient, value| gradient * value);
        let projection = dot * inverse_rms * inverse_rms / input.len() as f32;
        for (gradient, value) in gradient.iter_mut().zip(input) {
            *gradient = (*gradient - value * projection) * inverse_rms;
        }
    }
);

/// Adds the consecutive rows of `partials` that belong to `token` to `accumulators`.
fn accumulate_token_rows(accumulators: &mut [f32], partials: &Tensor<bf16>, token: usize, token_count: usize) {
    let rows_per_token = partials.row_count() / token_count;
    for index in 0..rows_per_token {
        accumulate_bf16(accumulators, get_row(partials, token * rows_per_token + index));
    }
}

fn sum_output_gradient(output_gradient: &PartialSums<Cpu>, token: usize, norm_input: &Tensor<f32>) -> Vec<f32> {
    let mut gradient = vec![0.0; norm_input.column_count()];
    for partials in output_gradient {
        accumulate_token_rows(&mut gradient, partials, token, norm_input.row_count());
    }
    gradient
}

/// Adds the contribution of each token to `gradient`, in an order that does not depend on the thread count.
/// `accumulate_token` adds the contribution of one token to a partial sum.
pub fn reduce_over_tokens(
    gradient: &mut Tensor<f32>,
    token_count: usize,
    accumulate_token: impl Fn(&mut [f32], usize) + Sync,
) {
    const TOKEN_CHUNK_SIZE: usize = 32;
    let sum_chunk = |first_token: usize| {
        let mut partial = vec![0.0; gradient.element_count()];
        let tokens = first_token..token_count.min(first_token + TOKEN_CHUNK_SIZE);
        tokens.for_each(|token| accumulate_token(&mut partial, token));
        partial
    };
    for partial in (0..token_count).into_par_iter().step_by(TOKEN_CHUNK_SIZE).map(sum_chunk).collect::<Vec<_>>() {
        gradient.buffer.iter_mut().zip(partial).for_each(|(accumulator, term)| *accumulator += term);
    }
}

impl NormOps for Cpu {
    fn add_rms_norm(
        &self,
        residual: &Tensor<f32>,
        sublayer_output: Option<&Tensor<bf16>>,
        residual_scale: f32,
        norm: &RmsNorm,
    ) -> Result<AddNormOutput<Self>> {
        let token_count = residual.row_count();
        let mut new_residual = allocate_zeros(token_count, residual.column_count())?;
        let mut hidden_states = allocate_zeros(token_count, residual.column_count())?;
        let rows = par_rows_mut(&mut new_residual).zip(par_rows_mut(&mut hidden_states));
        rows.for_each(|((token, new_residual), (_, hidden_states))| {
            if let Some(partials) = sublayer_output {
                accumulate_token_rows(new_residual, partials, token, token_count);
            }
            for (sum, residual) in new_residual.iter_mut().zip(get_row(residual, token)) {
                *sum = residual + *sum * residual_scale;
            }
            let mut values = new_residual.to_vec();
            normalize_row(&mut values, norm);
            store_bf16(hidden_states, &values);
        });
        Ok(AddNormOutput { residual: new_residual, hidden_states })
    }

    fn add_rms_norm_backward(
        &self,
        residual_gradient: &mut Tensor<f32>,
        output_gradient: &PartialSums<Self>,
        norm_input: &Tensor<f32>,
        residual_scale: f32,
        norm: &RmsNorm,
    ) -> Result<Tensor<bf16>> {
        let mut sublayer_gradient = allocate_zeros(norm_input.row_count(), norm_input.column_count())?;
        let rows = par_rows_mut(residual_gradient).zip(par_rows_mut(&mut sublayer_gradient));
        rows.for_each(|((token, residual_row), (_, sublayer_row))| {
            let mut gradient = sum_output_gradient(output_gradient, token, norm_input);
            normalize_row_backward(&mut gradient, get_row(norm_input, token), norm);
            for ((residual, sublayer), gradient) in residual_row.iter_mut().zip(sublayer_row).zip(gradient) {
                *residual += gradient;
                *sublayer = convert_to_bf16(*residual * residual_scale);
            }
        });
        Ok(sublayer_gradient)
    }

    fn accumulate_norm_weight_gradient(
        &self,
        weight_gradient: &mut Tensor<f32>,
        output_gradient: &PartialSums<Self>,
        norm_input: &Tensor<f32>,
        norm: &RmsNorm,
    ) -> Result<()> {
        reduce_over_tokens(weight_gradient, norm_input.row_count(), |partial, token| {
            let gradient = sum_output_gradient(output_gradient, token, norm_input);
            accumulate_row_weight_gradient(partial, &gradient, get_row(norm_input, token), norm);
        });
        Ok(())
    }
}
