//! The sizes of a training step, and the batches that follow from them.

use serde::Serialize;

use crate::cache::PAGE_SIZE;
use crate::training::micro_batch::{SequenceDelta, find_first_micro_batch};

/// Beyond this many sequences, micro-batch sizes repeat.
const MAX_EXAMINED_SEQUENCES: usize = 1 << 14;

/// The sequences of one training step on one data-parallel rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Workload {
    /// The number of prompts. They share no tokens.
    #[serde(rename = "prompts")]
    pub prompt_count: usize,
    /// The number of completions of each prompt.
    #[serde(rename = "samples")]
    pub samples_per_prompt: usize,
    /// The length of each prompt; at least 1.
    pub prompt_tokens: usize,
    /// The length of the longest completion. With 0 nothing is sampled, and the prompts are trained on.
    #[serde(rename = "sample_tokens")]
    pub completion_tokens: usize,
    /// If set, completion lengths are spread evenly from this to `completion_tokens`.
    #[serde(rename = "shortest", skip_serializing_if = "Option::is_none")]
    pub min_completion_tokens: Option<usize>,
}

impl Workload {
    /// Returns an SFT step.
    pub fn for_sft(sequence_count: usize, sequence_length: usize) -> Self {
        Self::for_rl(sequence_count, 1, sequence_length, 0)
    }

    /// Returns an RL step in which all completions have their full length.
    pub fn for_rl(
        prompt_count: usize,
        samples_per_prompt: usize,
        prompt_tokens: usize,
        completion_tokens: usize,
    ) -> Self {
        Self { prompt_count, samples_per_prompt, prompt_tokens, completion_tokens, min_completion_tokens: None }
    }

    /// Returns the length of a prompt and the longest completion.
    pub fn max_sequence_length(self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }

    /// Returns the length of a completion, by its index among all. Each group has short and long ones.
    pub fn get_completion_length(self, sample_index: usize) -> usize {
        let spread =
            self.completion_tokens.saturating_sub(self.min_completion_tokens.unwrap_or(self.completion_tokens));
        let length_rank =
            sample_index % self.samples_per_prompt * self.prompt_count + sample_index / self.samples_per_prompt;
        self.completion_tokens - spread * length_rank / (self.get_sequence_count() - 1).max(1)
    }

    pub(super) fn get_sequence_count(self) -> usize {
        self.prompt_count * self.samples_per_prompt
    }

    /// Returns the token count of the largest micro-batch.
    pub(super) fn get_max_micro_batch_tokens(self, max_batch_tokens: usize) -> usize {
        // The last token of a completion is predicted but never read.
        let get_length = |index| self.prompt_tokens + self.get_completion_length(index).saturating_sub(1);
        let get_delta = |index: usize| {
            let shared_count = if index.is_multiple_of(self.samples_per_prompt) { 0 } else { self.prompt_tokens };
            SequenceDelta { shared_count, added_count: get_length(index) - shared_count }
        };
        let sequence_count = self.get_sequence_count().min(MAX_EXAMINED_SEQUENCES);
        if self.min_completion_tokens.is_some_and(|length| length < self.completion_tokens) {
            // Completions are sorted by their tokens, so some run of unequal lengths can fill a micro-batch.
            let total_count: usize = (0..sequence_count).map(|index| get_delta(index).added_count).sum();
            return total_count.min(max_batch_tokens).max(get_length(0));
        }
        let mut first = 0;
        let mut max_token_count = 0;
        while first < sequence_count {
            let deltas = (first + 1..sequence_count).map(get_delta);
            let size = find_first_micro_batch(get_length(first), deltas, max_batch_tokens);
            first += size.sequence_count;
            max_token_count = max_token_count.max(size.token_count);
        }
        max_token_count
    }

    /// Returns the number of KV cache pages with which none of the first `request_count` requests is preempted.
    pub(super) fn count_active_pages(self, request_count: usize) -> usize {
        let count_pages = |index: usize| {
            let prefix_length = if index.is_multiple_of(self.samples_per_prompt) { self.prompt_tokens - 1 } else { 0 };
            (prefix_length + self.get_completion_length(index)).div_ceil(PAGE_SIZE)
        };
        (0..request_count).map(count_pages).sum()
    }
}
