//! Builds the engine's memory plan request from the settings of a run.

use std::path::Path;

use checkpoint::QuantizationCoverage;
use checkpoint::peft::AdapterMetadata;
use distributed::ParallelConfig;
use engine::{EngineLimits, MemoryPlanRequest, ModelFiles, Workload};
use model::{AdapterSource, BackwardMode, ModelConfig, ShapeOnlyWeights};
use ops::Device;

use crate::config::LoraConfig;
use crate::error::Result;

/// A [`MemoryPlanRequest`], and the LoRA settings from which its adapter's shape follows.
#[derive(Clone)]
pub struct MemoryPlanSettings {
    /// The input of the engine's planner.
    pub request: MemoryPlanRequest,
    /// It is `None` for an existing adapter, whose shape cannot change.
    pub(super) lora: Option<LoraConfig>,
}

impl MemoryPlanSettings {
    /// Describes a new adapter on a single device of type `D`, with the experts that `metadata` selects quantized
    /// while loading.
    pub fn new<D: Device>(
        model_config: &ModelConfig,
        metadata: &AdapterMetadata,
        lora: &LoraConfig,
        backward_mode: Option<BackwardMode>,
        workload: Workload,
        free_bytes: usize,
    ) -> Result<Self> {
        let request = MemoryPlanRequest {
            model_config: model_config.clone(),
            weights: ShapeOnlyWeights::new(None),
            metadata: metadata.clone(),
            parallel_config: ParallelConfig::SINGLE_RANK,
            backward_mode,
            lora_specs: Vec::new(),
            holds_reference: false,
            workload,
            limits: EngineLimits::for_device::<D>(),
            device_profile: D::PROFILE,
            free_bytes,
        };
        let mut settings = Self { request, lora: None };
        settings.set_lora(lora.clone())?;
        Ok(settings)
    }

    /// Takes the formats of a checkpoint that is already quantized, and the shape of an existing adapter.
    pub fn with_files(mut self, files: &ModelFiles, adapter_directory: Option<&Path>) -> Result<Self> {
        if files.is_nvfp4() {
            self.request.weights = ShapeOnlyWeights::new(Some(QuantizationCoverage::read(&files.repository)?));
        }
        if let Some(directory) = adapter_directory {
            self.request.lora_specs = AdapterSource::Directory(directory.to_owned()).get_specs(&files.config)?;
            self.lora = None;
        }
        Ok(self)
    }

    pub(super) fn set_lora(&mut self, lora: LoraConfig) -> Result<()> {
        if lora.is_disabled() {
            self.request.lora_specs.clear();
        } else {
            // The seed does not affect the shape.
            self.request.lora_specs = lora.to_adapter_source(0).get_specs(&self.request.model_config)?;
            self.request.backward_mode = None;
        }
        self.lora = Some(lora);
        Ok(())
    }
}
