//! Plain and four-over-six quantization.
//!
//! Every parenthesis here is part of the format: reassociating a multiplication or a sum changes the bytes of rare
//! blocks.

use multiversion::multiversion;

use crate::encoding::{clamp_max, round_e2m1, round_e4m3};
use crate::error::Error;
use crate::packed::{BLOCK_SIZE, Packed};
use crate::recipe::{ErrorMetric, FourOverSix, Recipe};

/// The number of blocks that are quantized together. Each SIMD lane processes one block, so the ordered error sum of a
/// block needs no shuffles.
const LANE_COUNT: usize = 16;
type Lanes<T> = [T; LANE_COUNT];
/// The number of values in [`LANE_COUNT`] blocks. A transposed tile has [`BLOCK_SIZE`] columns, each with one value of
/// every block.
const TILE_SIZE: usize = LANE_COUNT * BLOCK_SIZE;

/// Returns the maximum absolute value.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn compute_amax<T: Copy + Into<f32>>(values: &[T]) -> Result<f32, Error> {
    // As integers, magnitudes keep their order and NaN is greater than infinity.
    let amax = f32::from_bits(values.iter().fold(0, |max_bits, &value| max_bits.max(value.into().abs().to_bits())));
    if amax.is_finite() { Ok(amax) } else { Err(Error::NonFinite) }
}

/// Quantizes a row-major matrix, or one row of activations, with one global scale.
pub fn quantize<T: Copy + Into<f32>>(values: &[T], recipe: Recipe) -> Result<Packed, Error> {
    quantize_with_amax(values, compute_amax(values)?, recipe)
}

/// Quantizes an expert's gate and up projections with one shared global scale.
pub fn quantize_pair<T: Copy + Into<f32>>(gate: &[T], up: &[T], recipe: Recipe) -> Result<[Packed; 2], Error> {
    let amax = compute_amax(gate)?.max(compute_amax(up)?);
    Ok([quantize_with_amax(gate, amax, recipe)?, quantize_with_amax(up, amax, recipe)?])
}

/// Quantizes a whole number of blocks of a matrix, or of a gate and up pair, whose maximum absolute value is `amax`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn quantize_with_amax<T: Copy + Into<f32>>(values: &[T], amax: f32, recipe: Recipe) -> Result<Packed, Error> {
    if !values.len().is_multiple_of(BLOCK_SIZE) {
        return Err(Error::PartialBlock { value_count: values.len() });
    }
    let quantizer = TileQuantizer::new(amax, recipe);
    // The outputs have capacity for whole tiles, so that only the input of the loop has a remainder.
    let tile_count = values.len().div_ceil(TILE_SIZE);
    let mut codes = Vec::with_capacity(tile_count * TILE_SIZE / 2);
    let mut scales = Vec::with_capacity(tile_count * LANE_COUNT);
    for chunk in values.chunks(TILE_SIZE) {
        let mut tile = [0.0; TILE_SIZE];
        for (converted, &value) in tile.iter_mut().zip(chunk) {
            *converted = value.into();
        }
        // Four perfect shuffles transpose 16 by 16 values, and each is a few vector permutations.
        let columns = interleave_halves(&interleave_halves(&interleave_halves(&interleave_halves(&tile))));
        let best = quantizer.quantize_tile(&columns, recipe);
        let mut block_codes = [[0; BLOCK_SIZE / 2]; LANE_COUNT];
        for (lane, bytes) in block_codes.iter_mut().enumerate() {
            *bytes = (u64::from(best.codes[0][lane]) | u64::from(best.codes[1][lane]) << 32).to_le_bytes();
        }
        codes.extend_from_slice(block_codes.as_flattened());
        scales.extend(best.scale_bytes.iter().map(|&byte| byte as u8));
    }
    codes.truncate(values.len() / 2);
    scales.truncate(values.len() / BLOCK_SIZE);
    Ok(Packed { codes, scales, global_scale: quantizer.decode_scale })
}

#[inline(always)]
fn interleave_halves(tile: &[f32; TILE_SIZE]) -> [f32; TILE_SIZE] {
    let mut interleaved = [0.0; TILE_SIZE];
    for index in 0..TILE_SIZE / 2 {
        interleaved[2 * index] = tile[index];
        interleaved[2 * index + 1] = tile[index + TILE_SIZE / 2];
    }
    interleaved
}

/// Quantizes the tiles of one tensor, which share a global scale.
struct TileQuantizer {
    amax: f32,
    max_scaled_value: f32,
    encode_scale: f32,
    decode_scale: f32,
}

/// [`LANE_COUNT`] blocks, quantized with one choice of block scales.
struct Candidate {
    scale_bytes: Lanes<u32>,
    /// The low and the high eight codes of each block, one per nibble.
    codes: [Lanes<u32>; 2],
    errors: Lanes<f32>,
}

impl TileQuantizer {
    #[inline(always)]
    fn new(amax: f32, recipe: Recipe) -> Self {
        let max_scaled_value = recipe.max_scaled_value();
        let encode_scale = clamp_max(max_scaled_value / amax, f32::MAX);
        Self { amax, max_scaled_value, encode_scale, decode_scale: 1.0 / encode_scale }
    }

    #[inline(always)]
    fn quantize_tile(&self, columns: &[f32; TILE_SIZE], recipe: Recipe) -> Candidate {
        let block_amax: Lanes<f32> =
            reduce_halves(&reduce_halves::<32>(&reduce_halves::<64>(&reduce_halves::<128>(columns))));
        let encode_scale = self.encode_scale;
        let Recipe::FourOverSix(options) = recipe else {
            return self.build_candidate(columns, &block_amax, |amax| amax * (encode_scale * (1.0 / 6.0)), None);
        };
        let mut best = self.build_candidate(columns, &block_amax, |amax| (amax / 6.0) * encode_scale, Some(options));
        let map_to_four =
            self.build_candidate(columns, &block_amax, |amax| ((amax / 6.0) * encode_scale) * 1.5, Some(options));
        for lane in 0..LANE_COUNT {
            // The compiler turns a conditional here into an unpredictable branch, so a mask selects the bits.
            let mask = u32::from(map_to_four.errors[lane] < best.errors[lane]).wrapping_neg();
            let select_bits = |four_bits: u32, six_bits: u32| four_bits & mask | six_bits & !mask;
            best.scale_bytes[lane] = select_bits(map_to_four.scale_bytes[lane], best.scale_bytes[lane]);
            best.codes[0][lane] = select_bits(map_to_four.codes[0][lane], best.codes[0][lane]);
            best.codes[1][lane] = select_bits(map_to_four.codes[1][lane], best.codes[1][lane]);
        }
        best
    }

    /// Quantizes a tile with the block scales that `compute_scale` derives from each block's amax. The errors are
    /// computed only if `error_options` is given.
    #[inline(always)]
    fn build_candidate(
        &self,
        columns: &[f32; TILE_SIZE],
        block_amax: &Lanes<f32>,
        compute_scale: impl Fn(f32) -> f32,
        error_options: Option<FourOverSix>,
    ) -> Candidate {
        let mut candidate =
            Candidate { scale_bytes: [0; LANE_COUNT], codes: [[0; LANE_COUNT]; 2], errors: [0.0; LANE_COUNT] };
        let mut scales = [0.0; LANE_COUNT];
        let mut inverse_scales = [0.0; LANE_COUNT];
        for lane in 0..LANE_COUNT {
            let scale = round_e4m3(compute_scale(block_amax[lane]));
            scales[lane] = scale.value;
            candidate.scale_bytes[lane] = scale.code;
            inverse_scales[lane] = clamp_max(1.0 / (scales[lane] * self.decode_scale), f32::MAX);
        }
        let mut scaled = [[0.0; LANE_COUNT]; BLOCK_SIZE];
        for (index, column) in columns.as_chunks::<LANE_COUNT>().0.iter().enumerate() {
            for lane in 0..LANE_COUNT {
                let rounded = round_e2m1(column[lane] * inverse_scales[lane]);
                candidate.codes[index / 8][lane] |= rounded.code << (index % 8 * 4);
                scaled[index][lane] = rounded.value * scales[lane];
            }
        }
        if let Some(options) = error_options {
            self.replace_with_errors(scaled.as_flattened_mut(), columns, options);
            for column in &scaled {
                for (sum, error) in candidate.errors.iter_mut().zip(column) {
                    *sum += error;
                }
            }
        }
        candidate
    }

    /// Replaces `values`, which are codes times block scales, with their errors. Each option has a separate loop, so
    /// that all of them vectorize.
    #[inline(always)]
    fn replace_with_errors(&self, values: &mut [f32], originals: &[f32; TILE_SIZE], options: FourOverSix) {
        let pairs = values.iter_mut().zip(originals);
        if options.fast_error {
            pairs.for_each(|(value, original)| *value -= original * self.encode_scale);
        } else {
            pairs.for_each(|(value, original)| *value = (*value * self.amax) / self.max_scaled_value - original);
        }
        match options.error {
            ErrorMetric::Mse => values.iter_mut().for_each(|difference| *difference *= *difference),
            ErrorMetric::Mae => values.iter_mut().for_each(|difference| *difference = difference.abs()),
        }
    }
}

/// Returns the elementwise maximum of the absolute values of the two halves of `values`.
#[inline(always)]
fn reduce_halves<const HALF_LENGTH: usize>(values: &[f32]) -> [f32; HALF_LENGTH] {
    let mut maxima = [0.0; HALF_LENGTH];
    for index in 0..HALF_LENGTH {
        maxima[index] = f32::from_bits(values[index].abs().to_bits().max(values[HALF_LENGTH + index].abs().to_bits()));
    }
    maxima
}
