//! The steps that quantizing and merging share, from a source model to a finished output directory.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use checkpoint::TensorWriter;
use common::FileError;
use nvfp4::Recipe;
use serde::Serialize;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::model_files::{self, OutputFormat};
use crate::output_directory::{LayerStats, OutputDirectory};
use crate::plan::ConversionPlan;
use crate::shard_converter::ShardConverter;
use crate::shard_plan::ShardPlan;
use crate::source::SourceModel;

/// Each thread uses a few megabytes, and no disk is fast enough for more threads.
const MAX_THREAD_COUNT: usize = 64;

/// How far a conversion has progressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardProgress {
    /// The number of shards that are already in the output directory.
    pub finished_count: usize,
    /// The number of shards of the model.
    pub total_count: usize,
}

/// A resumable conversion that records statistics of type `S` for each layer.
pub(crate) struct ConversionJob<S> {
    source: SourceModel,
    pub plan: ConversionPlan,
    pub output_directory: OutputDirectory<S>,
}

impl<S: LayerStats> ConversionJob<S> {
    /// Validates `plan` and locks `output_path`. An earlier run is resumed only if `settings`, the source's shards and
    /// `other_inputs` are unchanged.
    pub fn open(
        source: SourceModel,
        mut plan: ConversionPlan,
        output_path: &Path,
        manifest_file: &'static str,
        settings: &impl Serialize,
        other_inputs: &[PathBuf],
    ) -> Result<Self> {
        plan.validate_unique_names(&source.tensors)?;
        plan.warnings.extend(model_files::download_auxiliary_files(&source)?);
        let fingerprint = compute_fingerprint(plan.shards.keys().chain(other_inputs))?;
        let output_directory =
            OutputDirectory::open(output_path, manifest_file, serde_json::json!(settings), fingerprint)?;
        Ok(Self { source, plan, output_directory })
    }

    pub fn get_shard_progress(&self) -> ShardProgress {
        let finished_shards =
            self.plan.shards.values().filter(|shard| self.output_directory.has_shard(&shard.file_name));
        ShardProgress { finished_count: finished_shards.count(), total_count: self.plan.shards.len() }
    }

    /// Calls `write_shard` for each missing shard, and records the statistics that it returns by layer name.
    pub fn write_shards(
        &mut self,
        recipe: Recipe,
        progress_label: &'static str,
        write_shard: impl Fn(&ShardConverter, &ShardPlan, &TensorWriter) -> Result<BTreeMap<String, S>> + Sync,
    ) -> Result<()> {
        let is_missing = |shard: &&ShardPlan| !self.output_directory.has_shard(&shard.file_name);
        let shards: Vec<_> = self.plan.shards.values().filter(is_missing).collect();
        let weight_count = shards.iter().map(|shard| shard.weight_count()).sum();
        let converter = ShardConverter::new(&self.source.tensors, recipe).with_progress(progress_label, weight_count);
        if !shards.is_empty() {
            self.output_directory.mark_unfinished()?;
        }
        let thread_count = rayon::current_num_threads().min(MAX_THREAD_COUNT);
        let thread_pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build()?;
        for shard in shards {
            let path = self.output_directory.path().join(&shard.file_name);
            let layer_stats = TensorWriter::write_file(&path, shard.iter_tensors().cloned().collect(), |writer| {
                thread_pool.install(|| write_shard(&converter, shard, writer))
            })?;
            self.output_directory.record_shard(&shard.file_name, layer_stats)?;
        }
        Ok(())
    }

    /// Writes all files other than weights, and marks the output directory as finished.
    pub fn write_model_files(
        &mut self,
        format: OutputFormat,
        merged_adapter: Option<&Path>,
        summary: Option<Value>,
    ) -> Result<()> {
        if self.output_directory.is_finished() {
            return Ok(());
        }
        model_files::write_model_files(&self.source, self.output_directory.path(), &self.plan, format, merged_adapter)?;
        self.output_directory.mark_finished(summary)
    }
}

/// Hashes the canonical path, size and modification time of each file, which change if it is replaced or modified.
fn compute_fingerprint<'a>(files: impl Iterator<Item = &'a PathBuf>) -> Result<String> {
    let mut hasher = Xxh3::new();
    for file in files {
        let wrap_io_error = |error| FileError::from_io(file, error);
        let path = file.canonicalize().map_err(wrap_io_error)?;
        let metadata = path.metadata().map_err(wrap_io_error)?;
        hasher.update(path.as_os_str().as_bytes());
        hasher.update(bytemuck::bytes_of(&[metadata.len() as i64, metadata.mtime(), metadata.mtime_nsec()]));
    }
    Ok(format!("{:016x}", hasher.digest()))
}
