//! Single-turn rollouts: one completion per trajectory, scored by a reward function.

use std::sync::Arc;
use std::time::Instant;

use common::{ProgressSpan, RngKey, ensure_not_cancelled};
use engine::{Completion, FinishReason, SamplingParams};
use envs::{Reward, RewardBatch, RewardResult, RewardSample};
use tokenizer::ChatTokenizer;

use crate::error::{Error, Result};
use crate::generator::{RolloutRequest, RolloutTiming, TrajectoryGenerator};
use crate::source::{GenerationSource, SampleRequest};
use crate::trajectory::{EncodedPrompt, Trajectory, TrajectoryGroup};

/// A request for several completions of one prompt.
#[derive(Clone, Debug)]
pub struct GroupRequest {
    /// The prompt's tokens.
    pub prompt: Arc<[u32]>,
    /// The key from which each completion's key is derived, by its sample index.
    pub rng_key: RngKey,
}

/// Generates `samples_per_prompt` completions for each of `groups`.
///
/// `get_max_tokens` receives `group_index * samples_per_prompt + sample_index`.
pub fn generate_completion_groups(
    source: &mut dyn GenerationSource,
    groups: &[GroupRequest],
    samples_per_prompt: usize,
    get_max_tokens: impl Fn(usize) -> usize,
    sampling_params: &Arc<SamplingParams>,
) -> Result<Vec<Vec<Completion>>> {
    let request_count = groups.len() * samples_per_prompt;
    let mut completions = vec![vec![Completion::default(); samples_per_prompt]; groups.len()];
    let progress = ProgressSpan::new("sampling", Some(request_count));
    let mut run_requests = || -> Result<()> {
        for request_id in 0..request_count {
            let group = &groups[request_id / samples_per_prompt];
            source.add_request(SampleRequest {
                request_id,
                prompt: Arc::clone(&group.prompt),
                max_tokens: get_max_tokens(request_id),
                sampling_params: Arc::clone(sampling_params),
                rng_key: group.rng_key.fold_in_sample(request_id % samples_per_prompt, 0),
            })?;
        }
        let mut unfinished_count = request_count;
        let mut token_count = 0;
        while unfinished_count > 0 {
            let output = source.step()?;
            unfinished_count -= output.finished_requests.len();
            token_count += output.sampled_token_count;
            progress.advance_by(output.finished_requests.len());
            progress.set_detail(format_args!("{token_count} tokens"));
            for finished in output.finished_requests {
                let group = &mut completions[finished.request_id / samples_per_prompt];
                group[finished.request_id % samples_per_prompt] = finished.completion;
            }
        }
        Ok(())
    };
    if let Err(error) = run_requests() {
        (0..request_count).for_each(|request_id| source.abort_request(request_id));
        return Err(error);
    }
    Ok(completions)
}

/// Samples one completion per trajectory, and scores it with a reward function.
pub struct SingleTurnGenerator {
    reward: Box<dyn Reward>,
    tokenizer: Arc<ChatTokenizer>,
    max_tokens: usize,
}

impl SingleTurnGenerator {
    /// Creates a generator of completions of up to `max_tokens` tokens. `reward` must have validated the examples.
    pub fn new(reward: Box<dyn Reward>, tokenizer: Arc<ChatTokenizer>, max_tokens: usize) -> Self {
        Self { reward, tokenizer, max_tokens }
    }

    fn create_trajectory(&self, completion: Completion) -> Result<Trajectory> {
        let ends_with_stop_token = completion.finish_reason == FinishReason::Stop;
        let text = self.tokenizer.decode_completion(&completion.tokens, ends_with_stop_token)?;
        Ok(Trajectory { completion, text, ..Trajectory::default() })
    }

    fn compute_rewards(&mut self, groups: &[TrajectoryGroup], request: &RolloutRequest) -> Result<Vec<RewardResult>> {
        let decode_prompt = |group: &TrajectoryGroup| self.tokenizer.decode_tokens(&group.prompt.tokens, false);
        let prompt_texts = groups.iter().map(decode_prompt).collect::<Result<Vec<_>, _>>()?;
        let mut samples = Vec::new();
        for (group, prompt_text) in groups.iter().zip(&prompt_texts) {
            samples.extend(group.trajectories.iter().map(|trajectory| RewardSample {
                example: &group.prompt.example,
                group_index: group.index,
                prompt_ids: &group.prompt.tokens,
                prompt_text,
                completion: &trajectory.text,
                completion_ids: &trajectory.completion.tokens,
                is_truncated: trajectory.is_truncated(),
            }));
        }
        let results = self.reward.compute_rewards(&RewardBatch {
            samples: &samples,
            global_step: request.progress.completed_step_count,
            max_steps: request.progress.total_step_count,
            epoch: request.progress.epoch,
            cancellation_token: request.progress.cancellation_token,
        });
        // Cancellation makes a reward function fail, so it takes precedence over that error.
        ensure_not_cancelled(request.progress.cancellation_token)?;
        let results = results?;
        if results.len() != samples.len() {
            return Err(Error::RewardCountMismatch { result_count: results.len(), sample_count: samples.len() });
        }
        Ok(results)
    }
}

impl TrajectoryGenerator for SingleTurnGenerator {
    /// All groups finish together: a reward function receives the whole batch in one call, as in TRL, and its results
    /// may depend on the composition of that batch.
    fn generate_groups(
        &mut self,
        source: &mut dyn GenerationSource,
        request: RolloutRequest,
        on_group: &mut dyn FnMut(TrajectoryGroup),
    ) -> Result<RolloutTiming> {
        let create_group_request = |(prompt_index, prompt): (usize, &&Arc<EncodedPrompt>)| GroupRequest {
            prompt: Arc::clone(&prompt.tokens),
            rng_key: request.get_group_key(prompt_index),
        };
        let group_requests: Vec<_> = request.prompts.iter().enumerate().map(create_group_request).collect();
        let generation_start = Instant::now();
        let completion_groups = generate_completion_groups(
            source,
            &group_requests,
            request.samples_per_prompt,
            |_| self.max_tokens,
            request.sampling_params,
        )?;
        let generation = generation_start.elapsed();

        let reward_start = Instant::now();
        let mut groups = Vec::new();
        for (prompt_index, completions) in completion_groups.into_iter().enumerate() {
            let trajectories = completions.into_iter().map(|completion| self.create_trajectory(completion));
            groups.push(request.create_group(prompt_index, trajectories.collect::<Result<_>>()?));
        }
        let rewards = self.compute_rewards(&groups, &request)?;
        for (trajectory, reward) in groups.iter_mut().flat_map(|group| &mut group.trajectories).zip(rewards) {
            trajectory.reward = reward;
        }
        let timing = RolloutTiming { generation, reward: reward_start.elapsed() };
        groups.into_iter().map(TrajectoryGroup::exclude_skipped_samples).for_each(on_group);
        Ok(timing)
    }

    fn get_first_context(&self, prompt: &EncodedPrompt) -> Result<Vec<u32>> {
        Ok(prompt.tokens.to_vec())
    }
}
