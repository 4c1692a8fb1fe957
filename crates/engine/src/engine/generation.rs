//! Generation: requests are added and aborted between steps.

use std::collections::HashMap;

use common::ensure_not_cancelled;
use ops::Device;

use super::state::Engine;
use crate::adapter_id::AdapterId;
use crate::cache::PAGE_SIZE;
use crate::error::{Error, Result};
use crate::memory_manager::validate_kv_capacity;
use crate::request::{
    Completion, GenerationProgress, GenerationRequest, GenerationStats, GroupId, RequestId, RequestOutput,
};
use crate::training::prefix_tree::argsort_sequences;
use crate::validation::validate_tokens;

impl<D: Device> Engine<D> {
    /// Queues a request. Its tokens do not depend on the other requests or on when it is added.
    ///
    /// Requests that share a prefix should be added consecutively: they then go to the same rank, and decode steps read
    /// their prefix once.
    pub fn add_request(&mut self, request: GenerationRequest) -> Result<RequestId> {
        self.add_request_to_group(request, GroupId::default())
    }

    /// Like [`Self::add_request`]. The requests of one `group` run in order, and no group can starve another.
    pub fn add_request_to_group(&mut self, mut request: GenerationRequest, group: GroupId) -> Result<RequestId> {
        self.validate_adapter(request.adapter)?;
        request.sampling_params.validate_values()?;
        let config = self.model().config();
        validate_tokens(config, &request.prompt, 1)?;
        if request.max_tokens == 0 {
            return Err(Error::from_invalid_value("max_tokens", 0, "at least 1"));
        }
        request.max_tokens = request.max_tokens.min(config.max_position_embeddings - request.prompt.len());
        let max_length = request.prompt.len() + request.max_tokens;
        let max_page_count = self.get_max_page_count(max_length)?;
        validate_kv_capacity(&self.executor, max_length, max_page_count)?;
        Ok(self.generator.add_request(request, group))
    }

    /// Ends a request without a further output. It does nothing if the request has finished.
    pub fn abort_request(&mut self, id: RequestId) {
        self.generator.remove_request(id);
        self.pending_outputs.retain(|output| output.request_id != id);
    }

    /// Returns whether later calls of [`Self::step`] will return outputs.
    pub fn has_unfinished_requests(&self) -> bool {
        self.generator.has_requests() || !self.pending_outputs.is_empty()
    }

    /// Returns whether an unfinished request uses `adapter`.
    pub fn has_requests_on(&self, adapter: AdapterId) -> bool {
        self.generator.has_requests_on(adapter)
    }

    /// Runs one forward pass, and returns an output for each request that sampled a token or failed.
    pub fn step(&mut self) -> Result<Vec<RequestOutput>> {
        ensure_not_cancelled(&self.cancellation_token)?;
        let max_page_count = self.get_max_page_count(self.generator.max_final_length())?;
        if self.generator.max_final_length() > max_page_count * PAGE_SIZE {
            // Adapters or optimizer state have taken memory that was free when these requests were added.
            for (id, max_length) in self.generator.list_longer_requests(max_page_count * PAGE_SIZE) {
                let error = validate_kv_capacity(&self.executor, max_length, max_page_count).err();
                self.pending_outputs.extend(error.map(|error| RequestOutput::from_error(id, error)));
                self.generator.remove_request(id);
            }
        }
        if self.generator.has_requests() {
            // After a failure, slots that count as written may not be. The first error is the one to report.
            let outputs = self.generator.step(&mut self.executor, self.limits, max_page_count);
            let outputs = outputs.inspect_err(|_| _ = self.release_kv_cache())?;
            self.pending_outputs.extend(outputs);
        }
        self.free_retired_adapters()?;
        Ok(std::mem::take(&mut self.pending_outputs))
    }

    /// Runs `requests` to completion. Other requests also advance, and [`Self::step`] returns their outputs later.
    pub fn generate(&mut self, requests: Vec<GenerationRequest>) -> Result<Vec<Completion>> {
        self.generate_with_progress(requests, |_| {})
    }

    /// Like [`Self::generate`], and calls `on_progress` after each step.
    pub fn generate_with_progress(
        &mut self,
        requests: Vec<GenerationRequest>,
        mut on_progress: impl FnMut(GenerationProgress),
    ) -> Result<Vec<Completion>> {
        let mut added_ids = Vec::with_capacity(requests.len());
        let mut other_outputs = Vec::new();
        let mut run_requests = || -> Result<_> {
            let mut indices = HashMap::new();
            for index in argsort_sequences(&requests.iter().map(|request| &*request.prompt).collect::<Vec<_>>()) {
                indices.insert(*added_ids.push_mut(self.add_request(requests[index].clone())?), index);
            }
            let mut completions = vec![Completion::default(); requests.len()];
            let mut progress = GenerationProgress::default();
            while progress.finished_count < requests.len() {
                let (outputs, others): (Vec<_>, Vec<_>) =
                    self.step()?.into_iter().partition(|output| indices.contains_key(&output.request_id));
                other_outputs.extend(others);
                for output in outputs {
                    progress.sampled_token_count += output.tokens.len();
                    progress.finished_count +=
                        usize::from(completions[indices[&output.request_id]].append_output(output)?);
                }
                on_progress(progress);
            }
            Ok(completions)
        };
        let result = run_requests();
        added_ids.into_iter().for_each(|id| self.abort_request(id));
        self.pending_outputs.splice(..0, other_outputs);
        result
    }

    /// Returns the largest sum of a prompt's length and `max_tokens` that the model and the KV cache allow.
    pub fn get_max_sequence_length(&mut self) -> Result<usize> {
        let context_length = self.model().config().max_position_embeddings;
        let max_page_count = self.get_max_page_count(context_length)?;
        if let Some(token_count) = self.limits.kv_cache_tokens.filter(|count| count / PAGE_SIZE > max_page_count) {
            return Err(Error::KvCacheTooLarge { token_count, free_bytes: self.executor.get_available_bytes()? });
        }
        validate_kv_capacity(&self.executor, 2, max_page_count)?;
        Ok(context_length.min(max_page_count * PAGE_SIZE))
    }

    /// Returns the number of tokens to which each rank's KV cache can grow.
    pub fn get_kv_cache_capacity(&mut self) -> Result<usize> {
        Ok(self.get_max_page_count(self.model().config().max_position_embeddings)?.saturating_mul(PAGE_SIZE))
    }

    /// Returns the counters of generation.
    pub fn get_generation_stats(&self) -> GenerationStats {
        self.generator.get_stats()
    }

    pub(super) fn get_max_page_count(&mut self, max_sequence_length: usize) -> Result<usize> {
        if std::mem::replace(&mut self.kv_cache_limits, self.limits) != self.limits {
            self.release_kv_cache()?;
        }
        let page_count = self.generator.get_page_count();
        self.memory.get_max_page_count(&mut self.executor, self.limits, page_count, max_sequence_length)
    }
}
