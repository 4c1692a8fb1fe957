//! Token sampling and log-probabilities.

use half::bf16;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// Sampling converts probabilities to integer weights, and gives the most likely token this weight. Integer sums do
/// not depend on the order of their terms.
pub const SAMPLING_WEIGHT_SCALE: f32 = (1u64 << 40) as f32;

/// Logits whose row `r` defines the distribution `softmax(scales[r] * values[r][..vocab_size])`.
pub struct Logits<'a, D: TensorOps> {
    /// The output of the LM head, with one row per prediction.
    pub values: &'a Tensor<D, f32>,
    /// The vocabulary size. Further columns of `values` are padding.
    pub vocab_size: usize,
    /// One element per row: the model's logit scale divided by the temperature.
    pub scales: &'a Tensor<D, f32>,
}

/// The sampling parameters of one row of [`Logits`].
///
/// Sampling keeps the `top_k` most likely tokens, and then the fewest of those that have `top_p` of their probability.
/// Tokens with equal logits are kept or dropped together.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
pub struct SamplingRow {
    /// The uniform random bits that select the token.
    pub random_bits: u64,
    /// The top-k limit. 1 is greedy sampling, in which ties go to the lowest token id. A value of at least
    /// `vocab_size` disables the limit.
    pub top_k: u32,
    /// The top-p limit. 1 disables it.
    pub top_p: f32,
}

impl SamplingRow {
    /// The parameters of greedy sampling.
    pub const GREEDY: Self = Self { random_bits: 0, top_k: 1, top_p: 1.0 };
}

/// The result of [`SamplingOps::compute_logprobs`] for one row.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
pub struct TokenScore {
    /// The log-probability of the target token.
    pub logprob: f32,
    /// The entropy of the distribution.
    pub entropy: f32,
    /// The logarithm of the softmax denominator.
    pub logsumexp: f32,
}

/// The gradient of a loss with respect to a [`TokenScore`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
pub struct TokenGradient {
    /// The gradient with respect to the log-probability.
    pub logprob: f32,
    /// The gradient with respect to the entropy.
    pub entropy: f32,
}

impl std::ops::AddAssign for TokenGradient {
    fn add_assign(&mut self, other: Self) {
        self.logprob += other.logprob;
        self.entropy += other.entropy;
    }
}

/// Operations on logits.
pub trait SamplingOps: TensorOps {
    /// Samples one token per row of `logits`, with that row's element of `sampling_rows`.
    fn sample_tokens(
        &self,
        logits: &Logits<Self>,
        sampling_rows: &Tensor<Self, SamplingRow>,
    ) -> Result<Tensor<Self, u32>>;

    /// Scores each row's token in `target_ids`, before top-k and top-p.
    fn compute_logprobs(
        &self,
        logits: &Logits<Self>,
        target_ids: &Tensor<Self, u32>,
    ) -> Result<Tensor<Self, TokenScore>>;

    /// Backpropagates `token_gradients` through the log-softmax, and returns the gradient of `logits.values`.
    fn compute_logprobs_backward(
        &self,
        token_gradients: &Tensor<Self, TokenGradient>,
        logits: &Logits<Self>,
        target_ids: &Tensor<Self, u32>,
        scores: &Tensor<Self, TokenScore>,
    ) -> Result<Tensor<Self, bf16>>;
}
