//! The top-level table of a run file.

use std::path::{Path, PathBuf};

use engine::{
    ActivationFormat, BlockScaling, DeviceChoice, ErrorMetricChoice, ExpertFormat, ParallelOptions, Precision,
    WeightQuantization,
};
use model::BackwardMode;
use serde::{Deserialize, Serialize};
use serde_with::formats::PreferMany;
use serde_with::{OneOrMany, serde_as};
use tracing::info;

use super::data::DataConfig;
use super::error::{ConfigError, validate_count, validate_value};
use super::lora::LoraConfig;
use super::optimizer::{OptimizerConfig, get_default_learning_rate};
use super::parsing::{apply_overrides, convert_json_to_table, deserialize_table, read_table};
use super::rl::{KlReference, MAX_SAMPLES_PER_STEP, RlConfig};
use super::secrets::register_secrets;

// These limits keep a mistyped size from exhausting host memory.
const MAX_MICRO_BATCH_TOKENS: usize = 1 << 20;
const MAX_EPOCHS: f64 = 1e6;

/// The settings of one training run.
#[serde_as]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/run-file.md documents the keys")]
pub struct RunConfig {
    pub model: String,
    pub adapter: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_other_base_model: bool,
    #[serde(rename = "out")]
    pub output_directory: PathBuf,
    #[serde(default)]
    pub seed: u64,
    #[serde(rename = "steps")]
    pub step_count: Option<usize>,
    #[serde(rename = "epochs")]
    pub epoch_count: Option<f64>,
    #[serde(default = "default_interval")]
    pub save_every: usize,
    #[serde(default = "default_keep_checkpoints")]
    pub keep_checkpoints: usize,
    #[serde(default = "default_interval")]
    pub eval_every: usize,
    #[serde(default)]
    pub device: DeviceChoice,
    pub micro_batch_tokens: Option<usize>,
    pub date: Option<jiff::civil::Date>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<PathBuf>,
    pub experts: Option<ExpertFormat>,
    pub scaling: Option<BlockScaling>,
    pub error: Option<ErrorMetricChoice>,
    pub scale_max: Option<u32>,
    pub fast_error: Option<bool>,
    pub activations: Option<ActivationFormat>,
    pub activation_scaling: Option<BlockScaling>,
    pub keep_first: Option<usize>,
    pub keep_last: Option<usize>,
    #[serde_as(as = "Option<OneOrMany<_, PreferMany>>")]
    pub keep: Option<Vec<String>>,
    pub shared_experts: Option<bool>,
    pub backward: Option<BackwardMode>,
    #[serde(default, skip_serializing_if = "ParallelOptions::is_unspecified")]
    pub parallel: ParallelOptions,
    #[serde(default)]
    pub lora: LoraConfig,
    #[serde(default, rename = "optim")]
    pub optimizer: OptimizerConfig,
    pub data: DataConfig,
    pub sft: Option<SftConfig>,
    pub rl: Option<RlConfig>,
}

/// Evaluating at each checkpoint keeps a policy in `best/` before its checkpoint is removed.
fn default_interval() -> usize {
    50
}

fn default_keep_checkpoints() -> usize {
    2
}

/// Rejects a `micro_batch_tokens` that is out of range.
pub fn validate_micro_batch_tokens(token_count: Option<usize>) -> Result<(), ConfigError> {
    token_count.map_or(Ok(()), |count| validate_count("micro_batch_tokens", count, MAX_MICRO_BATCH_TOKENS))
}

/// The `[sft]` table.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SftConfig {
    /// The number of examples per step.
    pub batch_size: usize,
}

impl Default for SftConfig {
    fn default() -> Self {
        Self { batch_size: 16 }
    }
}

impl RunConfig {
    /// Reads a run file and applies `key=value` overrides. Paths in the file are relative to its directory, and paths
    /// in overrides to the working directory.
    pub fn from_file(path: &Path, overrides: &[String]) -> Result<Self, ConfigError> {
        Self::from_table(read_table(path)?, overrides, path.display().to_string())
    }

    /// Reads the tables of a run file from nested JSON objects, in which null omits a key. Paths are relative to the
    /// working directory.
    pub fn from_json(value: serde_json::Value, overrides: &[String]) -> Result<Self, ConfigError> {
        Self::from_table(convert_json_to_table(value)?, overrides, "the config".to_owned())
    }

    fn from_table(mut table: toml::Table, overrides: &[String], config_name: String) -> Result<Self, ConfigError> {
        apply_overrides(&mut table, overrides)?;
        table.get("rl").into_iter().for_each(register_secrets);
        let deserialize_and_validate = || {
            let mut config: Self = deserialize_table(table)?;
            config.fill_dependent_defaults();
            config.validate_values().map(|()| config)
        };
        let config = deserialize_and_validate().map_err(|error| ConfigError::InConfig {
            config_name,
            has_overrides: !overrides.is_empty(),
            source: Box::new(error),
        })?;
        let lora = &config.lora;
        if lora.is_disabled() && (lora.alpha.is_some() || lora.targets.is_some() || lora.sharing.is_some()) {
            info!("lora.rank = 0 trains all weights, so the other keys of [lora] have no effect");
        }
        Ok(config)
    }

    /// Fills in the defaults that depend on other keys.
    fn fill_dependent_defaults(&mut self) {
        self.optimizer.lr.get_or_insert(get_default_learning_rate(self.sft.is_some(), self.lora.is_disabled()));
        if self.sft.is_none() {
            let rl = self.rl.get_or_insert_default();
            if rl.environment.is_none() {
                rl.reward.get_or_insert_default();
            }
        }
    }

    fn validate_values(&self) -> Result<(), ConfigError> {
        match (self.step_count, self.epoch_count) {
            (Some(step_count), None) => validate_value("steps", step_count, step_count > 0, "at least 1")?,
            (None, Some(epoch_count)) => {
                let is_valid = epoch_count > 0.0 && epoch_count <= MAX_EPOCHS;
                validate_value("epochs", epoch_count, is_valid, format_args!("above 0 and at most {MAX_EPOCHS}"))?;
            }
            _ => return Err(ConfigError::AmbiguousRunLength),
        }
        validate_micro_batch_tokens(self.micro_batch_tokens)?;
        self.parallel.get_world_size().map_err(|error| ConfigError::from_key("parallel", error))?;
        self.lora.validate_combination(self.adapter.as_deref(), self.backward)?;
        if self.data.train.is_empty() {
            return Err(ConfigError::NoTrainingFiles);
        }
        match (self.sft, &self.rl) {
            (Some(_), Some(_)) => return Err(ConfigError::BothSftAndRl),
            (Some(sft), None) => validate_count("sft.batch_size", sft.batch_size, MAX_SAMPLES_PER_STEP)?,
            (None, Some(rl)) => rl.validate_values()?,
            (None, None) => {}
        }
        self.optimizer.validate_values()
    }

    /// Returns the number of examples per step, excluding the replacements of dynamic sampling.
    pub fn examples_per_step(&self) -> usize {
        self.sft.map(|sft| sft.batch_size).or(self.rl.as_ref().map(|rl| rl.prompts_per_step)).unwrap_or(1)
    }

    /// Returns the number of steps of a run on `example_count` training examples.
    pub fn get_step_count(&self, example_count: usize) -> usize {
        let convert_to_steps =
            |epoch_count: f64| (epoch_count * example_count as f64 / self.examples_per_step() as f64).ceil() as usize;
        self.step_count.or(self.epoch_count.map(convert_to_steps)).unwrap_or(1)
    }

    /// Returns the backward mode of full-weight training, or `None` for LoRA training.
    pub fn get_backward_mode(&self) -> Option<BackwardMode> {
        self.lora.get_backward_mode(self.backward)
    }

    /// Returns whether the loss has a KL term.
    pub fn has_kl_term(&self) -> bool {
        self.rl.as_ref().is_some_and(|rl| rl.kl_coef > 0.0)
    }

    /// Returns whether the KL term needs a frozen copy of the initial trainable parameters.
    pub fn needs_reference_copy(&self) -> bool {
        let references_initial_adapter =
            self.adapter.is_some() && self.rl.as_ref().is_some_and(|rl| rl.kl_reference == KlReference::Start);
        self.has_kl_term() && (self.lora.is_disabled() || references_initial_adapter)
    }

    /// Returns what the run produces, `model` or `adapter`, which is also the name of that subdirectory.
    pub fn get_result_name(&self) -> &'static str {
        if self.lora.is_disabled() { "model" } else { "adapter" }
    }

    /// Returns the directory of the adapter or model that the run produces.
    pub fn get_result_path(&self) -> PathBuf {
        self.output_directory.join(self.get_result_name())
    }

    /// Returns the keys that select number formats.
    pub fn get_precision(&self) -> Precision {
        Precision {
            weights: WeightQuantization {
                experts: self.experts,
                scaling: self.scaling,
                error: self.error,
                scale_max: self.scale_max,
                fast_error: self.fast_error,
            },
            activations: self.activations,
            activation_scaling: self.activation_scaling,
            keep_first: self.keep_first,
            keep_last: self.keep_last,
            keep: self.keep.clone(),
            shared_experts: self.shared_experts,
        }
    }

    /// Replaces the keys that select number formats.
    pub fn set_precision(&mut self, precision: Precision) {
        Precision {
            weights: WeightQuantization {
                experts: self.experts,
                scaling: self.scaling,
                error: self.error,
                scale_max: self.scale_max,
                fast_error: self.fast_error,
            },
            activations: self.activations,
            activation_scaling: self.activation_scaling,
            keep_first: self.keep_first,
            keep_last: self.keep_last,
            keep: self.keep,
            shared_experts: self.shared_experts,
        } = precision;
    }
}

#[test]
fn list_keys_accept_one_item_and_name_the_invalid_one() {
    let parse_targets = |targets: &str| {
        let config = serde_json::json!({"model": "model", "out": "out", "steps": 1, "data": {"train": "train.jsonl"}});
        let config = RunConfig::from_json(config, &[format!("lora.targets={targets}")]);
        config.map(|config| config.lora.targets).map_err(|error| common::format_error_chain(&error))
    };
    assert_eq!(parse_targets("attention"), Ok(Some(vec![super::lora::LoraTarget::Attention])));
    let expected =
        "the config with its overrides: lora.targets: unknown variant `q_proj`, expected `mlp` or `attention`";
    assert_eq!(parse_targets("q_proj").unwrap_err(), expected);
    assert_eq!(parse_targets(r#"["q_proj"]"#).unwrap_err(), expected);
}
