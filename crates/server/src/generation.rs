//! The handler's side of a generation request that is in flight.

use std::sync::Arc;
use std::time::Instant;

use crate::api_error::{ApiError, Result};
use crate::engine_client::{CommandHandle, EngineCommand, SampleUpdate};
use crate::model_registry::PolicyVersion;
use crate::request_log::{GenerationSummary, log_generation};
use crate::request_parser::{ParsedRequest, RequestParser, SampleRequest};
use crate::sample_output::{SampleOutput, StopCondition};
use crate::state::ServerState;

/// The samples of one HTTP request. Dropping it, as a disconnect does, aborts those that are unfinished.
pub struct Generation {
    pub id: String,
    /// The start time, in Unix seconds.
    pub created_timestamp: i64,
    /// The weights and the adapter that generate the samples.
    pub policy_version: PolicyVersion,
    pub prompt_token_count: usize,
    pub samples: Vec<SampleOutput>,
    unfinished_count: usize,
    start_time: Instant,
    state: Arc<ServerState>,
    handle: CommandHandle,
}

impl Generation {
    /// Submits `request` to the engine. `needs_text_offsets` enables [`SampleOutput::text_offsets`].
    pub async fn submit_request(
        state: Arc<ServerState>,
        request: ParsedRequest,
        needs_text_offsets: bool,
    ) -> Result<Self> {
        let start_time = Instant::now();
        let queue_permit = state.acquire_queue_permit(request.samples.len())?;
        let has_stop_strings = request.samples.iter().any(|sample| !sample.detokenization.stop_strings.is_empty());
        let is_incremental = request.is_streaming || has_stop_strings;
        let tokenizer = state.parser.tokenizer.as_ref().filter(|_| is_incremental || needs_text_offsets);

        let mut requests = Vec::new();
        let mut samples = Vec::new();
        for SampleRequest { generation, detokenization } in request.samples {
            let detokenizer = tokenizer
                .map(|tokenizer| tokenizer.create_detokenizer(&generation.prompt, detokenization.skip_special_tokens));
            samples.push(SampleOutput::new(generation.prompt.clone(), detokenization, detokenizer));
            requests.push(generation);
        }
        let command =
            EngineCommand::Generate { adapter_name: request.adapter_name, requests, is_incremental, queue_permit };
        let (handle, policy_version) = state.engine_client.submit_command(command).await?;
        Ok(Self {
            id: format!("{:x}-{:x}", state.start_timestamp, handle.command_id),
            created_timestamp: jiff::Timestamp::now().as_second(),
            policy_version,
            prompt_token_count: request.prompt_token_count,
            unfinished_count: samples.len(),
            samples,
            start_time,
            state,
            handle,
        })
    }

    pub fn parser(&self) -> &RequestParser {
        &self.state.parser
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished_count == 0
    }

    pub fn count_completion_tokens(&self) -> usize {
        self.samples.iter().map(|sample| sample.tokens.len()).sum()
    }

    /// Waits for new tokens, and appends all that have arrived to their samples.
    pub async fn receive_tokens(&mut self) -> Result<()> {
        for SampleUpdate { sample_index, tokens, finish_reason, error } in self.handle.receive_updates().await? {
            // This error ends all samples, even if a stop string has already ended this one.
            if let Some(&ApiError::OutputTooLarge { max_mib }) = error.as_deref() {
                return Err(ApiError::OutputTooLarge { max_mib });
            }
            let sample = &mut self.samples[sample_index];
            if sample.is_finished() {
                continue;
            }
            sample
                .append_tokens(tokens, finish_reason, self.state.parser.tokenizer.as_ref())
                .map_err(ApiError::Detokenization)?;
            self.unfinished_count -= usize::from(sample.is_finished());
            // The engine does not know stop strings, so it continues, and may fail, after one has ended the sample.
            if let Some(StopCondition::String(_)) = sample.stop_condition {
                self.handle.abort_sample(sample_index);
            } else if let Some(error) = error {
                return Err(*error);
            }
        }
        Ok(())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        log_generation(GenerationSummary {
            id: &self.id,
            sample_count: self.samples.len(),
            prompt_token_count: self.prompt_token_count,
            completion_token_count: self.count_completion_tokens(),
            start_time: self.start_time,
            is_finished: self.is_finished(),
        });
    }
}
