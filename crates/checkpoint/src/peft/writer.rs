//! Writing [`LoraWeights`] in one of PEFT's layouts.

use std::fs;
use std::path::Path;

use common::{FileError, write_json};
use serde_json::{Map, Value, json};

use super::layout::{
    AdapterLayout, CONFIG_FILE, LoraMatrix, TENSOR_FILE, get_numbered_stacked_name, get_tensor_name,
    get_unindexed_name, get_wrapper_name, transpose_matrix,
};
use super::linear_spec::LinearSpec;
use super::metadata::{AdapterMetadata, MetadataFile};
use super::weights::{LoraRankConfig, LoraWeights, ModuleLoraWeights};
use crate::error::Result;
use crate::writer::{HostTensor, write_tensors};

/// Writes an adapter to `directory`. Values are stored in `f32`, so reading them back is lossless.
pub fn write_adapter(
    directory: &Path,
    metadata: &AdapterMetadata,
    layers: Vec<(LinearSpec, LoraWeights)>,
    layout: AdapterLayout,
) -> Result<()> {
    let iter_expert_layers = || layers.iter().filter(|(spec, _)| spec.expert_count.is_some());
    // All experts use one layout, so one layer with a separate A per module prevents fusing for all of them.
    let fuses_experts =
        layout != AdapterLayout::PerExpert && iter_expert_layers().all(|(_, weights)| weights.rank_configs.len() == 1);
    let has_shared_outer = iter_expert_layers().any(|(_, weights)| weights.shared_outer);
    let shared_outer = has_shared_outer && iter_expert_layers().all(|(_, weights)| weights.shared_outer);
    let expert_parents: Vec<String> = iter_expert_layers().map(|(spec, _)| spec.parent.clone()).collect();
    let mut builder = AdapterBuilder::default();
    for (spec, weights) in layers {
        match spec.expert_count {
            Some(_) if has_shared_outer && layout == AdapterLayout::Compact => builder.add_stacked(&spec, &weights),
            Some(_) if fuses_experts => {
                let has_two_wrappers = expert_parents.iter().filter(|parent| **parent == spec.parent).count() == 2;
                builder.add_fused(&spec, weights, has_two_wrappers);
            }
            _ => builder.add_unfused(&spec, &weights),
        }
    }
    fs::create_dir_all(directory).map_err(|error| FileError::from_io(directory, error))?;
    write_tensors(&directory.join(TENSOR_FILE), &builder.tensors)?;
    MetadataFile { metadata: metadata.clone(), shared_outer }.write(directory)?;
    Ok(write_json(&directory.join(CONFIG_FILE), &builder.build_config(metadata))?)
}

/// The rank and alpha of the modules or parameters that match `regex`.
struct RankPattern {
    regex: String,
    rank_config: LoraRankConfig,
}

/// Collects the tensors and the config entries of an adapter.
#[derive(Default)]
struct AdapterBuilder {
    tensors: Vec<HostTensor<f32>>,
    target_modules: Vec<String>,
    target_parameters: Vec<String>,
    module_patterns: Vec<RankPattern>,
    parameter_patterns: Vec<RankPattern>,
}

/// Iterates over the index and the rank config of each module that has LoRA weights.
fn iter_adapted_modules(spec: &LinearSpec, weights: &LoraWeights) -> impl Iterator<Item = (usize, LoraRankConfig)> {
    let modules = (0..spec.modules.len()).map(|index| (index, weights.get_module_rank_config(index)));
    modules.filter(|(_, rank_config)| rank_config.rank > 0)
}

impl AdapterBuilder {
    /// Adds a tensor whose first dimension follows from `values` and `trailing_shape`.
    fn add_tensor(&mut self, module_name: &str, matrix: LoraMatrix, trailing_shape: &[usize], values: Vec<f32>) {
        let shape = [&[values.len() / trailing_shape.iter().product::<usize>()], trailing_shape].concat();
        self.tensors.push(HostTensor { name: get_tensor_name(module_name, matrix), shape, values });
    }

    fn add_fused(&mut self, spec: &LinearSpec, mut weights: LoraWeights, has_two_wrappers: bool) {
        if weights.shared_outer {
            let outer = weights.get_outer_matrix_mut(spec);
            *outer = outer.repeat(spec.group_count());
        }
        let name = spec.qualified_name();
        self.parameter_patterns.push(RankPattern { regex: regex::escape(&name), rank_config: weights.rank_configs[0] });
        self.target_parameters.push(name);
        let wrapper_name = get_wrapper_name(&spec.parent, has_two_wrappers && spec.reads_residual);
        let fused_b = transpose_matrix(&weights.lora_b, spec.group_count());
        self.add_tensor(&wrapper_name, LoraMatrix::B, &[weights.total_rank() * spec.group_count()], fused_b);
        self.add_tensor(&wrapper_name, LoraMatrix::A, &[spec.input_size], weights.lora_a);
    }

    fn add_unfused(&mut self, spec: &LinearSpec, weights: &LoraWeights) {
        for (module_index, rank_config) in iter_adapted_modules(spec, weights) {
            let first_name = spec.get_module_name(0, module_index);
            // One pattern covers all experts, because readers match every pattern against every module.
            let regex = regex::escape(&first_name).replace(r"\.experts\.0\.", r"\.experts\.\d+\.");
            self.module_patterns.push(RankPattern { regex, rank_config });
            // PEFT converts an expert target into the name of a fused parameter, which must not have an expert index.
            self.target_modules.push(spec.expert_count.map_or(first_name, |_| get_unindexed_name(spec, module_index)));
            for group_index in 0..spec.group_count() {
                let name = spec.get_module_name(group_index, module_index);
                let module = weights.extract_module_weights(spec, group_index, module_index);
                self.add_tensor(&name, LoraMatrix::A, &[spec.input_size], module.lora_a);
                self.add_tensor(&name, LoraMatrix::B, &[rank_config.rank], module.lora_b);
            }
        }
    }

    fn add_stacked(&mut self, spec: &LinearSpec, weights: &LoraWeights) {
        let group_counts = spec.get_lora_group_counts(weights.shared_outer);
        for (module_index, rank_config) in iter_adapted_modules(spec, weights) {
            let mut stacked = ModuleLoraWeights::default();
            for group_index in 0..spec.group_count() {
                let module = weights.extract_module_weights(spec, group_index, module_index);
                if group_index < group_counts.lora_a {
                    stacked.lora_a.extend(module.lora_a);
                }
                if group_index < group_counts.lora_b {
                    stacked.lora_b.extend(module.lora_b);
                }
            }
            let name = get_numbered_stacked_name(spec, module_index);
            let output_size = spec.modules[module_index].output_size;
            self.add_tensor(&name, LoraMatrix::A, &[rank_config.rank, spec.input_size], stacked.lora_a);
            self.add_tensor(&name, LoraMatrix::B, &[output_size, rank_config.rank], stacked.lora_b);
            self.module_patterns.push(RankPattern { regex: regex::escape(&name), rank_config });
            self.target_modules.push(name);
        }
    }

    fn build_config(&self, metadata: &AdapterMetadata) -> Value {
        let iter_patterns = || self.parameter_patterns.iter().chain(&self.module_patterns);
        let default = iter_patterns().next().expect("an adapter has LoRA weights").rank_config;
        let collect_overrides = |to_json: fn(LoraRankConfig) -> Value| -> Map<String, Value> {
            let entries = iter_patterns().map(|pattern| (pattern.regex.clone(), to_json(pattern.rank_config)));
            entries.filter(|(_, value)| *value != to_json(default)).collect()
        };
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": metadata.base_model,
            "revision": metadata.base_revision,
            "r": default.rank,
            "lora_alpha": serialize_alpha(default),
            "lora_dropout": 0.0,
            "bias": "none",
            "rank_pattern": collect_overrides(|rank_config| json!(rank_config.rank)),
            "alpha_pattern": collect_overrides(serialize_alpha),
            "target_modules": self.target_modules,
            "target_parameters": Some(&self.target_parameters).filter(|names| !names.is_empty()),
        })
    }
}

/// Serializes an integral alpha as a JSON integer, which some readers of the config require.
fn serialize_alpha(LoraRankConfig { alpha, .. }: LoraRankConfig) -> Value {
    if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) }
}
