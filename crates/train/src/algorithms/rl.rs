//! Reinforcement learning with group-relative advantages: GRPO, DAPO, Dr. GRPO, GSPO and CISPO.
//!
//! One step, in the order of this file:
//!
//! 1. Sample a group of trajectories for each prompt, and compute their rewards.
//! 2. Filter out the groups that have no learning signal, and apply the length penalty.
//! 3. Score the trajectories with the reference policy.
//! 4. Compute each trajectory's advantage within its group.
//! 5. Split the groups into minibatches.
//! 6. Take an optimizer step on each minibatch, and report the metrics.

use std::sync::Arc;
use std::time::Instant;

use common::ProgressSpan;
use engine::{AdamWConfig, AdapterId, Datum, Engine, SamplingParams, TokenScore};
use ops::Device;
use rollout::{RolloutRequest, RolloutTiming, TrainingProgress, TrajectoryGroup};

use super::interface::{SelectionMetric, StepOutput, StepSize, TrainingAlgorithm, TrainingState};
use super::rl_task::RlTask;
use super::rollout_backend::{RolloutBackend, RolloutBatch, RolloutWorker};
use super::sample_records::{create_sample_records, render_best_replay};
use super::setup::AlgorithmSetup;
use super::skipped_samples::SkippedSamples;
use crate::config::RlConfig;
use crate::data::{DatasetSummary, ShuffledIndexSampler};
use crate::error::{Error, Result};
use crate::losses::{PolicyLossInputs, PolicyLossTerms, PolicyStatistics};
use crate::metrics::{LOGPROB_ABS_DIFF, Metrics};
use crate::rollout_metrics::{compute_eval_metrics, compute_rollout_metrics, compute_trajectory_metrics};
use crate::run_directory::VERSIONS_DIRECTORY_NAME;
use crate::statistics::{are_all_equal, compute_mean};

/// The limit on the train-inference mismatch of servers that are not stale. Different engines that run the same
/// weights differ by a few hundredths.
const MAX_ON_POLICY_LOGPROB_ABS_DIFF: f64 = 0.5;

pub struct RlAlgorithm {
    task: Arc<RlTask>,
    backend: RolloutBackend,
}

impl TrainingAlgorithm for RlAlgorithm {
    const SELECTION_METRIC: SelectionMetric = SelectionMetric { name: "eval/reward", is_maximized: true };

    fn from_setup(setup: AlgorithmSetup) -> Result<Self> {
        let versions_directory = setup.config.output_directory.join(VERSIONS_DIRECTORY_NAME);
        let (task, generator) = RlTask::load_with_generator(setup)?;
        Ok(Self { backend: RolloutBackend::new(generator, &task.config, versions_directory), task: Arc::new(task) })
    }

    fn summarize_dataset(&self) -> DatasetSummary {
        self.task.dataset.compute_summary()
    }

    fn get_max_step_size(&self) -> StepSize {
        self.task.get_max_step_size()
    }

    fn preview_examples(&self, example_count: usize) -> Result<String> {
        self.task.preview_examples(self.backend.lock_generator().as_ref(), example_count)
    }

    fn train_step<D: Device>(
        &mut self,
        state: &mut TrainingState<D>,
        adamw_config: &AdamWConfig,
        progress: TrainingProgress,
    ) -> Result<StepOutput> {
        let step_start = Instant::now();
        let task = Arc::clone(&self.task);
        let RolloutBatch { groups, staleness, mut output } =
            self.backend.run_training_rollout(state, progress, move |worker, index_sampler, progress| {
                collect_batch(&task, worker, index_sampler, progress)
            })?;

        let update_start = Instant::now();
        let config = &self.task.config;
        let update = PolicyUpdate { policy: state.policy, reference: state.reference, staleness, config, adamw_config };
        output.metrics.extend(update_policy(&mut state.engine, &groups, update)?);
        let update_seconds = update_start.elapsed().as_secs_f64();
        output.metrics.extend([
            ("perf/actor_train_time", update_seconds),
            ("perf/step_time", step_start.elapsed().as_secs_f64()),
            ("perf/actor_train_tok_per_s", output.metrics.get("train/tokens").unwrap_or_default() / update_seconds),
        ]);
        Ok(output)
    }

    fn evaluate_policy<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        progress: TrainingProgress,
    ) -> Result<StepOutput> {
        self.backend.run_evaluation(engine, policy, progress, |worker| evaluate_rollouts(&self.task, worker, progress))
    }

    fn evaluate_on_trainer<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        progress: TrainingProgress,
    ) -> Result<StepOutput> {
        self.backend.run_locally(engine, policy, |worker| evaluate_rollouts(&self.task, worker, progress))
    }

    fn has_external_reward(&self) -> bool {
        let RlConfig { reward, environment, .. } = &self.task.config;
        reward.as_ref().is_some_and(|reward| !reward.is_builtin())
            || environment.as_ref().is_some_and(|environment| !environment.is_builtin())
    }

    fn get_stop_token_ids(&self) -> Option<Vec<u32>> {
        Some(self.task.sampling_params.stop_token_ids.clone())
    }
}

/// Samples, rewards and filters the groups of the step that follows `progress`.
fn collect_batch(
    task: &RlTask,
    mut worker: RolloutWorker,
    index_sampler: &mut ShuffledIndexSampler,
    progress: TrainingProgress,
) -> Result<RolloutBatch> {
    let start = Instant::now();
    let config = &task.config;
    let step = progress.completed_step_count + 1;
    let mut groups = Vec::new();
    let mut selected_indices = Vec::new();
    let mut timing = RolloutTiming::default();
    // There is one round, unless dynamic sampling filters out groups. Each further round samples as many prompts as
    // are expected to fill the batch at the acceptance rate so far.
    for _ in 0..config.max_sampling_rounds {
        let first_group_index = groups.len();
        let missing_count = config.prompts_per_step - selected_indices.len();
        let expected_count = (missing_count * first_group_index.max(1)).div_ceil(selected_indices.len().max(1));

        // 1. Sample and reward.
        let request = RolloutRequest {
            prompts: &index_sampler.sample_examples(&task.dataset.train, expected_count.min(config.prompts_per_step)),
            first_group_index,
            samples_per_prompt: config.samples_per_prompt,
            sampling_params: &task.sampling_params,
            rng_key: task.root_key.fold_in_name("rollout").fold_in(step as u64),
            progress,
        };
        timing += worker.generate_groups(request, &mut groups)?;

        // 2. Filter: if all rewards of a group are equal, all its advantages are 0.
        let is_accepted = |group: &&TrajectoryGroup| {
            !(group.trajectories.is_empty() || config.uses_dynamic_sampling() && are_all_equal(&group.get_rewards()))
        };
        selected_indices.extend(
            groups[first_group_index..].iter().filter(is_accepted).take(missing_count).map(|group| group.index),
        );
        if selected_indices.len() == config.prompts_per_step || !config.uses_dynamic_sampling() {
            break;
        }
    }

    // The logs describe all groups, with their rewards before the length penalty.
    let skipped_samples = SkippedSamples::remove_from_groups(&mut groups);
    skipped_samples.validate_step(&task.empty_step_count)?;
    let mut metrics = Metrics::default();
    if !groups.is_empty() {
        metrics.extend(compute_rollout_metrics(&groups));
        metrics.extend(compute_trajectory_metrics(&groups, "rollout"));
    }
    metrics.extend(skipped_samples.get_metric("rollout"));
    let sample_records = create_sample_records(&groups, &task.tokenizer, step, config.saved_sample_count)?;
    metrics.extend([
        ("rollout/groups", groups.len() as f64),
        ("train/groups", selected_indices.len() as f64),
        ("perf/rollout_time", start.elapsed().as_secs_f64()),
        ("perf/reward_time", timing.reward.as_secs_f64()),
        (
            "perf/tokens_per_gpu_per_sec",
            metrics.get("rollout/tokens").unwrap_or_default()
                / timing.generation.as_secs_f64()
                / worker.device_count as f64,
        ),
    ]);
    let has_replay = config.saved_sample_count > 0 && (step == 1 || step == progress.total_step_count);
    let replay_gif = if has_replay { render_best_replay(&groups, worker.generator)? } else { None };

    groups.retain(|group| selected_indices.binary_search(&group.index).is_ok());
    for trajectory in groups.iter_mut().flat_map(|group| &mut group.trajectories) {
        trajectory.reward.total -= config.compute_length_penalty(trajectory.completion.tokens.len());
    }
    Ok(RolloutBatch { groups, staleness: None, output: StepOutput { metrics, sample_records, replay_gif } })
}

/// The settings of one call of [`update_policy`].
#[derive(Clone, Copy)]
pub struct PolicyUpdate<'a> {
    /// The policy to train.
    pub policy: AdapterId,
    /// The reference policy, which a KL term needs.
    pub reference: Option<AdapterId>,
    /// If rollout servers generated the groups, the number of steps by which their policy was behind `policy`.
    pub staleness: Option<usize>,
    /// The loss, the temperature and the number of minibatches.
    pub config: &'a RlConfig,
    /// The hyperparameters of every optimizer step.
    pub adamw_config: &'a AdamWConfig,
}

/// One trajectory, as input to the loss. Its log-probabilities cover the targets of all its data, concatenated.
struct TrainingSample<'a> {
    data: Vec<Datum>,
    is_truncated: bool,
    rollout_logprobs: &'a [f32],
    /// The old policy's log-probabilities, if a separate forward pass has computed them.
    recomputed_logprobs: Option<Vec<f32>>,
    reference_logprobs: Option<Vec<f32>>,
    advantage: f64,
}

/// Trains on rewarded `groups`, in one or several optimizer steps, and returns the `train/` metrics.
pub fn update_policy<D: Device>(
    engine: &mut Engine<D>,
    groups: &[TrajectoryGroup],
    update: PolicyUpdate,
) -> Result<Metrics> {
    let config = update.config;
    let mut metrics = Metrics::default();
    let mut sample_groups: Vec<_> =
        groups.iter().map(|group| create_samples(group, config.temperature as f32)).collect();

    // 3. Score with the reference policy.
    if let Some(reference) = update.reference {
        let start = Instant::now();
        let logprobs = compute_logprobs(engine, reference, &sample_groups, "reference")?;
        metrics.insert("rollout/ref_log_probs", compute_mean(logprobs.iter().flatten().map(|&logprob| logprob.into())));
        metrics.insert("perf/log_probs_time", start.elapsed().as_secs_f64());
        for (sample, logprobs) in sample_groups.iter_mut().flatten().zip(logprobs) {
            sample.reference_logprobs = Some(logprobs);
        }
    }
    // A server's log-probabilities can differ from the old policy's. The first optimizer step computes those in its
    // own forward pass, so a separate pass is needed only if there are further steps.
    if update.staleness.is_some() && config.minibatch_count * config.ppo_epoch_count > 1 {
        let logprobs = compute_logprobs(engine, update.policy, &sample_groups, "rescoring")?;
        for (sample, logprobs) in sample_groups.iter_mut().flatten().zip(logprobs) {
            sample.recomputed_logprobs = Some(logprobs);
        }
    }

    // 4. Compute advantages.
    for (group, samples) in groups.iter().zip(&mut sample_groups) {
        let reference_log_ratios: Option<Vec<f64>> = samples.iter().map(sum_reference_log_ratios).collect();
        let advantages =
            config.get_policy_loss().compute_advantages(&group.get_rewards(), reference_log_ratios.as_deref());
        for (sample, advantage) in samples.iter_mut().zip(advantages) {
            sample.advantage = advantage;
        }
    }

    // 5. Form minibatches. Each consists of consecutive whole groups, so that each prompt is still computed once.
    let mut minibatches = vec![Vec::new(); config.minibatch_count];
    for (group_index, samples) in sample_groups.iter().enumerate() {
        let unmasked_samples = samples.iter().filter(|sample| !(config.mask_truncated && sample.is_truncated));
        minibatches[group_index * config.minibatch_count / groups.len()].extend(unmasked_samples);
    }
    minibatches.retain(|samples| !samples.is_empty());
    let minibatches: Vec<_> = minibatches.iter().map(|samples| attach_loss_inputs(samples, update)).collect();

    // 6. Take the optimizer steps.
    let cancellation_token = engine.cancellation_token.clone();
    let mut outputs = Vec::new();
    let result = std::iter::repeat_n(&minibatches, config.ppo_epoch_count).flatten().try_for_each(|minibatch| {
        outputs.push(train_minibatch(engine, minibatch, update, outputs.is_empty())?);
        // Once the policy has changed, only a complete step can be saved, so cancellation waits for its end.
        engine.cancellation_token = Default::default();
        Ok::<_, Error>(())
    });
    engine.cancellation_token = cancellation_token;
    result?;

    metrics.extend(Metrics::from_means(outputs.iter().flat_map(|output| output.metrics.iter())));
    metrics.extend([
        ("train/lr-pg_0", update.adamw_config.lr),
        ("train/updates", outputs.len() as f64),
        ("train/tokens", outputs.iter().map(|output| output.token_count).sum::<usize>() as f64),
    ]);
    Ok(metrics)
}

fn create_samples(group: &TrajectoryGroup, temperature: f32) -> Vec<TrainingSample<'_>> {
    let samples = group.trajectories.iter().zip(group.to_data(temperature)).map(|(trajectory, data)| TrainingSample {
        data,
        is_truncated: trajectory.is_truncated(),
        rollout_logprobs: &trajectory.completion.logprobs,
        recomputed_logprobs: None,
        reference_logprobs: None,
        advantage: 0.0,
    });
    samples.collect()
}

/// Returns the log-probabilities of each sample's targets under `adapter`.
fn compute_logprobs<D: Device>(
    engine: &mut Engine<D>,
    adapter: AdapterId,
    sample_groups: &[Vec<TrainingSample>],
    progress_label: &'static str,
) -> Result<Vec<Vec<f32>>> {
    let data: Vec<Datum> = sample_groups.iter().flatten().flat_map(|sample| &sample.data).cloned().collect();
    let progress = ProgressSpan::new(progress_label, Some(data.len()));
    let mut scores = engine.score_with_progress(adapter, &data, |count| progress.advance_by(count))?.into_iter();
    let take_logprobs = |sample: &TrainingSample| {
        scores.by_ref().take(sample.data.len()).flatten().map(|score| score.logprob).collect()
    };
    Ok(sample_groups.iter().flatten().map(take_logprobs).collect())
}

fn sum_reference_log_ratios(sample: &TrainingSample) -> Option<f64> {
    let pairs = sample.rollout_logprobs.iter().zip(sample.reference_logprobs.as_ref()?);
    Some(pairs.map(|(&rollout, &reference)| f64::from(rollout) - f64::from(reference)).sum())
}

/// Returns the data of one minibatch. Each datum gets the slice of its sample's log-probabilities at its targets.
fn attach_loss_inputs<'a>(samples: &[&'a TrainingSample], update: PolicyUpdate) -> Vec<Datum<PolicyLossInputs<'a>>> {
    let lengths: Vec<usize> = samples.iter().map(|sample| sample.rollout_logprobs.len()).collect();
    let reduction = update.config.get_policy_loss().reduction;
    let normalizers = reduction.compute_normalizers(&lengths, update.config.max_trajectory_tokens());
    let mut minibatch = Vec::new();
    for (sample, normalizer) in samples.iter().zip(normalizers) {
        let old_logprobs = sample.recomputed_logprobs.as_deref().unwrap_or(sample.rollout_logprobs);
        let mut offset = 0;
        for datum in &sample.data {
            let slice_targets = |logprobs: &'a [f32]| &logprobs[offset..][..datum.targets.len()];
            minibatch.push(datum.clone().with_loss_inputs(PolicyLossInputs {
                advantage: sample.advantage,
                normalizer,
                old_logprobs: slice_targets(old_logprobs),
                rollout_logprobs: update.staleness.map(|_| slice_targets(sample.rollout_logprobs)),
                reference_logprobs: sample.reference_logprobs.as_deref().map(slice_targets),
            }));
            offset += datum.targets.len();
        }
    }
    minibatch
}

struct MinibatchOutput {
    metrics: Metrics,
    /// The number of tokens that went through the model.
    token_count: usize,
}

/// Takes one optimizer step. Only the first step of a rollout still runs the old policy.
fn train_minibatch<D: Device>(
    engine: &mut Engine<D>,
    minibatch: &[Datum<PolicyLossInputs>],
    update: PolicyUpdate,
    is_first: bool,
) -> Result<MinibatchOutput> {
    let loss = update.config.get_policy_loss();
    let mut terms = PolicyLossTerms::default();
    let mut statistics = PolicyStatistics::default();
    let progress = ProgressSpan::new("training", Some(minibatch.len()));
    let mut compute_gradients = |datum: &Datum<PolicyLossInputs>, scores: &[TokenScore]| {
        progress.advance_by(1);
        let current_logprobs: Option<Vec<f32>> =
            (is_first && update.staleness.is_some()).then(|| scores.iter().map(|score| score.logprob).collect());
        let old_logprobs = current_logprobs.as_deref().unwrap_or(datum.loss_inputs.old_logprobs);
        let inputs = PolicyLossInputs { old_logprobs, ..datum.loss_inputs };
        statistics.add_scores(&inputs, scores);
        loss.compute_gradients(&inputs, scores, &mut terms)
    };
    let token_count = engine.forward_backward(update.policy, minibatch, &mut compute_gradients)?.token_count;

    let target_count = minibatch.iter().map(|datum| datum.targets.len()).sum::<usize>() as f64;
    let logprob_abs_diff = statistics.logprob_abs_diff_sum / target_count;
    if is_first && update.staleness == Some(0) && logprob_abs_diff > MAX_ON_POLICY_LOGPROB_ABS_DIFF {
        return Err(Error::ServerPolicyMismatch { logprob_abs_diff });
    }
    let grad_norm = engine.optim_step(update.policy, update.adamw_config)?;

    let mut metrics = Metrics::from_iter([
        ("train/loss", terms.total_loss),
        ("train/pg_loss", terms.surrogate_loss),
        ("train/pg_clipfrac", terms.clipped_token_count as f64 / target_count),
        ("train/ppo_kl", statistics.approximate_kl_sum / target_count),
        ("train/ess_ratio", statistics.effective_sample_fraction_sum / minibatch.len() as f64),
        ("train/entropy_loss", statistics.entropy_sum / target_count),
        ("train/grad_norm", grad_norm),
    ]);
    if update.reference.is_some() {
        metrics.insert("train/kl_loss", terms.kl_estimate);
    }
    if update.staleness.is_some() {
        metrics.extend([
            ("train/tis", terms.importance_weight_sum / target_count),
            ("train/tis_abs", terms.importance_weight_abs_diff_sum / target_count),
            ("train/tis_clipfrac", terms.truncated_weight_count as f64 / target_count),
        ]);
    }
    if is_first {
        metrics.extend([
            (LOGPROB_ABS_DIFF, logprob_abs_diff),
            ("train/train_rollout_kl", statistics.rollout_kl_sum / target_count),
            ("rollout/log_probs", statistics.logprob_sum / target_count),
            ("rollout/entropy", statistics.entropy_sum / target_count),
        ]);
    }
    Ok(MinibatchOutput { metrics, token_count })
}

/// Samples and rewards one group for each held-out prompt.
fn evaluate_rollouts(task: &RlTask, mut worker: RolloutWorker, progress: TrainingProgress) -> Result<StepOutput> {
    let config = &task.config;
    let temperature = config.eval_temperature as f32;
    let request = RolloutRequest {
        prompts: &task.dataset.eval.iter().collect::<Vec<_>>(),
        first_group_index: 0,
        samples_per_prompt: config.eval_samples_per_prompt,
        sampling_params: &Arc::new(SamplingParams { temperature, ..SamplingParams::clone(&task.sampling_params) }),
        rng_key: task.root_key.fold_in_name("eval"),
        progress,
    };
    let mut groups = Vec::new();
    worker.generate_groups(request, &mut groups)?;
    let skipped_samples = SkippedSamples::remove_from_groups(&mut groups);
    skipped_samples.validate_evaluation()?;
    let mut metrics = compute_eval_metrics(&groups);
    metrics.extend(skipped_samples.get_metric("eval"));
    let step = progress.completed_step_count;
    Ok(StepOutput {
        metrics,
        sample_records: create_sample_records(&groups, &task.tokenizer, step, config.saved_sample_count)?,
        replay_gif: if config.saved_sample_count > 0 { render_best_replay(&groups, worker.generator)? } else { None },
    })
}
