//! Executes a [`ShardPlan`]. Each thread processes one chunk of rows, so memory use does not grow with the model.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use checkpoint::{TensorReader, TensorSpec, TensorWriter};
use common::ProgressSpan;
use half::bf16;
use nvfp4::{BLOCK_SIZE, Packed, Recipe};
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::quantization_error::QuantizationErrorStats;
use crate::shard_plan::{GroupedMatrix, MatrixSlice, ScaleGroup, ShardPlan, is_dequantized};

/// The number of values in a chunk, chosen so that a chunk stays in a core's cache between processing steps.
const CHUNK_SIZE: usize = 1 << 16;
const WEIGHTS_PER_PROGRESS_UNIT: usize = 1_000_000;

pub(crate) struct ShardConverter<'a> {
    pub reader: &'a TensorReader,
    pub recipe: Recipe,
    /// The amax of each matrix, keyed by tensor name and first element. The gate and the up projection each need the
    /// amax of both, and they may be in different shards.
    amax_cache: Mutex<HashMap<(String, usize), f32>>,
    progress: Option<ProgressSpan>,
    written_weight_count: AtomicUsize,
}

impl<'a> ShardConverter<'a> {
    pub fn new(reader: &'a TensorReader, recipe: Recipe) -> Self {
        Self { reader, recipe, amax_cache: Mutex::default(), progress: None, written_weight_count: 0.into() }
    }

    /// Reports progress towards `weight_count`, in millions of weights.
    pub fn with_progress(self, label: &'static str, weight_count: usize) -> Self {
        Self { progress: Some(ProgressSpan::new(label, Some(weight_count / WEIGHTS_PER_PROGRESS_UNIT))), ..self }
    }

    /// Writes the copied tensors and the scale groups of `shard`. Returns the quantization error by layer name.
    pub fn write_shard(
        &self,
        shard: &ShardPlan,
        writer: &TensorWriter,
    ) -> Result<BTreeMap<String, QuantizationErrorStats>> {
        shard.copied_tensors.par_iter().try_for_each(|spec| self.copy_tensor(spec, writer))?;
        let group_stats = shard.scale_groups.par_iter().map(|group| self.quantize_group(group, writer));
        let mut layer_stats = BTreeMap::new();
        for (group, stats) in shard.scale_groups.iter().zip(group_stats.collect::<Result<Vec<_>>>()?) {
            let total = layer_stats.entry(group.layer_name.clone()).or_default();
            *total = [*total, stats].into_iter().sum();
        }
        Ok(layer_stats)
    }

    fn copy_tensor(&self, spec: &TensorSpec, writer: &TensorWriter) -> Result<()> {
        let element_count = spec.element_count();
        let write_chunk = |chunk: &Range<usize>, bytes: &[u8]| -> Result<()> {
            self.record_progress(chunk.len());
            Ok(writer.write_bytes(&spec.name, chunk.start * spec.dtype.bitsize() / 8, bytes)?)
        };
        if element_count == 0 || !is_dequantized(self.reader, spec) {
            return split_into_chunks(0..element_count, 1)
                .try_for_each(|chunk| write_chunk(&chunk, &self.reader.read_raw_bytes(&spec.name, chunk.clone())?));
        }
        // Each matrix of a stack may have a different global scale, so no chunk spans two matrices.
        let [row_count, column_count] = *spec.shape.last_chunk().expect("the plan validated that this is a matrix");
        let matrix_size = row_count * column_count;
        let matrix_offsets = (0..element_count).into_par_iter().step_by(matrix_size);
        let chunks = matrix_offsets.flat_map(|offset| split_into_chunks(offset..offset + matrix_size, column_count));
        chunks.try_for_each(|chunk| {
            let values = self.reader.read_elements(&spec.name, &spec.shape, chunk.clone())?;
            write_chunk(&chunk, bytemuck::cast_slice(&Vec::from_iter(values.into_iter().map(bf16::from_f32))))
        })
    }

    fn quantize_group(&self, group: &ScaleGroup, writer: &TensorWriter) -> Result<QuantizationErrorStats> {
        let amax = self.compute_amax(group.matrices.iter().map(|matrix| &matrix.source))?;
        let mut chunk_stats = vec![];
        for GroupedMatrix { source, destination } in &group.matrices {
            let Some(destination) = destination else { continue };
            let matrix_size = source.elements.len();
            let quantize_chunk = |chunk: Range<usize>| {
                let values = source.read_elements(self.reader, chunk.clone())?;
                let packed = nvfp4::quantize_with_amax(&values, amax, self.recipe).expect("rows are whole blocks");
                let element_offset = destination.stack_index * matrix_size + chunk.start - source.elements.start;
                write_nvfp4_chunk(writer, &destination.module_name, matrix_size, element_offset, &packed)?;
                self.record_progress(chunk.len());
                Ok(QuantizationErrorStats::from_values(&values, &packed.decode()))
            };
            let chunks = split_into_chunks(source.elements.clone(), source.column_count());
            chunk_stats.extend(chunks.map(quantize_chunk).collect::<Result<Vec<_>>>()?);
        }
        // The chunks are summed in order, so that the report does not depend on the thread count.
        Ok(chunk_stats.into_iter().sum())
    }

    /// Returns the maximum absolute value in `matrices`.
    pub fn compute_amax<'m>(&self, mut matrices: impl Iterator<Item = &'m MatrixSlice>) -> Result<f32> {
        matrices.try_fold(0f32, |amax, matrix| Ok(amax.max(self.compute_matrix_amax(matrix)?)))
    }

    fn compute_matrix_amax(&self, matrix: &MatrixSlice) -> Result<f32> {
        let lock_cache = || self.amax_cache.lock().expect("no thread panics while it holds the lock");
        let cache_key = (matrix.tensor_name.clone(), matrix.elements.start);
        if let Some(&amax) = lock_cache().get(&cache_key) {
            return Ok(amax);
        }
        let compute_chunk_amax = |chunk| {
            let values = matrix.read_elements(self.reader, chunk)?;
            Ok::<_, Error>(nvfp4::compute_amax(&values).expect("the reader rejects non-finite values"))
        };
        let chunks = split_into_chunks(matrix.elements.clone(), matrix.column_count());
        let amax = chunks.map(compute_chunk_amax).try_reduce(|| 0.0, |left, right| Ok(left.max(right)))?;
        lock_cache().insert(cache_key, amax);
        Ok(amax)
    }

    /// Records that `weight_count` more weights have been written.
    pub fn record_progress(&self, weight_count: usize) {
        let Some(progress) = &self.progress else { return };
        let previous = self.written_weight_count.fetch_add(weight_count, Ordering::Relaxed);
        let unit_count = (previous + weight_count) / WEIGHTS_PER_PROGRESS_UNIT - previous / WEIGHTS_PER_PROGRESS_UNIT;
        if unit_count > 0 {
            progress.advance_by(unit_count);
        }
    }
}

/// Writes `chunk` at `element_offset` of a module in ModelOpt's layout, whose matrices have `matrix_size` elements.
pub(crate) fn write_nvfp4_chunk(
    writer: &TensorWriter,
    module_name: &str,
    matrix_size: usize,
    element_offset: usize,
    chunk: &Packed,
) -> Result<()> {
    let write_tensor = |suffix: &str, byte_offset, bytes: &[u8]| {
        writer.write_bytes(&format!("{module_name}.{suffix}"), byte_offset, bytes)
    };
    if element_offset.is_multiple_of(matrix_size) {
        let scale_offset = element_offset / matrix_size * size_of::<f32>();
        write_tensor("weight_scale_2", scale_offset, &chunk.global_scale.to_le_bytes())?;
        // Activations are not calibrated, but vLLM leaves a missing `input_scale` uninitialized.
        write_tensor("input_scale", scale_offset, &1f32.to_le_bytes())?;
    }
    write_tensor("weight", element_offset / 2, &chunk.codes)?;
    Ok(write_tensor("weight_scale", element_offset / BLOCK_SIZE, &chunk.scales)?)
}

/// Partitions `elements` into chunks whose lengths are multiples of `alignment`.
pub(crate) fn split_into_chunks(
    elements: Range<usize>,
    alignment: usize,
) -> impl IndexedParallelIterator<Item = Range<usize>> {
    let chunk_size = CHUNK_SIZE.next_multiple_of(alignment);
    let end = elements.end;
    elements.into_par_iter().step_by(chunk_size).map(move |start| start..end.min(start + chunk_size))
}
