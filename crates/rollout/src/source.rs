//! The generation interface that the local engine and the rollout servers share.

use std::sync::Arc;

use common::RngKey;
use engine::{Completion, SamplingParams};

use crate::error::Result;

/// A request for one completion.
#[derive(Clone, Debug)]
pub struct SampleRequest {
    /// The caller's id, unique among unfinished requests. The turns of an episode reuse one id, so that a source can
    /// send them to the server that has cached the episode's context.
    pub request_id: usize,
    /// The context. Consecutive requests with the same `Arc` are batched, so that the context is computed once.
    pub prompt: Arc<[u32]>,
    /// The maximum length of the completion. It is clamped to the model's context.
    pub max_tokens: usize,
    /// The temperature, truncation and stop tokens.
    pub sampling_params: Arc<SamplingParams>,
    /// With the position, it determines each sampled token.
    pub rng_key: RngKey,
}

/// A request that has finished.
#[derive(Debug)]
pub struct FinishedRequest {
    /// The id of the [`SampleRequest`].
    pub request_id: usize,
    /// All its sampled tokens.
    pub completion: Completion,
}

/// The result of one [`GenerationSource::step`].
#[derive(Debug, Default)]
pub struct SourceOutput {
    /// The number of tokens that the step has added, to any request.
    pub sampled_token_count: usize,
    /// The requests that finished in the step.
    pub finished_requests: Vec<FinishedRequest>,
}

/// Generates completions with one fixed policy.
pub trait GenerationSource {
    /// Queues `request`.
    fn add_request(&mut self, request: SampleRequest) -> Result<()>;

    /// Discards a request. An id that is not in flight is ignored.
    fn abort_request(&mut self, request_id: usize);

    /// Advances the requests by a short, bounded amount of work: one forward pass, or one poll of the servers.
    fn step(&mut self) -> Result<SourceOutput>;
}
