//! The user's options for number formats, and their resolution against recorded metadata and defaults.

use std::path::Path;

use checkpoint::QuantizationExclusions;
use checkpoint::peft::{AdapterMetadata, read_adapter_metadata};
use clap::{Args, ValueEnum};
use nvfp4::{ErrorMetric, FourOverSix, Recipe, ScaleMax};
use serde::{Deserialize, Serialize};

use crate::settings_error::SettingsError;

/// The number format of routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ExpertFormat {
    /// Load NVFP4 experts as stored, and quantize other experts while loading.
    Nvfp4,
    /// Do not quantize.
    Bf16,
}

/// The method that selects NVFP4 block scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum BlockScaling {
    /// Map the largest magnitude of a block to 4 or to 6, whichever has the lower error.
    FourOverSix,
    /// Map the largest magnitude of a block to 6.
    Plain,
}

impl BlockScaling {
    fn from_recipe(recipe: Recipe) -> Self {
        match recipe {
            Recipe::Plain => Self::Plain,
            Recipe::FourOverSix(_) => Self::FourOverSix,
        }
    }
}

/// The error metric with which four-over-six compares its two candidates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ErrorMetricChoice {
    /// Mean squared error.
    Mse,
    /// Mean absolute error.
    Mae,
}

/// The number format of the inputs of NVFP4 GEMMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ActivationFormat {
    /// Do not quantize: W4A16.
    Bf16,
    /// Quantize per token: W4A4.
    Nvfp4,
}

/// The options for weight quantization. Unspecified options follow the adapter's recipe, or else the defaults.
#[derive(Args, Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct WeightQuantization {
    /// The format of routed experts [default: the adapter's, else nvfp4]
    #[arg(long, ignore_case = true)]
    pub experts: Option<ExpertFormat>,
    /// The method that selects block scales [default: the adapter's, else four-over-six]
    #[arg(long, ignore_case = true)]
    pub scaling: Option<BlockScaling>,
    /// The error metric of four-over-six [default: mse]
    #[arg(long, ignore_case = true)]
    pub error: Option<ErrorMetricChoice>,
    /// The maximum block scale of four-over-six [default: 256]
    #[arg(long, value_name = "256|448")]
    pub scale_max: Option<u32>,
    /// Compare four-over-six's errors without a division
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub fast_error: Option<bool>,
}

impl WeightQuantization {
    /// Returns the options that specify `recipe` completely. `None` means bf16 experts.
    pub fn from_recipe(recipe: Option<Recipe>) -> Self {
        match recipe {
            None => Self { experts: Some(ExpertFormat::Bf16), ..Self::default() },
            Some(Recipe::Plain) => {
                Self { experts: Some(ExpertFormat::Nvfp4), scaling: Some(BlockScaling::Plain), ..Self::default() }
            }
            Some(Recipe::FourOverSix(options)) => Self {
                experts: Some(ExpertFormat::Nvfp4),
                scaling: Some(BlockScaling::FourOverSix),
                error: Some(match options.error {
                    ErrorMetric::Mse => ErrorMetricChoice::Mse,
                    ErrorMetric::Mae => ErrorMetricChoice::Mae,
                }),
                scale_max: Some(match options.scale_max {
                    ScaleMax::M256 => 256,
                    ScaleMax::M448 => 448,
                }),
                fast_error: Some(options.fast_error),
            },
        }
    }

    /// Returns whether an option that is specific to four-over-six is set.
    pub fn has_four_over_six_options(self) -> bool {
        self.error.is_some() || self.scale_max.is_some() || self.fast_error.is_some()
    }

    /// Returns the recipe for an unquantized model with the adapter in `adapter_directory`, or `None` for bf16 experts.
    pub fn resolve_recipe(self, adapter_directory: Option<&Path>) -> Result<Option<Recipe>, SettingsError> {
        let metadata = adapter_directory.map(read_adapter_metadata).transpose()?.flatten();
        self.apply_to_recipe(metadata.map_or(Some(Recipe::default()), |metadata| metadata.recipe))
    }

    /// Returns `base_recipe`, overridden by the options that are set. `None` means bf16 experts.
    pub fn apply_to_recipe(self, base_recipe: Option<Recipe>) -> Result<Option<Recipe>, SettingsError> {
        if self.scaling.is_none() && !self.has_four_over_six_options() {
            return Ok(match self.experts {
                Some(ExpertFormat::Bf16) => None,
                Some(ExpertFormat::Nvfp4) => Some(base_recipe.unwrap_or_default()),
                None => base_recipe,
            });
        }
        if self.experts == Some(ExpertFormat::Bf16) {
            return Err(SettingsError::RecipeOptionsWithBf16Experts);
        }
        if self.scaling == Some(BlockScaling::Plain) {
            return match self.has_four_over_six_options() {
                true => Err(SettingsError::FourOverSixOptionsWithPlainScaling),
                false => Ok(Some(Recipe::Plain)),
            };
        }
        let mut options = match base_recipe {
            Some(Recipe::FourOverSix(options)) => options,
            _ => FourOverSix::default(),
        };
        options.error = match self.error {
            Some(ErrorMetricChoice::Mse) => ErrorMetric::Mse,
            Some(ErrorMetricChoice::Mae) => ErrorMetric::Mae,
            None => options.error,
        };
        options.scale_max = match self.scale_max {
            Some(256) => ScaleMax::M256,
            Some(448) => ScaleMax::M448,
            Some(value) => return Err(SettingsError::InvalidScaleMax { value }),
            None => options.scale_max,
        };
        options.fast_error = self.fast_error.unwrap_or(options.fast_error);
        Ok(Some(Recipe::FourOverSix(options)))
    }

    /// Fills the unspecified options from `defaults`.
    pub fn with_defaults(self, defaults: Self) -> Self {
        // Disabling a feature also discards the defaults of its options.
        let defaults = match (self.experts, self.scaling) {
            (Some(ExpertFormat::Bf16), _) => Self::default(),
            (_, Some(BlockScaling::Plain)) => Self { experts: defaults.experts, ..Self::default() },
            _ => defaults,
        };
        Self {
            experts: self.experts.or(defaults.experts),
            scaling: self.scaling.or(defaults.scaling),
            error: self.error.or(defaults.error),
            scale_max: self.scale_max.or(defaults.scale_max),
            fast_error: self.fast_error.or(defaults.fast_error),
        }
    }
}

/// All options for number formats. Unspecified options follow what the adapter or the model records.
#[derive(Args, Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Precision {
    /// The options for weight quantization.
    #[command(flatten)]
    #[serde(skip)]
    pub weights: WeightQuantization,
    /// The format of the inputs of NVFP4 GEMMs [default: as in training, else bf16]
    #[arg(long, ignore_case = true)]
    pub activations: Option<ActivationFormat>,
    /// The method that selects the block scales of activations [default: as in training, else that of the weights]
    #[arg(long, ignore_case = true)]
    pub activation_scaling: Option<BlockScaling>,
    /// Exclude the first N layers from quantization [default: the adapter's, else 0]
    #[arg(long, value_name = "N")]
    pub keep_first: Option<usize>,
    /// Exclude the last N layers from quantization [default: the adapter's, else 0]
    #[arg(long, value_name = "N")]
    pub keep_last: Option<usize>,
    /// Exclude experts from quantization if their tensor names contain any TEXT
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    pub keep: Option<Vec<String>>,
    /// Quantize shared experts too
    #[arg(long, num_args = 0, default_missing_value = "true")]
    pub shared_experts: Option<bool>,
}

impl Precision {
    /// Returns the options that specify `weights`, `activation_recipe` and, if given, `exclusions` completely.
    pub fn from_resolved(
        weights: WeightQuantization,
        activation_recipe: Option<Recipe>,
        exclusions: Option<&QuantizationExclusions>,
    ) -> Self {
        Self {
            weights,
            activations: Some(activation_recipe.map_or(ActivationFormat::Bf16, |_| ActivationFormat::Nvfp4)),
            activation_scaling: activation_recipe.map(BlockScaling::from_recipe),
            keep_first: exclusions.map(|exclusions| exclusions.first_layer_count),
            keep_last: exclusions.map(|exclusions| exclusions.last_layer_count),
            keep: exclusions.map(|exclusions| exclusions.name_patterns.clone()),
            shared_experts: exclusions.map(|exclusions| exclusions.quantize_shared_experts),
        }
    }

    /// Returns `recorded`, overridden by the resolved weight `recipe` and by the options that are set.
    pub fn apply_to_metadata(
        &self,
        recorded: AdapterMetadata,
        recipe: Option<Recipe>,
    ) -> Result<AdapterMetadata, SettingsError> {
        let exclusions = self.resolve_exclusions(recipe.map(|_| recorded.exclusions).unwrap_or_default());
        if exclusions.name_patterns.iter().any(String::is_empty) {
            return Err(SettingsError::EmptyExclusionPattern);
        }
        if recipe.is_none() && exclusions != QuantizationExclusions::default() {
            return Err(SettingsError::ExclusionsWithBf16Experts);
        }
        let activation_recipe = self.resolve_activation_recipe(recorded.activation_recipe, recipe)?;
        Ok(AdapterMetadata { recipe, exclusions, activation_recipe, ..recorded })
    }

    /// Returns `defaults`, overridden by the options that are set.
    pub fn resolve_exclusions(&self, defaults: QuantizationExclusions) -> QuantizationExclusions {
        let mut name_patterns = self.keep.clone().unwrap_or(defaults.name_patterns);
        name_patterns.sort();
        name_patterns.dedup();
        QuantizationExclusions {
            first_layer_count: self.keep_first.unwrap_or(defaults.first_layer_count),
            last_layer_count: self.keep_last.unwrap_or(defaults.last_layer_count),
            name_patterns,
            quantize_shared_experts: self.shared_experts.unwrap_or(defaults.quantize_shared_experts),
        }
    }

    /// Fills the unspecified options from `defaults`.
    pub fn with_defaults(self, defaults: Self) -> Self {
        // Disabling a feature also discards the defaults of its options.
        let defaults = if self.weights.experts == Some(ExpertFormat::Bf16) { Self::default() } else { defaults };
        let default_scaling = defaults.activation_scaling.filter(|_| self.activations != Some(ActivationFormat::Bf16));
        Self {
            weights: self.weights.with_defaults(defaults.weights),
            activations: self.activations.or(defaults.activations),
            activation_scaling: self.activation_scaling.or(default_scaling),
            keep_first: self.keep_first.or(defaults.keep_first),
            keep_last: self.keep_last.or(defaults.keep_last),
            keep: self.keep.or(defaults.keep),
            shared_experts: self.shared_experts.or(defaults.shared_experts),
        }
    }

    /// Returns the recipe of the activations, or `None` if they are bf16.
    fn resolve_activation_recipe(
        &self,
        recorded_recipe: Option<Recipe>,
        weight_recipe: Option<Recipe>,
    ) -> Result<Option<Recipe>, SettingsError> {
        let has_bf16_experts = self.weights.experts == Some(ExpertFormat::Bf16);
        let is_quantized = match self.activations {
            Some(format) => format == ActivationFormat::Nvfp4,
            None => recorded_recipe.is_some() && !has_bf16_experts,
        };
        if is_quantized && has_bf16_experts {
            return Err(SettingsError::Nvfp4ActivationsWithBf16Experts);
        }
        if !is_quantized && self.activation_scaling.is_some() {
            return Err(SettingsError::ActivationScalingWithBf16Activations);
        }
        let scaling = self.activation_scaling.or(recorded_recipe.or(weight_recipe).map(BlockScaling::from_recipe));
        Ok(is_quantized.then(|| match scaling {
            Some(BlockScaling::FourOverSix) => {
                weight_recipe.filter(|&recipe| recipe != Recipe::Plain).unwrap_or_default()
            }
            _ => Recipe::Plain,
        }))
    }
}

#[test]
fn flags_override_the_fully_specified_precision_of_a_run() {
    let exclusions = QuantizationExclusions { last_layer_count: 1, ..QuantizationExclusions::default() };
    let stored_weights = WeightQuantization::from_recipe(Some(Recipe::default()));
    let stored = Precision::from_resolved(stored_weights, Some(Recipe::Plain), Some(&exclusions));
    let override_recipe = |recipe| {
        let flags = Precision { weights: WeightQuantization::from_recipe(recipe), ..Precision::default() };
        let precision = flags.with_defaults(stored.clone());
        let recipe = precision.weights.resolve_recipe(None).unwrap();
        let metadata = precision.apply_to_metadata(AdapterMetadata::default(), recipe).unwrap();
        (metadata.recipe, metadata.activation_recipe, metadata.exclusions.last_layer_count)
    };
    assert_eq!(override_recipe(None), (None, None, 0));
    assert_eq!(override_recipe(Some(Recipe::Plain)), (Some(Recipe::Plain), Some(Recipe::Plain), 1));
}
