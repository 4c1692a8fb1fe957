//! Vectors of 16 lanes in two AVX2 registers.

use std::arch::x86_64::*;

use bytemuck::{Pod, cast};

use crate::kernel::generic::Vectors;
use crate::kernel::operands::{LANES, PairVector};

pub struct Avx2;

#[inline(always)]
pub fn convert_even_to_f32(pairs: __m256i) -> __m256 {
    unsafe { cast(_mm256_slli_epi32::<16>(pairs)) }
}

#[inline(always)]
pub fn convert_odd_to_f32(pairs: __m256i) -> __m256 {
    unsafe { cast(_mm256_and_si256(pairs, _mm256_set1_epi32(!0xFFFF))) }
}

/// An optimization barrier that keeps `register` in program order. Without it the compiler reassociates the
/// computation, and the accumulators spill.
#[inline]
#[target_feature(enable = "avx2")]
pub fn pin_register<T: Pod>(register: T) -> T {
    let mut register: __m256 = cast(register);
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) register, options(nostack, preserves_flags)) };
    cast(register)
}

/// Decodes the code at bit `shift` of each lane and multiplies it by the lane's scale.
#[inline(always)]
fn decode_nibble(codes: __m256i, shift: u32, scales: __m256) -> __m256 {
    let [magnitudes, _]: [__m256; 2] = cast(nvfp4::E2M1_VALUES);
    unsafe {
        let nibbles = _mm256_srlv_epi32(codes, _mm256_set1_epi32(shift as i32));
        let signs = _mm256_and_ps(cast(_mm256_slli_epi32::<28>(nibbles)), _mm256_set1_ps(-0.0));
        _mm256_mul_ps(_mm256_or_ps(_mm256_permutevar8x32_ps(magnitudes, nibbles), signs), scales)
    }
}

impl Vectors for Avx2 {
    type Floats = [__m256; 2];
    /// The even and the odd weights of each half of the lanes.
    type Weights = [[__m256; 2]; 2];

    #[inline(always)]
    fn load_floats(values: [f32; LANES]) -> Self::Floats {
        cast(values)
    }

    #[inline(always)]
    fn store_weights(weights: Self::Weights) -> PairVector {
        let [low_even, low_odd, high_even, high_odd] = cast(weights);
        unsafe {
            let low = _mm256_or_si256(_mm256_srli_epi32::<16>(low_even), low_odd);
            cast([low, _mm256_or_si256(_mm256_srli_epi32::<16>(high_even), high_odd)])
        }
    }

    #[inline(always)]
    fn decode_codes(codes: &PairVector, byte: u32, scales: Self::Floats) -> Self::Weights {
        let [low, high] = cast(*codes);
        [
            [decode_nibble(low, 8 * byte, scales[0]), decode_nibble(low, 8 * byte + 4, scales[0])],
            [decode_nibble(high, 8 * byte, scales[1]), decode_nibble(high, 8 * byte + 4, scales[1])],
        ]
    }

    #[inline(always)]
    fn decode_scales(bytes: &[u8; LANES]) -> Self::Floats {
        unsafe {
            // E4M3 has the layout of the high bits of an f16, including subnormals; only the exponent bias differs.
            let [low, high] = cast(_mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(cast(*bytes))));
            let bias = _mm256_set1_ps(256.0);
            [_mm256_mul_ps(_mm256_cvtph_ps(low), bias), _mm256_mul_ps(_mm256_cvtph_ps(high), bias)]
        }
    }

    #[inline(always)]
    fn transpose_tile(tile: &mut [PairVector; LANES]) {
        let source: [[[__m128i; 4]; 4]; 4] = cast(*tile);
        let destination: &mut [[[__m256i; 2]; 4]; 4] = bytemuck::cast_mut(tile);
        // The unpack instructions transpose 4 x 4 elements in each half of a register; the load order does the rest.
        for (quarter, destination) in destination.iter_mut().enumerate() {
            for (half, [upper, lower]) in source.as_chunks().0.iter().enumerate() {
                let mut rows = [unsafe { _mm256_setzero_si256() }; 4];
                for (row, (upper, lower)) in rows.iter_mut().zip(upper.iter().zip(lower)) {
                    *row = cast([upper[quarter], lower[quarter]]);
                }
                for _ in 0..2 {
                    let [a, b, c, d] = rows;
                    rows = unsafe {
                        [
                            _mm256_unpacklo_epi32(a, c),
                            _mm256_unpackhi_epi32(a, c),
                            _mm256_unpacklo_epi32(b, d),
                            _mm256_unpackhi_epi32(b, d),
                        ]
                    };
                }
                for (destination, row) in destination.iter_mut().zip(rows) {
                    destination[half] = row;
                }
            }
        }
    }
}
