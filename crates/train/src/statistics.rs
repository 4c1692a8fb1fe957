//! Summary statistics of `f64` values. Sums run in index order, because advantages depend on their bits.

/// Returns the arithmetic mean, which is NaN if there are no values.
pub fn compute_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// Returns whether all values are equal.
pub fn are_all_equal(values: &[f64]) -> bool {
    values.iter().all(|&value| value == values[0])
}

/// Subtracts the mean from each value.
pub fn subtract_mean(values: &[f64]) -> Vec<f64> {
    // The computed mean of equal values can differ from them in the last bit, which must not become an advantage.
    let mean = if are_all_equal(values) { values[0] } else { compute_mean(values.iter().copied()) };
    values.iter().map(|value| value - mean).collect()
}

/// Returns the sample standard deviation, which is 0 for a single value.
pub fn compute_standard_deviation(values: &[f64]) -> f64 {
    let sum_of_squares: f64 = subtract_mean(values).iter().map(|deviation| deviation.powi(2)).sum();
    (sum_of_squares / (values.len() - 1).max(1) as f64).sqrt()
}
