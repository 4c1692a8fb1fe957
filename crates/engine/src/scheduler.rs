//! Continuous batching for one data-parallel rank. This is host bookkeeping only.
//!
//! An admitted request gets a slot for each of its tokens, and its prompt enters the radix cache at once, before it is
//! computed. So the requests of a group share their prompt within one batch: whichever is scheduled first computes the
//! slots that are not yet written. A request that finishes, is aborted or is preempted leaves its tokens in the cache.
//! A preempted request later recomputes what was evicted, to the same bits. [`FairQueue`] selects which request is
//! admitted or preempted; within one group, the oldest is admitted and the youngest is preempted.

mod fair_queue;
mod request_state;

use std::sync::Arc;

use common::common_prefix_length;
use ops::{Batch, PageTableEntry};
use slotmap::SecondaryMap;

use self::fair_queue::{Candidate, Capacity, FairQueue, TokenBudget};
use self::request_state::{RequestState, RunningRequest};
use crate::adapter_id::AdapterId;
use crate::cache::{PAGE_SIZE, PageAllocator, PageTable, PageTableShape, RadixCache, get_page_slots};
use crate::request::{GroupId, RequestId};

/// One rank's part of a step.
#[derive(Default)]
pub struct ScheduledBatch {
    pub batch: Batch,
    pub page_table_entries: Vec<PageTableEntry>,
    /// The requests that sample a token, each with the row of `batch` that predicts it.
    pub sampled_rows: Vec<(RequestId, u32)>,
    /// The maximum length that a request in the batch can reach.
    pub max_final_length: usize,
}

/// The pages that a scheduler can use.
#[derive(Clone, Copy, Default)]
pub struct PageDemand {
    /// With these, no running or admissible request is ever preempted.
    pub active_count: usize,
    /// These further pages hold cached prefixes.
    pub cached_count: usize,
}

#[derive(Default)]
pub struct Scheduler {
    requests: SecondaryMap<RequestId, RequestState>,
    queue: FairQueue,
    /// In order of admission.
    running: Vec<RunningRequest>,
    pages: PageAllocator,
    radix_cache: RadixCache,
    page_table: PageTable,
    /// Beyond this many evictable pages, allocation evicts even if free pages remain.
    max_cached_pages: usize,
    /// The next waiting request did not fit, and no pages have been released since.
    is_admission_blocked: bool,
    admission_count: u64,
    preemption_count: usize,
}

impl Scheduler {
    pub fn preemption_count(&self) -> usize {
        self.preemption_count
    }

    pub fn pages(&self) -> &PageAllocator {
        &self.pages
    }

    pub fn get_request_count(&self) -> usize {
        self.requests.len()
    }

    /// Queues a request. The cache must come to hold `prompt.len() + max_tokens - 1` tokens before it is admitted.
    pub fn add_request(
        &mut self,
        id: RequestId,
        group: GroupId,
        adapter: AdapterId,
        prompt: Arc<[u32]>,
        max_tokens: usize,
    ) {
        let final_length = prompt.len() + max_tokens - 1;
        let shared_length = self.get_common_length(self.queue.get_last_waiting(group), adapter, &prompt);
        let state = RequestState { group, adapter, prompt, tokens: Vec::new(), final_length, shared_length };
        self.queue.add_waiting(group, id, state.get_size());
        self.requests.insert(id, state);
        self.is_admission_blocked &= !self.queue.has_several_groups();
    }

    /// Continues a request with the token that it sampled.
    pub fn append_token(&mut self, id: RequestId, token: u32) {
        self.requests[id].tokens.push(token);
    }

    /// Removes a request that has finished or is aborted.
    pub fn remove_request(&mut self, id: RequestId) {
        if let Some(index) = self.running.iter().position(|request| request.id == id) {
            self.release_request(index);
        }
        if let Some(state) = self.requests.remove(id) {
            self.queue.remove_waiting(state.group, id);
            self.is_admission_blocked = false;
        }
    }

    /// Forgets the keys and values of `adapter`, whose weights have changed. Its running requests start over.
    pub fn invalidate_adapter(&mut self, adapter: AdapterId) {
        while let Some(index) = self.running.iter().rposition(|request| self.requests[request.id].adapter == adapter) {
            self.release_request(index);
        }
        self.radix_cache.remove_adapter(adapter, &mut self.pages);
    }

    /// Forgets the whole KV cache and the page table. All running requests start over.
    pub fn reset_cache(&mut self) {
        while let Some(request) = self.running.pop() {
            self.requeue_request(&request);
        }
        self.pages = PageAllocator::default();
        self.radix_cache = RadixCache::default();
        self.page_table = PageTable::default();
        self.is_admission_blocked = false;
    }

    pub fn grow_cache(&mut self, page_count: usize, max_cached_pages: usize) {
        self.is_admission_blocked &= page_count == self.pages.capacity();
        self.pages.grow_capacity(page_count);
        self.max_cached_pages = max_cached_pages;
    }

    pub fn page_table_shape(&self) -> PageTableShape {
        self.page_table.shape()
    }

    pub fn grow_page_table(&mut self, shape: PageTableShape) {
        self.page_table.grow_table(shape);
        self.running.iter().for_each(|request| self.page_table.write_entries(request.table_row, 0, &request.slots));
    }

    /// Returns how much of `prompt` is in the radix cache.
    pub fn get_cached_length(&self, adapter: AdapterId, prompt: &[u32]) -> usize {
        self.radix_cache.get_match_length(adapter, get_cacheable_prefix(prompt))
    }

    /// Returns how much of `prompt` is cached, or is the prefix of the request that was added last to `group`.
    pub fn get_reusable_length(&self, group: GroupId, adapter: AdapterId, prompt: &[u32]) -> usize {
        self.get_reusable_length_after(self.queue.get_last_waiting(group), adapter, prompt)
    }

    fn get_reusable_length_after(&self, previous: Option<RequestId>, adapter: AdapterId, tokens: &[u32]) -> usize {
        self.get_common_length(previous, adapter, tokens).max(self.get_cached_length(adapter, tokens))
    }

    /// Returns how much of `tokens` the request `previous` will put in the radix cache.
    fn get_common_length(&self, previous: Option<RequestId>, adapter: AdapterId, tokens: &[u32]) -> usize {
        let previous = previous.map(|id| &self.requests[id]).filter(|state| state.adapter == adapter);
        previous.map_or(0, |state| {
            common_prefix_length(get_cacheable_prefix(state.get_tokens()), get_cacheable_prefix(tokens))
        })
    }

    /// Returns the demand of the requests that run after the next admission, or `None` if there will be none.
    pub fn estimate_page_demand(&self, max_running: usize) -> Option<PageDemand> {
        let candidate = self.select_candidate(max_running)?;
        let mut active_count = self.pages.pinned_count();
        for request in &self.running {
            active_count +=
                self.requests[request.id].final_length.saturating_sub(request.slots.len()).div_ceil(PAGE_SIZE);
        }
        let mut previous = None;
        for id in self.queue.list_waiting(candidate.group).take((max_running - self.running.len()).max(1)) {
            let state = &self.requests[id];
            let reusable_length = self.get_reusable_length_after(previous, state.adapter, state.get_tokens());
            active_count += (state.final_length - reusable_length).div_ceil(PAGE_SIZE);
            previous = Some(id);
        }
        Some(PageDemand { active_count, cached_count: self.pages.get_evictable_count() })
    }

    /// Gives running requests slots for their new tokens, preempting if necessary, and then admits waiting requests.
    pub fn allocate_slots(&mut self, max_running: usize) {
        self.is_admission_blocked &= !self.queue.advance_step();
        let mut index = 0;
        while let Some(request) = self.running.get(index) {
            let missing_count = self.requests[request.id].tokens.len().saturating_sub(request.slots.len());
            if missing_count.div_ceil(PAGE_SIZE) <= self.pages.get_available_count() {
                self.extend_slots(index);
                index += 1;
            } else {
                let victim_index = self.preempt_request(None, max_running).expect("a request is running");
                index -= usize::from(victim_index < index);
            }
        }
        while let Some(candidate) = self.select_candidate(max_running) {
            if self.admit_request(candidate, max_running) {
                continue;
            }
            if !self.running.is_empty() {
                self.is_admission_blocked = true;
                break;
            }
            // The cached prefix is spread over too many partly used pages. Recomputing it packs it.
            let has_evicted = self.pages.get_evictable_count() > 0;
            assert!(has_evicted, "a KV cache of {} pages cannot hold one request", self.pages.capacity());
            while self.radix_cache.evict_page(&mut self.pages) {}
        }
    }

    /// Returns the adapter of each running request.
    pub fn list_running_adapters(&self) -> impl Iterator<Item = AdapterId> {
        self.running.iter().map(|request| self.requests[request.id].adapter)
    }

    /// Schedules up to `max_batch_tokens` tokens of the running requests on `adapter`, oldest request first, except for
    /// those that [`TokenBudget`] reserves.
    pub fn schedule_batch(&mut self, adapter: AdapterId, max_batch_tokens: usize) -> ScheduledBatch {
        let page_table_entries = self.page_table.take_pending_entries();
        let mut scheduled = ScheduledBatch { page_table_entries, ..ScheduledBatch::default() };
        let mut previous_index = None;
        let get_demand = |request: &RunningRequest| {
            let state = &self.requests[request.id];
            let uncomputed_count = state.tokens.len() - request.computed_length.max(request.cached_length);
            (state.adapter == adapter).then_some((state.group, uncomputed_count))
        };
        let competing_requests = if self.queue.has_several_groups() { &self.running[..] } else { &[] };
        let mut budget = TokenBudget::new(max_batch_tokens, competing_requests.iter().filter_map(get_demand));
        for index in 0..self.running.len() {
            let group = self.requests[self.running[index].id].group;
            while self.requests[self.running[index].id].adapter == adapter
                && let Some(positions) = self.take_positions(index, budget.get_available_count(group))
            {
                budget.consume_tokens(group, positions.len());
                let shared_length = previous_index.map_or(0, |previous| self.get_shared_length(previous, index));
                let previous_length = scheduled.batch.segments.last().map_or(0, |segment| segment.sequence_length());
                let request = &self.running[index];
                let state = &self.requests[request.id];
                scheduled.batch.push_segment(
                    &state.tokens[positions.clone()],
                    &request.slots[positions.clone()],
                    positions.start,
                    self.page_table.get_row_offset(request.table_row),
                    shared_length.min(previous_length).min(positions.end),
                );
                if positions.end == state.tokens.len() {
                    scheduled.sampled_rows.push((request.id, scheduled.batch.tokens.len() as u32 - 1));
                }
                scheduled.max_final_length = scheduled.max_final_length.max(state.final_length);
                previous_index = Some(index);
            }
        }
        scheduled
    }

    /// Returns the next run of at most `max_count` unwritten positions of a running request, and marks it as written.
    fn take_positions(&mut self, index: usize, max_count: usize) -> Option<std::ops::Range<usize>> {
        let request = &mut self.running[index];
        let slots = &request.slots[..self.requests[request.id].tokens.len()];
        let written_count =
            slots[request.computed_length..].iter().take_while(|&&slot| self.pages.is_written(slot)).count();
        let start = request.computed_length + written_count;
        let count = slots[start..].iter().take(max_count).take_while(|&&slot| !self.pages.is_written(slot)).count();
        self.pages.mark_written(&slots[start..start + count]);
        request.computed_length = start + count;
        (count > 0).then_some(start..start + count)
    }

    /// Returns the number of leading slots that two running requests share. It is computed once for each pair.
    fn get_shared_length(&mut self, previous_index: usize, index: usize) -> usize {
        let previous = &self.running[previous_index];
        let request = &self.running[index];
        let length = match request.shared_prefix {
            Some((admission_index, length)) if admission_index == previous.admission_index => length,
            _ => common_prefix_length(&previous.slots, &request.slots),
        };
        self.running[index].shared_prefix = Some((previous.admission_index, length));
        length
    }

    fn get_capacity(&self, max_running: usize) -> Capacity {
        Capacity {
            running_count: max_running,
            token_count: self.pages.capacity().max(self.max_cached_pages) * PAGE_SIZE,
        }
    }

    /// Returns the request to admit next, unless it is known that none can be admitted.
    fn select_candidate(&self, max_running: usize) -> Option<Candidate> {
        let has_room = self.running.len() < max_running || self.queue.has_several_groups();
        let can_admit = has_room && self.queue.waiting_count() > 0 && !self.is_admission_blocked;
        can_admit.then(|| self.queue.select_candidate(self.get_capacity(max_running)))?
    }

    /// Admits `candidate`, if necessary after preempting requests of larger groups. Returns whether it fits.
    fn admit_request(&mut self, candidate: Candidate, max_running: usize) -> bool {
        while self.running.len() >= max_running || !self.try_admit_request(candidate.id) {
            if self.preempt_request(Some(candidate), max_running).is_none() {
                return false;
            }
        }
        true
    }

    /// Preempts a request for `candidate`, or else for a running request. Returns its index among the running ones.
    fn preempt_request(&mut self, candidate: Option<Candidate>, max_running: usize) -> Option<usize> {
        let running_groups = self.running.iter().map(|request| self.requests[request.id].group);
        let index = self.queue.select_victim(running_groups, candidate, self.get_capacity(max_running))?;
        self.release_request(index);
        self.preemption_count += 1;
        Some(index)
    }

    /// Admits `id`, the first waiting request of its group, if its tokens fit.
    fn try_admit_request(&mut self, id: RequestId) -> bool {
        let state = &mut self.requests[id];
        if state.tokens.is_empty() {
            state.tokens = state.prompt.to_vec();
        }
        let state = &self.requests[id];
        let prefix = get_cacheable_prefix(&state.tokens);
        let (matched_node, cached_length) = self.radix_cache.match_prefix(state.adapter, prefix, &mut self.pages);
        self.radix_cache.lock_prefix(matched_node, &mut self.pages);
        // One reserved page for each request that can still grow keeps the new request from being preempted at once.
        let can_grow = |request: &&RunningRequest| request.slots.len() < self.requests[request.id].final_length;
        let reserved_count = self.running.iter().filter(can_grow).count();
        let required_count = (state.tokens.len() - cached_length).div_ceil(PAGE_SIZE);
        if required_count + reserved_count > self.pages.get_available_count() {
            self.radix_cache.unlock_prefix(matched_node, &mut self.pages);
            return false;
        }

        let slots = self.radix_cache.get_prefix_slots(matched_node);
        let table_row = self.page_table.allocate_row();
        self.page_table.write_entries(table_row, 0, &slots);
        self.queue.start_request(state.group);
        self.admission_count += 1;
        self.running.push(RunningRequest {
            id,
            admission_index: self.admission_count,
            slots,
            cached_length,
            locked_node: matched_node,
            computed_length: 0,
            accounted_length: state.tokens.len(),
            table_row,
            shared_prefix: None,
        });
        let index = self.running.len() - 1;
        self.extend_slots(index);

        let state = &self.requests[id];
        let request = &mut self.running[index];
        let prefix = get_cacheable_prefix(&state.tokens);
        request.locked_node = self.radix_cache.insert_sequence(state.adapter, prefix, &request.slots, &mut self.pages);
        self.radix_cache.lock_prefix(request.locked_node, &mut self.pages);
        self.radix_cache.unlock_prefix(matched_node, &mut self.pages);
        true
    }

    /// Allocates pages until each token of a running request has a slot. Enough pages must be available.
    fn extend_slots(&mut self, index: usize) {
        let request = &mut self.running[index];
        let first_position = request.slots.len();
        let state = &self.requests[request.id];
        if first_position < state.tokens.len() {
            self.queue.add_tokens(state.group, state.tokens.len() - request.accounted_length);
            request.accounted_length = state.tokens.len();
        }
        while request.slots.len() < state.tokens.len() {
            if self.pages.get_evictable_count() > self.max_cached_pages {
                self.radix_cache.evict_page(&mut self.pages);
            }
            match self.pages.allocate_page() {
                Some(page) => request.slots.extend(get_page_slots(page)),
                None => assert!(self.radix_cache.evict_page(&mut self.pages), "all pages are pinned"),
            }
        }
        self.page_table.write_entries(request.table_row, first_position, &request.slots[first_position..]);
    }

    /// Makes a running request wait, and leaves its computed tokens in the radix cache.
    fn release_request(&mut self, index: usize) {
        let request = self.running.remove(index);
        let state = &self.requests[request.id];
        let computed_tokens = &state.tokens[..request.computed_length];
        self.radix_cache.insert_sequence(state.adapter, computed_tokens, &request.slots, &mut self.pages);
        self.radix_cache.unlock_prefix(request.locked_node, &mut self.pages);
        self.pages.unpin_pages(&request.slots[request.cached_length..]);
        self.pages.release_pages(&request.slots[request.cached_length..]);
        self.page_table.free_row(request.table_row);
        self.is_admission_blocked = false;
        self.requeue_request(&request);
    }

    fn requeue_request(&mut self, request: &RunningRequest) {
        let state = &self.requests[request.id];
        self.queue.add_tokens(state.group, state.tokens.len() - request.accounted_length);
        self.queue.stop_request(state.group, request.id, state.get_size());
    }
}

/// Returns all tokens but the last, which must go through the model to produce logits.
fn get_cacheable_prefix(tokens: &[u32]) -> &[u32] {
    &tokens[..tokens.len() - 1]
}

#[cfg(test)]
mod tests;
