//! The rows that belong to each group of a grouped GEMM.

use half::bf16;
use ops::Routing;

use crate::device::Cpu;
use crate::tensor::{Tensor, get_row};

/// Returns the output rows of the group `group_index`. Without `routing`, those are all `size_m` rows.
pub fn get_group_rows(routing: Option<&Routing<Cpu>>, group_index: usize, size_m: usize) -> Vec<usize> {
    let Some(Routing { sorted_token_ids, expert_offsets, .. }) = routing else { return (0..size_m).collect() };
    let range = expert_offsets.buffer[group_index] as usize..expert_offsets.buffer[group_index + 1] as usize;
    sorted_token_ids.buffer[range].iter().map(|&row| row as usize).collect()
}

/// Iterates over the rows of `operand` that correspond to `output_rows`, of `size_m` output rows in total.
pub fn iter_operand_rows<'a>(
    operand: &'a Tensor<bf16>,
    output_rows: &[usize],
    size_m: usize,
) -> impl Iterator<Item = &'a [bf16]> {
    let outputs_per_row = size_m / operand.row_count();
    output_rows.iter().map(move |output_row| get_row(operand, output_row / outputs_per_row))
}
