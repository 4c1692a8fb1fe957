//! The output of a conversion for each tensor, determined from names and shapes before anything is written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use checkpoint::tensor_names::{parse_expert_weight, parse_layer_name};
use checkpoint::{ExcludedExperts, QuantizationExclusions, StoredTensor, TensorReader, TensorSpec};
use nvfp4::Recipe;
use serde::{Deserialize, Serialize};

use crate::error::{Result, SourceError};
use crate::shard_plan::{ShardPlan, is_dequantized};
use crate::source::SourceModel;

/// The settings of a [`crate::QuantizationJob`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QuantizationSettings {
    /// The algorithm that selects block scales.
    pub recipe: Recipe,
    /// The recipe with which servers are to quantize activations (W4A4), or `None` for bf16 activations (W4A16).
    #[serde(rename = "activations", skip_serializing_if = "Option::is_none")]
    pub activation_recipe: Option<Recipe>,
    /// The experts that are not quantized.
    #[serde(flatten)]
    pub exclusions: QuantizationExclusions,
}

#[derive(Default)]
pub(crate) struct ConversionPlan {
    /// The output shards, keyed by the path of the corresponding source file.
    pub shards: BTreeMap<PathBuf, ShardPlan>,
    /// The names of the layers that have experts, in decoder order.
    pub expert_layer_names: Vec<String>,
    /// The containers whose experts are not quantized.
    pub excluded_containers: BTreeSet<String>,
    pub warnings: Vec<String>,
}

impl ConversionPlan {
    /// Adds the tensors of `source` that satisfy `is_included`: experts are quantized unless `exclusions` apply, and
    /// the rest is copied. Fails if the plan then has no NVFP4 tensor.
    pub fn add_quantized_model(
        &mut self,
        source: &SourceModel,
        exclusions: &QuantizationExclusions,
        is_included: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let reader = &source.tensors;
        let tensors = Vec::from_iter(reader.iter_dequantized_tensors());
        let names: Vec<_> = tensors.iter().map(|tensor| tensor.spec.name.as_str()).collect();
        let excluded = ExcludedExperts::resolve(&names, source.layer_count, exclusions);
        let mut layers = BTreeSet::new();
        for StoredTensor { spec, file } in tensors.iter().filter(|tensor| is_included(&tensor.spec.name)) {
            let expert = parse_expert_weight(&spec.name);
            layers.extend(expert.as_ref().map(|expert| parse_layer_name(expert.container)));
            match expert.filter(|_| excluded.is_quantized(&spec.name)) {
                Some(expert) => {
                    // An empty read validates the dtype, and the scales of FP8.
                    reader.read_elements(&spec.name, &spec.shape, 0..0)?;
                    self.get_shard_mut(file).add_expert_weight(reader, &spec.name, expert)?;
                }
                None => self.add_copy(reader, spec.clone(), file)?,
            }
        }
        let mut layers = Vec::from_iter(layers);
        layers.sort_by_key(|layer| layer.index.unwrap_or(usize::MAX));
        self.expert_layer_names = layers.into_iter().map(|layer| layer.name.to_owned()).collect();
        self.excluded_containers = excluded.containers;
        self.warnings = excluded.warnings;
        if self.shards.values().all(|shard| shard.nvfp4_tensors.is_empty()) {
            let has_experts = !self.expert_layer_names.is_empty();
            let error = if has_experts { SourceError::AllExpertsExcluded } else { SourceError::NoExperts };
            return Err(error.with_path(reader.path()));
        }
        Ok(())
    }

    /// Adds a tensor that is copied, or dequantized to bf16, into the shard that corresponds to `source_file`.
    pub fn add_copy(&mut self, reader: &TensorReader, spec: TensorSpec, source_file: &Path) -> Result<()> {
        if is_dequantized(reader, &spec) {
            // An empty read validates the scales.
            reader.read_elements(&spec.name, &spec.shape, 0..0)?;
        }
        self.get_shard_mut(source_file).copied_tensors.push(spec);
        Ok(())
    }

    /// Returns the shard that corresponds to `source_file`, and creates it if necessary.
    pub fn get_shard_mut(&mut self, source_file: &Path) -> &mut ShardPlan {
        self.shards.entry(source_file.to_owned()).or_insert_with(|| ShardPlan {
            file_name: source_file.file_name().expect("a shard is a file").to_string_lossy().into_owned(),
            ..ShardPlan::default()
        })
    }

    /// Checks that no two output files, and no two output tensors, have the same name.
    pub fn validate_unique_names(&self, reader: &TensorReader) -> Result<()> {
        let file_names: BTreeSet<_> = self.shards.values().map(|shard| &shard.file_name).collect();
        if file_names.len() < self.shards.len() {
            return Err(SourceError::DuplicateShardName.with_path(reader.path()));
        }
        let mut tensor_names = BTreeSet::new();
        match self.shards.values().flat_map(ShardPlan::iter_tensors).find(|spec| !tensor_names.insert(&spec.name)) {
            Some(duplicate) => {
                Err(SourceError::DuplicateTensor { name: duplicate.name.clone() }.with_path(reader.path()))
            }
            None => Ok(()),
        }
    }
}
