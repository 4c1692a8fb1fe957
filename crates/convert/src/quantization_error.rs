//! Measuring the error that quantization introduces.

use std::iter::Sum;

use nvfp4::BLOCK_SIZE;
use serde::{Deserialize, Serialize};

/// Sums that describe the difference between quantized weights and their originals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QuantizationErrorStats {
    /// The number of quantized weights.
    #[serde(rename = "weights")]
    pub weight_count: usize,
    /// The sum of the squared differences.
    pub squared_error: f64,
    /// The sum of the squared original weights.
    pub squared_weights: f64,
}

impl QuantizationErrorStats {
    pub(crate) fn from_values(originals: &[f32], decoded: &[f32]) -> Self {
        // One accumulator per position in a block lets the loop vectorize.
        let mut squared_errors = [0f64; BLOCK_SIZE];
        let mut squared_weights = [0f64; BLOCK_SIZE];
        let blocks = originals.as_chunks::<BLOCK_SIZE>().0.iter().zip(decoded.as_chunks::<BLOCK_SIZE>().0);
        for (original_block, decoded_block) in blocks {
            for index in 0..BLOCK_SIZE {
                squared_errors[index] += f64::from(decoded_block[index] - original_block[index]).powi(2);
                squared_weights[index] += f64::from(original_block[index]).powi(2);
            }
        }
        Self {
            weight_count: originals.len(),
            squared_error: squared_errors.iter().sum(),
            squared_weights: squared_weights.iter().sum(),
        }
    }

    /// Returns the RMS of the differences divided by the RMS of the original weights.
    pub fn relative_error(self) -> f64 {
        if self.squared_error == 0.0 { 0.0 } else { (self.squared_error / self.squared_weights).sqrt() }
    }
}

impl Sum for QuantizationErrorStats {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), |total, term| Self {
            weight_count: total.weight_count + term.weight_count,
            squared_error: total.squared_error + term.squared_error,
            squared_weights: total.squared_weights + term.squared_weights,
        })
    }
}
