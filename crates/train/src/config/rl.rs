//! The `[rl]` table.

use std::time::Duration;

use engine::SamplingParams;
use envs::{EnvironmentConfig, RewardConfig};
use rollout::{ServerPoolConfig, parse_server_urls};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{DeserializeAs, OneOrMany, Same};

use super::error::{ConfigError, validate_count, validate_value};
use crate::losses::{KlEstimator, LossReduction, PolicyLoss, PolicySurrogate};

/// The limit on sequences per step. It keeps a mistyped size from exhausting host memory.
pub(super) const MAX_SAMPLES_PER_STEP: usize = 1 << 20;
const MAX_REPETITIONS: usize = 1000;
const MAX_STALENESS: usize = 64;

/// The settings of RL. Loss-related keys that are `None` take the value that `algorithm` implies.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/run-file.md documents the keys")]
pub struct RlConfig {
    pub reward: Option<RewardConfig>,
    #[serde(rename = "env")]
    pub environment: Option<EnvironmentConfig>,
    #[serde(rename = "prompts")]
    pub prompts_per_step: usize,
    #[serde(rename = "samples")]
    pub samples_per_prompt: usize,
    pub max_tokens: usize,
    pub temperature: f64,
    pub top_p: f64,
    pub top_k: usize,
    pub algorithm: Option<RlAlgorithmPreset>,
    pub reduction: Option<LossReduction>,
    pub scale_advantages: Option<bool>,
    pub clip_low: Option<f64>,
    pub clip_high: Option<f64>,
    pub dynamic_sampling: Option<bool>,
    #[serde(rename = "max_rounds")]
    pub max_sampling_rounds: usize,
    pub overlong_buffer: Option<usize>,
    pub overlong_penalty: f64,
    pub mask_truncated: bool,
    #[serde(rename = "minibatches")]
    pub minibatch_count: usize,
    #[serde(rename = "passes")]
    pub ppo_epoch_count: usize,
    pub kl_coef: f64,
    pub kl_estimator: KlEstimator,
    pub kl_reference: KlReference,
    pub entropy_coef: f64,
    pub eval_temperature: f64,
    #[serde(rename = "eval_samples")]
    pub eval_samples_per_prompt: usize,
    #[serde(rename = "saved_samples")]
    pub saved_sample_count: usize,
    #[serde(rename = "servers", deserialize_with = "deserialize_server_urls")]
    pub server_urls: Vec<String>,
    pub server_timeout: f64,
    pub server_concurrency: usize,
    pub max_staleness: usize,
    pub importance_cap: f64,
}

/// A published RL algorithm, with the hyperparameters of its paper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "docs/algorithms.md documents the algorithms")]
pub enum RlAlgorithmPreset {
    #[serde(alias = "GRPO")]
    Grpo,
    #[serde(alias = "DAPO")]
    Dapo,
    #[serde(alias = "dr_grpo")]
    DrGrpo,
    #[serde(alias = "GSPO")]
    Gspo,
    #[serde(alias = "CISPO")]
    Cispo,
}

/// The reference policy of the KL term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KlReference {
    /// The model with the run's initial adapter, if it has one.
    Start,
    /// The model without an adapter, with its weights from before the run.
    Base,
}

fn deserialize_server_urls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let entries: Vec<String> = OneOrMany::<Same>::deserialize_as(deserializer)?;
    parse_server_urls(&entries).map_err(D::Error::custom)
}

impl Default for RlConfig {
    fn default() -> Self {
        Self {
            reward: None,
            environment: None,
            prompts_per_step: 8,
            samples_per_prompt: 16,
            max_tokens: 256,
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            algorithm: None,
            reduction: None,
            scale_advantages: None,
            clip_low: None,
            clip_high: None,
            dynamic_sampling: None,
            max_sampling_rounds: 10,
            overlong_buffer: None,
            overlong_penalty: 1.0,
            mask_truncated: false,
            minibatch_count: 1,
            ppo_epoch_count: 1,
            kl_coef: 0.0,
            kl_estimator: KlEstimator::K3,
            kl_reference: KlReference::Start,
            entropy_coef: 0.0,
            eval_temperature: 0.0,
            eval_samples_per_prompt: 1,
            saved_sample_count: 32,
            server_urls: Vec::new(),
            server_timeout: 1800.0,
            server_concurrency: 512,
            max_staleness: 0,
            importance_cap: 2.0,
        }
    }
}

impl RlConfig {
    /// Returns the sampling parameters of training rollouts.
    pub fn get_sampling_params(&self, stop_token_ids: Vec<u32>) -> SamplingParams {
        SamplingParams {
            temperature: self.temperature as f32,
            top_p: self.top_p as f32,
            top_k: self.top_k,
            stop_token_ids,
            ..SamplingParams::default()
        }
    }

    /// Returns the loss of `algorithm`, overridden by the keys that are set.
    pub fn get_policy_loss(&self) -> PolicyLoss {
        use PolicySurrogate::{ClippedImportanceWeight, SequenceRatio, TokenRatio};
        let (surrogate, reduction, clip_low, clip_high) = match self.algorithm {
            None | Some(RlAlgorithmPreset::Dapo) => (TokenRatio, LossReduction::Token, 0.2, 0.28),
            Some(RlAlgorithmPreset::Grpo) => (TokenRatio, LossReduction::Sample, 0.2, 0.2),
            Some(RlAlgorithmPreset::DrGrpo) => (TokenRatio, LossReduction::Constant, 0.2, 0.2),
            Some(RlAlgorithmPreset::Gspo) => (SequenceRatio, LossReduction::Sample, 3e-4, 4e-4),
            Some(RlAlgorithmPreset::Cispo) => (ClippedImportanceWeight, LossReduction::Token, 1.0, 4.0),
        };
        PolicyLoss {
            surrogate,
            reduction: self.reduction.unwrap_or(reduction),
            scale_advantages: self.scale_advantages.unwrap_or(self.algorithm != Some(RlAlgorithmPreset::DrGrpo)),
            clip_low: self.clip_low.unwrap_or(clip_low),
            clip_high: self.clip_high.unwrap_or(clip_high),
            kl_estimator: self.kl_estimator,
            kl_coef: self.kl_coef,
            entropy_coef: self.entropy_coef,
            importance_cap: self.importance_cap,
        }
    }

    /// Returns whether groups whose rewards are all equal are replaced by new groups.
    pub fn uses_dynamic_sampling(&self) -> bool {
        self.dynamic_sampling.unwrap_or(self.algorithm == Some(RlAlgorithmPreset::Dapo))
    }

    /// Returns `overlong_buffer` or its default. DAPO's paper uses 4,096 of 20,480 tokens.
    fn get_overlong_buffer(&self) -> usize {
        let is_single_turn_dapo = self.algorithm == Some(RlAlgorithmPreset::Dapo) && self.environment.is_none();
        self.overlong_buffer.unwrap_or(if is_single_turn_dapo { self.max_tokens / 5 } else { 0 })
    }

    /// Returns the maximum number of sampled tokens in a trajectory, over all its turns.
    pub fn max_trajectory_tokens(&self) -> usize {
        self.max_tokens.saturating_mul(self.environment.as_ref().map_or(1, |environment| environment.max_turns))
    }

    /// Returns DAPO's soft overlong penalty for a trajectory with `token_count` sampled tokens.
    pub fn compute_length_penalty(&self, token_count: usize) -> f64 {
        let overlong_buffer = self.get_overlong_buffer();
        match token_count.saturating_sub(self.max_trajectory_tokens() - overlong_buffer) {
            0 => 0.0,
            excess_count => self.overlong_penalty * excess_count as f64 / overlong_buffer as f64,
        }
    }

    /// Returns the settings of the rollout servers, or `None` if the trainer's engine generates the rollouts.
    pub(crate) fn get_server_pool_config(&self) -> Option<ServerPoolConfig> {
        (!self.server_urls.is_empty()).then(|| ServerPoolConfig {
            urls: self.server_urls.clone(),
            timeout: Duration::from_secs_f64(self.server_timeout),
            max_concurrency: self.server_concurrency,
        })
    }

    /// Sets every key that `algorithm` implies, so that the stored config does not depend on defaults.
    pub(crate) fn resolve_algorithm_defaults(&mut self) {
        let loss = self.get_policy_loss();
        self.reduction = Some(loss.reduction);
        self.scale_advantages = Some(loss.scale_advantages);
        self.clip_low = Some(loss.clip_low);
        self.clip_high = Some(loss.clip_high);
        self.dynamic_sampling = Some(self.uses_dynamic_sampling());
        self.overlong_buffer = Some(self.get_overlong_buffer());
    }

    /// Checks the range of each value, and their combinations.
    pub fn validate_values(&self) -> Result<(), ConfigError> {
        let PolicyLoss { clip_low, clip_high, .. } = self.get_policy_loss();
        let Self { prompts_per_step, samples_per_prompt, max_tokens, minibatch_count, .. } = *self;
        let overlong_buffer = self.get_overlong_buffer();
        if self.environment.is_some() && self.reward.is_some() {
            return Err(ConfigError::RewardWithEnvironment);
        }
        if self.environment.is_some() && overlong_buffer != 0 {
            return Err(ConfigError::OverlongBufferWithEnvironment);
        }
        let expected_samples = "at least 2, since advantages are relative to the group";
        validate_value("rl.samples", samples_per_prompt, samples_per_prompt >= 2, expected_samples)?;
        validate_value("rl.prompts", prompts_per_step, prompts_per_step > 0, "at least 1")?;
        validate_value("rl.max_tokens", max_tokens, max_tokens > 0, "at least 1")?;
        let sample_count = prompts_per_step.saturating_mul(samples_per_prompt);
        validate_max("rl.prompts times rl.samples", sample_count, MAX_SAMPLES_PER_STEP)?;
        if self.temperature == 0.0 || self.top_k == 1 {
            return Err(ConfigError::GreedyTrainingSamples);
        }
        validate_value("rl.clip_low", clip_low, (0.0..=1.0).contains(&clip_low), "from 0 to 1")?;
        validate_min("rl.clip_high", clip_high, 0.0)?;
        validate_min("rl.overlong_penalty", self.overlong_penalty, 0.0)?;
        validate_min("rl.kl_coef", self.kl_coef, 0.0)?;
        validate_min("rl.entropy_coef", self.entropy_coef, 0.0)?;
        validate_count("rl.max_rounds", self.max_sampling_rounds, MAX_REPETITIONS)?;
        validate_count("rl.passes", self.ppo_epoch_count, MAX_REPETITIONS)?;
        validate_count("rl.eval_samples", self.eval_samples_per_prompt, MAX_REPETITIONS)?;
        let has_valid_minibatches = (1..=prompts_per_step).contains(&minibatch_count);
        validate_value("rl.minibatches", minibatch_count, has_valid_minibatches, "from 1 to rl.prompts")?;
        validate_value("rl.overlong_buffer", overlong_buffer, overlong_buffer <= max_tokens, "at most rl.max_tokens")?;
        if self.eval_samples_per_prompt != 1 && self.eval_temperature == 0.0 {
            return Err(ConfigError::RepeatedGreedyEvalSamples);
        }
        validate_max("rl.max_staleness", self.max_staleness, MAX_STALENESS)?;
        validate_min("rl.importance_cap", self.importance_cap, 1.0)?;
        let has_valid_timeout = (1.0..=1e6).contains(&self.server_timeout);
        validate_value("rl.server_timeout", self.server_timeout, has_valid_timeout, "from 1 to 1000000 seconds")?;
        validate_value("rl.server_concurrency", self.server_concurrency, self.server_concurrency > 0, "at least 1")?;
        self.get_sampling_params(Vec::new()).validate_values().map_err(|error| ConfigError::from_key("rl", error))?;
        engine::validate_temperature(self.eval_temperature as f32)
            .map_err(|error| ConfigError::from_key("rl.eval_temperature", error))
    }
}

fn validate_min(key: &'static str, value: f64, min_value: f64) -> Result<(), ConfigError> {
    let is_valid = value >= min_value && value.is_finite();
    validate_value(key, value, is_valid, format_args!("a finite number, at least {min_value}"))
}

fn validate_max(key: &'static str, value: usize, max_value: usize) -> Result<(), ConfigError> {
    validate_value(key, value, value <= max_value, format_args!("at most {max_value}"))
}

#[test]
fn dapo_penalizes_the_last_fifth_of_max_tokens() {
    let config = RlConfig { algorithm: Some(RlAlgorithmPreset::Dapo), max_tokens: 100, ..RlConfig::default() };
    assert_eq!([1, 80, 85, 100].map(|token_count| config.compute_length_penalty(token_count)), [0.0, 0.0, 0.25, 1.0]);
    assert_eq!(RlConfig::default().compute_length_penalty(256), 0.0);
}
