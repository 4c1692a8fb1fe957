//! The AVX2 GEMM kernel for bf16 weights, in `f32` arithmetic.
//!
//! Both operands must be converted to `f32`. The weights are converted in registers. The rows of a tile are converted
//! into memory, because a broadcast from memory does not occupy an arithmetic port.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use bytemuck::{cast, cast_ref};

use super::vectors::{convert_even_to_f32, convert_odd_to_f32, pin_register};
use crate::kernel::generic::{PREFETCH_DISTANCE_BYTES, Prefetcher, get_balanced_tile_rows};
use crate::kernel::operands::{Accumulators, BLOCK_STEPS, InputRows, NextPanels, PairVector, prefetch_line};

/// The accumulators of six rows and one panel occupy 12 of the 16 registers.
const TILE_ROWS: usize = 6;
/// The number of blocks per converted chunk. A chunk fits the L1 cache.
const CHUNK_BLOCKS: usize = 16;

type Block = [PairVector; BLOCK_STEPS];
/// The even and the odd values of one block of each row.
type ConvertedBlock<const ROWS: usize> = [[__m256; 2]; ROWS];

/// Adds `rows @ panels` to `accumulators`.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply_panels(
    accumulators: &mut [Accumulators],
    rows: InputRows,
    panels: [&[PairVector]; 2],
    next_panels: NextPanels,
) {
    assert_eq!(accumulators.len(), rows.len());
    let tile_rows = get_balanced_tile_rows(rows.len(), TILE_ROWS);
    let panels = panels.map(|panel| panel.as_chunks().0);
    let prefetcher = &mut Prefetcher::new(next_panels, rows.len().div_ceil(tile_rows) * 2 * panels[0].len());
    let tile_kernels: [_; TILE_ROWS] = [
        multiply_row_tile::<1>,
        multiply_row_tile::<2>,
        multiply_row_tile::<3>,
        multiply_row_tile::<4>,
        multiply_row_tile::<5>,
        multiply_row_tile::<6>,
    ];
    for (accumulators, rows) in accumulators.chunks_mut(tile_rows).zip(rows.chunks(tile_rows)) {
        tile_kernels[rows.len() - 1](accumulators, rows, panels, prefetcher);
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the arrays in registers")]
fn multiply_row_tile<const ROWS: usize>(
    accumulators: &mut [Accumulators],
    rows: InputRows,
    panels: [&[Block]; 2],
    prefetcher: &mut Prefetcher,
) {
    let accumulators = accumulators.first_chunk_mut::<ROWS>().expect("each row has accumulators");
    // Zeroing the buffer would take longer than a small GEMM.
    let mut buffer = [MaybeUninit::<ConvertedBlock<ROWS>>::uninit(); CHUNK_BLOCKS];
    for first_block in (0..panels[0].len()).step_by(CHUNK_BLOCKS) {
        let buffer = &mut buffer[..CHUNK_BLOCKS.min(panels[0].len() - first_block)];
        let mut row_chunks: [&[[u32; BLOCK_STEPS]]; ROWS] = [&[]; ROWS];
        for row in 0..ROWS {
            row_chunks[row] = &rows[row].as_chunks().0[first_block..][..buffer.len()];
        }
        for (block, destination) in buffer.iter_mut().enumerate() {
            let mut converted = [[_mm256_setzero_ps(); 2]; ROWS];
            for row in 0..ROWS {
                converted[row] = [
                    convert_even_to_f32(cast(row_chunks[row][block])),
                    convert_odd_to_f32(cast(row_chunks[row][block])),
                ];
            }
            destination.write(converted);
        }
        // SAFETY: the loop above initialized every element of `buffer`.
        let inputs = unsafe { buffer.assume_init_ref() };
        accumulate_panel::<ROWS, 0>(accumulators, inputs, &panels[0][first_block..][..inputs.len()], prefetcher);
        accumulate_panel::<ROWS, 1>(accumulators, inputs, &panels[1][first_block..][..inputs.len()], prefetcher);
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the arrays in registers")]
fn accumulate_panel<const ROWS: usize, const PANEL: usize>(
    accumulators: &mut [Accumulators; ROWS],
    inputs: &[ConvertedBlock<ROWS>],
    panel: &[Block],
    prefetcher: &mut Prefetcher,
) {
    let mut registers = [[_mm256_setzero_ps(); 2]; ROWS];
    for row in 0..ROWS {
        registers[row] = cast(accumulators[row][PANEL]);
    }
    // The compiler would turn a constant mask into a blend with a zero register that it recreates at each use.
    let high_halves = pin_register(_mm256_set1_epi32(!0xFFFF));
    for (inputs, block) in inputs.iter().zip(panel) {
        prefetcher.prefetch_next_lines();
        // A macro unrolls the steps, because the compiler does not unroll a loop this large.
        macro_rules! unroll_steps {
            ($($step:literal)*) => {$(
                prefetch_line(&block[$step], PREFETCH_DISTANCE_BYTES);
                // All even values are processed first, which hides the latency of the FMA on each accumulator.
                for parity in 0..2 {
                    let [low, high] = cast(block[$step]);
                    let weights: [__m256; 2] = match parity {
                        0 => [convert_even_to_f32(low), convert_even_to_f32(high)],
                        _ => cast([_mm256_and_si256(low, high_halves), _mm256_and_si256(high, high_halves)]),
                    };
                    for row in 0..ROWS {
                        let value = _mm256_set1_ps(cast_ref::<_, [f32; BLOCK_STEPS]>(&inputs[row][parity])[$step]);
                        for half in 0..2 {
                            registers[row][half] =
                                pin_register(_mm256_fmadd_ps(weights[half], value, registers[row][half]));
                        }
                    }
                }
            )*};
        }
        unroll_steps!(0 1 2 3 4 5 6 7);
    }
    for row in 0..ROWS {
        accumulators[row][PANEL] = cast(registers[row]);
    }
}
