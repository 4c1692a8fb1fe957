//! From a model name and the user's options to an [`EngineConfig`], without loading any weights.

use std::path::Path;

use checkpoint::peft::{AdapterMetadata, AdapterReader, read_adapter_metadata};
use checkpoint::{
    ModelRepository, QuantizationExclusions, TensorReader, WeightFormat, read_activation_recipe, requires_bf16_experts,
};
use clap::ValueEnum;
use common::ContentHasher;
use distributed::ParallelConfig;
use model::{BackwardMode, ModelConfig, compute_fingerprint};
use nvfp4::Recipe;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::config::EngineConfig;
use crate::parallel_options::ParallelOptions;
use crate::precision::{ExpertFormat, Precision, WeightQuantization};
use crate::settings_error::{SettingsError, describe_quantizer};

/// The number of leading elements of each tensor that [`ModelFiles::compute_weights_digest`] reads.
const DIGEST_ELEMENT_COUNT: usize = 256;

/// The device type to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// The GPU if there is one, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The first visible NVIDIA GPU.
    Cuda,
}

/// A model with a validated config. Inputs can be validated against it before any weights are downloaded.
pub struct ModelFiles {
    /// The directory or Hub repository of the model.
    pub repository: ModelRepository,
    /// The parsed `config.json`.
    pub config: ModelConfig,
    weight_format: WeightFormat,
    parallel_options: ParallelOptions,
    /// Whether an adapter may be used although it was trained on other weights.
    pub allows_other_base_model: bool,
}

impl ModelFiles {
    /// Opens the directory or Hub id `name`.
    pub fn open(name: &str) -> Result<Self, SettingsError> {
        let repository = ModelRepository::open(name)?;
        let mut config = ModelConfig::read(&repository)?;
        let weight_format = WeightFormat::read(&repository)?;
        // A stored LM head is loaded regardless of the config, so the memory plan must include it.
        config.tie_word_embeddings =
            config.tie_word_embeddings && !TensorReader::is_tensor_cached(&repository, &config.lm_head_name);
        Ok(Self {
            repository,
            config,
            weight_format,
            parallel_options: ParallelOptions::default(),
            allows_other_base_model: false,
        })
    }

    /// Sets the options that [`Self::select_parallel_config`] follows.
    pub fn with_parallel_options(self, parallel_options: ParallelOptions) -> Self {
        Self { parallel_options, ..self }
    }

    /// Sets [`Self::allows_other_base_model`].
    pub fn with_other_base_model_allowed(self, allows_other_base_model: bool) -> Self {
        Self { allows_other_base_model, ..self }
    }

    /// Selects the parallel configuration of this model on `world_size` ranks.
    pub fn select_parallel_config(&self, world_size: usize) -> Result<ParallelConfig, SettingsError> {
        self.parallel_options.select_parallel_config(&self.config, world_size)
    }

    /// Returns whether the checkpoint is stored in NVFP4.
    pub fn is_nvfp4(&self) -> bool {
        matches!(self.weight_format, WeightFormat::Nvfp4(_))
    }

    /// Returns the effective weight recipe. An NVFP4 checkpoint has a fixed recipe, which `options` must match. `None`
    /// means that halfbyte quantizes nothing: the experts are bf16, or another tool quantized them.
    pub fn resolve_recipe(
        &self,
        options: WeightQuantization,
        adapter_directory: Option<&Path>,
    ) -> Result<Option<Recipe>, SettingsError> {
        if requires_bf16_experts(&self.repository)? && read_optional_metadata(adapter_directory)?.is_none() {
            return options.apply_to_recipe(None);
        }
        let WeightFormat::Nvfp4(stored_recipe) = self.weight_format else {
            return options.resolve_recipe(adapter_directory);
        };
        let model_name = self.repository.name();
        let matches_checkpoint = match stored_recipe {
            Some(_) => options.apply_to_recipe(stored_recipe)? == stored_recipe,
            None => options.scaling.is_none() && !options.has_four_over_six_options(),
        };
        if !matches_checkpoint || options.experts == Some(ExpertFormat::Bf16) {
            return Err(SettingsError::RecipeConflictsWithCheckpoint { model: model_name.into(), stored_recipe });
        }
        if let Some(metadata) = read_optional_metadata(adapter_directory)?
            && metadata.recipe != stored_recipe
        {
            let trained_on =
                metadata.recipe.map_or(metadata.base_model, |recipe| format!("experts quantized by {recipe}"));
            let quantizer = describe_quantizer(stored_recipe);
            warn!(
                "the adapter was trained on {trained_on}; {model_name} is quantized by {quantizer}, and is loaded unchanged"
            );
        }
        Ok(stored_recipe)
    }

    /// Returns all effective number formats, for [`Self::create_engine_config`].
    pub fn resolve_metadata(
        &self,
        precision: &Precision,
        adapter_directory: Option<&Path>,
    ) -> Result<AdapterMetadata, SettingsError> {
        let recipe = self.resolve_recipe(precision.weights, adapter_directory)?;
        let mut recorded = match read_optional_metadata(adapter_directory)? {
            Some(metadata) => metadata,
            None => {
                AdapterMetadata { activation_recipe: read_activation_recipe(&self.repository)?, ..Default::default() }
            }
        };
        recorded.set_base_model(&self.repository);
        // Loading the weights computes their fingerprint.
        recorded.base_fingerprint = None;
        if self.is_nvfp4() {
            recorded.exclusions = QuantizationExclusions::default();
            if precision.resolve_exclusions(QuantizationExclusions::default()) != QuantizationExclusions::default() {
                return Err(SettingsError::ExclusionsConflictWithCheckpoint { model: recorded.base_model });
            }
        }
        let recorded_patterns = recorded.exclusions.name_patterns.clone();
        let metadata = precision.apply_to_metadata(recorded, recipe)?;
        let exclusions = &metadata.exclusions;
        if !exclusions.name_patterns.is_empty() && exclusions.name_patterns != recorded_patterns {
            exclusions
                .validate_patterns(self.repository.path(), &TensorReader::list_tensor_names(&self.repository)?)?;
        }
        Ok(metadata)
    }

    /// Returns the options that load the weights in their stored format, as a trained model requires. Only the
    /// activation options of `precision` are retained.
    pub fn get_stored_precision(&self, precision: Precision) -> Precision {
        let experts = (!self.is_nvfp4()).then_some(ExpertFormat::Bf16);
        Precision {
            weights: WeightQuantization { experts, ..WeightQuantization::default() },
            activations: precision.activations,
            activation_scaling: precision.activation_scaling,
            ..Precision::default()
        }
    }

    /// Returns the options for which [`Self::resolve_metadata`] returns `metadata` with any adapter.
    pub fn get_explicit_precision(&self, metadata: &AdapterMetadata) -> Precision {
        let weights = match self.weight_format {
            WeightFormat::Nvfp4(None) => {
                WeightQuantization { experts: Some(ExpertFormat::Nvfp4), ..Default::default() }
            }
            _ => WeightQuantization::from_recipe(metadata.recipe),
        };
        let exclusions = (metadata.recipe.is_some() && !self.is_nvfp4()).then_some(&metadata.exclusions);
        Precision::from_resolved(weights, metadata.activation_recipe, exclusions)
    }

    /// Validates the config in `adapter_directory` without reading or downloading any weights of the model.
    pub fn validate_adapter_config(&self, adapter_directory: Option<&Path>) -> Result<(), SettingsError> {
        if let Some(directory) = adapter_directory {
            AdapterReader::open(directory, &self.config.get_linear_specs())?;
        }
        Ok(())
    }

    /// Validates the config and the base model of `adapter_directory`, so that an error is reported before the weights
    /// are loaded.
    pub fn validate_adapter(&self, adapter_directory: Option<&Path>) -> Result<(), SettingsError> {
        self.validate_adapter_config(adapter_directory)?;
        let has_fingerprint =
            read_optional_metadata(adapter_directory)?.is_some_and(|recorded| recorded.base_fingerprint.is_some());
        if let Some(directory) = adapter_directory.filter(|_| has_fingerprint && !self.allows_other_base_model) {
            let reader = TensorReader::from_repository(&self.repository)?;
            let fingerprint = compute_fingerprint(&self.repository, &self.config, &reader)?;
            let mut actual = AdapterMetadata { base_fingerprint: Some(fingerprint), ..AdapterMetadata::default() };
            actual.set_base_model(&self.repository);
            self.validate_loaded_base_model(directory, &actual)?;
        }
        Ok(())
    }

    /// Checks that the adapter in `adapter_directory` was trained on the weights that `loaded` describes.
    pub fn validate_loaded_base_model(
        &self,
        adapter_directory: &Path,
        loaded: &AdapterMetadata,
    ) -> Result<(), SettingsError> {
        match read_adapter_metadata(adapter_directory)?.filter(|_| !self.allows_other_base_model) {
            Some(recorded) => Ok(recorded.validate_base_model(adapter_directory, loaded)?),
            None => Ok(()),
        }
    }

    /// Returns whether `precision` and the adapter in `adapter_directory` resolve to the number formats of `loaded`.
    pub fn is_adapter_compatible(
        &self,
        precision: &Precision,
        adapter_directory: &Path,
        loaded: &AdapterMetadata,
    ) -> Result<bool, SettingsError> {
        if read_adapter_metadata(adapter_directory)?.is_none() {
            return Ok(true);
        }
        let expected = self.resolve_metadata(precision, Some(adapter_directory))?;
        Ok(expected.recipe == loaded.recipe
            && expected.activation_recipe == loaded.activation_recipe
            && expected.exclusions == loaded.exclusions)
    }

    /// Returns the config that loads this model on `world_size` ranks. With a `backward_mode`, all weights are trained.
    pub fn create_engine_config(
        &self,
        world_size: usize,
        metadata: AdapterMetadata,
        backward_mode: Option<BackwardMode>,
    ) -> Result<EngineConfig, SettingsError> {
        let parallel_config = self.select_parallel_config(world_size)?;
        if backward_mode.is_some() && self.is_nvfp4() {
            warn!(
                "master weights start from the NVFP4 values, so an expert's weight changes only after its updates sum \
                 to half a quantization step; the unquantized model has no such delay"
            );
        }
        Ok(EngineConfig { model: metadata.get_pinned_base_model(), parallel_config, metadata, backward_mode })
    }

    /// Returns a digest of the name, the shape and the leading elements of each tensor.
    pub fn compute_weights_digest(&self) -> Result<String, SettingsError> {
        let reader = TensorReader::from_repository(&self.repository)?;
        let mut hasher = ContentHasher::default();
        for spec in reader.iter_stored_tensors().map(|tensor| tensor.spec) {
            let bytes = reader.read_raw_bytes(&spec.name, 0..spec.element_count().min(DIGEST_ELEMENT_COUNT))?;
            hasher.add_json(&(&spec.name, &spec.shape, bytes));
        }
        Ok(hasher.finish_hex())
    }
}

fn read_optional_metadata(adapter_directory: Option<&Path>) -> Result<Option<AdapterMetadata>, SettingsError> {
    Ok(adapter_directory.map(read_adapter_metadata).transpose()?.flatten())
}
