//! Scalar functions that the compiler vectorizes, and reductions whose order is the same for every instruction set.

use half::bf16;

use crate::kernel::LANES;

/// Compiles functions for each vector width and selects one version at run time. All versions give the same bits.
macro_rules! vectorized {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
        $function
    )*};
}
pub(crate) use vectorized;

#[inline(always)]
pub fn convert_to_f32(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Rounds to nearest even. Unlike the conversion of the `half` crate, this one has no branch.
#[inline(always)]
pub fn convert_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    bf16::from_bits(if value.is_nan() { 0x7FC0 } else { (rounded >> 16) as u16 })
}

pub fn convert_slice_to_f32(values: &[bf16]) -> Vec<f32> {
    values.iter().map(|&value| convert_to_f32(value)).collect()
}

/// Computes `e^x` with an error of about 2 ulp. The result is 0 for `x < -87`, and NaN propagates.
#[inline(always)]
pub fn compute_exp(x: f32) -> f32 {
    const ROUNDING_OFFSET: f32 = 1.5 * (1 << 23) as f32;
    // The high part of ln 2 has so few bits that multiplying it by the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDING_OFFSET;
    let exponent = shifted - ROUNDING_OFFSET;
    let remainder = (clamped - exponent * LN_2_HIGH) - exponent * LN_2_LOW;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * remainder + coefficient;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn compute_sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + compute_exp(-x))
}

/// Reduces `map_pair(left[i], right[i])` into lane `i % 16`, and then reduces the lanes in order.
#[inline(always)]
fn reduce_lanes<A: Copy, B: Copy>(
    left: &[A],
    right: &[B],
    identity: f32,
    map_pair: impl Fn(A, B) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [identity; LANES];
    let (left, left_remainder) = left.as_chunks::<LANES>();
    let (right, right_remainder) = right.as_chunks::<LANES>();
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], map_pair(left[lane], right[lane]));
        }
    }
    for (lane, (&left, &right)) in lanes.iter_mut().zip(left_remainder.iter().zip(right_remainder)) {
        *lane = combine(*lane, map_pair(left, right));
    }
    lanes.into_iter().fold(identity, combine)
}

#[inline(always)]
pub fn sum_pairs<A: Copy, B: Copy>(left: &[A], right: &[B], map_pair: impl Fn(A, B) -> f32) -> f32 {
    reduce_lanes(left, right, 0.0, map_pair, |sum, term| sum + term)
}

#[inline(always)]
pub fn sum_values<A: Copy>(values: &[A], map_value: impl Fn(A) -> f32) -> f32 {
    sum_pairs(
        values,
        values,
        #[inline(always)]
        |value, _| map_value(value),
    )
}

#[inline(always)]
pub fn compute_dot(left: &[bf16], right: &[bf16]) -> f32 {
    sum_pairs(left, right, |left, right| convert_to_f32(left) * convert_to_f32(right))
}

/// Returns the maximum of `values`, ignoring NaN.
#[inline(always)]
pub fn find_max(values: &[f32]) -> f32 {
    reduce_lanes(
        values,
        values,
        f32::NEG_INFINITY,
        |value, _| value,
        |max, value| if value > max { value } else { max },
    )
}

vectorized!(
    /// Rounds `values` into `destination`, up to the length of the shorter slice.
    pub fn store_bf16(destination: &mut [bf16], values: &[f32]) {
        for (destination, &value) in destination.iter_mut().zip(values) {
            *destination = convert_to_bf16(value);
        }
    }

    pub fn accumulate_bf16(accumulators: &mut [f32], values: &[bf16]) {
        for (accumulator, &value) in accumulators.iter_mut().zip(values) {
            *accumulator += convert_to_f32(value);
        }
    }
);

#[test]
fn exp_is_accurate() {
    for x in (-8600..8700).map(|step| step as f32 / 100.0) {
        assert!((f64::from(compute_exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "x = {x}");
    }
    assert_eq!(compute_exp(0.0), 1.0);
    assert_eq!(compute_exp(f32::NEG_INFINITY), 0.0);
    assert!(compute_exp(f32::NAN).is_nan());
}
