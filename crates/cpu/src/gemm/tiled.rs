//! The partitioning of a dense or grouped GEMM into parallel tasks and microkernel calls.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::Zeroable;
use ops::Gemm;
use rayon::prelude::*;

use super::epilogue::{Epilogue, scale_columns, scale_rows, store_tile};
use super::grouping::{get_group_rows, iter_operand_rows};
use crate::device::Cpu;
use crate::kernel::{Accumulators, IntegerBlock, Kernels, LANES, NextPanels, Nvfp4Kernels};
use crate::matrix::{MatrixGroup, Panel, pack_backward_panels};
use crate::panels::{PANEL_PAIR_WIDTH, Panels, as_pairs};

/// The number of input rows per task. They stay in the L2 cache while the task iterates over panel pairs.
const ROWS_PER_TASK: usize = 256;
const MIN_PANEL_PAIRS_PER_TASK: usize = 8;
/// The chunk size along K in which a backward GEMM repacks the weights.
const K_CHUNK_SIZE: usize = 2048;

pub fn run_tiled_gemm(kernels: &Kernels, gemm: &Gemm<Cpu>, epilogue: &Epilogue) {
    let size_m = gemm.size_m();
    let size_n = gemm.size_n();
    let group_indices = 0..gemm.weights.shape.group_count;
    let group_rows: Vec<_> = group_indices.map(|index| get_group_rows(gemm.routing, index, size_m)).collect();
    let tasks = group_rows
        .iter()
        .enumerate()
        .flat_map(|(group_index, rows)| rows.chunks(ROWS_PER_TASK).map(move |output_rows| (group_index, output_rows)));
    Vec::from_iter(tasks).into_par_iter().with_max_len(1).for_each(|(group_index, output_rows)| {
        let create_term = |input, matrix| GemmTerm {
            kernels,
            row_scales: Vec::new(),
            integer_rows: OnceLock::new(),
            rows: iter_operand_rows(input, output_rows, size_m).map(as_pairs).collect(),
            weights: MatrixGroup { matrix, index: group_index % matrix.shape.group_count },
        };
        let mut base = create_term(gemm.input, gemm.weights);
        if let Some(scales) = gemm.row_scales {
            let outputs_per_row = size_m / scales.element_count();
            base.row_scales.extend(output_rows.iter().map(|row| scales.buffer[row / outputs_per_row]));
        }
        let lora = gemm.lora.as_ref().map(|lora| create_term(lora.input, lora.weights));
        let create_workspace = || (vec![Accumulators::zeroed(); output_rows.len()], Panels::default());
        let pair_indices =
            (0..size_n.div_ceil(PANEL_PAIR_WIDTH)).into_par_iter().with_min_len(MIN_PANEL_PAIRS_PER_TASK);
        pair_indices.for_each_init(create_workspace, |(accumulators, scratch), pair_index| {
            let column_stride = if matches!(epilogue, Epilogue::Swiglu { .. }) { LANES } else { PANEL_PAIR_WIDTH };
            let first_column = pair_index * column_stride;
            let first_columns = match epilogue {
                Epilogue::Swiglu { .. } => [first_column, size_n / 2 + first_column],
                // If N is 16 or 48, the last pair has a single panel, which is computed twice.
                _ => [first_column, (first_column + LANES).min(size_n - LANES)],
            };
            accumulators.fill(Accumulators::zeroed());
            for term in std::iter::once(&base).chain(&lora) {
                match gemm.transposed {
                    false => term.accumulate_forward(accumulators, first_columns, column_stride, scratch),
                    true => term.accumulate_backward(accumulators, first_column..first_columns[1] + LANES, scratch),
                }
            }
            if let Some(scales) = gemm.column_scales {
                let get_scales =
                    |column: usize| *scales.buffer[column..].first_chunk().expect("each column has a scale");
                scale_columns(accumulators, first_columns.map(get_scales));
            }
            store_tile(epilogue, accumulators, output_rows, first_columns, gemm.routing);
        });
    });
}

/// The input rows of a task and the weights of its group, for the base term or the LoRA term.
///
/// A term applies its scales to the accumulators, including their previous contents, so the base term must be first.
struct GemmTerm<'a> {
    kernels: &'a Kernels,
    rows: Vec<&'a [u32]>,
    integer_rows: OnceLock<Vec<IntegerBlock>>,
    /// The global scale of each row if the rows are quantized; otherwise empty.
    row_scales: Vec<f32>,
    weights: MatrixGroup<'a>,
}

impl GemmTerm<'_> {
    /// Accumulates `rows @ weights^T` for the panels at `first_columns`. `column_stride` locates the next pair.
    fn accumulate_forward(
        &self,
        accumulators: &mut [Accumulators],
        first_columns: [usize; 2],
        column_stride: usize,
        scratch: &mut Panels,
    ) {
        let Self { kernels, rows, integer_rows, row_scales, weights } = self;
        let size_k = weights.matrix.shape.column_count;
        // With one row there is too little arithmetic to overlap with prefetching.
        let next_panels = first_columns
            .map(|column| if rows.len() > 1 { weights.get_cache_lines((column + column_stride) / LANES) } else { &[] });
        match first_columns.map(|column| weights.get_panel(column / LANES)) {
            [Panel::Bf16(first), Panel::Bf16(second)] => {
                return kernels.multiply_panels(accumulators, rows, [first, second], next_panels);
            }
            [Panel::Nvfp4(first), Panel::Nvfp4(second)] => match kernels.nvfp4 {
                Nvfp4Kernels::Integer(integer_kernels) => {
                    let rows = integer_rows.get_or_init(|| integer_kernels.convert_rows(rows, size_k));
                    integer_kernels.multiply_panels(accumulators, rows, [first, second], next_panels);
                }
                Nvfp4Kernels::Decoding(kernel) if rows.len() <= kernel.max_row_count => {
                    kernel.multiply_panels(accumulators, rows, [first, second], next_panels);
                }
                Nvfp4Kernels::Decoding(_) => {
                    scratch.resize_storage(1, size_k / 2);
                    kernels.decode_panel(scratch.get_panel_mut(0), first);
                    kernels.decode_panel(scratch.get_panel_mut(1), second);
                    kernels.multiply_panels(accumulators, rows, scratch.get_panel_pair(0), next_panels);
                }
            },
            _ => unreachable!("all panels of a matrix have the same format"),
        }
        scale_columns(accumulators, first_columns.map(|column| [weights.get_global_scale(column); LANES]));
        scale_rows(accumulators, row_scales);
    }

    /// Accumulates `rows @ weights[.., columns]`.
    fn accumulate_backward(&self, accumulators: &mut [Accumulators], columns: Range<usize>, scratch: &mut Panels) {
        let Self { kernels, rows, weights, .. } = self;
        let shape = weights.matrix.shape;
        let rows_per_part = shape.row_count / shape.part_count;
        for part_end in (1..=shape.part_count).map(|part| part * rows_per_part) {
            for chunk_start in (part_end - rows_per_part..part_end).step_by(K_CHUNK_SIZE) {
                let chunk = chunk_start..part_end.min(chunk_start + K_CHUNK_SIZE);
                pack_backward_panels(*weights, kernels, scratch, chunk, columns.clone());
                let chunk_rows: Vec<&[u32]> = rows.iter().map(|row| &row[chunk_start / 2..]).collect();
                kernels.multiply_panels(accumulators, &chunk_rows, scratch.get_panel_pair(0), NextPanels::default());
            }
            // The accumulators are kept in units of the global scale of the current part.
            let next_global_scale = if part_end < shape.row_count { weights.get_global_scale(part_end) } else { 1.0 };
            let scale = weights.get_global_scale(part_end - 1) / next_global_scale;
            if scale != 1.0 {
                scale_columns(accumulators, [[scale; LANES]; 2]);
            }
        }
    }
}
