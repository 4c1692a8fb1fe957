//! The steps of a merge: validating the adapter, writing the shards, and checking the retention of the update.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use checkpoint::peft::{AdapterReader, LinearSpec, read_adapter_metadata};
use checkpoint::{MERGE_MANIFEST_FILE, ModelRepository};
use nvfp4::{FourOverSix, Recipe, ScaleMax};

use super::layer_merger::LayerMerger;
use super::plan::{LayerPlan, MergePlanner};
use super::retention::{MergeReport, UpdateRetention};
use super::settings::{MergeSettings, MergedFormat};
use crate::error::Result;
use crate::job::{ConversionJob, ShardProgress};
use crate::model_files::OutputFormat;
use crate::source::SourceModel;

/// A resumable merge. The adapter has been validated fully, and the base model by its tensor names and shapes.
pub struct MergeJob {
    job: ConversionJob<UpdateRetention>,
    adapter: AdapterReader,
    adapter_directory: PathBuf,
    layers: Vec<LayerPlan>,
    settings: MergeSettings,
    /// The recipe of the tensors that are written in NVFP4.
    output_recipe: Recipe,
    output_format: OutputFormat,
}

impl MergeJob {
    /// Plans the merge of `adapter_directory` into `base_model`, whose linear layers are `specs`, and locks
    /// `output_directory`.
    pub fn open(
        base_model: ModelRepository,
        specs: &[LinearSpec],
        adapter_directory: &Path,
        output_directory: &Path,
        settings: MergeSettings,
    ) -> Result<Self> {
        let adapter = AdapterReader::open(adapter_directory, specs)?;
        let has_weights = |spec| Ok(adapter.read_weights(spec)?.is_some());
        let is_adapted: Vec<bool> = specs.iter().map(has_weights).collect::<Result<_>>()?;
        adapter.validate_all_tensors_read()?;
        let source = SourceModel::open(base_model)?;
        let metadata = read_adapter_metadata(adapter_directory)?.unwrap_or_default();
        let output_recipe = settings.recipe.unwrap_or(match source.is_nvfp4() {
            // The block scales of another tool may reach the maximum E4M3 value.
            true => Recipe::FourOverSix(FourOverSix { scale_max: ScaleMax::M448, ..FourOverSix::default() }),
            false => Recipe::default(),
        });
        let adapts_experts =
            specs.iter().zip(&is_adapted).any(|(spec, &is_adapted)| is_adapted && spec.expert_count.is_some());
        let output_format = match settings.format {
            MergedFormat::Bf16 => OutputFormat::Bf16 {
                requires_bf16_experts: adapts_experts && (source.is_nvfp4() || settings.recipe.is_some()),
            },
            MergedFormat::Nvfp4 if source.is_nvfp4() => OutputFormat::SameAsSource,
            MergedFormat::Nvfp4 => {
                OutputFormat::Quantized { recipe: output_recipe, activation_recipe: metadata.activation_recipe }
            }
        };
        let mut planner = MergePlanner::new(&source, &metadata.exclusions, settings.recipe, output_format);
        let mut layers = vec![];
        for (spec, is_adapted) in specs.iter().zip(is_adapted) {
            layers.extend(planner.add_layer(spec, is_adapted)?);
        }
        let plan = planner.add_remaining_tensors()?;
        let adapter_files = adapter.input_files();
        let job = ConversionJob::open(source, plan, output_directory, MERGE_MANIFEST_FILE, &settings, &adapter_files)?;
        Ok(Self {
            job,
            adapter,
            adapter_directory: adapter_directory.to_owned(),
            layers,
            settings,
            output_recipe,
            output_format,
        })
    }

    /// Returns the warnings from planning.
    pub fn warnings(&self) -> &[String] {
        &self.job.plan.warnings
    }

    /// Returns how many shards an earlier run finished.
    pub fn get_shard_progress(&self) -> ShardProgress {
        self.job.get_shard_progress()
    }

    /// Writes the missing files. If the report shows a lost update, the shards are removed again unless `force` is set.
    pub fn run(self, force: bool) -> Result<MergeReport> {
        let Self { mut job, adapter, adapter_directory, layers, settings, output_recipe, output_format } = self;
        job.write_shards(output_recipe, "million weights", |converter, shard, writer| {
            converter.write_shard(shard, writer)?;
            let merger = LayerMerger { converter, shard_name: &shard.file_name, writer, settings };
            let mut retentions = BTreeMap::new();
            // Only the LoRA weights of the current layer are in memory.
            for layer in layers.iter().filter(|layer| layer.writes_to_shard(&shard.file_name)) {
                let lora_weights = adapter.read_weights(&layer.spec)?;
                retentions.insert(layer.spec.qualified_name(), merger.merge_layer(layer, lora_weights.as_ref())?);
            }
            Ok(retentions)
        })?;
        let specs = layers.iter().map(|layer| &layer.spec);
        let report =
            MergeReport::new(specs.map(|spec| (spec, job.output_directory.get_layer_stats(&spec.qualified_name()))));
        if force || report.find_lost_component().is_none() {
            job.write_model_files(output_format, Some(&adapter_directory), Some(report.to_json()))?;
        } else if !job.output_directory.is_finished() {
            job.output_directory.remove_shards()?;
        }
        Ok(report)
    }
}
