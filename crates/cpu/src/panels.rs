//! Packing of row-major bf16 values into the right operand of the GEMM microkernels.

use std::ops::Range;

use bytemuck::Zeroable;
use half::bf16;

use crate::kernel::{Accumulators, Kernels, LANES, NextPanels, PairVector, prefetch_line};
use crate::math::vectorized;

/// The number of output columns of one microkernel call: two panels.
pub const PANEL_PAIR_WIDTH: usize = 2 * LANES;

/// Reinterprets a row of bf16 values as the pairs that the microkernels read.
pub fn as_pairs(row: &[bf16]) -> &[u32] {
    bytemuck::cast_slice(row)
}

pub fn as_pair_rows(rows: &[Vec<bf16>]) -> Vec<&[u32]> {
    rows.iter().map(|row| as_pairs(row)).collect()
}

/// Returns the first 16 elements of `pairs`, padded with zeros.
#[inline(always)]
fn load_padded(pairs: &[u32]) -> [u32; LANES] {
    // If this were inlined, the compiler would also copy full vectors element by element.
    #[cold]
    #[inline(never)]
    fn load_partial(pairs: &[u32]) -> [u32; LANES] {
        std::array::from_fn(|lane| pairs.get(lane).copied().unwrap_or(0))
    }
    if let Some(vector) = pairs.first_chunk() { *vector } else { load_partial(pairs) }
}

/// Prefetches `rows[row_range]`. The rows of a KV cache are too far apart for the hardware prefetcher.
#[inline(always)]
fn prefetch_rows(rows: &[&[u32]], row_range: Range<usize>) {
    for row in rows.iter().take(row_range.end).skip(row_range.start) {
        row.iter().step_by(LANES).chain(row.last()).for_each(|pair| prefetch_line(pair, 0));
    }
}

// Packing uses the vector width of the microkernels, which stall on a vector that was written by narrower stores.
vectorized!(
    /// Fills `panel` with up to 16 `rows`, one per lane.
    pub fn pack_panel(kernels: &Kernels, panel: &mut [PairVector], rows: &[&[u32]]) {
        for (tile_index, steps) in panel.chunks_mut(LANES).enumerate() {
            let mut tile = [PairVector::zeroed(); LANES];
            for (destination, row) in tile.iter_mut().zip(rows) {
                destination.0 = load_padded(&row[(tile_index * LANES).min(row.len())..]);
            }
            kernels.transpose_tile(&mut tile);
            steps.copy_from_slice(&tile[..steps.len()]);
        }
    }

    fn interleave_into_panels(panels: &mut Panels, kernels: &Kernels, rows: &[&[u32]]) {
        let pair_count = rows[0].len().div_ceil(LANES);
        panels.resize_storage(pair_count, rows.len().next_multiple_of(LANES) / 2);
        for step in 0..panels.step_count {
            prefetch_rows(rows, 2 * step + LANES..2 * step + LANES + 2);
            for pair_index in 0..pair_count {
                let [even, odd] = [2 * step, 2 * step + 1]
                    .map(|row| rows.get(row).map_or(&[0; LANES][..], |row| &row[pair_index * LANES..]));
                panels.set_step(pair_index, step, kernels.interleave_rows(&load_padded(even), &load_padded(odd)));
            }
        }
    }
);

/// A packed right operand: pairs of panels with `step_count` vectors each.
#[derive(Default)]
pub struct Panels {
    step_count: usize,
    vectors: Vec<PairVector>,
}

impl Panels {
    /// Makes capacity for `pair_count` panel pairs. The caller must overwrite the contents.
    pub fn resize_storage(&mut self, pair_count: usize, step_count: usize) {
        self.step_count = step_count;
        self.vectors.resize(2 * pair_count * step_count, PairVector::zeroed());
    }

    /// Packs the operand of `left @ rows^T`: each of `rows` is an output column.
    pub fn pack_transposed(&mut self, kernels: &Kernels, rows: &[&[u32]]) {
        self.resize_storage(rows.len().div_ceil(PANEL_PAIR_WIDTH), rows[0].len());
        for (index, panel) in self.vectors.chunks_mut(self.step_count).enumerate() {
            prefetch_rows(rows, (index + 1) * LANES..(index + 2) * LANES);
            pack_panel(kernels, panel, &rows[rows.len().min(index * LANES)..rows.len().min((index + 1) * LANES)]);
        }
    }

    /// Packs the operand of `left @ rows`: each of `rows` is an index of K, which is padded to a multiple of 16.
    pub fn pack_non_transposed(&mut self, kernels: &Kernels, rows: &[&[u32]]) {
        interleave_into_panels(self, kernels, rows);
    }

    #[inline(always)]
    pub fn set_step(&mut self, pair_index: usize, step: usize, [first, second]: [PairVector; 2]) {
        self.vectors[2 * pair_index * self.step_count + step] = first;
        self.vectors[(2 * pair_index + 1) * self.step_count + step] = second;
    }

    pub fn get_panel_pair(&self, pair_index: usize) -> [&[PairVector]; 2] {
        [0, 1].map(|half| &self.vectors[(2 * pair_index + half) * self.step_count..][..self.step_count])
    }

    pub fn get_panel_mut(&mut self, panel_index: usize) -> &mut [PairVector] {
        &mut self.vectors[panel_index * self.step_count..][..self.step_count]
    }

    /// Computes `left @ self[..size_k, ..size_n]`. The output rows are padded to a multiple of [`PANEL_PAIR_WIDTH`].
    pub fn run_gemm(&self, kernels: &Kernels, left: &[&[u32]], size_k: usize, size_n: usize) -> Vec<Vec<f32>> {
        let padded_size_n = size_n.next_multiple_of(PANEL_PAIR_WIDTH);
        let mut output: Vec<Vec<f32>> = left.iter().map(|_| Vec::with_capacity(padded_size_n)).collect();
        let mut accumulators = vec![Accumulators::zeroed(); left.len()];
        for pair_index in 0..size_n.div_ceil(PANEL_PAIR_WIDTH) {
            accumulators.fill(Accumulators::zeroed());
            let panels = self.get_panel_pair(pair_index).map(|panel| &panel[..size_k.next_multiple_of(LANES) / 2]);
            kernels.multiply_panels(&mut accumulators, left, panels, NextPanels::default());
            output.iter_mut().zip(&accumulators).for_each(|(row, values)| row.extend_from_slice(values.as_flattened()));
        }
        output
    }
}

/// Returns `columns` of `rows` as rows, each padded with zeros to a multiple of 16.
pub fn transpose_columns(rows: &[&[bf16]], columns: Range<usize>) -> Vec<bf16> {
    let size_k = rows.len().next_multiple_of(LANES);
    let mut transposed = vec![bf16::ZERO; columns.len() * size_k];
    for (k, row) in rows.iter().enumerate() {
        row[columns.clone()].iter().enumerate().for_each(|(column, &value)| transposed[column * size_k + k] = value);
    }
    transposed
}

/// Computes `left^T @ right`. `left` is transposed element by element, so it should be the operand with fewer columns.
pub fn multiply_transposed_left(kernels: &Kernels, left: &[&[bf16]], right: &[&[u32]]) -> Vec<Vec<f32>> {
    let size_k = left.len().next_multiple_of(LANES);
    let transposed = transpose_columns(left, 0..left[0].len());
    let mut panels = Panels::default();
    panels.pack_non_transposed(kernels, right);
    panels.run_gemm(kernels, &transposed.chunks(size_k).map(as_pairs).collect::<Vec<_>>(), size_k, 2 * right[0].len())
}
