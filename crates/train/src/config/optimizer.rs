//! The `[optim]` table.

use std::f64::consts::PI;

use engine::AdamWConfig;
use serde::{Deserialize, Serialize};

use super::error::{ConfigError, validate_value};

/// Returns the default of `optim.lr`. Full-weight training uses a tenth of LoRA's learning rate.
pub(super) fn get_default_learning_rate(is_sft: bool, trains_full_weights: bool) -> f64 {
    match (is_sft, trains_full_weights) {
        (true, false) => 1e-4,
        (true, true) | (false, false) => 1e-5,
        (false, true) => 1e-6,
    }
}

/// The AdamW hyperparameters and the learning-rate schedule.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/run-file.md documents the keys")]
pub struct OptimizerConfig {
    pub lr: Option<f64>,
    pub warmup_steps: usize,
    pub decay: LearningRateDecay,
    pub min_lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    pub max_grad_norm: f64,
}

/// The learning-rate schedule after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LearningRateDecay {
    /// The learning rate is constant.
    #[serde(alias = "constant")]
    None,
    /// The learning rate decreases linearly to `min_lr`.
    Linear,
    /// The learning rate follows half a cosine period to `min_lr`.
    Cosine,
}

impl Default for OptimizerConfig {
    fn default() -> Self {
        let AdamWConfig { betas, eps, weight_decay, max_grad_norm, .. } = AdamWConfig::default();
        let decay = LearningRateDecay::None;
        Self { lr: None, warmup_steps: 0, decay, min_lr: 0.0, betas, eps, weight_decay, max_grad_norm }
    }
}

impl OptimizerConfig {
    fn get_peak_adamw_config(&self) -> AdamWConfig {
        let Self { lr, betas, eps, weight_decay, max_grad_norm, .. } = *self;
        AdamWConfig { lr: lr.unwrap_or(AdamWConfig::default().lr), betas, eps, weight_decay, max_grad_norm }
    }

    pub(super) fn validate_values(&self) -> Result<(), ConfigError> {
        let peak = self.get_peak_adamw_config();
        peak.validate_values().map_err(|error| ConfigError::from_key("optim", error))?;
        validate_value("optim.min_lr", self.min_lr, (0.0..=peak.lr).contains(&self.min_lr), "from 0 to lr")?;
        if self.min_lr != 0.0 && self.decay == LearningRateDecay::None {
            return Err(ConfigError::MinLrWithoutDecay);
        }
        Ok(())
    }

    /// Returns the hyperparameters of `step`, which is in `1..=step_count`.
    ///
    /// No step has a learning rate of 0: the warm-up starts one increment above 0, and the decay would reach `min_lr`
    /// one step after the last.
    pub fn get_adamw_config(&self, step: usize, step_count: usize) -> AdamWConfig {
        let peak = self.get_peak_adamw_config();
        if step <= self.warmup_steps {
            return AdamWConfig { lr: peak.lr * step as f64 / self.warmup_steps as f64, ..peak };
        }
        let progress = (step - 1 - self.warmup_steps) as f64 / (step_count - self.warmup_steps) as f64;
        let decay_fraction = match self.decay {
            LearningRateDecay::None => 0.0,
            LearningRateDecay::Linear => progress,
            LearningRateDecay::Cosine => (1.0 - (progress * PI).cos()) / 2.0,
        };
        AdamWConfig { lr: peak.lr - decay_fraction * (peak.lr - self.min_lr), ..peak }
    }
}

#[test]
fn learning_rate_warms_up_and_decays() {
    let get_schedule = |decay, min_lr| {
        let config = OptimizerConfig { lr: Some(1.0), warmup_steps: 2, decay, min_lr, ..OptimizerConfig::default() };
        (1..=6).map(|step| (config.get_adamw_config(step, 6).lr * 1e4).round() / 1e4).collect::<Vec<_>>()
    };
    assert_eq!(get_schedule(LearningRateDecay::None, 0.0), [0.5, 1.0, 1.0, 1.0, 1.0, 1.0]);
    assert_eq!(get_schedule(LearningRateDecay::Linear, 0.2), [0.5, 1.0, 1.0, 0.8, 0.6, 0.4]);
    assert_eq!(get_schedule(LearningRateDecay::Cosine, 0.0), [0.5, 1.0, 1.0, 0.8536, 0.5, 0.1464]);
}
