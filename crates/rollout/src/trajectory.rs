//! What a rollout produces, and its conversion to training data.

use std::sync::Arc;

use engine::{Completion, Datum, FinishReason};
use envs::RewardResult;
use tokenizer::Chat;

/// A dataset example that is ready for rollouts.
#[derive(Clone, Debug, Default)]
pub struct EncodedPrompt {
    /// The prompt's tokens. For episodes, they are the prefix that all contexts share.
    pub tokens: Arc<[u32]>,
    /// What the reward or the environment knows about the example.
    pub example: envs::Example,
    /// The chat to which episodes add their observations. It is empty for single-turn rollouts.
    pub chat: Chat,
}

/// One turn of an episode, as text.
#[derive(Clone, Debug)]
pub struct Transition {
    /// The environment's message to the model.
    pub observation: String,
    /// The model's completion.
    pub action: String,
    /// The reward for the action.
    pub reward: f64,
    /// Whether the environment could not parse the action.
    pub is_invalid: bool,
}

/// One rewarded sample of a prompt: a single completion, or an episode.
#[derive(Clone, Debug, Default)]
pub struct Trajectory {
    /// The sampled tokens of all turns, concatenated.
    pub completion: Completion,
    /// The text of `completion`, with a newline between turns.
    pub text: String,
    /// The reward of the completion, or the sum of the rewards of the episode.
    pub reward: RewardResult,
    /// The turns of an episode. It is empty for a single completion.
    pub transitions: Vec<Transition>,
    /// The sequences of an episode, whose targets are the tokens of `completion`. It is empty for a single completion.
    pub episode_data: Vec<Datum>,
}

impl Trajectory {
    /// Returns whether a token limit ended the trajectory or any of its turns.
    pub fn is_truncated(&self) -> bool {
        self.completion.finish_reason == FinishReason::Length
    }
}

/// The trajectories of one prompt, whose rewards are compared with each other.
#[derive(Clone, Debug)]
pub struct TrajectoryGroup {
    /// The index of the group in its rollout. The group's RNG key is derived from it.
    pub index: usize,
    /// The prompt of every trajectory.
    pub prompt: Arc<EncodedPrompt>,
    /// The trajectories that have a reward, ordered by sample index. It is empty if all were skipped.
    pub trajectories: Vec<Trajectory>,
    /// The error of each sample that `on_error` has excluded from the group.
    pub skip_reasons: Vec<String>,
}

impl TrajectoryGroup {
    /// Creates a single-turn group from tokens and rewards alone, without an example or text.
    pub fn from_completions(index: usize, prompt: Arc<[u32]>, completions: Vec<Completion>, rewards: &[f64]) -> Self {
        assert_eq!(completions.len(), rewards.len(), "each completion needs one reward");
        let create_trajectory = |(completion, &total)| Trajectory {
            completion,
            reward: RewardResult { total, ..RewardResult::default() },
            ..Trajectory::default()
        };
        Self {
            index,
            prompt: Arc::new(EncodedPrompt { tokens: prompt, ..EncodedPrompt::default() }),
            trajectories: completions.into_iter().zip(rewards).map(create_trajectory).collect(),
            skip_reasons: Vec::new(),
        }
    }

    /// Removes the trajectories whose reward has a `skip_reason`, and records those reasons.
    pub(crate) fn exclude_skipped_samples(mut self) -> Self {
        let skipped = self.trajectories.extract_if(.., |trajectory| trajectory.reward.skip_reason.is_some());
        self.skip_reasons.extend(skipped.filter_map(|trajectory| trajectory.reward.skip_reason));
        self
    }

    /// Returns the reward of each trajectory.
    pub fn get_rewards(&self) -> Vec<f64> {
        self.trajectories.iter().map(|trajectory| trajectory.reward.total).collect()
    }

    /// Returns the training data of each trajectory, to be scored at `temperature`.
    ///
    /// The targets of a trajectory's data, concatenated, are its sampled tokens. For example, with observations `o`
    /// and actions `a`, three turns give the one datum `o1 [a1] o2 [a2] o3 [a3]`. If the context keeps only one earlier
    /// turn, they give `o1 [a1] o2 [a2]` and `o2 a2 o3 [a3]`.
    pub fn to_data(&self, temperature: f32) -> Vec<Vec<Datum>> {
        let prompt = &self.prompt.tokens[..];
        let convert_trajectory = |trajectory: &Trajectory| {
            let data = match trajectory.episode_data.is_empty() {
                true => vec![Datum::new([prompt, &trajectory.completion.tokens].concat(), prompt.len())],
                false => trajectory.episode_data.clone(),
            };
            data.into_iter().map(|datum| datum.with_temperature(temperature)).collect()
        };
        self.trajectories.iter().map(convert_trajectory).collect()
    }
}
