//! Rounding merged values to bf16 or NVFP4, to nearest or stochastically.

use common::RngKey;
use half::bf16;
use multiversion::multiversion;
use nvfp4::{BLOCK_SIZE, Packed, Recipe, decode_e4m3};

/// The maximum E2M1 code times the maximum E4M3 block scale.
const MAX_SCALED_VALUE: f32 = 6.0 * 448.0;

/// The global scale of a matrix, and the amax for which the quantizer selects that scale.
#[derive(Clone, Copy)]
pub(super) struct QuantizationGrid {
    amax: f32,
    global_scale: f32,
    recipe: Recipe,
}

impl QuantizationGrid {
    pub fn from_amax(amax: f32, recipe: Recipe) -> Self {
        let empty = nvfp4::quantize_with_amax::<f32>(&[], amax, recipe).expect("an empty input has no partial block");
        Self { amax, global_scale: empty.global_scale, recipe }
    }

    pub fn from_global_scale(global_scale: f32, recipe: Recipe) -> Self {
        Self { amax: global_scale / Self::from_amax(1.0, recipe).global_scale, global_scale, recipe }
    }

    /// Returns how often the global scale must double to cover magnitudes that have grown by up to `max_increase`.
    ///
    /// Any multiplier other than a power of two would move every representable value, and so add the error of a second
    /// quantization.
    pub fn count_scale_doublings(self, max_increase: f32) -> i32 {
        // Rounding a block scale already clips by up to 1/32.
        let max_value = f64::from(MAX_SCALED_VALUE * (1.0 + 1.0 / 32.0)) * f64::from(self.global_scale);
        ((f64::from(self.amax) + f64::from(max_increase)) / max_value).log2().ceil().max(0.0) as i32
    }

    pub fn double_scale(self, doubling_count: i32) -> Self {
        let global_scale = (f64::from(self.global_scale) * 2f64.powi(doubling_count)) as f32;
        if doubling_count == 0 { self } else { Self::from_global_scale(global_scale, self.recipe) }
    }

    /// Quantizes `values`. The recipe selects the block scales; with `rng_key`, the codes are rounded stochastically.
    pub fn quantize_values(self, values: &[f32], rng_key: Option<RngKey>) -> Packed {
        let packed = nvfp4::quantize_with_amax(values, self.amax, self.recipe).expect("rows are whole blocks");
        let mut packed = Packed { global_scale: self.global_scale, ..packed };
        if let Some(rng_key) = rng_key {
            round_codes_stochastically(&mut packed, values, rng_key);
        }
        packed
    }
}

/// Returns a uniform value in `[0, 1)`.
#[inline(always)]
fn sample_unit_interval(rng_key: RngKey, index: usize) -> f32 {
    (rng_key.fold_in(index as u64).sample_symmetric() + 1.0) / 2.0
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
fn round_codes_stochastically(packed: &mut Packed, values: &[f32], rng_key: RngKey) {
    let code_blocks = packed.codes.as_chunks_mut::<{ BLOCK_SIZE / 2 }>().0.iter_mut();
    let blocks = code_blocks.zip(values.as_chunks::<BLOCK_SIZE>().0).zip(&packed.scales);
    for (block_index, ((code_bytes, block), &scale_byte)) in blocks.enumerate() {
        let scale = decode_e4m3(scale_byte) * packed.global_scale;
        let mut codes = [0u8; BLOCK_SIZE];
        for index in 0..BLOCK_SIZE {
            // E2M1 values are 0.5 apart up to 2, then 1 apart up to 4, and then 2 apart.
            let magnitude = block[index].abs() / scale;
            let fractional_code = (2.0 * magnitude).min(magnitude + 2.0).min(magnitude / 2.0 + 4.0);
            let noise = sample_unit_interval(rng_key, block_index * BLOCK_SIZE + index);
            let code = (fractional_code + noise).min(7.0).floor();
            // Adding 2^23 leaves a small integer in the low mantissa bits.
            codes[index] = (code + 8_388_608.0).to_bits() as u8 | u8::from(block[index] < 0.0) << 3;
        }
        *code_bytes = std::array::from_fn(|byte_index| codes[2 * byte_index] | codes[2 * byte_index + 1] << 4);
    }
}

/// Rounds finite `values` in place to bf16 precision, and returns them as bf16. Rounding is stochastic with `rng_key`,
/// and otherwise to nearest. The conversion of the `half` crate is not used, because it does not vectorize.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
pub(super) fn round_to_bf16(values: &mut [f32], rng_key: Option<RngKey>) -> Vec<bf16> {
    let mut output = vec![bf16::ZERO; values.len()];
    for (index, (value, rounded)) in values.iter_mut().zip(&mut output).enumerate() {
        let bits = value.to_bits();
        let rounding_bias =
            rng_key.map_or(0x7FFF + (bits >> 16 & 1), |key| (key.fold_in(index as u64).random_bits() >> 48) as u32);
        let high_bits = bits.saturating_add(rounding_bias) >> 16;
        *value = f32::from_bits(high_bits << 16);
        *rounded = bf16::from_bits(high_bits as u16);
    }
    output
}
