//! The storage of a matrix, and access to its panels.

use std::ops::Range;

use bytemuck::Zeroable;
use nvfp4::BLOCK_SIZE;
use ops::MatrixShape;

use crate::device::Cpu;
use crate::kernel::{Kernels, LANES, Nvfp4Panel, PairVector};
use crate::math::vectorized;
use crate::panels::Panels;

pub type Matrix = ops::Matrix<Cpu>;

/// The panels of all groups, in order.
pub enum MatrixData {
    Bf16(Vec<PairVector>),
    Nvfp4 { codes: Vec<[PairVector; 2]>, scales: Vec<[u8; LANES]>, global_scales: Vec<f32> },
}

/// Sixteen rows of a matrix.
pub enum Panel<'a> {
    Bf16(&'a [PairVector]),
    Nvfp4(Nvfp4Panel<'a>),
}

/// One group of a matrix: the weights of one expert.
#[derive(Clone, Copy)]
pub struct MatrixGroup<'a> {
    pub matrix: &'a Matrix,
    pub index: usize,
}

impl<'a> MatrixGroup<'a> {
    pub fn get_panel(self, panel_index: usize) -> Panel<'a> {
        self.get_panel_columns(panel_index, 0..self.matrix.shape.column_count)
    }

    /// Returns the cache lines of a panel's values or codes, or none if `panel_index` is beyond the last panel.
    pub fn get_cache_lines(self, panel_index: usize) -> &'a [PairVector] {
        match (panel_index * LANES < self.matrix.shape.row_count).then(|| self.get_panel(panel_index)) {
            Some(Panel::Bf16(steps)) => steps,
            Some(Panel::Nvfp4(panel)) => panel.codes.as_flattened(),
            None => &[],
        }
    }

    fn get_panel_columns(self, panel_index: usize, columns: Range<usize>) -> Panel<'a> {
        let MatrixShape { row_count, column_count, .. } = self.matrix.shape;
        let offset = (self.index * row_count / LANES + panel_index) * column_count;
        let get_range = |entry_width| (offset + columns.start) / entry_width..(offset + columns.end) / entry_width;
        match &self.matrix.data {
            MatrixData::Bf16(vectors) => Panel::Bf16(&vectors[get_range(2)]),
            MatrixData::Nvfp4 { codes, scales, .. } => Panel::Nvfp4(Nvfp4Panel {
                codes: &codes[get_range(BLOCK_SIZE)],
                scales: &scales[get_range(BLOCK_SIZE)],
            }),
        }
    }

    /// Returns the global scale of the part that contains `row`.
    pub fn get_global_scale(self, row: usize) -> f32 {
        let MatrixShape { row_count, part_count, .. } = self.matrix.shape;
        match &self.matrix.data {
            MatrixData::Bf16(_) => 1.0,
            MatrixData::Nvfp4 { global_scales, .. } => {
                global_scales[self.index * part_count + row * part_count / row_count]
            }
        }
    }
}

vectorized!(
    /// Packs `rows` and up to 32 `columns` of `group` into `destination` as the one panel pair of a backward GEMM,
    /// whose K runs over the rows.
    pub fn pack_backward_panels(
        group: MatrixGroup,
        kernels: &Kernels,
        destination: &mut Panels,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        destination.resize_storage(1, rows.len() / 2);
        let mut tile = [PairVector::zeroed(); LANES];
        for (tile_index, first_row) in rows.step_by(LANES).enumerate() {
            let (values, padding) = tile.split_at_mut(columns.len() / 2);
            padding.fill(PairVector::zeroed());
            match group.get_panel_columns(first_row / LANES, columns.clone()) {
                Panel::Bf16(steps) => values.copy_from_slice(steps),
                Panel::Nvfp4(panel) => kernels.decode_panel(values, panel),
            }
            kernels.transpose_tile(&mut tile);
            for (step, [even, odd]) in tile.as_chunks().0.iter().enumerate() {
                destination.set_step(0, tile_index * LANES / 2 + step, kernels.interleave_rows(&even.0, &odd.0));
            }
        }
    }
);
