//! Generation on the trainer's engine.

use std::collections::HashMap;

use engine::{AdapterId, Completion, Engine, GenerationRequest, RequestId};
use ops::Device;

use crate::error::Result;
use crate::source::{FinishedRequest, GenerationSource, SampleRequest, SourceOutput};

/// An engine and one of its adapters, as a [`GenerationSource`]. The engine must have no other unfinished requests.
pub struct LocalSource<'a, D: Device> {
    engine: &'a mut Engine<D>,
    adapter: AdapterId,
    /// The engine's id of each request in flight, by the caller's id.
    engine_ids: HashMap<usize, RequestId>,
    /// The tokens so far of each request in flight.
    partial_requests: HashMap<RequestId, FinishedRequest>,
}

impl<'a, D: Device> LocalSource<'a, D> {
    /// Creates a source that samples from `adapter`.
    pub fn new(engine: &'a mut Engine<D>, adapter: AdapterId) -> Self {
        Self { engine, adapter, engine_ids: HashMap::new(), partial_requests: HashMap::new() }
    }
}

impl<D: Device> GenerationSource for LocalSource<'_, D> {
    fn add_request(&mut self, request: SampleRequest) -> Result<()> {
        let SampleRequest { request_id, prompt, max_tokens, sampling_params, rng_key } = request;
        let request = GenerationRequest { adapter: self.adapter, prompt, max_tokens, sampling_params, rng_key };
        let engine_id = self.engine.add_request(request)?;
        self.engine_ids.insert(request_id, engine_id);
        self.partial_requests.insert(engine_id, FinishedRequest { request_id, completion: Completion::default() });
        Ok(())
    }

    fn abort_request(&mut self, request_id: usize) {
        if let Some(engine_id) = self.engine_ids.remove(&request_id) {
            self.partial_requests.remove(&engine_id);
            self.engine.abort_request(engine_id);
        }
    }

    fn step(&mut self) -> Result<SourceOutput> {
        let mut output = SourceOutput::default();
        for request_output in self.engine.step()? {
            let engine_id = request_output.request_id;
            let request = self.partial_requests.get_mut(&engine_id).expect("all requests come from this source");
            output.sampled_token_count += request_output.tokens.len();
            if request.completion.append_output(request_output)? {
                self.engine_ids.remove(&request.request_id);
                output.finished_requests.extend(self.partial_requests.remove(&engine_id));
            }
        }
        Ok(output)
    }
}
