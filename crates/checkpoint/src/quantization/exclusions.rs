//! The experts that are excluded from quantization.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{RepositoryError, Result};
use crate::tensor_names::{parse_expert_weight, parse_layer_name};

/// The rules that exclude experts from quantization. By default, exactly the routed experts of the decoder are quantized.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuantizationExclusions {
    /// The number of leading layers that are not quantized.
    #[serde(rename = "keep_first")]
    pub first_layer_count: usize,
    /// The number of trailing layers that are not quantized.
    #[serde(rename = "keep_last")]
    pub last_layer_count: usize,
    /// A tensor whose name contains one of these substrings is not quantized.
    #[serde(rename = "keep")]
    pub name_patterns: Vec<String>,
    /// Whether shared experts are quantized too.
    #[serde(rename = "shared_experts")]
    pub quantize_shared_experts: bool,
}

impl QuantizationExclusions {
    /// Checks that each name pattern is a substring of one of the `tensor_names` of the model `model_path`.
    pub fn validate_patterns(&self, model_path: &Path, tensor_names: &[impl AsRef<str>]) -> Result<()> {
        let is_unmatched = |pattern: &&String| !tensor_names.iter().any(|name| name.as_ref().contains(*pattern));
        match self.name_patterns.iter().find(is_unmatched) {
            Some(pattern) => Err(RepositoryError::UnmatchedPattern { pattern: pattern.clone() }.with_path(model_path)),
            None => Ok(()),
        }
    }
}

/// The result of applying [`QuantizationExclusions`] to the tensors of a model.
#[derive(Clone, Debug, Default)]
pub struct ExcludedExperts {
    /// The containers whose experts are not quantized, such as `model.layers.0.mlp.experts`.
    pub containers: BTreeSet<String>,
    /// Warnings about name patterns that exclude more tensors than they match.
    pub warnings: Vec<String>,
}

impl ExcludedExperts {
    /// Applies `exclusions` to a checkpoint with `tensor_names`, whose `num_hidden_layers` is `layer_count`.
    pub fn resolve(tensor_names: &[&str], layer_count: usize, exclusions: &QuantizationExclusions) -> Self {
        // Servers build draft layers, which follow the decoder's layers or have no index, without quantization.
        let is_excluded_layer = |index: usize| {
            index < exclusions.first_layer_count || layer_count.saturating_sub(index) <= exclusions.last_layer_count
        };
        let mut containers = BTreeSet::new();
        let mut pattern_matches: BTreeMap<&str, Vec<bool>> = BTreeMap::new();
        for name in tensor_names {
            let Some(expert) = parse_expert_weight(name) else { continue };
            if expert.is_shared && !exclusions.quantize_shared_experts
                || parse_layer_name(expert.container).index.is_none_or(is_excluded_layer)
            {
                containers.insert(expert.container.to_owned());
            } else {
                let is_match = exclusions.name_patterns.iter().any(|pattern| name.contains(pattern));
                pattern_matches.entry(expert.container).or_default().push(is_match);
            }
        }
        let mut warnings = Vec::new();
        for (container, matches) in pattern_matches.into_iter().filter(|(_, matches)| matches.contains(&true)) {
            containers.insert(container.to_owned());
            if matches.contains(&false) {
                warnings.push(format!(
                    "all of {container} is kept unquantized, because servers require one format for a layer's experts"
                ));
            }
        }
        Self { containers, warnings }
    }

    /// Returns whether the tensor `tensor_name` is quantized.
    pub fn is_quantized(&self, tensor_name: &str) -> bool {
        parse_expert_weight(tensor_name).is_some_and(|expert| !self.containers.contains(expert.container))
    }
}
