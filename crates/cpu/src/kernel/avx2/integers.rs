//! The AVX2 GEMM kernel for NVFP4 weights, in 16-bit integer arithmetic, which has twice the throughput of `f32`.
//!
//! Twice an E2M1 value is an integer. Each block of 16 input values is converted to integers with a shared power-of-two
//! scale: values of at least 1/128 of the block's maximum exactly, and the others to 2^-15 of that maximum. The dot
//! product of a block is exact, and blocks are accumulated in ascending order.

use std::arch::x86_64::*;
use std::array::{from_mut, from_ref};
use std::hint::black_box;

use bytemuck::{Zeroable, cast};

use super::vectors::{Avx2, convert_even_to_f32, convert_odd_to_f32, pin_register};
use crate::kernel::generic::Panel;
use crate::kernel::operands::{
    Accumulators, BLOCK_STEPS, InputRows, IntegerBlock, NextPanels, Nvfp4Panel, prefetch_line,
};

/// The number of registers that span the columns of a panel pair.
const REGISTER_COUNT: usize = 4;
/// The ratio of a decoded integer to its E2M1 value: the table doubles the value, and it is stored in the high byte.
const CODE_SCALE: f32 = 512.0;

const TWICE_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The decoded weights of one block of eight columns.
#[derive(Clone, Copy, Zeroable)]
struct Weights {
    steps: [__m256i; BLOCK_STEPS],
    scales: __m256,
}

/// Converts the first `block_count` blocks of `rows`. The result is ordered by block and then by row.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn convert_rows(rows: InputRows, block_count: usize) -> Vec<IntegerBlock> {
    let mut converted = vec![IntegerBlock::zeroed(); block_count * rows.len()];
    for (index, row) in rows.iter().enumerate() {
        for (block, &pairs) in row.as_chunks().0[..block_count].iter().enumerate() {
            converted[block * rows.len() + index] = convert_block(pairs);
        }
    }
    converted
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn convert_block(pairs: [u32; BLOCK_STEPS]) -> IntegerBlock {
    /// The largest value is scaled to at least 2^14; with eight significant bits it stays below 2^15.
    const TOP_BIT: u32 = 14;
    /// This bound keeps the scale and its inverse normal. It reduces the precision only of values below 1e-31.
    const MIN_EXPONENT: u32 = 24;
    let values: __m256i = cast(pairs);
    // AVX2 has a horizontal minimum but no horizontal maximum, so the magnitudes are complemented.
    let [low, high] = cast(_mm256_andnot_si256(values, _mm256_set1_epi16(0x7FFF)));
    let amax_bits = !_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu16(low, high))) as u32 & 0x7FFF;
    let exponent = (amax_bits >> 7).max(MIN_EXPONENT);
    let inverse_scale = _mm256_set1_ps(f32::from_bits((254 + TOP_BIT - exponent) << 23));
    let [even, odd] = [
        _mm256_mul_ps(convert_even_to_f32(values), inverse_scale),
        _mm256_mul_ps(convert_odd_to_f32(values), inverse_scale),
    ];
    let [even, odd] = [_mm256_cvtps_epi32(even), _mm256_cvtps_epi32(odd)];
    // The shuffle reorders 0 2 4 6 1 3 5 7 into the pairs that `decode_block` produces: 0 4, 2 6, 1 5, 3 7.
    let shuffle: [u8; 16] = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15];
    let scale = f32::from_bits((exponent - TOP_BIT) << 23) / CODE_SCALE;
    IntegerBlock {
        pairs: cast(_mm256_shuffle_epi8(_mm256_packs_epi32(even, odd), _mm256_broadcastsi128_si256(cast(shuffle)))),
        scale: if exponent == 0xFF { f32::NAN } else { scale },
    }
}

/// Adds `rows @ panels` to `accumulators`.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply_panels(
    accumulators: &mut [Accumulators],
    rows: &[IntegerBlock],
    panels: [Nvfp4Panel; 2],
    next_panels: NextPanels,
) {
    assert_eq!(rows.len(), accumulators.len() * panels[0].codes.len());
    let mut decoded = [Weights::zeroed(); REGISTER_COUNT];
    // Without the barrier, the compiler decodes into a temporary and then copies it.
    let decoded = black_box(&mut decoded);
    for (block, rows) in rows.chunks(accumulators.len()).enumerate() {
        next_panels
            .iter()
            .flat_map(|lines| lines.as_chunks::<2>().0.get(block))
            .flatten()
            .for_each(|line| prefetch_line(line, 0));
        if let ([accumulators], [row]) = (&mut *accumulators, rows) {
            // A single row uses the weights once, so they stay in registers.
            decode_block(panels, block, |register, weights| {
                accumulate_block(from_mut(accumulators), from_ref(row), register, &[weights])
            });
            continue;
        }
        decode_block(panels, block, |register, weights| decoded[register] = weights);
        let (accumulators, last_accumulators) = accumulators.as_chunks_mut::<2>();
        let (rows, last_row) = rows.as_chunks::<2>();
        for (accumulators, rows) in accumulators.iter_mut().zip(rows) {
            // Without the barrier, the compiler keeps weights in the registers that the accumulators need.
            accumulate_block(accumulators, rows, 0, black_box(&*decoded));
        }
        if let (Some(accumulators), Some(row)) = (last_accumulators.first_chunk_mut::<1>(), last_row.first_chunk()) {
            accumulate_block(accumulators, row, 0, black_box(&*decoded));
        }
    }
}

/// Decodes block `block` of `panels`, and calls `on_weights` with the index and the weights of each register.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn decode_block(panels: [Nvfp4Panel; 2], block: usize, mut on_weights: impl FnMut(usize, Weights)) {
    let table = _mm256_broadcastsi128_si256(cast(TWICE_E2M1));
    for (index, panel) in panels.into_iter().enumerate() {
        let (codes, scales) = Panel::<Avx2>::load_block(panel, block);
        for (half, scales) in scales.into_iter().enumerate() {
            let mut steps = [_mm256_setzero_si256(); BLOCK_STEPS];
            for (steps, &codes) in steps.as_chunks_mut::<4>().0.iter_mut().zip(codes) {
                let codes = cast::<_, [__m256i; 2]>(codes)[half];
                for (nibble, codes) in [codes, _mm256_srli_epi16::<4>(codes)].into_iter().enumerate() {
                    let bytes = _mm256_shuffle_epi8(table, _mm256_and_si256(codes, _mm256_set1_epi8(15)));
                    steps[2 * nibble] = _mm256_slli_epi16::<8>(bytes);
                    steps[2 * nibble + 1] = _mm256_and_si256(bytes, _mm256_set1_epi16(!0xFF));
                }
            }
            on_weights(2 * index + half, Weights { steps, scales });
        }
    }
}

/// Accumulates one block into the registers from `first_register` on. The integer dot products cannot overflow:
/// 16 x 2^15 x 6 x `CODE_SCALE` is below 2^31.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn accumulate_block<const ROWS: usize, const WIDTH: usize>(
    accumulators: &mut [Accumulators; ROWS],
    rows: &[IntegerBlock; ROWS],
    first_register: usize,
    weights: &[Weights; WIDTH],
) {
    let mut block_dots = [[_mm256_setzero_si256(); WIDTH]; ROWS];
    for step in 0..BLOCK_STEPS {
        for (block_dots, row) in block_dots.iter_mut().zip(rows) {
            let pair = _mm256_set1_epi32(row.pairs[step] as i32);
            for (block_dots, weights) in block_dots.iter_mut().zip(weights) {
                let pair_dots = _mm256_madd_epi16(weights.steps[step], pair);
                *block_dots =
                    if step == 0 { pair_dots } else { pin_register(_mm256_add_epi32(*block_dots, pair_dots)) };
            }
        }
    }
    for ((accumulators, block_dots), row) in accumulators.iter_mut().zip(block_dots).zip(rows) {
        let accumulators: &mut [[f32; 8]; REGISTER_COUNT] = bytemuck::cast_mut(accumulators);
        for ((accumulator, block_dots), weights) in
            accumulators[first_register..].iter_mut().zip(block_dots).zip(weights)
        {
            let scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(block_dots), weights.scales);
            *accumulator = cast(_mm256_fmadd_ps(scaled, _mm256_set1_ps(row.scale), cast(*accumulator)));
        }
    }
}
