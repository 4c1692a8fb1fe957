//! Runs and times each [`Benchmark`]. All work goes through the engine's public methods, so host time is included.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use common::RngKey;
use engine::{
    AdamWConfig, AdapterId, Datum, Engine, GenerationRequest, SamplingParams, TokenGradient, TokenScore, Workload,
};
use ops::Device;
use rollout::{GroupRequest, LocalSource, TrajectoryGroup, generate_completion_groups};
use train::config::RlConfig;
use train::{LOGPROB_ABS_DIFF, PolicyUpdate, compute_mean, compute_rollout_metrics, update_policy};

use super::benchmark::{Benchmark, RunResult};
use super::expert_load::{DecodeInput, measure_expert_load};
use super::table::TableRow;
use super::timing::measure_seconds_since;
use crate::size_parsers::BatchShape;

/// The number of tokens that each request of a decode benchmark generates with the full batch.
const DECODE_STEP_COUNT: usize = 64;
/// The number of full-batch steps that are not timed: the first ends the prefill, and the second captures the graph.
const UNTIMED_DECODE_STEPS: usize = 2;

pub struct BenchmarkRunner<D: Device> {
    pub engine: Engine<D>,
    pub policy: AdapterId,
    /// The number of timed runs of each benchmark.
    pub run_count: usize,
}

impl<D: Device> BenchmarkRunner<D> {
    /// Returns the rows for the median of the timed runs, which follow `warm_up_count` untimed ones.
    pub fn measure_benchmark(&mut self, benchmark: Benchmark, warm_up_count: usize) -> Result<Vec<TableRow>> {
        let results = (0..warm_up_count + self.run_count).map(|_| self.run_once(benchmark));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        let mismatches: Vec<f64> = results.iter().filter_map(|result| result.metrics.get(LOGPROB_ABS_DIFF)).collect();
        results[warm_up_count..].sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
        let median = results.swap_remove(warm_up_count + self.run_count / 2);
        let mut rows = benchmark.format_result(&median);
        // With the mock communicator, a token's values depend on its index in the batch, so the rest is meaningless.
        if self.engine.model().rank().config.world_size > 1 {
            return Ok(rows);
        }
        if !mismatches.is_empty() {
            let value = format!("{} over {} steps", compute_mean(mismatches.iter().copied()), mismatches.len());
            rows.push(TableRow::new("  mean train-inference mismatch", value));
        }
        self.engine.release_kv_cache()?;
        let adapter = self.engine.get_adapter(self.policy)?;
        rows.extend(measure_expert_load(self.engine.model(), adapter, &median.decode_inputs)?);
        Ok(rows)
    }

    pub fn run_once(&mut self, benchmark: Benchmark) -> Result<RunResult> {
        // Every run has the same prompts, which would otherwise hit the prefix cache.
        self.engine.release_kv_cache()?;
        match benchmark {
            Benchmark::Decode { batch_size, context_length, uses_adapter: true } => {
                self.run_decode(self.policy, batch_size, context_length)
            }
            Benchmark::Decode { batch_size, context_length, uses_adapter: false } => {
                let result = self.run_decode(AdapterId::BASE, batch_size, context_length)?;
                Ok(RunResult { decode_inputs: vec![], ..result })
            }
            Benchmark::Prefill(shape) => self.run_prefill(shape),
            Benchmark::Train(shape) => self.run_training_step(shape),
            Benchmark::Grpo(workload) => self.run_grpo_step(workload),
        }
    }

    fn create_random_sequences(&self, sequence_count: usize, sequence_length: usize) -> Vec<Arc<[u32]>> {
        let vocab_size = self.engine.model().config().vocab_size as u64;
        let create_sequence = |index| {
            let sample_token = |position| RngKey::new(index).fold_in(position).sample_below(vocab_size) as u32;
            (0..sequence_length as u64).map(sample_token).collect()
        };
        (0..sequence_count as u64).map(create_sequence).collect()
    }

    fn run_prefill(&mut self, shape: BatchShape) -> Result<RunResult> {
        let prompts = self.create_random_sequences(shape.sequence_count, shape.sequence_length);
        let start = Instant::now();
        self.engine.generate(create_requests(self.policy, &prompts, 1))?;
        Ok(RunResult { seconds: start.elapsed().as_secs_f64(), ..RunResult::default() })
    }

    /// Measures the mean time of the steps in which the whole batch decodes.
    fn run_decode(&mut self, adapter: AdapterId, batch_size: usize, context_length: usize) -> Result<RunResult> {
        let prompt_length = context_length.saturating_sub(DECODE_STEP_COUNT / 2).max(1);
        let prompts = self.create_random_sequences(batch_size, prompt_length);
        // Prompts are admitted over several steps, and the first request must still be running after the last of them.
        let prefill_step_count = (batch_size * prompt_length).div_ceil(self.engine.limits.max_batch_tokens);
        let requests = create_requests(adapter, &prompts, DECODE_STEP_COUNT + prefill_step_count);
        let mut step_seconds = Vec::new();
        let mut step_start = Instant::now();
        let mut previous_token_count = 0;
        let completions = self.engine.generate_with_progress(requests, |progress| {
            if progress.sampled_token_count - previous_token_count == batch_size {
                step_seconds.push(step_start.elapsed().as_secs_f64());
            }
            step_start = Instant::now();
            previous_token_count = progress.sampled_token_count;
        })?;
        ensure!(
            step_seconds.len() > UNTIMED_DECODE_STEPS,
            "a batch of {batch_size} at context {context_length} cannot be decoded concurrently"
        );
        let pairs = prompts.iter().zip(&completions);
        Ok(RunResult {
            seconds: compute_mean(step_seconds.split_off(UNTIMED_DECODE_STEPS)),
            decode_inputs: pairs.map(|(prompt, completion)| DecodeInput::new(prompt, &completion.tokens)).collect(),
            ..RunResult::default()
        })
    }

    fn run_training_step(&mut self, shape: BatchShape) -> Result<RunResult> {
        let sequences = self.create_random_sequences(shape.sequence_count, shape.sequence_length + 1);
        let data: Vec<_> = sequences.iter().map(|tokens| Datum::new(tokens.to_vec(), 1)).collect();
        let gradient = TokenGradient { logprob: -1.0 / shape.token_count() as f32, entropy: 0.0 };
        let mut cross_entropy = |_: &Datum, scores: &[TokenScore]| vec![gradient; scores.len()];
        let start = Instant::now();
        self.engine.forward_backward(self.policy, &data, &mut cross_entropy)?;
        self.engine.optim_step(self.policy, &create_adamw_config())?;
        Ok(RunResult { seconds: measure_seconds_since(self.engine.model().device(), start)?, ..RunResult::default() })
    }

    /// Runs a step without stop tokens, and with rewards that give every sample a nonzero advantage.
    fn run_grpo_step(&mut self, workload: Workload) -> Result<RunResult> {
        let sample_count = workload.samples_per_prompt;
        ensure!(sample_count >= 2, "a GRPO group needs at least 2 samples");
        let prompts = self.create_random_sequences(workload.prompt_count, workload.prompt_tokens);
        let create_request = |(index, prompt)| GroupRequest { prompt, rng_key: RngKey::new(index) };
        let requests: Vec<_> = (0..).zip(prompts).map(create_request).collect();
        let rewards: Vec<f64> = (0..sample_count).map(|sample_index| (sample_index % 2) as f64).collect();

        let start = Instant::now();
        let completions = generate_completion_groups(
            &mut LocalSource::new(&mut self.engine, self.policy),
            &requests,
            sample_count,
            |sample_index| workload.get_completion_length(sample_index),
            &Arc::default(),
        )?;
        let rollout_seconds = start.elapsed().as_secs_f64();
        let create_group = |(index, completions): (usize, _)| {
            TrajectoryGroup::from_completions(index, requests[index].prompt.clone(), completions, &rewards)
        };
        let groups: Vec<_> = completions.into_iter().enumerate().map(create_group).collect();
        let update = PolicyUpdate {
            policy: self.policy,
            reference: None,
            staleness: None,
            config: &RlConfig::default(),
            adamw_config: &create_adamw_config(),
        };
        let mut metrics = update_policy(&mut self.engine, &groups, update)?;
        let seconds = measure_seconds_since(self.engine.model().device(), start)?;

        let mut decode_inputs = Vec::new();
        for group in &groups {
            let completions = group.trajectories.iter().map(|trajectory| &trajectory.completion.tokens);
            let distinct_count = completions.clone().collect::<HashSet<_>>().len();
            ensure!(distinct_count == sample_count, "a group has identical completions, which would share their work");
            decode_inputs.extend(completions.map(|tokens| DecodeInput::new(&group.prompt.tokens, tokens)));
        }
        metrics.extend(compute_rollout_metrics(&groups));
        Ok(RunResult { seconds, decode_inputs, rollout_seconds, metrics })
    }
}

fn create_adamw_config() -> AdamWConfig {
    AdamWConfig { lr: 1e-6, ..AdamWConfig::default() }
}

fn create_requests(adapter: AdapterId, prompts: &[Arc<[u32]>], max_tokens: usize) -> Vec<GenerationRequest> {
    let sampling_params = Arc::new(SamplingParams::default());
    let create_request = |(index, prompt): (u64, &Arc<[u32]>)| GenerationRequest {
        adapter,
        prompt: prompt.clone(),
        max_tokens,
        sampling_params: sampling_params.clone(),
        // The name determines the sampled tokens, and so the expert load. It is fixed to keep timings comparable.
        rng_key: RngKey::new(index).fold_in_name("draw"),
    };
    (0..).zip(prompts).map(create_request).collect()
}
