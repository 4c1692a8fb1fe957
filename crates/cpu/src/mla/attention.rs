//! The attention of each token's heads to its selected keys. Separate GEMMs per token make it batch-invariant.

use half::bf16;
use ops::{AttentionOutput, IndexerConfig, MlaConfig, MlaGradients, NopeRopePair, QK_ROPE_HEAD_DIM, Result};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::kernel::{Kernels, LANES};
use crate::math::{compute_dot, store_bf16};
use crate::panels::{Panels, as_pair_rows, as_pairs, multiply_transposed_left};
use crate::softmax::{backpropagate_softmax, compute_softmax_weights};
use crate::tensor::{Tensor, allocate_zeros, get_row};

type MlaInputs<'a> = ops::MlaInputs<'a, Cpu>;

/// The maximum number of (token, key) gradient rows that are buffered before they are added in token order.
const MAX_BUFFERED_KEY_GRADIENTS: usize = 4 * IndexerConfig::MAX_TOP_K;

/// The gradients that one token contributes.
struct TokenGradients {
    /// One row per head.
    queries: Vec<Vec<f32>>,
    /// One row per selected key.
    keys: Vec<Vec<f32>>,
}

/// Returns the number of tokens whose [`TokenGradients`] are in memory together.
fn get_backward_chunk_size(selected_key_count: usize) -> usize {
    MAX_BUFFERED_KEY_GRADIENTS / selected_key_count
}

/// Returns the size of the key gradient accumulators and of one chunk of [`TokenGradients`].
pub fn get_backward_workspace_bytes(token_count: usize, selected_key_count: usize, config: MlaConfig) -> usize {
    let chunk_size = get_backward_chunk_size(selected_key_count).min(token_count);
    (token_count + chunk_size * (selected_key_count + config.head_count)) * config.key_width() * size_of::<f32>()
}

/// Returns the KV cache slots to which each token attends, without padding.
fn get_selected_slots<'a>(inputs: &MlaInputs<'a>) -> Vec<&'a [u32]> {
    let rows = inputs.topk_keys.buffer.chunks(inputs.topk_keys.column_count());
    rows.zip(inputs.metadata.iter_positions())
        .map(|(slots, position)| &slots[..slots.len().min(position + 1)])
        .collect()
}

/// Returns the first `width` elements of the KV cache rows `slots`.
fn get_cached_rows<'a>(inputs: &MlaInputs<'a>, slots: &[u32], width: usize) -> Vec<&'a [u32]> {
    slots.iter().map(|&slot| as_pairs(&get_row(inputs.kv_cache, slot as usize)[..width])).collect()
}

/// Returns the queries of `token`, one row of `key_width` elements per head.
fn concatenate_queries(inputs: &MlaInputs, token: usize) -> Vec<Vec<bf16>> {
    let NopeRopePair { nope, rope } = inputs.queries;
    let head_count = inputs.config.head_count;
    (token * head_count..).take(head_count).map(|row| [get_row(nope, row), get_row(rope, row)].concat()).collect()
}

pub fn run_forward(kernels: &Kernels, inputs: &MlaInputs) -> Result<AttentionOutput<Cpu>> {
    let config = inputs.config;
    let MlaConfig { head_count, kv_lora_rank, softmax_scale, .. } = config;
    let selected_slots = get_selected_slots(inputs);
    let mut output = allocate_zeros(selected_slots.len() * head_count, kv_lora_rank)?;
    let mut logsumexp = allocate_zeros(selected_slots.len(), head_count)?;
    let tokens =
        output.buffer.par_chunks_mut(head_count * kv_lora_rank).zip(logsumexp.buffer.par_chunks_mut(head_count));
    tokens.enumerate().for_each_init(Panels::default, |panels, (token, (output, logsumexp))| {
        let slots = selected_slots[token];
        let key_count = slots.len();
        panels.pack_transposed(kernels, &get_cached_rows(inputs, slots, config.key_width()));
        let queries = concatenate_queries(inputs, token);
        let mut scores = panels.run_gemm(kernels, &as_pair_rows(&queries), config.key_width(), key_count);
        let mut weights = vec![vec![bf16::ZERO; key_count.next_multiple_of(LANES)]; head_count];
        let normalizers: Vec<_> = (scores.iter_mut().zip(&mut weights))
            .map(|(scores, weights)| compute_softmax_weights(weights, &mut scores[..key_count], softmax_scale))
            .collect();
        panels.pack_non_transposed(kernels, &get_cached_rows(inputs, slots, kv_lora_rank));
        let head_outputs = panels.run_gemm(kernels, &as_pair_rows(&weights), key_count, kv_lora_rank);
        for (head, (mut values, normalizer)) in head_outputs.into_iter().zip(normalizers).enumerate() {
            values.iter_mut().for_each(|value| *value /= normalizer.denominator);
            store_bf16(&mut output[head * kv_lora_rank..], &values);
            logsumexp[head] = normalizer.logsumexp;
        }
    });
    Ok(AttentionOutput { output, logsumexp })
}

pub fn run_backward(
    kernels: &Kernels,
    output_gradient: &Tensor<bf16>,
    forward_output: &AttentionOutput<Cpu>,
    inputs: &MlaInputs,
) -> Result<MlaGradients<Cpu>> {
    let MlaConfig { head_count, kv_lora_rank, softmax_scale, .. } = inputs.config;
    let key_width = inputs.config.key_width();
    let selected_slots = get_selected_slots(inputs);
    let token_count = selected_slots.len();
    let backpropagate_token = |panels: &mut Panels, token: usize| {
        let keys = get_cached_rows(inputs, selected_slots[token], key_width);
        let key_count = keys.len();
        let queries = concatenate_queries(inputs, token);
        let rows = token * head_count..(token + 1) * head_count;
        // A value is its key without the RoPE part, so the output gradient is padded with zeros to the key width.
        let pad_gradient = |row| [get_row(output_gradient, row), &[bf16::ZERO; QK_ROPE_HEAD_DIM]].concat();
        let padded_gradients: Vec<_> = rows.clone().map(pad_gradient).collect();
        panels.pack_transposed(kernels, &keys);
        let scores = panels.run_gemm(kernels, &as_pair_rows(&queries), key_width, key_count);
        let probability_gradients = panels.run_gemm(kernels, &as_pair_rows(&padded_gradients), kv_lora_rank, key_count);
        let mut probabilities = vec![vec![bf16::ZERO; key_count.next_multiple_of(LANES)]; head_count];
        let mut score_gradients = probabilities.clone();
        for (head, row) in rows.enumerate() {
            backpropagate_softmax(
                &mut probabilities[head],
                &mut score_gradients[head],
                &scores[head][..key_count],
                &probability_gradients[head],
                softmax_scale,
                forward_output.logsumexp.buffer[row],
                compute_dot(get_row(output_gradient, row), get_row(&forward_output.output, row)),
            );
        }
        panels.pack_non_transposed(kernels, &keys);
        let coefficients: Vec<_> = score_gradients.iter().chain(&probabilities).map(|row| &row[..key_count]).collect();
        let head_rows = [as_pair_rows(&queries), as_pair_rows(&padded_gradients)].concat();
        TokenGradients {
            queries: panels.run_gemm(kernels, &as_pair_rows(&score_gradients), key_count, key_width),
            keys: multiply_transposed_left(kernels, &coefficients, &head_rows),
        }
    };

    let mut queries = allocate_pair(token_count * head_count, kv_lora_rank)?;
    let mut keys = allocate_pair(token_count, kv_lora_rank)?;
    let mut key_accumulators = allocate_zeros::<f32>(token_count, key_width)?;
    let chunk_size = get_backward_chunk_size(inputs.topk_keys.column_count());
    for first_token in (0..token_count).step_by(chunk_size) {
        let tokens = (first_token..token_count.min(first_token + chunk_size)).into_par_iter();
        let chunk_gradients: Vec<_> = tokens.map_init(Panels::default, backpropagate_token).collect();
        for (token, gradients) in (first_token..).zip(chunk_gradients) {
            for (row, query_gradient) in (token * head_count..).zip(gradients.queries) {
                store_pair_row(&mut queries, row, &query_gradient);
            }
            for (&slot, key_gradient) in selected_slots[token].iter().zip(gradients.keys) {
                let accumulators = &mut key_accumulators.buffer[slot as usize * key_width..];
                accumulators.iter_mut().zip(key_gradient).for_each(|(accumulator, term)| *accumulator += term);
            }
        }
    }
    for (row, key_gradient) in key_accumulators.buffer.chunks(key_width).enumerate() {
        store_pair_row(&mut keys, row, key_gradient);
    }
    Ok(MlaGradients { queries, keys })
}

fn allocate_pair(row_count: usize, kv_lora_rank: usize) -> Result<NopeRopePair<Cpu>> {
    Ok(NopeRopePair {
        nope: allocate_zeros(row_count, kv_lora_rank)?,
        rope: allocate_zeros(row_count, QK_ROPE_HEAD_DIM)?,
    })
}

/// Rounds `values`, which has the width of a key, into `row` of both parts of `destination`.
fn store_pair_row(destination: &mut NopeRopePair<Cpu>, row: usize, values: &[f32]) {
    let (nope, rope) = values.split_at(destination.nope.column_count());
    store_bf16(&mut destination.nope.buffer[row * nope.len()..], nope);
    store_bf16(&mut destination.rope.buffer[row * QK_ROPE_HEAD_DIM..], rope);
}
