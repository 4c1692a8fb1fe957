//! The interface that single-turn and multi-turn rollouts share.

use std::sync::Arc;
use std::time::Duration;

use common::{CancellationToken, RngKey};
use engine::SamplingParams;

use crate::error::Result;
use crate::source::GenerationSource;
use crate::trajectory::{EncodedPrompt, Trajectory, TrajectoryGroup};

/// The position of a run when a rollout starts.
#[derive(Clone, Copy, Debug)]
pub struct TrainingProgress<'a> {
    /// The number of steps that have finished.
    pub completed_step_count: usize,
    /// The number of steps in the whole run.
    pub total_step_count: usize,
    /// The number of passes over the training examples so far.
    pub epoch: f64,
    /// Cancelling it ends the rollout with an error of the kind `Cancelled`.
    pub cancellation_token: &'a CancellationToken,
}

/// A request for one group of trajectories per prompt.
#[derive(Clone, Copy)]
pub struct RolloutRequest<'a> {
    /// The prompt of each group.
    pub prompts: &'a [&'a Arc<EncodedPrompt>],
    /// The index of the first prompt's group. It is above 0 in the later rounds of dynamic sampling.
    pub first_group_index: usize,
    /// The number of trajectories in each group.
    pub samples_per_prompt: usize,
    /// The sampling parameters of every turn.
    pub sampling_params: &'a Arc<SamplingParams>,
    /// The key from which each group's key is derived, by its index.
    pub rng_key: RngKey,
    /// What reward functions are told about the run.
    pub progress: TrainingProgress<'a>,
}

impl RolloutRequest<'_> {
    /// Returns the RNG key of the group of `prompts[prompt_index]`.
    pub(crate) fn get_group_key(&self, prompt_index: usize) -> RngKey {
        self.rng_key.fold_in((self.first_group_index + prompt_index) as u64)
    }

    /// Returns the group of `prompts[prompt_index]`.
    pub(crate) fn create_group(&self, prompt_index: usize, trajectories: Vec<Trajectory>) -> TrajectoryGroup {
        let prompt = Arc::clone(self.prompts[prompt_index]);
        TrajectoryGroup { index: self.first_group_index + prompt_index, prompt, trajectories, skip_reasons: Vec::new() }
    }
}

/// How the wall-clock time of a rollout was spent.
#[derive(Clone, Copy, Debug, Default)]
pub struct RolloutTiming {
    /// The time in the generation source.
    pub generation: Duration,
    /// The time spent waiting for the reward or the environment.
    pub reward: Duration,
}

impl std::ops::AddAssign for RolloutTiming {
    fn add_assign(&mut self, other: Self) {
        self.generation += other.generation;
        self.reward += other.reward;
    }
}

/// Turns prompts into rewarded trajectories.
pub trait TrajectoryGenerator: Send {
    /// Passes each group to `on_group` as soon as it has its rewards.
    ///
    /// The order of the calls depends on timing, and the content of the groups does not. After an error, no request of
    /// this rollout remains in `source`.
    fn generate_groups(
        &mut self,
        source: &mut dyn GenerationSource,
        request: RolloutRequest,
        on_group: &mut dyn FnMut(TrajectoryGroup),
    ) -> Result<RolloutTiming>;

    /// Returns the context of the first completion of `prompt`.
    fn get_first_context(&self, prompt: &EncodedPrompt) -> Result<Vec<u32>>;

    /// Renders `trajectory` as an animated GIF, if the environment supports that.
    fn render_replay(&self, _prompt: &EncodedPrompt, _trajectory: &Trajectory) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}
