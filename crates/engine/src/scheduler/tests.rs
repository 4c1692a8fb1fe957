//! The scheduler against a simulated device, on which a slot holds a hash of the adapter and the prefix that wrote it.

use common::RngKey;
use slotmap::SlotMap;

use super::*;
use crate::cache::get_slot_count;

const ADAPTERS: [AdapterId; 2] = [AdapterId::BASE, AdapterId(1)];

struct Simulation {
    scheduler: Scheduler,
    max_running: usize,
    /// The group of the requests that are added.
    group: GroupId,
    /// The number of tokens that each unfinished request has yet to sample.
    remaining_counts: SlotMap<RequestId, usize>,
    /// The tokens of finished requests, which later prompts extend.
    transcripts: Vec<Vec<u32>>,
    adapter_versions: [u64; 2],
    device_table: Vec<u32>,
    device_cache: Vec<Option<RngKey>>,
}

impl Simulation {
    fn new(page_count: usize, max_running: usize, row_length: usize) -> Self {
        let mut simulation = Self {
            scheduler: Scheduler::default(),
            max_running,
            group: GroupId::default(),
            remaining_counts: SlotMap::default(),
            transcripts: vec![vec![]],
            adapter_versions: [0; 2],
            device_table: Vec::new(),
            device_cache: Vec::new(),
        };
        simulation.grow_cache(page_count, row_length);
        simulation
    }

    fn grow_cache(&mut self, page_count: usize, row_length: usize) {
        let shape = PageTableShape { row_count: self.max_running, row_length };
        self.scheduler.grow_cache(page_count, page_count * 3 / 4);
        self.scheduler.grow_page_table(shape);
        self.device_table = vec![0; shape.get_entry_count()];
        self.device_cache.resize(get_slot_count(page_count), None);
    }

    fn add_request(&mut self, adapter: AdapterId, prompt: &[u32], max_tokens: usize) -> RequestId {
        let id = self.remaining_counts.insert(max_tokens);
        self.scheduler.add_request(id, self.group, adapter, prompt.into(), max_tokens);
        id
    }

    fn remove_request(&mut self, id: RequestId) {
        self.remaining_counts.remove(id);
        self.scheduler.remove_request(id);
    }

    /// Runs one batch, and checks that every sampled row has attended to exactly its own prefix.
    fn run_step(&mut self, max_batch_tokens: usize) -> ScheduledBatch {
        self.scheduler.allocate_slots(self.max_running);
        let Some(adapter) = self.scheduler.list_running_adapters().next() else {
            assert!(self.remaining_counts.is_empty(), "requests wait while none runs");
            return ScheduledBatch::default();
        };
        let scheduled = self.scheduler.schedule_batch(adapter, max_batch_tokens);
        assert!((1..=max_batch_tokens).contains(&scheduled.batch.tokens.len()));
        let root = RngKey::new(adapter.0).fold_in(self.adapter_versions[adapter.0 as usize]);
        self.run_forward(&scheduled, root);
        for &(id, row) in &scheduled.sampled_rows {
            let tokens = &self.scheduler.requests[id].tokens;
            let expected = tokens.iter().fold(root, |hash, &token| hash.fold_in(token.into()));
            assert_eq!(self.device_cache[scheduled.batch.slot_mapping[row as usize] as usize], Some(expected));
            // Few distinct tokens, so that siblings often sample the same ones.
            let token = expected.fold_in(row.into()).sample_below(2) as u32;
            self.remaining_counts[id] -= 1;
            if self.remaining_counts[id] == 0 {
                self.transcripts.push([tokens, &[token][..]].concat());
                self.remove_request(id);
            } else {
                self.scheduler.append_token(id, token);
            }
        }
        scheduled
    }

    fn run_forward(&mut self, scheduled: &ScheduledBatch, root: RngKey) {
        let mut indices: Vec<_> = scheduled.page_table_entries.iter().map(|entry| entry.index).collect();
        indices.sort_unstable();
        assert!(indices.is_sorted_by(|left, right| left < right), "an update writes each entry once");
        scheduled.page_table_entries.iter().for_each(|entry| self.device_table[entry.index as usize] = entry.slot);
        let batch = &scheduled.batch;
        let mut previous_slots: &[u32] = &[];
        for segment in &batch.segments {
            let slots = &self.device_table[segment.table_offset..][..segment.sequence_length()];
            assert_eq!(slots[segment.first_position..], batch.slot_mapping[segment.rows.clone()]);
            assert_eq!(segment.shared_prefix_length, common_prefix_length(previous_slots, slots));
            // A stale or unwritten slot anywhere in the prefix breaks the chain of hashes.
            let mut hash = root;
            for &slot in &slots[..segment.first_position] {
                let cached = self.device_cache[slot as usize].expect("the slot is written");
                assert!((0..4).any(|token| hash.fold_in(token) == cached), "slot {slot} holds another prefix");
                hash = cached;
            }
            for row in segment.rows.clone() {
                hash = hash.fold_in(batch.tokens[row].into());
                self.device_cache[batch.slot_mapping[row] as usize] = Some(hash);
            }
            previous_slots = slots;
        }
    }

    /// Returns the number of tokens that were computed.
    fn run_until_idle(&mut self, max_batch_tokens: usize) -> usize {
        let mut token_count = 0;
        while !self.remaining_counts.is_empty() {
            token_count += self.run_step(max_batch_tokens).batch.tokens.len();
            self.check_integrity();
        }
        token_count
    }

    /// Adds a short request in a new group, and returns the number of steps until it has finished.
    fn run_small_request(&mut self, max_batch_tokens: usize) -> usize {
        self.group.0 += 1;
        let id = self.add_request(AdapterId::BASE, &[2; 20], 4);
        let mut step_count = 0;
        while self.remaining_counts.contains_key(id) {
            self.run_step(max_batch_tokens);
            self.check_integrity();
            step_count += 1;
        }
        step_count
    }

    fn check_integrity(&self) {
        let Scheduler { requests, queue, running, pages, radix_cache, .. } = &self.scheduler;
        radix_cache.check_integrity(running.iter().map(|request| request.locked_node));
        let request_slots = running.iter().map(|request| (&request.slots[request.cached_length..], true));
        pages.check_integrity(radix_cache.list_page_owners().chain(request_slots));
        assert!(running.len() <= self.max_running);
        assert_eq!(queue.waiting_count() + running.len(), requests.len());
        assert_eq!(requests.len(), self.remaining_counts.len());
    }
}

#[test]
fn invariants_hold_after_every_step_with_aborts_and_preemption() {
    let mut preemption_count = 0;
    for seed in 0..48 {
        // Each cache can just hold the longest request.
        let mut page_count = 10 + seed as usize % 3 * 6;
        let mut simulation = Simulation::new(page_count, 1 + seed as usize % 8, 176);
        for iteration in 0..600 {
            let key = RngKey::new(seed).fold_in(iteration);
            let sample_below = |name, bound: usize| key.fold_in_name(name).sample_below(bound as u64) as usize;
            let adapter = ADAPTERS[sample_below("adapter", 2)];
            match sample_below("event", 100) {
                0..25 if simulation.remaining_counts.len() < 12 => {
                    let transcript = simulation.transcripts.iter().rev().take(4).cycle().nth(sample_below("parent", 4));
                    let mut prompt = transcript.unwrap().clone();
                    prompt.truncate(sample_below("kept", 100).min(40));
                    let new_tokens =
                        (0..=sample_below("added", 30)).map(|index| key.fold_in(index as u64).sample_below(4));
                    prompt.extend(new_tokens.map(|token| token as u32));
                    simulation.group = GroupId(if seed < 24 { 0 } else { iteration });
                    for _ in 0..=sample_below("siblings", 3) {
                        simulation.add_request(adapter, &prompt, 1 + sample_below("max_tokens", 90));
                    }
                }
                25..31 => {
                    let aborted = simulation.remaining_counts.keys().nth(sample_below("aborted", 8));
                    aborted.into_iter().for_each(|id| simulation.remove_request(id));
                }
                31 => {
                    simulation.adapter_versions[adapter.0 as usize] += 1;
                    simulation.scheduler.invalidate_adapter(adapter);
                }
                32 => {
                    page_count += 1;
                    simulation.grow_cache(page_count, simulation.scheduler.page_table_shape().row_length + PAGE_SIZE);
                }
                33 => {
                    simulation.scheduler.reset_cache();
                    simulation.device_cache.clear();
                    simulation.grow_cache(page_count, 176);
                }
                _ => _ = simulation.run_step([3, 40, 1000][sample_below("budget", 3)]),
            }
            simulation.check_integrity();
        }
        simulation.run_until_idle(64);
        let scheduler = &mut simulation.scheduler;
        preemption_count += scheduler.preemption_count;
        while scheduler.radix_cache.evict_page(&mut scheduler.pages) {}
        assert_eq!(scheduler.pages.pinned_count(), 0);
        assert_eq!(scheduler.pages.get_evictable_count(), 0);
        assert!(scheduler.radix_cache.list_page_owners().count() <= ADAPTERS.len(), "only roots remain");
    }
    assert!(preemption_count > 50, "{preemption_count}");
}

#[test]
fn group_computes_its_prompt_once_and_a_later_turn_hits_the_cache() {
    let mut simulation = Simulation::new(64, 8, 256);
    for _ in 0..4 {
        simulation.add_request(AdapterId::BASE, &[3; 37], 5);
    }
    let demand = simulation.scheduler.estimate_page_demand(8).unwrap();
    assert_eq!(simulation.run_until_idle(1000), 36 + 4 * 5);
    assert_eq!(simulation.scheduler.pages.get_touched_count(), demand.active_count);

    let next_prompt = [simulation.transcripts.last().unwrap(), &[2; 7][..]].concat();
    simulation.add_request(AdapterId::BASE, &next_prompt, 1);
    // The last sampled token of the first turn has not been read yet.
    assert_eq!(simulation.run_until_idle(1000), 1 + 7);
    simulation.add_request(AdapterId(1), &next_prompt, 1);
    assert_eq!(simulation.run_until_idle(1000), next_prompt.len());
}

#[test]
fn decode_steps_send_the_same_amount_at_any_context_length() {
    let count_sent_entries = |prompt_length: usize| {
        let mut simulation = Simulation::new(1200, 4, prompt_length + 64);
        (0..4).for_each(|token| _ = simulation.add_request(AdapterId::BASE, &vec![token; prompt_length], 40));
        simulation.run_step(usize::MAX);
        (0..32).map(|_| simulation.run_step(usize::MAX).page_table_entries.len()).sum::<usize>()
    };
    assert_eq!(count_sent_entries(16), 4 * 32);
    assert_eq!(count_sent_entries(4096), 4 * 32);
}

#[test]
fn large_group_does_not_delay_a_small_one() {
    // The large group exhausts, in turn, the running requests, the batch's tokens, and the pages.
    for (sample_count, prompt_length, max_tokens, page_count) in
        [(99, 3, 300, 999), (1, 3000, 9, 999), (16, 3, 300, 40)]
    {
        let mut simulation = Simulation::new(page_count, 16, 3072);
        for _ in 0..sample_count {
            simulation.add_request(AdapterId::BASE, &vec![3; prompt_length], max_tokens);
        }
        (0..40).for_each(|_| _ = simulation.run_step(64));
        assert_eq!(simulation.run_small_request(64), 4, "{sample_count} samples of {prompt_length} + {max_tokens}");
    }
}

#[test]
fn request_that_fills_the_cache_alternates_with_small_ones() {
    let mut simulation = Simulation::new(40, 16, 656);
    let large_id = simulation.add_request(AdapterId::BASE, &[3; 620], 20);
    simulation.run_step(8);
    // One time slice, the interval between admission attempts, and its own steps. The large request takes 97.
    assert!(simulation.run_small_request(8) <= 64 + 16 + 6);
    for step_index in 0..400 {
        if step_index % 3 == 0 {
            simulation.group.0 += 1;
            simulation.add_request(AdapterId::BASE, &[2; 20], 4);
        }
        simulation.run_step(64);
    }
    assert!(!simulation.remaining_counts.contains_key(large_id));
}
