//! The top-k key selection of the DSA indexer. Each thread keeps the scores of only one token in memory.

use half::bf16;
use ops::{Batch, IndexerConfig, IndexerInputs, Result};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::kernel::Kernels;
use crate::math::vectorized;
use crate::panels::{Panels, as_pairs};
use crate::tensor::{Tensor, allocate_zeros, get_row};

const HEAD_DIM: usize = IndexerConfig::HEAD_DIM;

vectorized!(
    fn accumulate_head_scores(scores: &mut [f32], head_scores: &[f32], head_weight: f32) {
        scores.iter_mut().zip(head_scores).for_each(|(score, head_score)| *score += head_weight * head_score.max(0.0));
    }
);

/// Returns the positions of the `top_k` highest `scores` in ascending order.
fn select_topk_positions(scores: &[f32], top_k: usize) -> Vec<usize> {
    let mut positions: Vec<usize> = (0..scores.len()).collect();
    // `total_cmp` distinguishes -0 from 0, but a sum that starts at 0 is never -0.
    positions
        .select_nth_unstable_by(top_k, |&left, &right| scores[right].total_cmp(&scores[left]).then(left.cmp(&right)));
    positions.truncate(top_k);
    positions.sort_unstable();
    positions
}

pub fn select_topk_keys(
    kernels: &Kernels,
    inputs: &IndexerInputs<Cpu>,
    batch: &Batch,
    page_table: &Tensor<u32>,
    kv_cache: &Tensor<bf16>,
) -> Result<Tensor<u32>> {
    let top_k = inputs.config.top_k.min(batch.max_sequence_length().max(1));
    let mut topk_keys = allocate_zeros(batch.tokens.len(), top_k)?;
    let mut remaining = &mut topk_keys.buffer[..];
    let mut take_rows =
        |row_count: usize| remaining.split_off_mut(..row_count * top_k).expect("segments cover the rows");
    let tasks: Vec<_> = batch.segments.iter().map(|segment| (segment, take_rows(segment.rows.len()))).collect();
    tasks.into_par_iter().for_each(|(segment, segment_output)| {
        let slots = &page_table.buffer[segment.table_range()];
        let mut keys = Panels::default();
        if slots.len() > top_k {
            let get_key =
                |&slot: &u32| as_pairs(&get_row(kv_cache, slot as usize)[kv_cache.column_count() - HEAD_DIM..]);
            keys.pack_transposed(kernels, &slots.iter().map(get_key).collect::<Vec<_>>());
        }
        segment_output.par_chunks_mut(top_k).enumerate().for_each(|(offset, output)| {
            let token = segment.rows.start + offset;
            let key_count = segment.first_position + offset + 1;
            if key_count <= top_k {
                return output[..key_count].copy_from_slice(&slots[..key_count]);
            }
            let queries: Vec<_> = get_row(&inputs.queries, token).chunks(HEAD_DIM).map(as_pairs).collect();
            let head_weights = &get_row(inputs.keys_and_weights, token)[HEAD_DIM..];
            let mut scores = vec![0.0; key_count];
            for (head_scores, &weight) in keys.run_gemm(kernels, &queries, HEAD_DIM, key_count).iter().zip(head_weights)
            {
                accumulate_head_scores(&mut scores, head_scores, weight);
            }
            for (slot, position) in output.iter_mut().zip(select_topk_positions(&scores, top_k)) {
                *slot = slots[position];
            }
        });
    });
    Ok(topk_keys)
}
