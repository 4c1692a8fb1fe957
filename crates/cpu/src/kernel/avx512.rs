//! Vectors of 16 lanes in one AVX-512 register.
#![allow(clippy::undocumented_unsafe_blocks, reason = "`Kernels::new` detects AVX-512 BF16")]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::generic::{DotProduct, Vectors};
use super::operands::{LANES, PairVector};

pub struct Avx512;

impl Vectors for Avx512 {
    type Floats = __m512;
    type Weights = __m512i;

    #[inline(always)]
    fn load_floats(values: [f32; LANES]) -> __m512 {
        unsafe { transmute(values) }
    }

    #[inline(always)]
    fn store_weights(weights: __m512i) -> PairVector {
        unsafe { transmute(weights) }
    }

    #[inline(always)]
    fn decode_codes(codes: &PairVector, byte: u32, scales: __m512) -> __m512i {
        let codes = Self::load_weights(codes);
        let values = Self::load_floats(nvfp4::E2M1_VALUES);
        unsafe {
            // The permutation reads only the low four bits of each lane.
            let even = _mm512_permutexvar_ps(_mm512_srlv_epi32(codes, _mm512_set1_epi32(8 * byte as i32)), values);
            let odd = _mm512_permutexvar_ps(_mm512_srlv_epi32(codes, _mm512_set1_epi32(8 * byte as i32 + 4)), values);
            let [even, odd] =
                transmute::<[__m512; 2], [__m512i; 2]>([_mm512_mul_ps(even, scales), _mm512_mul_ps(odd, scales)]);
            // The scaled values are exact in bf16, so their low halves are zero.
            _mm512_or_si512(_mm512_srli_epi32::<16>(even), odd)
        }
    }

    #[inline(always)]
    fn decode_scales(bytes: &[u8; LANES]) -> __m512 {
        unsafe {
            // E4M3 has the layout of the high bits of an f16, including subnormals; only the exponent bias differs.
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(bytemuck::cast(*bytes)));
            _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(256.0))
        }
    }

    /// Transposes `tile` with four perfect shuffles of its rows.
    #[inline(always)]
    fn transpose_tile(tile: &mut [PairVector; LANES]) {
        let low = Self::load_weights(&PairVector(std::array::from_fn(|lane| (lane / 2 + lane % 2 * LANES) as u32)));
        unsafe {
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mut rows = transmute::<[PairVector; LANES], [__m512i; LANES]>(*tile);
            for _ in 0..4 {
                let source = rows;
                for row in 0..LANES / 2 {
                    rows[2 * row] = _mm512_permutex2var_epi32(source[row], low, source[row + 8]);
                    rows[2 * row + 1] = _mm512_permutex2var_epi32(source[row], high, source[row + 8]);
                }
            }
            *tile = transmute::<[__m512i; LANES], [PairVector; LANES]>(rows);
        }
    }
}

impl DotProduct for Avx512 {
    const TILE_ROWS: usize = 8;
    const TILE_PANELS: usize = 2;

    #[inline(always)]
    fn store_floats(values: __m512) -> [f32; LANES] {
        unsafe { transmute(values) }
    }

    #[inline(always)]
    fn load_weights(pairs: &PairVector) -> __m512i {
        unsafe { transmute(*pairs) }
    }

    #[inline(always)]
    fn accumulate_dot(accumulators: __m512, weights: __m512i, pair: u32) -> __m512 {
        unsafe {
            let [weights, pair] = transmute::<[__m512i; 2], [__m512bh; 2]>([weights, _mm512_set1_epi32(pair as i32)]);
            _mm512_dpbf16_ps(accumulators, weights, pair)
        }
    }
}
