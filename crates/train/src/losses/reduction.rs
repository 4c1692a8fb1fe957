//! The aggregation of per-token losses.

use serde::{Deserialize, Serialize};

/// How the per-token losses of a minibatch are reduced to a scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LossReduction {
    /// The mean over all tokens.
    Token,
    /// The mean over samples of the mean over each sample's tokens.
    Sample,
    /// The sum over all tokens, divided by the number of samples times their maximum length, as in Dr. GRPO.
    Constant,
}

impl LossReduction {
    /// Returns the divisor of each sample's summed loss, for a minibatch of samples with `sample_lengths`.
    pub fn compute_normalizers(self, sample_lengths: &[usize], max_tokens: usize) -> Vec<f64> {
        let sample_count = sample_lengths.len() as f64;
        let token_count = sample_lengths.iter().sum::<usize>() as f64;
        let compute_normalizer = |&sample_length: &usize| match self {
            Self::Token => token_count,
            Self::Sample => sample_count * sample_length as f64,
            Self::Constant => sample_count * max_tokens as f64,
        };
        sample_lengths.iter().map(compute_normalizer).collect()
    }
}
