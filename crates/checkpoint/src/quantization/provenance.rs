//! The entries that halfbyte adds to the `config.json` of a model that it writes.

use common::{FORMAT_VERSION, FileError, parse_json, read_json};
use nvfp4::Recipe;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;
use crate::file_names::MODEL_CONFIG_FILE;
use crate::repository::ModelRepository;

/// The value of `quantization_config.halfbyte`, which records how halfbyte quantized a checkpoint.
#[derive(Serialize, Deserialize)]
pub struct QuantizationProvenance {
    format_version: u32,
    pub(super) recipe: Recipe,
    /// The recipe with which activations were quantized while the weights were trained.
    #[serde(rename = "activations", skip_serializing_if = "Option::is_none")]
    activation_recipe: Option<Recipe>,
}

impl QuantizationProvenance {
    /// Creates the entry in the current format version.
    pub fn new(recipe: Recipe, activation_recipe: Option<Recipe>) -> Self {
        Self { format_version: FORMAT_VERSION, recipe, activation_recipe }
    }
}

/// The value of the top-level key `halfbyte` in a model whose experts are loaded in bf16 by default.
#[derive(Serialize, Deserialize)]
pub struct Bf16ExpertsMarker {
    format_version: u32,
    keep_experts_in_bf16: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    trained_in_bf16: bool,
}

impl Bf16ExpertsMarker {
    /// The experts are NVFP4 values plus a LoRA update. Quantizing them would restore those values and erase the update.
    pub const MERGED: Self =
        Self { format_version: FORMAT_VERSION, keep_experts_in_bf16: true, trained_in_bf16: false };
    /// The experts were trained without quantization.
    pub const TRAINED: Self = Self { trained_in_bf16: true, ..Self::MERGED };
}

/// Returns the activation recipe with which a model was trained, if its config records one.
pub fn read_activation_recipe(repository: &ModelRepository) -> Result<Option<Recipe>> {
    let provenance = read_config_entry::<QuantizationProvenance>(repository, "/quantization_config/halfbyte")?;
    Ok(provenance.and_then(|provenance| provenance.activation_recipe))
}

/// Returns whether a model's config has a [`Bf16ExpertsMarker`].
pub fn requires_bf16_experts(repository: &ModelRepository) -> Result<bool> {
    let marker = read_config_entry::<Bf16ExpertsMarker>(repository, "/halfbyte")?;
    Ok(marker.is_some_and(|marker| marker.keep_experts_in_bf16))
}

/// Returns whether a model's config has [`Bf16ExpertsMarker::MERGED`].
pub fn has_merged_expert_update(repository: &ModelRepository) -> Result<bool> {
    let marker = read_config_entry::<Bf16ExpertsMarker>(repository, "/halfbyte")?;
    Ok(marker.is_some_and(|marker| marker.keep_experts_in_bf16 && !marker.trained_in_bf16))
}

fn read_config_entry<T: DeserializeOwned>(repository: &ModelRepository, json_pointer: &str) -> Result<Option<T>> {
    let path = repository.get_required_file(MODEL_CONFIG_FILE)?;
    let config: Value = read_json(&path)?;
    let entry = config.pointer(json_pointer).unwrap_or(&Value::Null);
    Ok(parse_json(entry).map_err(|error| FileError::from_content(&path, error))?)
}
