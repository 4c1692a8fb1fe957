//! The per-token norms and RoPE of MLA and of the indexer.

use half::bf16;
use ops::{Batch, IndexerConfig, IndexerInputs, LatentNorms, MlaConfig, NopeRopePair, QK_ROPE_HEAD_DIM, Result};
use rayon::prelude::*;

use crate::batch::store_kv;
use crate::device::Cpu;
use crate::math::{convert_slice_to_f32, store_bf16, sum_values};
use crate::norm::{normalize_row, normalize_row_backward};
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

type MlaRope = ops::MlaRope<Cpu>;

/// The sine and cosine of each pair's angle at one position.
struct Rotation([(f32, f32); QK_ROPE_HEAD_DIM / 2]);

/// Returns the rotation of each row of `batch`. A `direction` of -1 gives the inverse rotations.
fn compute_rotations(batch: &Batch, inverse_frequencies: &Tensor<f32>, direction: f32) -> Vec<Rotation> {
    let compute_rotation = |position: usize| {
        Rotation(std::array::from_fn(|pair| (direction * position as f32 * inverse_frequencies.buffer[pair]).sin_cos()))
    };
    batch.iter_positions().map(compute_rotation).collect()
}

impl Rotation {
    /// Applies RoPE to the first [`QK_ROPE_HEAD_DIM`] elements of `values`.
    fn apply_in_place(&self, values: &mut [f32]) {
        for ([first, second], (sine, cosine)) in values.as_chunks_mut().0.iter_mut().zip(self.0) {
            (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
        }
    }

    fn apply_to_bf16(&self, values: &[bf16]) -> Vec<f32> {
        let mut values = convert_slice_to_f32(values);
        self.apply_in_place(&mut values);
        values
    }
}

pub fn split_latents_and_store_kv(
    projection: &Tensor<bf16>,
    norms: LatentNorms<Cpu>,
    rope: &MlaRope,
    batch: &Batch,
    kv_cache: &mut Tensor<bf16>,
) -> Result<Tensor<bf16>> {
    let config = rope.config;
    let rotations = compute_rotations(batch, &rope.inverse_frequencies, 1.0);
    let mut query_latents = allocate_zeros(projection.row_count(), config.q_lora_rank)?;
    let mut keys = allocate_zeros(projection.row_count(), config.key_width())?;
    par_rows_mut(&mut query_latents).zip(par_rows_mut(&mut keys)).for_each(|((token, latent_row), (_, key_row))| {
        let mut values = convert_slice_to_f32(get_row(projection, token));
        let (query_latent, key) = values.split_at_mut(config.q_lora_rank);
        normalize_row(query_latent, norms.query);
        normalize_row(&mut key[..config.kv_lora_rank], norms.kv);
        rotations[token].apply_in_place(&mut key[config.kv_lora_rank..]);
        store_bf16(latent_row, query_latent);
        store_bf16(key_row, key);
    });
    store_kv(kv_cache, 0, &keys, batch);
    Ok(query_latents)
}

pub fn split_latents_backward(
    query_latent_gradient: &Tensor<bf16>,
    key_gradient: &NopeRopePair<Cpu>,
    projection: &Tensor<bf16>,
    norms: LatentNorms<Cpu>,
    rope: &MlaRope,
    batch: &Batch,
) -> Result<Tensor<bf16>> {
    let config = rope.config;
    let rotations = compute_rotations(batch, &rope.inverse_frequencies, -1.0);
    let mut projection_gradient = allocate_zeros(projection.row_count(), projection.column_count())?;
    par_rows_mut(&mut projection_gradient).for_each(|(token, output)| {
        let mut query_gradient = convert_slice_to_f32(get_row(query_latent_gradient, token));
        let mut kv_gradient = convert_slice_to_f32(get_row(&key_gradient.nope, token));
        let inputs = convert_slice_to_f32(get_row(projection, token));
        let (query_latent, key) = inputs.split_at(config.q_lora_rank);
        normalize_row_backward(&mut query_gradient, query_latent, norms.query);
        normalize_row_backward(&mut kv_gradient, &key[..config.kv_lora_rank], norms.kv);
        let rope_gradient = rotations[token].apply_to_bf16(get_row(&key_gradient.rope, token));
        store_bf16(output, &[query_gradient, kv_gradient, rope_gradient].concat());
    });
    Ok(projection_gradient)
}

pub fn split_queries(projection: &Tensor<bf16>, rope: &MlaRope, batch: &Batch) -> Result<NopeRopePair<Cpu>> {
    let MlaConfig { head_count, qk_nope_head_dim, .. } = rope.config;
    let rotations = compute_rotations(batch, &rope.inverse_frequencies, 1.0);
    let row_count = projection.row_count() * head_count;
    let mut queries = NopeRopePair {
        nope: allocate_zeros(row_count, qk_nope_head_dim)?,
        rope: allocate_zeros(row_count, QK_ROPE_HEAD_DIM)?,
    };
    let heads = projection.buffer.par_chunks(qk_nope_head_dim + QK_ROPE_HEAD_DIM);
    let rows = par_rows_mut(&mut queries.nope).zip(par_rows_mut(&mut queries.rope));
    rows.zip(heads).for_each(|(((row, nope_row), (_, rope_row)), head)| {
        nope_row.copy_from_slice(&head[..qk_nope_head_dim]);
        store_bf16(rope_row, &rotations[row / head_count].apply_to_bf16(&head[qk_nope_head_dim..]));
    });
    Ok(queries)
}

pub fn split_queries_backward(
    query_gradient: &NopeRopePair<Cpu>,
    rope: &MlaRope,
    batch: &Batch,
) -> Result<Tensor<bf16>> {
    let MlaConfig { head_count, qk_nope_head_dim, .. } = rope.config;
    let head_dim = qk_nope_head_dim + QK_ROPE_HEAD_DIM;
    let rotations = compute_rotations(batch, &rope.inverse_frequencies, -1.0);
    let mut projection_gradient = allocate_zeros(batch.tokens.len(), head_count * head_dim)?;
    par_rows_mut(&mut projection_gradient).for_each(|(token, output)| {
        for (row, head) in (token * head_count..).zip(output.chunks_mut(head_dim)) {
            let (nope_output, rope_output) = head.split_at_mut(qk_nope_head_dim);
            nope_output.copy_from_slice(get_row(&query_gradient.nope, row));
            store_bf16(rope_output, &rotations[token].apply_to_bf16(get_row(&query_gradient.rope, row)));
        }
    });
    Ok(projection_gradient)
}

/// Applies RoPE to the indexer's queries in place, and writes its keys to `kv_cache` after LayerNorm and RoPE.
pub fn apply_indexer_rope_and_store_keys(
    inputs: &mut IndexerInputs<Cpu>,
    batch: &Batch,
    kv_cache: &mut Tensor<bf16>,
) -> Result<()> {
    const HEAD_DIM: usize = IndexerConfig::HEAD_DIM;
    let IndexerInputs { ref mut queries, keys_and_weights, key_norm, key_norm_bias, inverse_frequencies, .. } = *inputs;
    let rotations = compute_rotations(batch, inverse_frequencies, 1.0);
    let mut keys = allocate_zeros(keys_and_weights.row_count(), HEAD_DIM)?;
    par_rows_mut(queries).zip(par_rows_mut(&mut keys)).for_each(|((token, queries), (_, key))| {
        for head in queries.chunks_mut(HEAD_DIM) {
            let rope_part = rotations[token].apply_to_bf16(&head[..QK_ROPE_HEAD_DIM]);
            store_bf16(head, &rope_part);
        }
        let mut values = get_row(keys_and_weights, token)[..HEAD_DIM].to_vec();
        let mean = sum_values(&values, |value| value) / HEAD_DIM as f32;
        values.iter_mut().for_each(|value| *value -= mean);
        normalize_row(&mut values, key_norm);
        values.iter_mut().zip(&key_norm_bias.buffer).for_each(|(value, bias)| *value += bias);
        rotations[token].apply_in_place(&mut values);
        store_bf16(key, &values);
    });
    store_kv(kv_cache, kv_cache.column_count() - HEAD_DIM, &keys, batch);
    Ok(())
}
