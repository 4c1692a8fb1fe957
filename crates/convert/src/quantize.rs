//! Quantizing the experts of a checkpoint to NVFP4.

use std::path::Path;

use checkpoint::{ModelRepository, WeightFormat};
use nvfp4::Recipe;

use crate::error::{Result, SourceError};
use crate::job::{ConversionJob, ShardProgress};
use crate::model_files::OutputFormat;
use crate::output_directory::QUANTIZE_MANIFEST_FILE;
use crate::plan::{ConversionPlan, QuantizationSettings};
use crate::quantization_error::QuantizationErrorStats;
use crate::source::SourceModel;

/// A resumable quantization whose tensor names and shapes have been validated.
pub struct QuantizationJob {
    job: ConversionJob<QuantizationErrorStats>,
    recipe: Recipe,
    activation_recipe: Option<Recipe>,
}

impl QuantizationJob {
    /// Plans the quantization of the directory or Hub id `source`, and locks `output_directory`.
    pub fn open(source: &str, output_directory: &Path, settings: QuantizationSettings) -> Result<Self> {
        let repository = ModelRepository::open(source)?;
        if matches!(WeightFormat::read(&repository)?, WeightFormat::Nvfp4(_)) {
            return Err(SourceError::AlreadyNvfp4.with_path(repository.path()));
        }
        let source = SourceModel::open(repository)?;
        let tensor_names = Vec::from_iter(source.tensors.iter_stored_tensors().map(|tensor| tensor.spec.name));
        settings.exclusions.validate_patterns(source.repository.path(), &tensor_names)?;
        let mut plan = ConversionPlan::default();
        plan.add_quantized_model(&source, &settings.exclusions, |_| true)?;
        let job = ConversionJob::open(source, plan, output_directory, QUANTIZE_MANIFEST_FILE, &settings, &[])?;
        Ok(Self { job, recipe: settings.recipe, activation_recipe: settings.activation_recipe })
    }

    /// Returns the warnings from planning.
    pub fn warnings(&self) -> &[String] {
        &self.job.plan.warnings
    }

    /// Returns how many shards an earlier run finished.
    pub fn get_shard_progress(&self) -> ShardProgress {
        self.job.get_shard_progress()
    }

    /// Writes the missing files. Returns the name and the error of each layer with experts; `weight_count` is 0 for an
    /// excluded layer.
    pub fn run(self) -> Result<Vec<(String, QuantizationErrorStats)>> {
        let Self { mut job, recipe, activation_recipe } = self;
        job.write_shards(recipe, "million weights", |converter, shard, writer| converter.write_shard(shard, writer))?;
        job.write_model_files(OutputFormat::Quantized { recipe, activation_recipe }, None, None)?;
        let layer_names = job.plan.expert_layer_names.iter();
        Ok(layer_names.map(|name| (name.clone(), job.output_directory.get_layer_stats(name))).collect())
    }
}
