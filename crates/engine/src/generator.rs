//! The driver's side of generation: it routes requests to the schedulers of the data-parallel ranks, sizes their KV
//! caches, and turns sampled tokens into outputs. All ranks take their steps together, on one adapter at a time.

use std::cmp::Reverse;
use std::sync::Arc;

use common::{ErrorKind, HasErrorKind};
use ops::Device;
use slotmap::SlotMap;

use crate::adapter_id::AdapterId;
use crate::cache::{PAGE_SIZE, PageTableShape, get_slot_count};
use crate::command::{WorkerCommand, WorkerReply};
use crate::config::EngineLimits;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::graph_cache::DecodeLengths;
use crate::model_runner::{KvCacheResize, ModelInput};
use crate::request::{
    FinishReason, GenerationRequest, GenerationStats, GroupId, RequestId, RequestOutput, SampledToken,
};
use crate::sampler::SampleSpec;
use crate::scheduler::{ScheduledBatch, Scheduler};

/// When several adapters have running requests, each gets this many consecutive steps.
const STEPS_PER_TIME_SLICE: usize = 16;
/// The KV cache grows to keep cached prefixes only up to this many full batches of tokens.
const MAX_CACHED_BATCHES: usize = 128;
const MIN_TABLE_ROW_LENGTH: usize = 2048;

struct ActiveRequest {
    request: GenerationRequest,
    group: GroupId,
    /// `None` until the next step routes it.
    dp_index: Option<usize>,
    sampled_count: usize,
}

impl ActiveRequest {
    fn get_max_length(&self) -> usize {
        self.request.prompt.len() + self.request.max_tokens
    }
}

pub struct Generator {
    /// One for each data-parallel rank. Their caches and page tables have equal sizes.
    schedulers: Vec<Scheduler>,
    requests: SlotMap<RequestId, ActiveRequest>,
    unrouted_requests: Vec<RequestId>,
    /// The length of the longest request since the KV cache was allocated.
    max_current_length: usize,
    /// The same, had every request run to its `max_tokens`.
    max_final_length: usize,
    current_adapter: AdapterId,
    steps_in_time_slice: usize,
    stats: GenerationStats,
}

impl Generator {
    pub fn new(dp_size: usize) -> Self {
        Self {
            schedulers: (0..dp_size).map(|_| Scheduler::default()).collect(),
            requests: SlotMap::default(),
            unrouted_requests: Vec::new(),
            max_current_length: 0,
            max_final_length: 0,
            current_adapter: AdapterId::BASE,
            steps_in_time_slice: 0,
            stats: GenerationStats::default(),
        }
    }

    pub fn max_final_length(&self) -> usize {
        self.max_final_length
    }

    pub fn get_stats(&self) -> GenerationStats {
        GenerationStats {
            preemption_count: self.schedulers.iter().map(Scheduler::preemption_count).sum(),
            ..self.stats
        }
    }

    /// Returns the size of each rank's KV cache; 0 if it is not allocated.
    pub fn get_page_count(&self) -> usize {
        self.schedulers[0].pages().capacity()
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn has_requests_on(&self, adapter: AdapterId) -> bool {
        self.requests.values().any(|active| active.request.adapter == adapter)
    }

    /// Returns the requests that can exceed `max_length` tokens, each with its maximum length.
    pub fn list_longer_requests(&self, max_length: usize) -> Vec<(RequestId, usize)> {
        let lengths = self.requests.iter().map(|(id, active)| (id, active.get_max_length()));
        lengths.filter(|&(_, length)| length > max_length).collect()
    }

    /// Queues a request that has been validated.
    pub fn add_request(&mut self, request: GenerationRequest, group: GroupId) -> RequestId {
        let active = ActiveRequest { request, group, dp_index: None, sampled_count: 0 };
        self.max_current_length = self.max_current_length.max(active.request.prompt.len());
        self.max_final_length = self.max_final_length.max(active.get_max_length());
        let id = self.requests.insert(active);
        self.unrouted_requests.push(id);
        id
    }

    pub fn remove_request(&mut self, id: RequestId) {
        if let Some(ActiveRequest { dp_index: Some(dp_index), .. }) = self.requests.remove(id) {
            self.schedulers[dp_index].remove_request(id);
        }
    }

    pub fn invalidate_adapter(&mut self, adapter: AdapterId) {
        self.schedulers.iter_mut().for_each(|scheduler| scheduler.invalidate_adapter(adapter));
    }

    /// Frees the KV cache on all ranks. Unfinished requests recompute their tokens later.
    pub fn release_kv_cache<D: Device>(&mut self, executor: &mut Executor<D>) -> Result<()> {
        self.schedulers.iter_mut().for_each(Scheduler::reset_cache);
        let current_lengths = self.requests.values().map(|active| active.request.prompt.len() + active.sampled_count);
        self.max_current_length = current_lengths.max().unwrap_or(0);
        self.max_final_length = self.requests.values().map(ActiveRequest::get_max_length).max().unwrap_or(0);
        executor.broadcast_command(WorkerCommand::ReleaseKvCache).map(drop)
    }

    /// Runs one forward pass on every rank. Each request must fit in `max_page_count` pages.
    pub fn step<D: Device>(
        &mut self,
        executor: &mut Executor<D>,
        limits: EngineLimits,
        max_page_count: usize,
    ) -> Result<Vec<RequestOutput>> {
        self.route_requests(limits.get_max_decode_batch_size());
        match self.grow_kv_cache(executor, limits, max_page_count) {
            // Growth holds the old and the new tensor of a layer at once, which a new cache does not.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.get_page_count() > 0 => {
                self.release_kv_cache(executor)?;
                self.grow_kv_cache(executor, limits, max_page_count)?;
            }
            result => result?,
        }
        self.schedulers.iter_mut().for_each(|scheduler| scheduler.allocate_slots(limits.get_max_decode_batch_size()));
        let Some(adapter) = self.select_adapter() else { return Ok(Vec::new()) };
        let schedule_batch = |scheduler: &mut Scheduler| scheduler.schedule_batch(adapter, limits.max_batch_tokens);
        let batches: Vec<_> = self.schedulers.iter_mut().map(schedule_batch).collect();
        let sampled_ids: Vec<_> = batches.iter().flat_map(|batch| &batch.sampled_rows).map(|&(id, _)| id).collect();
        let inputs = self.create_model_inputs(adapter, batches);
        let replies =
            executor.execute_commands(|rank| WorkerCommand::ExecuteModel(inputs[rank.dp_rank().index].clone()))?;

        self.stats.computed_token_count += inputs[0].dp_token_counts.iter().sum::<usize>();
        self.stats.sampled_token_count += sampled_ids.len();
        let get_tokens = |reply| if let WorkerReply::Tokens(tokens) = reply { tokens } else { Vec::new() };
        let tokens = replies.into_iter().step_by(executor.get_parallel_config().tp_size).flat_map(get_tokens);
        Ok(sampled_ids.into_iter().zip(tokens).map(|(id, token)| self.process_token(id, token)).collect())
    }

    /// Gives each new request to the rank that can reuse most of its prompt, among those with at most an even share
    /// of the requests. A rank that has the prompt cached, as for the next turn of an episode, may have a few more.
    /// A request is not queued behind `max_running` others if it could run on another rank.
    fn route_requests(&mut self, max_running: usize) {
        let even_share = self.requests.len().div_ceil(self.schedulers.len());
        let can_all_run = even_share <= max_running;
        for id in std::mem::take(&mut self.unrouted_requests) {
            let Some(active) = self.requests.get_mut(id) else { continue };
            let GenerationRequest { adapter, ref prompt, max_tokens, .. } = active.request;
            let group = active.group;
            let get_priority = |&dp_index: &usize| {
                let scheduler = &self.schedulers[dp_index];
                let request_count = scheduler.get_request_count();
                let reusable_length = match request_count {
                    _ if request_count < even_share => Some(scheduler.get_reusable_length(group, adapter, prompt)),
                    _ if can_all_run && request_count >= max_running => None,
                    _ if request_count <= even_share + even_share / 4 => {
                        Some(scheduler.get_cached_length(adapter, prompt))
                    }
                    _ => None,
                };
                (reusable_length, Reverse(request_count), Reverse(dp_index))
            };
            let dp_index = match self.schedulers.len() {
                1 => 0,
                dp_size => (0..dp_size).max_by_key(get_priority).expect("there is a rank"),
            };
            self.schedulers[dp_index].add_request(id, group, adapter, prompt.clone(), max_tokens);
            active.dp_index = Some(dp_index);
        }
    }

    /// Grows the KV caches and page tables to what the requests need, up to `max_page_count` pages.
    fn grow_kv_cache<D: Device>(
        &mut self,
        executor: &mut Executor<D>,
        limits: EngineLimits,
        max_page_count: usize,
    ) -> Result<()> {
        let old_page_count = self.get_page_count();
        let old_shape = self.schedulers[0].page_table_shape();
        let max_running = limits.get_max_decode_batch_size();
        let max_request_pages = self.max_final_length.div_ceil(PAGE_SIZE);
        let max_cached_pages = match limits.kv_cache_tokens {
            Some(_) => max_page_count,
            None => (MAX_CACHED_BATCHES * limits.max_batch_tokens / PAGE_SIZE).min(max_request_pages * max_running),
        }
        .max(max_request_pages);

        let mut page_count = old_page_count;
        if page_count < max_page_count {
            let demands = self.schedulers.iter().filter_map(|scheduler| scheduler.estimate_page_demand(max_running));
            let required_counts = demands.map(|demand| {
                (demand.active_count + demand.cached_count).min(max_cached_pages).max(demand.active_count)
            });
            let required_count = required_counts.max().unwrap_or(0).max(max_request_pages);
            if required_count > page_count {
                page_count = required_count.max(page_count + page_count / 2).min(max_page_count);
            }
        }
        let request_count = self.schedulers.iter().map(Scheduler::get_request_count).max().unwrap_or(0);
        // A row holds whole pages, so it can end up to a page after the last token.
        let row_length = match self.max_current_length + PAGE_SIZE {
            length if length <= old_shape.row_length => old_shape.row_length,
            length => {
                (2 * length).max(MIN_TABLE_ROW_LENGTH).min(self.max_final_length + PAGE_SIZE).next_multiple_of(64)
            }
        };
        let row_count = request_count.next_power_of_two().min(max_running).max(old_shape.row_count);
        let shape = PageTableShape { row_count, row_length };

        if (page_count, shape) != (old_page_count, old_shape) {
            let touched_count = self.schedulers.iter().map(|scheduler| scheduler.pages().get_touched_count()).max();
            executor.broadcast_command(WorkerCommand::ResizeKvCache(KvCacheResize {
                slot_count: get_slot_count(page_count),
                preserved_slot_count: get_slot_count(touched_count.unwrap_or(0)),
                page_table_size: shape.get_entry_count(),
            }))?;
            tracing::debug!(token_count = page_count * PAGE_SIZE, row_count, row_length, "resized the KV cache");
        }
        for scheduler in &mut self.schedulers {
            scheduler.grow_cache(page_count, max_cached_pages);
            if shape != old_shape {
                scheduler.grow_page_table(shape);
            }
        }
        Ok(())
    }

    /// Selects the adapter of the next step, round robin among those with running requests.
    fn select_adapter(&mut self) -> Option<AdapterId> {
        let has_time_left = self.steps_in_time_slice < STEPS_PER_TIME_SLICE;
        let first_id = self.current_adapter.0 + u64::from(!has_time_left);
        let running_adapters = self.schedulers.iter().flat_map(Scheduler::list_running_adapters);
        let adapter = running_adapters.min_by_key(|adapter| adapter.0.wrapping_sub(first_id))?;
        let continues_time_slice = has_time_left && adapter == self.current_adapter;
        self.steps_in_time_slice = if continues_time_slice { self.steps_in_time_slice + 1 } else { 1 };
        self.current_adapter = adapter;
        Some(adapter)
    }

    fn create_model_inputs(&self, adapter: AdapterId, batches: Vec<ScheduledBatch>) -> Vec<Arc<ModelInput>> {
        let dp_token_counts: Vec<_> = batches.iter().map(|scheduled| scheduled.batch.tokens.len()).collect();
        let is_decode = batches.iter().all(|scheduled| scheduled.sampled_rows.len() == scheduled.batch.tokens.len());
        let decode_lengths = is_decode.then(|| DecodeLengths {
            current: batches.iter().map(|scheduled| scheduled.batch.max_sequence_length()).max().unwrap_or(0),
            max: batches.iter().map(|scheduled| scheduled.max_final_length).max().unwrap_or(0),
        });
        let create_sample = |&(id, row): &(RequestId, u32)| {
            let ActiveRequest { request, sampled_count, .. } = &self.requests[id];
            SampleSpec::new(row, &request.sampling_params, request.rng_key.fold_in(*sampled_count as u64))
        };
        let create_input = |ScheduledBatch { batch, page_table_entries, sampled_rows, .. }| {
            let samples = sampled_rows.iter().map(create_sample).collect();
            let dp_token_counts = dp_token_counts.clone();
            Arc::new(ModelInput { adapter, batch, samples, page_table_entries, dp_token_counts, decode_lengths })
        };
        batches.into_iter().map(create_input).collect()
    }

    /// Continues or finishes a request with the token that it sampled.
    fn process_token(&mut self, request_id: RequestId, token: SampledToken) -> RequestOutput {
        if !token.logprob.is_finite() {
            self.remove_request(request_id);
            return RequestOutput::from_error(request_id, Error::NonFiniteLogprob);
        }
        let ActiveRequest { request, dp_index, sampled_count, .. } = &mut self.requests[request_id];
        *sampled_count += 1;
        let finish_reason = match request.sampling_params.stop_token_ids.contains(&token.id) {
            true => Some(FinishReason::Stop),
            false => (*sampled_count == request.max_tokens).then_some(FinishReason::Length),
        };
        if finish_reason.is_some() {
            self.remove_request(request_id);
        } else {
            self.max_current_length = self.max_current_length.max(request.prompt.len() + *sampled_count);
            self.schedulers[dp_index.expect("a scheduled request is routed")].append_token(request_id, token.id);
        }
        RequestOutput { request_id, tokens: vec![token], finish_reason, error: None }
    }
}
