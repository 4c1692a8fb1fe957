//! Allocation of matrices, and conversion between row-major values and panels.

use std::ops::Range;

use bytemuck::Zeroable;
use common::RngKey;
use half::bf16;
use nvfp4::{BLOCK_SIZE, Packed, Recipe};
use ops::{HostMatrix, MatrixOps, MatrixShape, NVFP4_DEVIATION, RANDOM_SCALE, Result, WeightFormat};
use rayon::prelude::*;

use super::layout::{Matrix, MatrixData};
use crate::device::Cpu;
use crate::error::CpuError;
use crate::kernel::{LANES, PairVector};
use crate::math::{convert_to_bf16, store_bf16};
use crate::panels::{as_pairs, pack_panel};
use crate::tensor::{Tensor, allocate_vec};

/// Returns `rows` in row-major order, from panels of `step_count` entries each.
fn unpack_rows<P, T>(
    panels: &[P],
    rows: Range<usize>,
    step_count: usize,
    get_lane: impl Fn(&P, usize) -> T + Copy,
) -> Vec<T> {
    let get_panel = |row: usize| &panels[row / LANES * step_count..][..step_count];
    rows.flat_map(|row| get_panel(row).iter().map(move |step| get_lane(step, row % LANES))).collect()
}

/// Sets the `u32` element `i` of `vectors` to `sample_element(key.fold_in(i))`.
fn fill_random(vectors: &mut [PairVector], key: RngKey, sample_element: impl Fn(RngKey) -> u32 + Sync) {
    let elements = bytemuck::cast_slice_mut::<_, u32>(vectors).par_iter_mut().enumerate();
    elements.for_each(|(index, element)| *element = sample_element(key.fold_in(index as u64)));
}

impl MatrixOps for Cpu {
    type MatrixData = MatrixData;

    fn allocate_matrix(&self, shape: MatrixShape, format: WeightFormat) -> Result<Matrix> {
        assert!(shape.row_count.is_multiple_of(LANES));
        assert!(shape.column_count.is_multiple_of(BLOCK_SIZE));
        let block_count = shape.group_count * shape.row_count / LANES * shape.column_count / BLOCK_SIZE;
        let data = match format {
            WeightFormat::Bf16 => MatrixData::Bf16(allocate_vec(block_count * BLOCK_SIZE / 2)?),
            WeightFormat::Nvfp4 => MatrixData::Nvfp4 {
                codes: allocate_vec(block_count)?,
                scales: allocate_vec(block_count)?,
                global_scales: vec![1.0; shape.group_count * shape.part_count],
            },
        };
        Ok(Matrix { shape, format, data })
    }

    fn write_matrix_group(&self, matrix: &mut Matrix, group_index: usize, values: &HostMatrix) -> Result<()> {
        let MatrixShape { row_count, column_count, part_count, .. } = matrix.shape;
        let kernels = &self.kernels;
        match (&mut matrix.data, values) {
            (MatrixData::Bf16(vectors), HostMatrix::Bf16(values)) => {
                assert_eq!(values.len(), row_count * column_count);
                let step_count = column_count / 2;
                let panels = vectors[group_index * row_count / LANES * step_count..].par_chunks_mut(step_count);
                panels.zip(values.par_chunks(LANES * column_count)).for_each(|(panel, values)| {
                    pack_panel(kernels, panel, &values.chunks(column_count).map(as_pairs).collect::<Vec<_>>());
                });
            }
            (MatrixData::Nvfp4 { codes, scales, global_scales }, HostMatrix::Nvfp4(parts)) => {
                assert_eq!(parts.len(), part_count);
                let blocks_per_row = column_count / BLOCK_SIZE;
                let rows_per_part = row_count / part_count;
                for (part_index, part) in (group_index * part_count..).zip(parts) {
                    assert_eq!(part.scales.len(), rows_per_part * blocks_per_row);
                    global_scales[part_index] = part.global_scale;
                    let part_codes: Vec<u32> = bytemuck::pod_collect_to_vec(&part.codes);
                    for (panel_index, panel_codes) in part_codes.chunks(LANES * 2 * blocks_per_row).enumerate() {
                        let offset = (part_index * rows_per_part / LANES + panel_index) * blocks_per_row;
                        let rows: Vec<&[u32]> = panel_codes.chunks(2 * blocks_per_row).collect();
                        pack_panel(kernels, codes[offset..][..blocks_per_row].as_flattened_mut(), &rows);
                        for (block, scales) in scales[offset..][..blocks_per_row].iter_mut().enumerate() {
                            let get_scale = |lane| part.scales[(panel_index * LANES + lane) * blocks_per_row + block];
                            *scales = std::array::from_fn(get_scale);
                        }
                    }
                }
            }
            _ => panic!("the format of the values differs from that of the matrix"),
        }
        Ok(())
    }

    fn read_matrix_group(&self, matrix: &Matrix, group_index: usize) -> Result<HostMatrix> {
        let MatrixShape { row_count, column_count, part_count, .. } = matrix.shape;
        let get_lane = |step: &PairVector, lane: usize| step.0[lane];
        Ok(match &matrix.data {
            MatrixData::Bf16(vectors) => {
                let rows = group_index * row_count..(group_index + 1) * row_count;
                HostMatrix::Bf16(bytemuck::pod_collect_to_vec(&unpack_rows(vectors, rows, column_count / 2, get_lane)))
            }
            MatrixData::Nvfp4 { codes, scales, global_scales } => {
                let blocks_per_row = column_count / BLOCK_SIZE;
                let read_part = |part_index: usize| {
                    let rows = part_index * row_count / part_count..(part_index + 1) * row_count / part_count;
                    let codes = unpack_rows(codes.as_flattened(), rows.clone(), 2 * blocks_per_row, get_lane);
                    Packed {
                        codes: bytemuck::pod_collect_to_vec(&codes),
                        scales: unpack_rows(scales, rows, blocks_per_row, |step, lane| step[lane]),
                        global_scale: global_scales[part_index],
                    }
                };
                HostMatrix::Nvfp4((group_index * part_count..(group_index + 1) * part_count).map(read_part).collect())
            }
        })
    }

    fn copy_master_to_matrix(&self, matrix: &mut Matrix, master_weights: &Tensor<f32>) -> Result<()> {
        const MIN_ELEMENTS_PER_TASK: usize = 1 << 16;
        let MatrixShape { group_count, row_count, column_count, .. } = matrix.shape;
        let MatrixData::Bf16(vectors) = &mut matrix.data else { panic!("the matrix must be in bf16") };
        let step_count = column_count / 2;
        let master_width = master_weights.column_count();
        let master_groups = master_weights.buffer.par_chunks(master_weights.element_count() / group_count);
        vectors.par_chunks_mut(row_count / LANES * step_count).zip(master_groups).for_each(|(panels, master_group)| {
            // The panels beyond the master weights consist of padding.
            let (panels, padding) = panels.split_at_mut(master_group.len().div_ceil(LANES * master_width) * step_count);
            padding.fill(PairVector::zeroed());
            let panels = panels.par_chunks_mut(step_count).zip(master_group.par_chunks(LANES * master_width));
            panels.with_min_len(MIN_ELEMENTS_PER_TASK.div_ceil(LANES * column_count)).for_each_init(
                || vec![bf16::ZERO; LANES * column_count],
                |rounded, (panel, master_rows)| {
                    let rows = rounded.chunks_mut(column_count).zip(master_rows.chunks(master_width));
                    let rows = rows.map(|(rounded_row, master_row)| {
                        store_bf16(rounded_row, master_row);
                        as_pairs(rounded_row)
                    });
                    pack_panel(&self.kernels, panel, &rows.collect::<Vec<_>>());
                },
            );
        });
        Ok(())
    }

    fn quantize_master_to_matrix(
        &self,
        matrix: &mut Matrix,
        master_weights: &Tensor<f32>,
        recipe: Recipe,
    ) -> Result<()> {
        let MatrixShape { group_count, row_count, column_count, part_count } = matrix.shape;
        assert_eq!(master_weights.row_count(), group_count * row_count);
        assert_eq!(master_weights.column_count(), column_count);
        let quantize_group = |group: &[f32]| {
            let amax = nvfp4::compute_amax(group)?;
            group.chunks(group.len() / part_count).map(|part| nvfp4::quantize_with_amax(part, amax, recipe)).collect()
        };
        let groups: Result<Vec<Vec<Packed>>, nvfp4::Error> =
            master_weights.buffer.par_chunks(row_count * column_count).map(quantize_group).collect();
        for (group_index, parts) in groups.map_err(CpuError::Quantization)?.into_iter().enumerate() {
            self.write_matrix_group(matrix, group_index, &HostMatrix::Nvfp4(parts))?;
        }
        Ok(())
    }

    fn randomize_matrix(&self, matrix: &mut Matrix, key: RngKey, standard_deviation: f32) -> Result<()> {
        match &mut matrix.data {
            MatrixData::Bf16(vectors) => fill_random(vectors, key, |key| {
                let sample_weight = |half| key.fold_in(half).sample_symmetric() * standard_deviation * 3f32.sqrt();
                bytemuck::cast([0, 1].map(|half| convert_to_bf16(sample_weight(half))))
            }),
            MatrixData::Nvfp4 { codes, scales, global_scales } => {
                fill_random(codes.as_flattened_mut(), key, |key| key.random_bits() as u32);
                for (index, scale) in scales.as_flattened_mut().iter_mut().enumerate() {
                    *scale = RANDOM_SCALE | (key.fold_in(index as u64).random_bits() >> 61) as u8;
                }
                global_scales.fill(standard_deviation / NVFP4_DEVIATION);
            }
        }
        Ok(())
    }
}
