//! The loop that steps the generation source for concurrent episodes. No episode waits for another.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use common::{CancellationToken, ProgressSpan, ensure_not_cancelled, get_runtime};
use engine::Completion;
use envs::RewardResult;
use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::episode::{EpisodeEvent, EpisodeSettings, EpisodeTask};
use crate::error::{Error, Result};
use crate::generator::RolloutRequest;
use crate::source::GenerationSource;
use crate::trajectory::{Trajectory, TrajectoryGroup};

/// After a step, the episodes that it has completed get the step's duration divided by this to request their next
/// turn. Episodes with a fast environment then stay in one batch, and slow ones delay the others only slightly.
const GRACE_PERIOD_DIVISOR: u32 = 16;

/// Runs the episodes of one [`RolloutRequest`]. Dropping it cancels those that are unfinished, and waits for them.
pub(super) struct EpisodeDriver<'a> {
    settings: &'a Arc<EpisodeSettings>,
    source: &'a mut dyn GenerationSource,
    request: RolloutRequest<'a>,
    cancellation_token: CancellationToken,
    event_sender: mpsc::Sender<EpisodeEvent>,
    event_receiver: mpsc::Receiver<EpisodeEvent>,
    started_count: usize,
    running_count: usize,
    /// The episodes that have a request in the source, by index.
    completion_senders: HashMap<usize, oneshot::Sender<Completion>>,
    /// The finished trajectories of unfinished groups, by prompt index and sample index.
    trajectories: Vec<Vec<Option<Trajectory>>>,
    /// The number of unfinished episodes of each prompt.
    unfinished_counts: Vec<usize>,
}

impl<'a> EpisodeDriver<'a> {
    pub fn new(
        settings: &'a Arc<EpisodeSettings>,
        source: &'a mut dyn GenerationSource,
        request: RolloutRequest<'a>,
    ) -> Self {
        let (event_sender, event_receiver) = mpsc::channel();
        Self {
            settings,
            source,
            request,
            cancellation_token: request.progress.cancellation_token.child_token(),
            event_sender,
            event_receiver,
            started_count: 0,
            running_count: 0,
            completion_senders: HashMap::new(),
            trajectories: vec![vec![None; request.samples_per_prompt]; request.prompts.len()],
            unfinished_counts: vec![request.samples_per_prompt; request.prompts.len()],
        }
    }

    /// Runs all episodes, and passes each group to `on_group` when its last episode ends. Returns the time spent in
    /// the source.
    pub fn run_episodes(&mut self, on_group: &mut dyn FnMut(TrajectoryGroup)) -> Result<Duration> {
        let episode_count = self.request.prompts.len() * self.request.samples_per_prompt;
        let progress = ProgressSpan::new("episodes", Some(episode_count));
        let mut generation_time = Duration::ZERO;
        // The number of episodes that the last step has completed, and that have not sent their next event.
        let mut awaited_count = 0_usize;
        let mut grace_deadline = Instant::now();
        loop {
            while self.started_count < episode_count && self.running_count < self.settings.config.concurrency {
                self.spawn_next_episode();
            }
            if self.running_count == 0 {
                return Ok(generation_time);
            }
            let event = match (self.completion_senders.is_empty(), awaited_count) {
                // Environments observe the cancellation token, so cancellation also ends this wait.
                (true, _) => self.event_receiver.recv().ok(),
                (false, 0) => self.event_receiver.try_recv().ok(),
                (false, _) => {
                    self.event_receiver.recv_timeout(grace_deadline.saturating_duration_since(Instant::now())).ok()
                }
            };
            awaited_count = awaited_count.saturating_sub(1);
            match event {
                Some(EpisodeEvent::TurnRequested { request, completion_sender }) => {
                    self.completion_senders.insert(request.request_id, completion_sender);
                    self.source.add_request(request)?;
                }
                Some(EpisodeEvent::Finished { episode_index, result }) => {
                    self.running_count -= 1;
                    let result = result.unwrap_or_else(|payload| resume_unwind(payload));
                    self.finish_episode(episode_index, result)?.into_iter().for_each(&mut *on_group);
                    progress.advance_by(1);
                }
                None => {
                    let step_start = Instant::now();
                    awaited_count = self.step_source()?;
                    let step_duration = step_start.elapsed();
                    generation_time += step_duration;
                    grace_deadline = Instant::now() + step_duration / GRACE_PERIOD_DIVISOR;
                }
            }
        }
    }

    fn spawn_next_episode(&mut self) {
        let episode_index = self.started_count;
        let prompt_index = episode_index / self.request.samples_per_prompt;
        let task = EpisodeTask {
            settings: Arc::clone(self.settings),
            prompt: Arc::clone(self.request.prompts[prompt_index]),
            sampling_params: Arc::clone(self.request.sampling_params),
            episode_index,
            sample_index: episode_index % self.request.samples_per_prompt,
            group_key: self.request.get_group_key(prompt_index),
            event_sender: self.event_sender.clone(),
            cancellation_token: self.cancellation_token.clone(),
        };
        let event_sender = self.event_sender.clone();
        get_runtime().spawn(async move {
            let result = AssertUnwindSafe(task.run_episode()).catch_unwind().await;
            // The task must not outlive the rollout as the last owner of the environment, whose drop may block.
            drop(task);
            _ = event_sender.send(EpisodeEvent::Finished { episode_index, result: Box::new(result) });
        });
        self.started_count += 1;
        self.running_count += 1;
    }

    /// Steps the source, and resumes the episodes whose request has finished. Returns their number.
    fn step_source(&mut self) -> Result<usize> {
        let finished_requests = self.source.step()?.finished_requests;
        let finished_count = finished_requests.len();
        for finished in finished_requests {
            let sender = self.completion_senders.remove(&finished.request_id).expect("an episode added the request");
            _ = sender.send(finished.completion);
        }
        Ok(finished_count)
    }

    /// Stores the result of an episode. Returns its group if that is now complete.
    fn finish_episode(&mut self, episode_index: usize, result: Result<Trajectory>) -> Result<Option<TrajectoryGroup>> {
        // Cancellation makes an environment fail, so it takes precedence over that error.
        ensure_not_cancelled(&self.cancellation_token)?;
        let prompt_index = episode_index / self.request.samples_per_prompt;
        let sample_index = episode_index % self.request.samples_per_prompt;
        let trajectory = result.or_else(|error| {
            let is_episode_failure = error.is_episode_failure();
            let error = Error::InEpisode {
                example_name: self.request.prompts[prompt_index].example.name.clone(),
                episode_number: sample_index + 1,
                source: Box::new(error),
            };
            if !is_episode_failure {
                return Err(error);
            }
            let skip_reason = Some(self.settings.config.on_error.unwrap_or_default().handle_failure(&error)?);
            Ok(Trajectory { reward: RewardResult { skip_reason, ..RewardResult::default() }, ..Trajectory::default() })
        })?;
        self.trajectories[prompt_index][sample_index] = Some(trajectory);
        self.unfinished_counts[prompt_index] -= 1;
        Ok((self.unfinished_counts[prompt_index] == 0).then(|| {
            let trajectories = std::mem::take(&mut self.trajectories[prompt_index]);
            self.request
                .create_group(prompt_index, trajectories.into_iter().flatten().collect())
                .exclude_skipped_samples()
        }))
    }
}

impl Drop for EpisodeDriver<'_> {
    fn drop(&mut self) {
        self.cancellation_token.cancel();
        for (request_id, _) in self.completion_senders.drain() {
            self.source.abort_request(request_id);
        }
        // Discarding a `TurnRequested` event drops its sender, which ends the episode.
        let is_finished = |event: &EpisodeEvent| matches!(event, EpisodeEvent::Finished { .. });
        self.event_receiver.iter().filter(is_finished).take(self.running_count).for_each(drop);
    }
}
