//! The input of a reward.

use common::CancellationToken;
use serde_json::{Value, json};

use crate::error::Error;
use crate::example::Example;
use crate::excerpt::format_excerpt;

/// One completion of an example's prompt.
#[derive(Clone, Copy, Debug)]
pub struct RewardSample<'a> {
    /// The example that provided the prompt.
    pub example: &'a Example,
    /// Adjacent samples with the same index form one group, and have the same example.
    pub group_index: usize,
    /// The token ids of the prompt.
    pub prompt_ids: &'a [u32],
    /// The decoded prompt, with its special tokens.
    pub prompt_text: &'a str,
    /// The decoded completion, without special tokens.
    pub completion: &'a str,
    /// The sampled token ids, including the stop token if one was sampled.
    pub completion_ids: &'a [u32],
    /// Whether generation ended without a stop token.
    pub is_truncated: bool,
}

/// The samples whose rewards are computed in one call.
#[derive(Clone, Copy, Debug)]
pub struct RewardBatch<'a> {
    /// The samples, in which each group is contiguous.
    pub samples: &'a [RewardSample<'a>],
    /// The number of steps that had finished when the samples were generated: TRL's `trainer_state.global_step`.
    pub global_step: usize,
    /// The number of steps in the run.
    pub max_steps: usize,
    /// The number of epochs in the first `global_step` steps.
    pub epoch: f64,
    /// Cancelling this token makes the computation fail promptly with [`Error::Cancelled`].
    pub cancellation_token: &'a CancellationToken,
}

impl RewardSample<'_> {
    /// Returns the fields that describe the prompt to a reward of Miles, which receives a chat as its rendered text.
    pub(crate) fn get_miles_prompt(&self) -> Value {
        match &self.example.prompt {
            messages @ Value::Array(_) => json!({"prompt": self.prompt_text, "messages": messages}),
            text => json!({"prompt": text}),
        }
    }
}

impl RewardBatch<'_> {
    /// Wraps `error` with the example, the position in its group and the completion of the sample at `sample_index`.
    pub(crate) fn add_sample_context(&self, sample_index: usize, error: impl Into<Error>) -> Error {
        let sample = &self.samples[sample_index];
        let preceding_samples = self.samples[..=sample_index].iter().rev();
        Error::Sample {
            example_name: sample.example.name.clone(),
            sample_number: preceding_samples.take_while(|other| other.group_index == sample.group_index).count(),
            completion_excerpt: format_excerpt(sample.completion),
            source: Box::new(error.into()),
        }
    }
}
