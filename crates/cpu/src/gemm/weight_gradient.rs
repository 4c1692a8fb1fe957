//! The gradient of the weights of a GEMM.

use bytemuck::Zeroable;
use half::bf16;
use ops::{WIDTH_ALIGNMENT, WeightGradientGemm, WeightGradientShape};
use rayon::prelude::*;

use super::grouping::{get_group_rows, iter_operand_rows};
use crate::device::Cpu;
use crate::kernel::{Accumulators, Kernels, NextPanels};
use crate::math::vectorized;
use crate::panels::{PANEL_PAIR_WIDTH, Panels, as_pairs, transpose_columns};
use crate::tensor::Tensor;

/// The number of routed tokens per partial sum that is added to the gradient. It determines the summation order.
const TOKEN_CHUNK_SIZE: usize = 256;
/// The number of gradient rows per task.
const ROWS_PER_TASK: usize = 24;

pub fn accumulate_weight_gradient(kernels: &Kernels, gradient: &mut Tensor<f32>, gemm: &WeightGradientGemm<Cpu>) {
    let WeightGradientShape { routed_token_count, row_count, column_count, .. } = gemm.get_shape(gradient);
    // The left operand is transposed element by element. If the gradient has few columns, its transpose is computed,
    // so that the left operand is the one with few columns.
    let is_transposed = !gemm.block_starts.is_empty() || column_count < row_count.min(WIDTH_ALIGNMENT);
    let operands = if is_transposed { [gemm.input, gemm.output_gradient] } else { [gemm.output_gradient, gemm.input] };
    let groups = gradient.buffer.par_chunks_mut(row_count * column_count).enumerate();
    groups.for_each_init(Panels::default, |panels, (group_index, gradient)| {
        for chunk in get_group_rows(gemm.routing, group_index, routed_token_count).chunks(TOKEN_CHUNK_SIZE) {
            let [left, right] =
                operands.map(|operand| Vec::from_iter(iter_operand_rows(operand, chunk, routed_token_count)));
            panels.pack_non_transposed(kernels, &Vec::from_iter(right.into_iter().map(as_pairs)));
            if !is_transposed {
                gradient.par_chunks_mut(ROWS_PER_TASK * column_count).enumerate().for_each(|(task_index, output)| {
                    let first_row = task_index * ROWS_PER_TASK;
                    let rows = first_row..first_row + output.len() / column_count;
                    accumulate_gemm(kernels, output, column_count, &transpose_columns(&left, rows), panels);
                });
                continue;
            }
            let mut transposed = vec![0.0; column_count * row_count];
            accumulate_gemm(kernels, &mut transposed, row_count, &transpose_columns(&left, 0..column_count), panels);
            for (row, output) in gradient.chunks_mut(column_count).enumerate() {
                let block_index = gemm.block_starts.partition_point(|start| start.row <= row);
                let first_column = gemm.block_starts[..block_index].last().map_or(0, |start| start.column);
                let end_column = gemm.block_starts.get(block_index).map_or(column_count, |start| start.column);
                (first_column..end_column).for_each(|column| output[column] += transposed[column * row_count + row]);
            }
        }
    });
}

/// Computes `output += left @ right`, where `output` has `size_n` columns.
fn accumulate_gemm(kernels: &Kernels, output: &mut [f32], size_n: usize, left: &[bf16], right: &Panels) {
    let size_m = output.len() / size_n;
    let left = Vec::from_iter(left.chunks(left.len() / size_m).map(as_pairs));
    let mut accumulators = vec![Accumulators::zeroed(); size_m];
    for pair_index in 0..size_n.div_ceil(PANEL_PAIR_WIDTH) {
        kernels.multiply_panels(&mut accumulators, &left, right.get_panel_pair(pair_index), NextPanels::default());
        flush_accumulators(output, size_n, pair_index * PANEL_PAIR_WIDTH, &mut accumulators);
    }
}

vectorized!(
    /// Adds `accumulators` to `output` from `first_column` on, and zeroes them.
    fn flush_accumulators(output: &mut [f32], size_n: usize, first_column: usize, accumulators: &mut [Accumulators]) {
        for (row, accumulators) in output.chunks_mut(size_n).zip(accumulators) {
            let pairs = row[first_column..].iter_mut().zip(accumulators.as_flattened());
            pairs.for_each(|(output, accumulator)| *output += accumulator);
            *accumulators = Accumulators::zeroed();
        }
    }
);
