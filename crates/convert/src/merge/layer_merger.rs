//! Merges one linear layer in chunks: reads the base weights as training saw them, adds the update, rounds the sum, and
//! measures the retention.

use std::ops::Range;

use checkpoint::peft::LoraWeights;
use checkpoint::{TensorWriter, WeightFormat};
use common::RngKey;
use nvfp4::{BLOCK_SIZE, Packed};
use rayon::prelude::*;

use super::plan::{LayerPlan, MatrixDestination, MatrixPlan};
use super::retention::UpdateRetention;
use super::rounding::{QuantizationGrid, round_to_bf16};
use super::settings::{MergeSettings, Rounding};
use super::update::LoraUpdate;
use crate::error::{Result, SourceError};
use crate::shard_converter::{ShardConverter, split_into_chunks, write_nvfp4_chunk};

/// Writes the matrices that linear layers have in one shard.
pub(super) struct LayerMerger<'a> {
    pub converter: &'a ShardConverter<'a>,
    pub shard_name: &'a str,
    pub writer: &'a TensorWriter,
    pub settings: MergeSettings,
}

/// The state that all chunks of one matrix share.
struct MatrixTask<'a> {
    plan: &'a MatrixPlan,
    update: Option<LoraUpdate>,
    /// The grid to which training quantized the matrix on loading, if it did.
    training_grid: Option<QuantizationGrid>,
    /// The grid of the matrix's NVFP4 form, whether that is stored or computed.
    output_grid: Option<QuantizationGrid>,
    rng_key: RngKey,
}

/// A chunk of the weights with which training computed.
struct BaseChunk {
    values: Vec<f32>,
    /// The NVFP4 form of `values`, if training used one.
    packed: Option<Packed>,
}

impl MatrixTask<'_> {
    /// Returns how often the global scale must double to cover the update, or `None` if it must not change.
    fn count_scale_doublings(&self) -> Option<i32> {
        match self.plan.destination {
            MatrixDestination::Bf16 { .. } | MatrixDestination::SameAsSource { writes_global_scale: false, .. } => None,
            _ => Some(self.output_grid?.count_scale_doublings(self.update.as_ref()?.compute_amax_bound())),
        }
    }
}

impl LayerMerger<'_> {
    pub fn merge_layer(&self, layer: &LayerPlan, lora_weights: Option<&LoraWeights>) -> Result<UpdateRetention> {
        let is_in_shard = |matrix: &MatrixPlan| matrix.shard_name == self.shard_name;
        let merge_group = |group_index: usize| {
            let tasks = self.create_tasks(layer, group_index, lora_weights)?;
            tasks.iter().filter(|task| is_in_shard(task.plan)).map(|task| self.merge_matrix(task)).sum()
        };
        let group_indices =
            (0..layer.groups.len()).into_par_iter().filter(|&index| layer.groups[index].iter().any(is_in_shard));
        // The groups are summed in order, so that the report does not depend on the thread count.
        group_indices.map(merge_group).collect::<Vec<Result<UpdateRetention>>>().into_iter().sum()
    }

    fn create_tasks<'m>(
        &self,
        layer: &'m LayerPlan,
        group_index: usize,
        lora_weights: Option<&LoraWeights>,
    ) -> Result<Vec<MatrixTask<'m>>> {
        let ShardConverter { reader, recipe, .. } = *self.converter;
        let matrices = &layer.groups[group_index];
        let was_quantized_on_load = layer.is_quantizable
            && self.settings.recipe.is_some()
            && !matches!(reader.weight_format(), WeightFormat::Nvfp4(_));
        let create_task = |(module_index, plan): (usize, &'m MatrixPlan)| {
            let source = &plan.source;
            let grid = if reader.is_nvfp4(&source.tensor_name) {
                let no_elements = source.elements.start..source.elements.start;
                let stored = reader.read_nvfp4(&source.tensor_name, &source.tensor_shape, no_elements)?;
                Some(QuantizationGrid::from_global_scale(stored.global_scale, recipe))
            } else if was_quantized_on_load || matches!(plan.destination, MatrixDestination::Quantized { .. }) {
                let amax = self.converter.compute_amax(matrices.iter().map(|matrix| &matrix.source))?;
                Some(QuantizationGrid::from_amax(amax, recipe))
            } else {
                None
            };
            Ok(MatrixTask {
                plan,
                update: lora_weights
                    .and_then(|weights| LoraUpdate::new(weights, &layer.spec, group_index, module_index)),
                training_grid: grid.filter(|_| was_quantized_on_load),
                output_grid: grid,
                rng_key: RngKey::new(0).fold_in_name(&layer.spec.get_module_name(group_index, module_index)),
            })
        };
        let mut tasks: Vec<MatrixTask> = matrices.iter().enumerate().map(create_task).collect::<Result<_>>()?;
        // Servers fuse the matrices of a group and require one global scale for them, so it doubles for all of them or
        // for none. A matrix without an update keeps its bytes, which prevents the doubling.
        let doubling_count =
            tasks.iter().try_fold(0, |max_count, task| Some(max_count.max(task.count_scale_doublings()?)));
        for task in &mut tasks {
            task.output_grid = task.output_grid.map(|grid| grid.double_scale(doubling_count.unwrap_or(0)));
        }
        Ok(tasks)
    }

    fn merge_matrix(&self, task: &MatrixTask) -> Result<UpdateRetention> {
        let source = &task.plan.source;
        let chunks = split_into_chunks(source.elements.clone(), source.column_count());
        chunks.map(|chunk| self.merge_chunk(task, chunk)).collect::<Vec<_>>().into_iter().sum()
    }

    /// Merges and writes `chunk`, a range of elements of the source tensor.
    fn merge_chunk(&self, task: &MatrixTask, chunk: Range<usize>) -> Result<UpdateRetention> {
        let MatrixPlan { source, destination, .. } = task.plan;
        let base = self.read_base_chunk(task, chunk.clone())?;
        let matrix_offset = chunk.start - source.elements.start;
        let update = task.update.as_ref().map(|update| update.compute_rows(matrix_offset..matrix_offset + chunk.len()));
        let mut merged = match &update {
            Some(update) => base.values.iter().zip(update).map(|(weight, update)| weight + update).collect(),
            None => base.values.clone(),
        };
        let create_overflow_error =
            || SourceError::MergeOverflow { name: source.tensor_name.clone() }.with_path(self.converter.reader.path());
        nvfp4::compute_amax(&merged).map_err(|_| create_overflow_error())?;
        let is_stochastic = update.is_some() && self.settings.rounding == Rounding::Stochastic;
        let rng_key = is_stochastic.then(|| task.rng_key.fold_in(matrix_offset as u64));
        if let MatrixDestination::Bf16 { tensor_name, element_offset } = destination {
            let rounded = round_to_bf16(&mut merged, rng_key);
            let byte_offset = (element_offset + matrix_offset) * size_of::<half::bf16>();
            self.writer.write_bytes(tensor_name, byte_offset, bytemuck::cast_slice(&rounded))?;
        } else {
            let grid = task.output_grid.expect("an NVFP4 destination has a grid");
            let unchanged = base.packed.filter(|_| update.is_none());
            let packed = unchanged.unwrap_or_else(|| grid.quantize_values(&merged, rng_key));
            self.write_nvfp4(task.plan, chunk.start, &packed)?;
            merged = packed.decode();
        }
        self.converter.record_progress(chunk.len());
        let update = update.unwrap_or_else(|| vec![0.0; chunk.len()]);
        let retention = UpdateRetention::from_values(&base.values, &update, &merged);
        if retention.is_finite() { Ok(retention) } else { Err(create_overflow_error()) }
    }

    fn read_base_chunk(&self, task: &MatrixTask, chunk: Range<usize>) -> Result<BaseChunk> {
        let reader = self.converter.reader;
        let source = &task.plan.source;
        let packed = match task.training_grid {
            Some(grid) => grid.quantize_values(&source.read_elements(reader, chunk)?, None),
            None if reader.is_nvfp4(&source.tensor_name) => {
                reader.read_nvfp4(&source.tensor_name, &source.tensor_shape, chunk)?
            }
            None => {
                let mut values = source.read_elements(reader, chunk)?;
                round_to_bf16(&mut values, None);
                return Ok(BaseChunk { values, packed: None });
            }
        };
        Ok(BaseChunk { values: packed.decode(), packed: Some(packed) })
    }

    /// Writes `chunk`, which starts at element `tensor_offset` of the source tensor.
    fn write_nvfp4(&self, matrix: &MatrixPlan, tensor_offset: usize, chunk: &Packed) -> Result<()> {
        let source = &matrix.source;
        match &matrix.destination {
            MatrixDestination::Quantized { module_name } => {
                let matrix_offset = tensor_offset - source.elements.start;
                write_nvfp4_chunk(self.writer, module_name, source.elements.len(), matrix_offset, chunk)
            }
            MatrixDestination::SameAsSource { names, writes_global_scale } => {
                if *writes_global_scale && tensor_offset == 0 {
                    let encoded = self.converter.reader.encode_global_scale(&source.tensor_name, chunk.global_scale)?;
                    self.writer.write_bytes(&names.global_scale, 0, &encoded.to_le_bytes())?;
                }
                self.writer.write_bytes(&names.codes, tensor_offset / 2, &chunk.codes)?;
                Ok(self.writer.write_bytes(&names.block_scales, tensor_offset / BLOCK_SIZE, &chunk.scales)?)
            }
            MatrixDestination::Bf16 { .. } => unreachable!("merge_chunk writes bf16 destinations itself"),
        }
    }
}
