//! The modules that the config of a quantized checkpoint declares as quantized.
//!
//! Memory planning uses this before the weights are downloaded. Loading depends only on the stored tensors.

use regex::{Regex, RegexSet};
use serde_json::Value;

use super::config::QuantizationConfig;
use crate::error::{QuantizationConfigError, Result};
use crate::repository::ModelRepository;

/// The module patterns of ModelOpt (names with `*`) or of compressed-tensors (names, or `re:` and a regex).
#[derive(Clone, Debug)]
pub struct QuantizationCoverage {
    targets: RegexSet,
    ignored: RegexSet,
}

impl QuantizationCoverage {
    /// Reads the same config as [`crate::WeightFormat::read`]. Without any targets, every module matches.
    pub fn read(repository: &ModelRepository) -> Result<Self> {
        let Some(config) = QuantizationConfig::read(repository)? else {
            return Ok(Self::from_json(&Value::Null).expect("the empty pattern compiles"));
        };
        Self::from_json(&config.value)
            .map_err(|error| config.wrap_error(QuantizationConfigError::InvalidPatterns(error)))
    }

    fn from_json(config: &Value) -> Result<Self, regex::Error> {
        let groups = config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let mut targets: Vec<_> = groups.flat_map(|group| convert_to_regexes(&group["targets"])).collect();
        if targets.is_empty() {
            targets.push(String::new());
        }
        let ignored = convert_to_regexes(&config["ignore"]).chain(convert_to_regexes(&config["exclude_modules"]));
        // A pattern with Python-specific syntax is skipped: the stored tensors still determine what is loaded.
        let compile_patterns =
            |patterns: Vec<String>| RegexSet::new(patterns.iter().filter(|pattern| Regex::new(pattern).is_ok()));
        Ok(Self { targets: compile_patterns(targets)?, ignored: compile_patterns(ignored.collect())? })
    }

    /// Returns whether a linear module, such as `model.layers.3.mlp.experts.0.up_proj`, is quantized.
    pub fn is_quantized(&self, module_name: &str) -> bool {
        self.targets.is_match(module_name) && !self.ignored.is_match(module_name)
    }
}

/// Converts a JSON list of patterns. A module name also matches all of its submodules.
fn convert_to_regexes(list: &Value) -> impl Iterator<Item = String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(|entry| match entry.strip_prefix("re:") {
        Some(pattern) => format!("^(?:{pattern})"),
        None if entry == "Linear" => String::new(),
        None => format!(r"^{}(?:\.|$)", regex::escape(entry).replace(r"\*", ".*")),
    })
}
