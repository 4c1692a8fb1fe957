//! Parsing and validating `adapter_config.json`.

use std::path::Path;

use common::{BoxError, parse_json, read_json};
use regex::Regex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::weights::LoraRankConfig;
use crate::error::{AdapterError, Result};

/// The settings that do not change what the stored weights compute. Any other enabled setting is rejected, so that a
/// setting of a later PEFT version cannot be ignored silently.
const IGNORED_SETTINGS: [&str; 16] = [
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

#[derive(Deserialize)]
struct PeftSettings {
    #[serde(rename = "r")]
    rank: usize,
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: bool,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(default)]
    target_modules: Value,
    target_parameters: Option<Vec<String>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// An entry of `rank_pattern` or `alpha_pattern`.
struct PatternOverride<T> {
    regex: Regex,
    value: T,
}

pub(super) struct PeftConfig {
    settings: PeftSettings,
    rank_overrides: Vec<PatternOverride<usize>>,
    alpha_overrides: Vec<PatternOverride<f64>>,
}

impl PeftConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_settings(read_json(path)?).map_err(|error| error.with_path(path))
    }

    fn from_settings(settings: PeftSettings) -> Result<Self, AdapterError> {
        if let Some((key, value)) = settings.other.iter().find(|(key, value)| !is_supported(key, value)) {
            return Err(AdapterError::UnsupportedSetting { key: key.clone(), value: value.clone() });
        }
        let rank_overrides = parse_overrides(&settings.rank_pattern)?;
        let alpha_overrides = parse_overrides(&settings.alpha_pattern)?;
        let mut ranks = rank_overrides.iter().map(|entry| entry.value).chain([settings.rank]);
        if let Some(rank) = ranks.find(|rank| !(1..=LoraRankConfig::MAX_RANK).contains(rank)) {
            return Err(AdapterError::InvalidRank { rank, max_rank: LoraRankConfig::MAX_RANK });
        }
        Ok(Self { settings, rank_overrides, alpha_overrides })
    }

    /// Returns the rank and alpha of the module or fused parameter `name`.
    pub fn get_rank_config(&self, name: &str) -> LoraRankConfig {
        let rank = find_override(&self.rank_overrides, name).unwrap_or(self.settings.rank);
        let alpha = find_override(&self.alpha_overrides, name).unwrap_or(self.settings.lora_alpha);
        LoraRankConfig { rank, alpha: if self.settings.use_rslora { alpha * (rank as f64).sqrt() } else { alpha } }
    }

    /// Iterates over the targets that are listed by name. A regular expression in `target_modules` is skipped.
    pub fn iter_targets(&self) -> impl Iterator<Item = &str> {
        let modules = self.settings.target_modules.as_array().into_iter().flatten().filter_map(Value::as_str);
        modules.chain(self.settings.target_parameters.iter().flatten().map(String::as_str))
    }

    /// Returns whether each target applies to every layer that it matches.
    pub fn targets_all_layers(&self) -> bool {
        ["layers_to_transform", "exclude_modules"]
            .iter()
            .all(|key| self.settings.other.get(*key).is_none_or(is_disabled))
    }

    /// Returns whether the writer was PEFT before 0.19, which swapped the input and output dimensions of fused weights.
    pub fn has_legacy_expert_layout(&self) -> bool {
        let version = self.settings.other.get("peft_version").and_then(Value::as_str);
        let minor = version.and_then(|version| version.strip_prefix("0.")?.split('.').next()?.parse::<u32>().ok());
        minor.is_some_and(|minor| minor < 19)
    }
}

fn is_supported(key: &str, value: &Value) -> bool {
    match key {
        "peft_type" => value == "LORA",
        "bias" => value == "none",
        // The other initializations modify the base weights.
        "init_lora_weights" => {
            let is_named = |name: &&str| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name));
            value.is_boolean()
                || value.is_null()
                || ["gaussian", "eva", "orthogonal", "mica", "nora"].iter().any(is_named)
        }
        _ => IGNORED_SETTINGS.contains(&key) || is_disabled(value),
    }
}

fn is_disabled(value: &Value) -> bool {
    value.is_null()
        || value == false
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

fn parse_overrides<T: DeserializeOwned>(
    table: &Option<Map<String, Value>>,
) -> Result<Vec<PatternOverride<T>>, AdapterError> {
    let parse_entry = |(pattern, value): (&String, &Value)| {
        let wrap_error = |source: BoxError| AdapterError::InvalidPattern { pattern: pattern.clone(), source };
        let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| wrap_error(error.into()))?;
        Ok(PatternOverride { regex, value: parse_json(value).map_err(|error| wrap_error(error.into()))? })
    };
    table.iter().flatten().map(parse_entry).collect()
}

fn find_override<T: Copy>(overrides: &[PatternOverride<T>], name: &str) -> Option<T> {
    overrides.iter().find(|entry| entry.regex.is_match(name)).map(|entry| entry.value)
}
