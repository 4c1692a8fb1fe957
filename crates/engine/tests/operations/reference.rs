//! Building blocks of the reference implementations on the host.

use common::RngKey;
use ops::{QK_ROPE_HEAD_DIM, bf16};

use crate::support::compute_relative_error;

pub const EPSILON: f32 = 1e-6;

/// Returns the float64 dot product of `left` and the first `left.len()` elements of `right`.
pub fn compute_dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum()
}

/// Adds `scale * values` to `accumulators`, up to the length of the shorter slice.
pub fn add_scaled(accumulators: &mut [f32], scale: f64, values: &[f32]) {
    accumulators.iter_mut().zip(values).for_each(|(accumulator, value)| *accumulator += scale as f32 * value);
}

/// Returns, for each of `output_row_count` rows, the rounded `f32` sum of the rows of `values` that `list_rows` gives.
pub fn sum_rows(
    values: &[bf16],
    column_count: usize,
    output_row_count: usize,
    list_rows: impl Fn(usize) -> Vec<usize>,
) -> Vec<bf16> {
    let sum_row = |output_row| {
        let rows = list_rows(output_row);
        (0..column_count).map(move |column| {
            bf16::from_f32(rows.iter().fold(0.0, |sum, row| sum + values[row * column_count + column].to_f32()))
        })
    };
    (0..output_row_count).flat_map(sum_row).collect()
}

/// The contribution of one key to one query's attention.
pub struct KeyCoefficients {
    pub probability: f64,
    /// The gradient of the unscaled score.
    pub score_gradient: f64,
}

/// Computes the softmax of one query's unscaled `scores`, and its backward pass for `probability_gradients`.
pub fn compute_key_coefficients(
    scores: &[f64],
    probability_gradients: &[f64],
    softmax_scale: f32,
) -> Vec<KeyCoefficients> {
    let scale = f64::from(softmax_scale);
    let weights: Vec<f64> = scores.iter().map(|score| (score * scale).exp()).collect();
    let denominator: f64 = weights.iter().sum();
    let iter_terms = || weights.iter().map(|weight| weight / denominator).zip(probability_gradients);
    let delta: f64 = iter_terms().map(|(probability, gradient)| probability * gradient).sum();
    iter_terms()
        .map(|(probability, gradient)| KeyCoefficients {
            probability,
            score_gradient: probability * (gradient - delta) * scale,
        })
        .collect()
}

pub fn create_mla_frequencies() -> Vec<f32> {
    (0..QK_ROPE_HEAD_DIM / 2).map(|pair| 0.7f32.powi(pair as i32)).collect()
}

/// Applies MLA's interleaved RoPE to the first [`QK_ROPE_HEAD_DIM`] elements of `values`.
pub fn apply_mla_rope(values: &mut [f32], position: f32) {
    for (pair, frequency) in values.chunks_mut(2).zip(create_mla_frequencies()) {
        let (sine, cosine) = (position * frequency).sin_cos();
        pair.copy_from_slice(&[pair[0] * cosine - pair[1] * sine, pair[1] * cosine + pair[0] * sine]);
    }
}

pub fn create_norm_weight(width: usize) -> Vec<f32> {
    RngKey::new(width as u64).sample_uniform(width, 0.5).iter().map(|offset| offset + 1.0).collect()
}

pub fn compute_inverse_rms(values: &[f32]) -> f32 {
    (compute_dot(values, values) / values.len() as f64 + f64::from(EPSILON)).powf(-0.5) as f32
}

pub fn apply_rms_norm(values: &mut [f32]) {
    let inverse_rms = compute_inverse_rms(values);
    let weights = create_norm_weight(values.len());
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= inverse_rms * weight);
}

#[track_caller]
pub fn assert_rows_close(actual: &[f32], expected: &[f32], column_count: usize, tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (row, (actual, expected)) in actual.chunks(column_count).zip(expected.chunks(column_count)).enumerate() {
        // A row that is exactly 0 in theory keeps the rounding errors of the terms that cancel.
        let is_within = |values: &[f32], bound| values.iter().all(|value| value.abs() <= bound);
        let are_both_zero = is_within(expected, 1e-9) && is_within(actual, 1e-4);
        let error = compute_relative_error(actual, expected);
        assert!(error < tolerance || are_both_zero, "row {row} has a relative error of {error}");
    }
}
