//! `halfbyte.json`, the file in which an adapter records its base model and quantization.

use std::path::Path;

use common::{read_versioned_json, write_versioned_json};
use nvfp4::Recipe;
use serde::{Deserialize, Serialize};

use super::layout::METADATA_FILE;
use crate::error::{AdapterError, Result};
use crate::fingerprint::WeightsFingerprint;
use crate::quantization::QuantizationExclusions;
use crate::repository::ModelRepository;

/// The base model and the quantization with which an adapter was trained.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AdapterMetadata {
    /// The directory or Hub id of the base model.
    pub base_model: String,
    /// The commit of a base model from the Hub.
    pub base_revision: Option<String>,
    /// The recipe of the experts, or `None` if they stayed in bf16 or another tool quantized them.
    pub recipe: Option<Recipe>,
    /// The experts that were not quantized on loading.
    #[serde(flatten)]
    pub exclusions: QuantizationExclusions,
    /// The recipe of the inputs of NVFP4 matrices, or `None` if they stayed in bf16.
    #[serde(rename = "activations")]
    pub activation_recipe: Option<Recipe>,
    /// The fingerprint of the base model's weights. Older adapters have none.
    pub base_fingerprint: Option<WeightsFingerprint>,
}

impl AdapterMetadata {
    /// Sets the name and the commit of the base model.
    pub fn set_base_model(&mut self, repository: &ModelRepository) {
        self.base_model = repository.unpinned_name().to_owned();
        self.base_revision = repository.commit().map(str::to_owned);
    }

    /// Returns the name that opens the base model at the recorded commit.
    pub fn get_pinned_base_model(&self) -> String {
        match &self.base_revision {
            Some(commit) => format!("{}@{commit}", self.base_model),
            None => self.base_model.clone(),
        }
    }

    /// Checks that the adapter in `adapter_directory`, which recorded this metadata, was trained on the weights that
    /// `loaded` describes. Metadata without a fingerprint matches all weights.
    pub fn validate_base_model(&self, adapter_directory: &Path, loaded: &Self) -> Result<()> {
        let fingerprints = self.base_fingerprint.as_ref().zip(loaded.base_fingerprint.as_ref());
        let Some(weight_name) = fingerprints.and_then(|(expected, actual)| expected.find_conflict(actual)) else {
            return Ok(());
        };
        let trained_on = self.get_pinned_base_model();
        let model = loaded.get_pinned_base_model();
        let model = if model == trained_on { format!("the present content of {model}") } else { model };
        Err(AdapterError::BaseModelMismatch { trained_on, model, weight_name: weight_name.to_owned() }
            .with_path(adapter_directory))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct MetadataFile {
    #[serde(flatten)]
    pub metadata: AdapterMetadata,
    /// Whether the experts of a layer share one outer matrix, even if the tensor file repeats it for each expert.
    #[serde(default)]
    pub shared_outer: bool,
}

impl MetadataFile {
    pub fn read(adapter_directory: &Path) -> Result<Option<Self>> {
        let path = adapter_directory.join(METADATA_FILE);
        Ok(path.exists().then(|| read_versioned_json(&path)).transpose()?)
    }

    pub fn write(&self, adapter_directory: &Path) -> Result<()> {
        Ok(write_versioned_json(&adapter_directory.join(METADATA_FILE), self)?)
    }
}

/// Reads the metadata of the adapter in `adapter_directory`. Adapters from other tools have none.
pub fn read_adapter_metadata(adapter_directory: &Path) -> Result<Option<AdapterMetadata>> {
    Ok(MetadataFile::read(adapter_directory)?.map(|file| file.metadata))
}
