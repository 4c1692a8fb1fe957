//! One episode, as an asynchronous task that alternates between its environment and the generation source.

use std::sync::{Arc, mpsc};

use common::{CancellationToken, Cancelled, RngKey, ensure_not_cancelled};
use engine::{Completion, FinishReason, SamplingParams};
use envs::{Environment, EnvironmentConfig, Episode, ErrorPolicy, ResetOutput, RewardResult};
use serde_json::{Map, Value};
use tokenizer::{Chat, ChatTokenizer};
use tokio::sync::oneshot;

use super::renderer::EpisodeRenderer;
use super::transcript::Transcript;
use crate::error::{Error, Result};
use crate::source::SampleRequest;
use crate::trajectory::{EncodedPrompt, Trajectory, Transition};

/// What all episodes of a run share.
pub(super) struct EpisodeSettings {
    pub environment: Box<dyn Environment>,
    /// Its `max_context` is at most the model's context.
    pub config: EnvironmentConfig,
    pub tokenizer: Arc<ChatTokenizer>,
    pub stop_token_ids: Vec<u32>,
    pub max_tokens_per_turn: usize,
}

impl EpisodeSettings {
    pub fn create_renderer<'a>(&'a self, chat: &'a Chat) -> EpisodeRenderer<'a> {
        EpisodeRenderer { tokenizer: &self.tokenizer, chat, stop_token_ids: &self.stop_token_ids }
    }
}

/// A message from an episode's task to the thread that steps the generation source.
pub(super) enum EpisodeEvent {
    /// The episode waits for the completion of `request`, whose id is the episode's index.
    TurnRequested { request: SampleRequest, completion_sender: oneshot::Sender<Completion> },
    /// The task has ended. The outer error is the payload of a panic.
    Finished { episode_index: usize, result: Box<std::thread::Result<Result<Trajectory>>> },
}

/// Why an episode ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EndReason {
    Done,
    MaxTurns,
    MaxContext,
}

impl EndReason {
    /// Returns the value of `ended_by` in stored rollouts.
    fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::MaxTurns => "max_turns",
            Self::MaxContext => "max_context",
        }
    }
}

/// The inputs of one episode.
pub(super) struct EpisodeTask {
    pub settings: Arc<EpisodeSettings>,
    pub prompt: Arc<EncodedPrompt>,
    pub sampling_params: Arc<SamplingParams>,
    /// The index among all episodes of the rollout.
    pub episode_index: usize,
    /// The index within the episode's group.
    pub sample_index: usize,
    pub group_key: RngKey,
    pub event_sender: mpsc::Sender<EpisodeEvent>,
    /// It is cancelled when the run is, or when another episode fails.
    pub cancellation_token: CancellationToken,
}

impl EpisodeTask {
    /// Runs the episode. Before a crash or a timeout skips it, it is repeated in isolation, because another episode
    /// in the same process may have been the cause.
    pub async fn run_episode(&self) -> Result<Trajectory> {
        match self.run_attempt(false).await {
            Err(error)
                if self.settings.config.on_error == Some(ErrorPolicy::Skip)
                    && error.get_environment_error().is_some_and(envs::Error::is_worker_failure) =>
            {
                self.run_attempt(true).await
            }
            result => result,
        }
    }

    /// Resets the environment, runs the turns, and closes the environment's episode.
    async fn run_attempt(&self, is_isolated: bool) -> Result<Trajectory> {
        // The seed has 31 bits, so that the generator of every Python library accepts it.
        let seed = self.group_key.fold_in_name("environment").sample_below(1 << 31) as u32;
        let environment = &self.settings.environment;
        let ResetOutput { mut episode, observation } = match is_isolated {
            true => environment.reset_isolated(&self.prompt.example, seed, &self.cancellation_token).await?,
            false => environment.reset(&self.prompt.example, seed, &self.cancellation_token).await?,
        };
        let result = self.run_turns(episode.as_mut(), observation).await;
        episode.close().await;
        result
    }

    async fn run_turns(&self, episode: &mut dyn Episode, mut observation: String) -> Result<Trajectory> {
        let EpisodeSettings { config, tokenizer, max_tokens_per_turn, .. } = &*self.settings;
        let mut transcript = Transcript::new(self.settings.create_renderer(&self.prompt.chat), config.history);
        let mut transitions = Vec::new();
        let mut info = Map::new();
        let mut end_reason = EndReason::MaxTurns;
        for turn_index in 0..config.max_turns {
            let turn = transcript.prepare_turn(observation.clone())?;
            if turn_index == 0 {
                validate_first_context(turn.context.len(), config.max_context)?;
            } else if turn.context.len() >= config.max_context {
                end_reason = EndReason::MaxContext;
                break;
            }
            let request = SampleRequest {
                request_id: self.episode_index,
                prompt: Arc::clone(&turn.context),
                max_tokens: (config.max_context - turn.context.len()).min(*max_tokens_per_turn),
                sampling_params: Arc::clone(&self.sampling_params),
                rng_key: self.group_key.fold_in_sample(self.sample_index, turn_index),
            };
            let completion = self.request_completion(request).await?;
            let action =
                tokenizer.decode_completion(&completion.tokens, completion.finish_reason == FinishReason::Stop)?;
            transcript.record_turn(turn, completion);

            let output = episode.step(&action).await.map_err(|error| Error::InTurn {
                turn_number: turn_index + 1,
                action_excerpt: envs::format_excerpt(&action),
                source: Box::new(error),
            })?;
            transitions.push(Transition {
                observation: std::mem::replace(&mut observation, output.observation),
                action,
                reward: output.reward,
                is_invalid: output.is_invalid,
            });
            info.extend(output.info);
            if output.is_done {
                end_reason = EndReason::Done;
                break;
            }
        }
        info.insert("ended_by".into(), end_reason.as_str().into());
        Ok(Trajectory {
            completion: concatenate_completions(&transcript, end_reason),
            text: transitions.iter().map(|transition| transition.action.as_str()).collect::<Vec<_>>().join("\n"),
            reward: sum_rewards(&transitions, info)?,
            transitions,
            episode_data: transcript.data,
        })
    }

    async fn request_completion(&self, request: SampleRequest) -> Result<Completion, Cancelled> {
        ensure_not_cancelled(&self.cancellation_token)?;
        let (completion_sender, completion_receiver) = oneshot::channel();
        self.event_sender.send(EpisodeEvent::TurnRequested { request, completion_sender }).map_err(|_| Cancelled)?;
        completion_receiver.await.map_err(|_| Cancelled)
    }
}

/// Checks that a first context of `context_length` tokens leaves at least one token to sample within `max_context`.
pub fn validate_first_context(context_length: usize, max_context: usize) -> Result<()> {
    if context_length < max_context { Ok(()) } else { Err(Error::FirstContextTooLong { context_length, max_context }) }
}

fn concatenate_completions(transcript: &Transcript, end_reason: EndReason) -> Completion {
    let iter_completions = || transcript.turns.iter().map(|turn| &turn.completion);
    let is_truncated = end_reason == EndReason::MaxContext
        || iter_completions().any(|completion| completion.finish_reason == FinishReason::Length);
    Completion {
        tokens: iter_completions().flat_map(|completion| &completion.tokens).copied().collect(),
        logprobs: iter_completions().flat_map(|completion| &completion.logprobs).copied().collect(),
        finish_reason: if is_truncated { FinishReason::Length } else { FinishReason::Stop },
    }
}

fn sum_rewards(transitions: &[Transition], info: Map<String, Value>) -> Result<RewardResult> {
    let total_reward: f64 = transitions.iter().map(|transition| transition.reward).sum();
    if !total_reward.is_finite() {
        return Err(Error::NonFiniteReturn { total_reward });
    }
    let mut result = RewardResult { total: total_reward, ..RewardResult::default() };
    for (name, value) in info {
        result.record_value(name, value);
    }
    Ok(result)
}
