//! The QK norms and RoPE of grouped-query attention.

use half::bf16;
use ops::{Batch, QkNormGradients, Result, RmsNorm, RopeOps};
use rayon::prelude::*;

use crate::batch::store_kv;
use crate::device::Cpu;
use crate::math::{convert_slice_to_f32, store_bf16};
use crate::norm::{accumulate_row_weight_gradient, normalize_row, normalize_row_backward, reduce_over_tokens};
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

type Rope<'a> = ops::Rope<'a, Cpu>;

/// Returns the sine and cosine of each pair's angle at `position`.
fn compute_sin_cos(rope: &Rope, position: usize) -> Vec<(f32, f32)> {
    rope.inverse_frequencies.buffer.iter().map(|frequency| (position as f32 * frequency).sin_cos()).collect()
}

/// Applies RoPE to `head`. A `direction` of -1 applies the inverse rotation.
fn apply_rope(head: &mut [f32], sin_cos: &[(f32, f32)], direction: f32) {
    let (first_half, second_half) = head.split_at_mut(sin_cos.len());
    for ((first, second), &(sine, cosine)) in first_half.iter_mut().zip(second_half).zip(sin_cos) {
        let sine = sine * direction;
        (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
    }
}

/// Iterates over the norm of each query head and then of each key head.
fn iter_head_norms<'a>(rope: &'a Rope) -> impl Iterator<Item = Option<&'a RmsNorm<Cpu>>> {
    let config = rope.config;
    (0..config.query_head_count + config.kv_head_count).map(move |head| {
        rope.qk_norms.as_ref().map(|norms| if head < config.query_head_count { norms.query } else { norms.key })
    })
}

impl RopeOps for Cpu {
    fn apply_rope_and_store_kv(
        &self,
        qkv: &Tensor<bf16>,
        rope: &Rope,
        batch: &Batch,
        kv_cache: &mut Tensor<bf16>,
    ) -> Result<Tensor<bf16>> {
        let config = rope.config;
        let positions: Vec<_> = batch.iter_positions().collect();
        let mut queries = allocate_zeros(qkv.row_count(), config.query_width())?;
        let mut kv_entries = allocate_zeros(qkv.row_count(), config.kv_width())?;
        par_rows_mut(&mut queries).zip(par_rows_mut(&mut kv_entries)).for_each(|((token, query), (_, kv_entry))| {
            let sin_cos = compute_sin_cos(rope, positions[token]);
            let mut values = convert_slice_to_f32(get_row(qkv, token));
            for (head, norm) in values.chunks_mut(config.head_dim).zip(iter_head_norms(rope)) {
                if let Some(norm) = norm {
                    normalize_row(head, norm);
                }
                apply_rope(head, &sin_cos, 1.0);
            }
            store_bf16(query, &values);
            store_bf16(kv_entry, &values[config.query_width()..]);
        });
        store_kv(kv_cache, 0, &kv_entries, batch);
        Ok(queries)
    }

    fn apply_rope_backward(
        &self,
        gradient: &mut Tensor<bf16>,
        qkv: &Tensor<bf16>,
        rope: &Rope,
        batch: &Batch,
    ) -> Result<()> {
        let head_dim = rope.config.head_dim;
        let positions: Vec<_> = batch.iter_positions().collect();
        par_rows_mut(gradient).for_each(|(token, gradient_row)| {
            let sin_cos = compute_sin_cos(rope, positions[token]);
            let mut gradients = convert_slice_to_f32(gradient_row);
            let inputs = convert_slice_to_f32(get_row(qkv, token));
            let heads = gradients.chunks_mut(head_dim).zip(inputs.chunks(head_dim));
            for ((head_gradient, head_input), norm) in heads.zip(iter_head_norms(rope)) {
                apply_rope(head_gradient, &sin_cos, -1.0);
                if let Some(norm) = norm {
                    normalize_row_backward(head_gradient, head_input, norm);
                }
            }
            store_bf16(gradient_row, &gradients);
        });
        Ok(())
    }

    fn accumulate_qk_norm_gradients(
        &self,
        weight_gradients: QkNormGradients<Self>,
        output_gradient: &Tensor<bf16>,
        qkv: &Tensor<bf16>,
        rope: &Rope,
        batch: &Batch,
    ) -> Result<()> {
        let config = rope.config;
        let norms = rope.qk_norms.as_ref().expect("the layer has QK norms");
        let positions: Vec<_> = batch.iter_positions().collect();
        let query_columns = 0..config.query_width();
        let key_columns = config.query_width()..config.query_width() + config.kv_width() / 2;
        for (weight_gradient, norm, columns) in
            [(weight_gradients.query, norms.query, query_columns), (weight_gradients.key, norms.key, key_columns)]
        {
            reduce_over_tokens(weight_gradient, qkv.row_count(), |partial, token| {
                let sin_cos = compute_sin_cos(rope, positions[token]);
                let mut gradients = convert_slice_to_f32(&get_row(output_gradient, token)[columns.clone()]);
                let inputs = convert_slice_to_f32(&get_row(qkv, token)[columns.clone()]);
                for (gradient, input) in gradients.chunks_mut(config.head_dim).zip(inputs.chunks(config.head_dim)) {
                    apply_rope(gradient, &sin_cos, -1.0);
                    accumulate_row_weight_gradient(partial, gradient, input, norm);
                }
            });
        }
        Ok(())
    }
}
