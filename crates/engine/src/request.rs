//! Generation requests and their outputs.

use std::sync::Arc;

use common::RngKey;

use crate::adapter_id::AdapterId;
use crate::error::{Error, Result};
use crate::validation::validate_temperature;

slotmap::new_key_type! {
    /// Identifies a request until it finishes or is aborted. A later request never gets an equal id.
    pub struct RequestId;
}

/// Identifies the requests of one client, which together get a fair share of the engine. Lower ids arrived earlier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId(pub u64);

/// How the tokens of a request are sampled.
#[derive(Clone, Debug)]
pub struct SamplingParams {
    /// The divisor of the logits. 0 selects greedy decoding, with the log-probabilities of temperature 1.
    pub temperature: f32,
    /// Nucleus sampling's probability mass. 1 disables it.
    pub top_p: f32,
    /// The number of most likely tokens to sample from. 0 disables the limit.
    pub top_k: usize,
    /// Tokens that finish the request. The stop token is the last token of the completion.
    pub stop_token_ids: Vec<u32>,
    /// The length of [`SampledToken::top_logprobs`].
    pub top_logprob_count: usize,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 1.0, top_k: 0, stop_token_ids: Vec::new(), top_logprob_count: 0 }
    }
}

impl SamplingParams {
    /// Rejects a `top_p` or `temperature` that is out of range.
    pub fn validate_values(&self) -> Result<()> {
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Err(Error::from_invalid_value("top_p", self.top_p, "above 0 and at most 1"));
        }
        validate_temperature(self.temperature)
    }
}

/// A request for one completion. Requests on the same adapter compute a shared prefix once.
#[derive(Clone, Debug)]
pub struct GenerationRequest {
    /// The policy to sample from.
    pub adapter: AdapterId,
    /// At least one token.
    pub prompt: Arc<[u32]>,
    /// The maximum length of the completion. The model's context length also limits it.
    pub max_tokens: usize,
    /// How tokens are sampled.
    pub sampling_params: Arc<SamplingParams>,
    /// Token `i` of the completion is sampled with the random bits of `rng_key.fold_in(i)`.
    pub rng_key: RngKey,
}

/// One generated token.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SampledToken {
    /// The token id.
    pub id: u32,
    /// Its log-probability, after the temperature and before top-k and top-p.
    pub logprob: f32,
    /// The most likely tokens at this position with their log-probabilities, in descending order.
    pub top_logprobs: Vec<(u32, f32)>,
}

/// Why a request finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FinishReason {
    /// It sampled a stop token.
    Stop,
    /// It reached `max_tokens` or the model's context length.
    #[default]
    Length,
}

/// What one step produced for one request.
#[derive(Debug)]
pub struct RequestOutput {
    /// The request.
    pub request_id: RequestId,
    /// The new tokens.
    pub tokens: Vec<SampledToken>,
    /// Set on the last output of a request that succeeded.
    pub finish_reason: Option<FinishReason>,
    /// Set on the last output of a request that failed. Other requests continue.
    pub error: Option<Error>,
}

impl RequestOutput {
    pub(crate) fn from_error(request_id: RequestId, error: Error) -> Self {
        Self { request_id, tokens: Vec::new(), finish_reason: None, error: Some(error) }
    }
}

/// All tokens that a request generated.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    /// The generated token ids.
    pub tokens: Vec<u32>,
    /// The [`SampledToken::logprob`] of each token.
    pub logprobs: Vec<f32>,
    /// Why the request finished.
    pub finish_reason: FinishReason,
}

impl Completion {
    /// Appends the tokens of `output`. Returns whether the request has finished, or its error.
    pub fn append_output(&mut self, output: RequestOutput) -> Result<bool> {
        self.tokens.extend(output.tokens.iter().map(|token| token.id));
        self.logprobs.extend(output.tokens.iter().map(|token| token.logprob));
        self.finish_reason = output.finish_reason.unwrap_or_default();
        output.error.map_or(Ok(output.finish_reason.is_some()), Err)
    }
}

/// How far a call of `generate_with_progress` has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct GenerationProgress {
    /// The tokens that its requests have sampled.
    pub sampled_token_count: usize,
    /// Its requests that have finished.
    pub finished_count: usize,
}

/// Counters since the creation of the engine. They depend on when requests arrive; no completion does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GenerationStats {
    /// Tokens that went through the model. Prefix cache hits do not count.
    pub computed_token_count: usize,
    /// Tokens that were sampled.
    pub sampled_token_count: usize,
    /// How often a request was preempted because the KV cache was full.
    pub preemption_count: usize,
}
