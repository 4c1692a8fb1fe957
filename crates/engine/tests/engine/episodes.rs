//! Multi-turn episodes with synthetic observations. Each turn is a new request.

use std::collections::HashMap;

use common::RngKey;
use halfbyte_engine::{AdapterId, Completion, GenerationRequest};
use ops::Device;

use crate::fixtures::create_request;
use crate::policy::Policy;
use crate::support::sample_token_ids;

pub const TURN_COUNT: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct EpisodeOptions {
    /// Whether a prompt contains the earlier turns, or only the shared prefix and the latest observation.
    pub keeps_history: bool,
    /// Whether episode 0 starts its second turn only after all other episodes have finished.
    pub has_straggler: bool,
}

pub struct EpisodeResults {
    /// The turns of all episodes, ordered by episode.
    pub requests: Vec<GenerationRequest>,
    pub completions: Vec<Completion>,
    pub computed_token_count: usize,
    pub preemption_count: usize,
}

struct Episode<'a> {
    index: usize,
    prefix: &'a [u32],
    turns: Vec<(GenerationRequest, Completion)>,
    is_running: bool,
}

impl Episode<'_> {
    /// Episodes 0, 1 and 2 receive the same observations.
    fn create_next_request(&self, adapter: AdapterId, keeps_history: bool) -> GenerationRequest {
        let turn_index = self.turns.len();
        let observation_key = RngKey::new(self.index.max(2) as u64).fold_in(turn_index as u64);
        let history = match self.turns.last().filter(|_| keeps_history) {
            Some((request, completion)) => [&request.prompt[..], &completion.tokens].concat(),
            // Episode 4 drops the first token of its prefix, so it shares nothing with the others.
            None => self.prefix[usize::from(self.index == 4).min(self.prefix.len())..].to_vec(),
        };
        let prompt = [history, sample_token_ids(observation_key, 1 + 3 * turn_index)].concat();
        let rng_key = RngKey::new(9).fold_in(self.index as u64).fold_in(turn_index as u64);
        create_request(adapter, &prompt, 4 + self.index % 3, rng_key)
    }

    fn is_finished(&self) -> bool {
        self.turns.len() == TURN_COUNT && !self.is_running
    }
}

/// Runs one episode for each of `prefixes`, starting with an empty prefix cache.
pub fn run_episodes<D: Device>(policy: &mut Policy<D>, prefixes: &[&[u32]], options: EpisodeOptions) -> EpisodeResults {
    let engine = &mut policy.engine;
    engine.release_kv_cache().unwrap();
    let initial_stats = engine.get_generation_stats();
    let create_episode = |(index, &prefix)| Episode { index, prefix, turns: Vec::new(), is_running: false };
    let mut episodes: Vec<_> = prefixes.iter().enumerate().map(create_episode).collect();
    let mut episode_indices = HashMap::new();
    while !episodes.iter().all(Episode::is_finished) {
        let is_straggler_blocked = options.has_straggler && !episodes[1..].iter().all(Episode::is_finished);
        for episode in &mut episodes {
            let is_blocked = is_straggler_blocked && episode.index == 0 && !episode.turns.is_empty();
            if !episode.is_running && !episode.is_finished() && !is_blocked {
                let request = episode.create_next_request(policy.adapter, options.keeps_history);
                episode_indices.insert(engine.add_request(request.clone()).unwrap(), episode.index);
                episode.turns.push((request, Completion::default()));
                episode.is_running = true;
            }
        }
        for output in engine.step().unwrap() {
            let episode = &mut episodes[episode_indices[&output.request_id]];
            let (_, completion) = episode.turns.last_mut().unwrap();
            episode.is_running = !completion.append_output(output).unwrap();
        }
    }
    let stats = engine.get_generation_stats();
    let (requests, completions) = episodes.into_iter().flat_map(|episode| episode.turns).unzip();
    EpisodeResults {
        requests,
        completions,
        computed_token_count: stats.computed_token_count - initial_stats.computed_token_count,
        preemption_count: stats.preemption_count - initial_stats.preemption_count,
    }
}
