//! The order in which groups of requests are admitted, preempted and given tokens of a batch.
//!
//! This is dominant resource fairness over running requests and KV cache slots, in units of one [`SHARE_COUNT`]th of
//! each. Groups with equal share counts are served in order of arrival, so that they finish one after the other and
//! their requests stay adjacent in a batch.

use std::collections::{BTreeMap, VecDeque};

use crate::request::{GroupId, RequestId};

const SHARE_COUNT: usize = 8;
/// A group's last running request is not preempted for an admission until the group has run for this many steps, and
/// the oldest group is admitted first once it has waited as long. So small groups cannot starve a large one either.
const TIME_SLICE_STEPS: u64 = 64;

/// The resources that groups share.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub running_count: usize,
    pub token_count: usize,
}

/// The KV cache slots that one request needs.
#[derive(Clone, Copy)]
pub struct RequestSize {
    pub length: usize,
    /// The length of the prefix that it has in common with the previous request of its group.
    pub shared_length: usize,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    running_count: usize,
    unshared_token_count: usize,
    max_shared_length: usize,
}

impl Usage {
    fn with_request(self, size: RequestSize) -> Self {
        Self {
            running_count: self.running_count + 1,
            unshared_token_count: self.unshared_token_count + size.length - size.shared_length,
            max_shared_length: self.max_shared_length.max(size.shared_length),
        }
    }

    fn get_share_count(self, capacity: Capacity) -> usize {
        // A shared prefix is among the unshared tokens only while the first request that has it runs.
        let token_count = self.unshared_token_count.max(self.max_shared_length);
        let running_shares = self.running_count.div_ceil(capacity.running_count.div_ceil(SHARE_COUNT));
        running_shares.max((token_count * SHARE_COUNT).div_ceil(capacity.token_count.max(1)))
    }
}

#[derive(Default)]
struct Group {
    waiting: VecDeque<(RequestId, RequestSize)>,
    usage: Usage,
    /// The step at which the group arrived, or last changed between running and not running.
    transition_step: u64,
}

/// The request to admit next.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub id: RequestId,
    pub group: GroupId,
    /// The share count of its group after the admission.
    share_count: usize,
}

/// The waiting requests and the resource usage of each group that has requests.
#[derive(Default)]
pub struct FairQueue {
    groups: BTreeMap<GroupId, Group>,
    waiting_count: usize,
    step_count: u64,
}

impl FairQueue {
    pub fn waiting_count(&self) -> usize {
        self.waiting_count
    }

    pub fn has_several_groups(&self) -> bool {
        self.groups.len() > 1
    }

    /// Counts a step, and returns whether a blocked admission should be tried again, because usage and times change.
    pub fn advance_step(&mut self) -> bool {
        self.step_count += 1;
        self.has_several_groups() && self.step_count.is_multiple_of(TIME_SLICE_STEPS / 4)
    }

    /// Returns the last waiting request of `group`.
    pub fn get_last_waiting(&self, group: GroupId) -> Option<RequestId> {
        self.groups.get(&group)?.waiting.back().map(|&(id, _)| id)
    }

    pub fn add_waiting(&mut self, group: GroupId, id: RequestId, size: RequestSize) {
        let create_group = || Group { transition_step: self.step_count, ..Group::default() };
        self.groups.entry(group).or_insert_with(create_group).waiting.push_back((id, size));
        self.waiting_count += 1;
    }

    pub fn remove_waiting(&mut self, group: GroupId, id: RequestId) {
        let state = self.get_group_mut(group);
        let index = state.waiting.iter().position(|&(waiting_id, _)| waiting_id == id).expect("the request waits");
        state.waiting.remove(index);
        if state.waiting.is_empty() && state.usage.running_count == 0 {
            self.groups.remove(&group);
        }
        self.waiting_count -= 1;
    }

    /// Records that the first waiting request of `group` runs.
    pub fn start_request(&mut self, group: GroupId) {
        let step_count = self.step_count;
        let state = self.get_group_mut(group);
        let (_, size) = state.waiting.pop_front().expect("the group has a waiting request");
        state.usage = state.usage.with_request(size);
        if state.usage.running_count == 1 {
            state.transition_step = step_count;
        }
        self.waiting_count -= 1;
    }

    /// Records that a running request of `group` has grown by `token_count`.
    pub fn add_tokens(&mut self, group: GroupId, token_count: usize) {
        self.get_group_mut(group).usage.unshared_token_count += token_count;
    }

    /// Makes a running request the first waiting one of its `group`.
    pub fn stop_request(&mut self, group: GroupId, id: RequestId, size: RequestSize) {
        let step_count = self.step_count;
        let state = self.get_group_mut(group);
        state.waiting.push_front((id, size));
        state.usage.running_count -= 1;
        state.usage.unshared_token_count -= size.length - size.shared_length;
        if state.usage.running_count == 0 {
            state.usage = Usage::default();
            state.transition_step = step_count;
        }
        self.waiting_count += 1;
    }

    /// Returns the first waiting request of the group that would have the fewest shares after its admission.
    pub fn select_candidate(&self, capacity: Capacity) -> Option<Candidate> {
        let mut best: Option<Candidate> = None;
        for (index, (&group, state)) in self.groups.iter().enumerate() {
            let Some(&(id, size)) = state.waiting.front() else { continue };
            let candidate =
                Candidate { id, group, share_count: state.usage.with_request(size).get_share_count(capacity) };
            let is_starving = index == 0 && state.usage.running_count == 0 && self.has_time_slice_ended(state);
            if is_starving || candidate.share_count == 1 {
                return Some(candidate);
            }
            best = best.filter(|best| best.share_count <= candidate.share_count).or(Some(candidate));
        }
        best
    }

    /// Returns the waiting requests: those of `first_group`, and then the others in order of arrival.
    pub fn list_waiting(&self, first_group: GroupId) -> impl Iterator<Item = RequestId> {
        let other_groups = self.groups.iter().filter(move |&(&group, _)| group != first_group).map(|(_, state)| state);
        self.groups
            .get(&first_group)
            .into_iter()
            .chain(other_groups)
            .flat_map(|state| &state.waiting)
            .map(|&(id, _)| id)
    }

    /// Returns the index of the request to preempt, given the group of each running request, oldest first: the youngest
    /// request of the groups with the most shares. For the admission of `candidate`, they must be more than its own.
    pub fn select_victim(
        &self,
        running_groups: impl Iterator<Item = GroupId>,
        candidate: Option<Candidate>,
        capacity: Capacity,
    ) -> Option<usize> {
        let victims = running_groups.enumerate().filter_map(|(index, group)| {
            let state = &self.groups[&group];
            let share_count = state.usage.get_share_count(capacity);
            let is_protected = state.usage.running_count == 1 && !self.has_time_slice_ended(state);
            let is_eligible = candidate.is_none_or(|candidate| share_count > candidate.share_count && !is_protected);
            is_eligible.then_some((share_count, index))
        });
        victims.max().map(|(_, index)| index)
    }

    fn has_time_slice_ended(&self, state: &Group) -> bool {
        self.step_count - state.transition_step >= TIME_SLICE_STEPS
    }

    fn get_group_mut(&mut self, group: GroupId) -> &mut Group {
        self.groups.get_mut(&group).expect("a group exists while it has requests")
    }
}

/// The tokens of one batch. If they do not suffice, half of them are reserved for the groups that need the fewest.
pub struct TokenBudget {
    unreserved_count: usize,
    reserved_counts: BTreeMap<GroupId, usize>,
}

impl TokenBudget {
    /// `demands` has the group and the number of uncomputed tokens of each request that competes for `token_count`.
    pub fn new(token_count: usize, demands: impl Iterator<Item = (GroupId, usize)> + Clone) -> Self {
        let mut budget = Self { unreserved_count: token_count, reserved_counts: BTreeMap::new() };
        if demands.clone().map(|(_, count)| count).sum::<usize>() <= token_count {
            return budget;
        }
        demands.for_each(|(group, count)| *budget.reserved_counts.entry(group).or_default() += count);
        let mut counts: Vec<_> = budget.reserved_counts.values_mut().collect();
        counts.sort();
        for count in counts {
            *count = (*count).min(budget.unreserved_count - token_count.div_ceil(2));
            budget.unreserved_count -= *count;
        }
        budget
    }

    pub fn get_available_count(&self, group: GroupId) -> usize {
        self.unreserved_count + self.reserved_counts.get(&group).unwrap_or(&0)
    }

    pub fn consume_tokens(&mut self, group: GroupId, mut token_count: usize) {
        if let Some(reserved_count) = self.reserved_counts.get_mut(&group) {
            let consumed_count = token_count.min(*reserved_count);
            *reserved_count -= consumed_count;
            token_count -= consumed_count;
        }
        self.unreserved_count -= token_count;
    }
}
