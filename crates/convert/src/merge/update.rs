//! The LoRA update of one matrix, computed in chunks of rows.

use std::ops::Range;

use checkpoint::peft::{LinearSpec, LoraWeights, ModuleLoraWeights};
use half::bf16;
use multiversion::multiversion;

/// The update `B * A`, with the LoRA scale folded into B.
pub(super) struct LoraUpdate {
    lora_a: Vec<f32>,
    lora_b: Vec<f32>,
    rank: usize,
}

impl LoraUpdate {
    /// Returns `None` if the update is zero, as for an expert to which no token was routed.
    pub fn new(weights: &LoraWeights, spec: &LinearSpec, group_index: usize, module_index: usize) -> Option<Self> {
        let rank_config = weights.get_module_rank_config(module_index);
        let ModuleLoraWeights { mut lora_a, mut lora_b } =
            weights.extract_module_weights(spec, group_index, module_index);
        // The trained policy reads its LoRA weights in bf16.
        lora_a.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        lora_b.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32() * rank_config.scale() as f32);
        let is_zero = |matrix: &[f32]| matrix.iter().all(|&value| value == 0.0);
        (!is_zero(&lora_a) && !is_zero(&lora_b)).then_some(Self { lora_a, lora_b, rank: rank_config.rank })
    }

    /// Returns an upper bound of the absolute values of the update.
    pub fn compute_amax_bound(&self) -> f32 {
        let compute_amax = |row: &[f32]| row.iter().fold(0f32, |amax, value| amax.max(value.abs()));
        let a_row_maxima: Vec<_> = self.lora_a.chunks(self.column_count()).map(compute_amax).collect();
        let compute_row_bound =
            |b_row: &[f32]| b_row.iter().zip(&a_row_maxima).map(|(b_value, a_max)| b_value.abs() * a_max).sum::<f32>();
        self.lora_b.chunks(self.rank).map(compute_row_bound).fold(0.0, f32::max)
    }

    /// Computes `elements` of the flattened update, which must be whole rows.
    pub fn compute_rows(&self, elements: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; elements.len()];
        let first_row = elements.start / self.column_count();
        multiply_matrices(&mut values, &self.lora_b[first_row * self.rank..], &self.lora_a, self.rank);
        values
    }

    fn column_count(&self) -> usize {
        self.lora_a.len() / self.rank
    }
}

/// Computes `output = lora_b * lora_a`. Every instruction set accumulates in rank order, so all give the same bits.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn multiply_matrices(output: &mut [f32], lora_b: &[f32], lora_a: &[f32], rank: usize) {
    /// The number of columns whose accumulators stay in registers.
    const TILE_WIDTH: usize = 64;
    let column_count = lora_a.len() / rank;
    // The outer loop is over column tiles, so that the tile of A stays in the L1 cache.
    for first_column in (0..column_count).step_by(TILE_WIDTH) {
        let width = TILE_WIDTH.min(column_count - first_column);
        let mut a_tile = vec![[0.0; TILE_WIDTH]; rank];
        for (tile_row, a_row) in a_tile.iter_mut().zip(lora_a.chunks(column_count)) {
            tile_row[..width].copy_from_slice(&a_row[first_column..][..width]);
        }
        for (output_row, b_row) in output.chunks_mut(column_count).zip(lora_b.chunks(rank)) {
            let mut accumulators = [0.0; TILE_WIDTH];
            for (tile_row, b_value) in a_tile.iter().zip(b_row) {
                for column in 0..TILE_WIDTH {
                    accumulators[column] += b_value * tile_row[column];
                }
            }
            output_row[first_column..][..width].copy_from_slice(&accumulators[..width]);
        }
    }
}
