//! Grouped-query attention over a prefix tree.
//!
//! The softmax of a row uses the maximum of all its scores, and its reductions run over ascending positions, with exact
//! zeros for masked keys. So the result of a row does not depend on the other rows of its block.

use std::ops::Range;

use half::bf16;
use ops::{AttentionInputs, AttentionOps, AttentionOutput, GqaConfig, Result, Segment};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::kernel::{Kernels, LANES};
use crate::math::{compute_dot, convert_to_bf16, store_bf16};
use crate::panels::{Panels, as_pair_rows, as_pairs, multiply_transposed_left};
use crate::softmax::{backpropagate_softmax, compute_softmax_weights};
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

/// The number of tokens whose scores are in memory together.
const BLOCK_TOKENS: usize = 32;

/// One head of one token.
struct Query {
    token: usize,
    head: usize,
    /// The number of keys to which the query attends.
    key_count: usize,
}

struct QueryResult {
    query: Query,
    output: Vec<f32>,
    logsumexp: f32,
}

/// The packed keys and values of one segment, which a thread reuses between tasks.
#[derive(Default)]
struct KvPanels {
    keys: Panels,
    values: Panels,
}

/// The gradients that belong to one KV head, each with one row per token.
struct HeadGradients {
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

struct Attention<'a> {
    kernels: &'a Kernels,
    inputs: AttentionInputs<'a, Cpu>,
}

/// Returns the size of all [`QueryResult`]s of a batch.
pub fn get_forward_workspace_bytes(token_count: usize, config: GqaConfig) -> usize {
    token_count * config.query_head_count * (size_of::<QueryResult>() + config.head_dim * size_of::<f32>())
}

/// Returns the size of all [`HeadGradients`] of a batch.
pub fn get_backward_workspace_bytes(token_count: usize, config: GqaConfig) -> usize {
    token_count * (config.query_width() + config.kv_width()) * size_of::<f32>()
}

impl AttentionOps for Cpu {
    fn attention_forward(&self, inputs: AttentionInputs<Self>) -> Result<AttentionOutput<Self>> {
        let AttentionInputs { config, queries, metadata: batch, .. } = inputs;
        let attention = Attention { kernels: &self.kernels, inputs };
        let segments = batch.segments.iter();
        let tasks: Vec<_> =
            segments.flat_map(|segment| (0..config.kv_head_count).map(move |kv_head| (segment, kv_head))).collect();
        let results: Vec<_> = tasks
            .into_par_iter()
            .map_init(KvPanels::default, |panels, (segment, kv_head)| {
                attention.forward_segment(segment, kv_head, panels)
            })
            .collect();
        let mut output = allocate_zeros(queries.row_count(), config.query_width())?;
        let mut logsumexp = allocate_zeros(queries.row_count(), config.query_head_count)?;
        for result in results.into_iter().flatten() {
            let index = result.query.token * config.query_head_count + result.query.head;
            store_bf16(&mut output.buffer[attention.get_head_range(index)], &result.output);
            logsumexp.buffer[index] = result.logsumexp;
        }
        Ok(AttentionOutput { output, logsumexp })
    }

    fn attention_backward(
        &self,
        output_gradient: &Tensor<bf16>,
        forward_output: &AttentionOutput<Self>,
        inputs: AttentionInputs<Self>,
    ) -> Result<Tensor<bf16>> {
        let config = inputs.config;
        let token_count = inputs.queries.row_count();
        let attention = Attention { kernels: &self.kernels, inputs };
        let head_gradients: Vec<_> = (0..config.kv_head_count)
            .into_par_iter()
            .map(|kv_head| attention.backward_head(kv_head, output_gradient, forward_output))
            .collect();
        let column_blocks: Vec<_> = (head_gradients.iter().map(|head| &head.queries))
            .chain(head_gradients.iter().map(|head| &head.keys))
            .chain(head_gradients.iter().map(|head| &head.values))
            .collect();
        let mut qkv_gradient = allocate_zeros(token_count, config.query_width() + config.kv_width())?;
        par_rows_mut(&mut qkv_gradient).for_each(|(token, row)| {
            let values = column_blocks.iter().flat_map(|block| {
                let width = block.len() / token_count;
                &block[token * width..][..width]
            });
            row.iter_mut().zip(values).for_each(|(output, &value)| *output = convert_to_bf16(value));
        });
        Ok(qkv_gradient)
    }
}

impl<'a> Attention<'a> {
    fn get_head_range(&self, head: usize) -> Range<usize> {
        head * self.inputs.config.head_dim..(head + 1) * self.inputs.config.head_dim
    }

    fn get_slots(&self, segment: &Segment) -> &'a [u32] {
        &self.inputs.page_table.buffer[segment.table_range()]
    }

    /// Returns one head of each KV cache row of `segment`. The value heads follow the key heads.
    fn get_cached_rows(&self, segment: &Segment, cache_head: usize) -> Vec<&'a [u32]> {
        let get_head = |&slot: &u32| &get_row(self.inputs.kv_cache, slot as usize)[self.get_head_range(cache_head)];
        self.get_slots(segment).iter().map(get_head).map(as_pairs).collect()
    }

    /// Partitions the queries of `segment` that use `kv_head` into blocks of [`BLOCK_TOKENS`] tokens.
    fn partition_queries(&self, segment: &Segment, kv_head: usize) -> Vec<Vec<Query>> {
        let group_size = self.inputs.config.group_size();
        let tokens: Vec<(usize, usize)> = segment.rows.clone().zip(segment.first_position + 1..).collect();
        let iter_queries = |&(token, key_count)| {
            (kv_head * group_size..).take(group_size).map(move |head| Query { token, head, key_count })
        };
        tokens.chunks(BLOCK_TOKENS).map(|block| block.iter().flat_map(iter_queries).collect()).collect()
    }

    fn get_query_head<'t>(&self, tensor: &'t Tensor<bf16>, query: &Query) -> &'t [bf16] {
        &get_row(tensor, query.token)[self.get_head_range(query.head)]
    }

    /// Multiplies the head of `tensor` of each query in `block` by the first `key_count` columns of `panels`.
    fn multiply_block(
        &self,
        tensor: &Tensor<bf16>,
        block: &[Query],
        panels: &Panels,
        key_count: usize,
    ) -> Vec<Vec<f32>> {
        let rows: Vec<_> = block.iter().map(|query| as_pairs(self.get_query_head(tensor, query))).collect();
        panels.run_gemm(self.kernels, &rows, self.inputs.config.head_dim, key_count)
    }

    fn forward_segment(&self, segment: &Segment, kv_head: usize, panels: &mut KvPanels) -> Vec<QueryResult> {
        let AttentionInputs { config, queries, .. } = self.inputs;
        panels.keys.pack_transposed(self.kernels, &self.get_cached_rows(segment, kv_head));
        panels.values.pack_non_transposed(self.kernels, &self.get_cached_rows(segment, config.kv_head_count + kv_head));
        let mut results = Vec::new();
        for block in self.partition_queries(segment, kv_head) {
            let key_count = block[block.len() - 1].key_count;
            let mut scores = self.multiply_block(queries, &block, &panels.keys, key_count);
            let mut weights = vec![vec![bf16::ZERO; key_count.next_multiple_of(LANES)]; block.len()];
            let normalizers: Vec<_> = (block.iter().zip(&mut scores).zip(&mut weights))
                .map(|((query, scores), weights)| {
                    compute_softmax_weights(weights, &mut scores[..query.key_count], config.softmax_scale)
                })
                .collect();
            let outputs = panels.values.run_gemm(self.kernels, &as_pair_rows(&weights), key_count, config.head_dim);
            for ((query, mut output), normalizer) in block.into_iter().zip(outputs).zip(normalizers) {
                output.iter_mut().for_each(|value| *value /= normalizer.denominator);
                results.push(QueryResult { query, output, logsumexp: normalizer.logsumexp });
            }
        }
        results
    }

    fn backward_head(
        &self,
        kv_head: usize,
        output_gradient: &Tensor<bf16>,
        forward_output: &AttentionOutput<Cpu>,
    ) -> HeadGradients {
        let kernels = self.kernels;
        let AttentionInputs { config, queries, metadata: batch, .. } = self.inputs;
        let mut gradients = HeadGradients {
            queries: Vec::with_capacity(queries.element_count() / config.kv_head_count),
            keys: vec![0.0; queries.row_count() * config.head_dim],
            values: vec![0.0; queries.row_count() * config.head_dim],
        };
        let mut transposed = KvPanels::default();
        let mut keys = Panels::default();
        for segment in &batch.segments {
            let key_rows = self.get_cached_rows(segment, kv_head);
            transposed.keys.pack_transposed(kernels, &key_rows);
            transposed.values.pack_transposed(kernels, &self.get_cached_rows(segment, config.kv_head_count + kv_head));
            keys.pack_non_transposed(kernels, &key_rows);
            for block in self.partition_queries(segment, kv_head) {
                let key_count = block[block.len() - 1].key_count;
                let scores = self.multiply_block(queries, &block, &transposed.keys, key_count);
                let probability_gradients = self.multiply_block(output_gradient, &block, &transposed.values, key_count);
                let mut probabilities = vec![vec![bf16::ZERO; key_count.next_multiple_of(LANES)]; block.len()];
                let mut score_gradients = probabilities.clone();
                for (index, query) in block.iter().enumerate() {
                    let output = self.get_query_head(&forward_output.output, query);
                    backpropagate_softmax(
                        &mut probabilities[index],
                        &mut score_gradients[index],
                        &scores[index][..query.key_count],
                        &probability_gradients[index],
                        config.softmax_scale,
                        get_row(&forward_output.logsumexp, query.token)[query.head],
                        compute_dot(self.get_query_head(output_gradient, query), output),
                    );
                }
                let query_gradients =
                    keys.run_gemm(kernels, &as_pair_rows(&score_gradients), key_count, config.head_dim);
                gradients.queries.extend(query_gradients.concat());
                let slots = &self.get_slots(segment)[..key_count];
                self.accumulate_kv_gradient(&mut gradients.keys, slots, &block, queries, &score_gradients);
                self.accumulate_kv_gradient(&mut gradients.values, slots, &block, output_gradient, &probabilities);
            }
        }
        gradients
    }

    /// Adds `coefficients^T @ heads` to the rows `slots` of `gradient`, where `heads` is the head of `tensor` of each
    /// query in `block`.
    fn accumulate_kv_gradient(
        &self,
        gradient: &mut [f32],
        slots: &[u32],
        block: &[Query],
        tensor: &Tensor<bf16>,
        coefficients: &[Vec<bf16>],
    ) {
        let heads: Vec<_> = block.iter().map(|query| self.get_query_head(tensor, query)).collect();
        let transposed = multiply_transposed_left(self.kernels, &heads, &as_pair_rows(coefficients));
        for (position, &slot) in slots.iter().enumerate() {
            let accumulators = &mut gradient[self.get_head_range(slot as usize)];
            accumulators.iter_mut().zip(&transposed).for_each(|(accumulator, row)| *accumulator += row[position]);
        }
    }
}
