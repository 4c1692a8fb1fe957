//! The E2M1 and E4M3 float formats. Rounding uses no branches or lookup tables, so that loops over it vectorize.

/// The value of each E2M1 code.
pub const E2M1_VALUES: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// A value that a small float format can represent, and its encoding in that format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rounded {
    pub value: f32,
    pub code: u32,
}

/// Returns the value of a non-negative, finite E4M3 byte.
#[inline(always)]
pub fn decode_e4m3(byte: u8) -> f32 {
    let normal = f32::from_bits((u32::from(byte) + (120 << 3)) << 20);
    if byte < 8 { f32::from(byte) / 512.0 } else { normal }
}

/// Rounds a non-negative `value` to a float with `MANTISSA_BITS` whose subnormals start below `min_normal`.
///
/// Adding a large power of two makes the hardware round to nearest, ties to even.
#[inline(always)]
fn round_to_format<const MANTISSA_BITS: u32>(value: f32, min_normal: f32) -> Rounded {
    let binade = (value.to_bits() & 0x7F80_0000).max(min_normal.to_bits());
    let rounding_bias = f32::from_bits(binade.wrapping_add((23 - MANTISSA_BITS) << 23));
    let biased = value + rounding_bias;
    let ulp_count = biased.to_bits().wrapping_sub(rounding_bias.to_bits());
    let exponent_bits = binade.wrapping_sub(min_normal.to_bits()) >> (23 - MANTISSA_BITS);
    Rounded { value: biased - rounding_bias, code: exponent_bits.wrapping_add(ulp_count) }
}

/// Rounds a non-negative `value` to the nearest E4M3 value, with saturation.
#[inline(always)]
pub(crate) fn round_e4m3(value: f32) -> Rounded {
    round_to_format::<3>(clamp_max(value, 448.0), 1.0 / 64.0)
}

/// Rounds `value` to the nearest E2M1 value, with saturation. `-0.0` gets code 0.
#[inline(always)]
pub(crate) fn round_e2m1(value: f32) -> Rounded {
    let magnitude = round_to_format::<1>(clamp_max(value.abs(), 6.0), 1.0);
    if value < 0.0 { Rounded { value: -magnitude.value, code: magnitude.code | 8 } } else { magnitude }
}

/// Computes `f32::min` without its handling of NaN, which costs two more instructions.
#[inline(always)]
pub(crate) fn clamp_max(value: f32, limit: f32) -> f32 {
    if value < limit { value } else { limit }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_round_trips_and_rounds_ties_to_even() {
        assert_eq!([1, 8, 0x7E].map(decode_e4m3), [1.0 / 512.0, 1.0 / 64.0, 448.0]);
        for byte in 0..0x7E {
            let lower = decode_e4m3(byte);
            let upper = decode_e4m3(byte + 1);
            assert_eq!(round_e4m3(lower), Rounded { value: lower, code: u32::from(byte) });
            assert_eq!(round_e4m3((lower + upper) / 2.0).code, u32::from(byte + byte % 2));
        }
        assert_eq!(round_e4m3(f32::INFINITY).code, 0x7E);
    }

    #[test]
    fn e2m1_rounds_ties_to_even() {
        let tie_codes = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].map(|value| round_e2m1(value).code);
        assert_eq!(tie_codes, [0, 2, 2, 4, 4, 6, 6]);
        assert_eq!([-0.0, -0.1, f32::NEG_INFINITY].map(|value| round_e2m1(value).code), [0, 8, 15]);
    }
}
