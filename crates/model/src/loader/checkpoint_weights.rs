//! Weights from safetensors files.

use checkpoint::{TensorReader, WeightFormat};
use distributed::{ParallelRank, ShardedTensorSpec, SliceRegion, TensorSlice};
use half::slice::HalfFloatSliceExt;
use nvfp4::{BLOCK_SIZE, Packed, Recipe};
use ops::{Device, HostMatrix, Matrix, MatrixShape, Tensor, bf16};
use rayon::prelude::*;

use super::source::{MatrixEncoding, MatrixRequest, WeightSource};
use super::weight_spec::WeightSpec;
use crate::config::ModelConfig;
use crate::error::{Error, Result};
use crate::weights::{get_read_chunk_size, mark_remote_groups_as_read, read_local_values, read_slice_rows};

/// The suffixes of tensors that are deliberately not loaded. RoPE frequencies are recomputed. Calibrated scales have no
/// use, because activations are scaled per token if at all and the KV cache stays in bf16.
const IGNORED_SUFFIXES: [&str; 5] =
    ["rotary_emb.inv_freq", ".input_scale", ".input_global_scale", ".k_scale", ".v_scale"];

/// The weights of a checkpoint.
pub struct CheckpointWeights {
    reader: TensorReader,
}

impl CheckpointWeights {
    /// Wraps the tensors of a model repository.
    pub fn new(reader: TensorReader) -> Self {
        Self { reader }
    }

    /// Returns the reader of the checkpoint.
    pub fn reader(&self) -> &TensorReader {
        &self.reader
    }

    /// Reads the `regions` of a group's `slices`, rounded to bf16 and padded to `shape`.
    fn read_bf16_group(
        &self,
        slices: &[TensorSlice],
        regions: &[SliceRegion],
        shape: MatrixShape,
    ) -> Result<HostMatrix> {
        const CHUNK_ROW_COUNT: usize = 64;
        let column_count = shape.column_count;
        let mut values = vec![bf16::ZERO; shape.row_count * column_count];
        let mut remaining_values = &mut values[..];
        for (slice, SliceRegion { rows, columns }) in slices.iter().zip(regions) {
            let destination =
                remaining_values.split_off_mut(..rows.len() * column_count).expect("the shape covers all slices");
            let read_chunk = |(chunk_index, chunk): (usize, &mut [bf16])| -> Result<()> {
                let first_row = rows.start + chunk_index * CHUNK_ROW_COUNT;
                let source = read_slice_rows(&self.reader, slice, first_row..first_row + chunk.len() / column_count)?;
                for (row, source_row) in chunk.chunks_mut(column_count).zip(source.chunks(slice.column_count())) {
                    row.convert_from_f32_slice(&source_row[columns.clone()]);
                }
                Ok(())
            };
            destination.par_chunks_mut(CHUNK_ROW_COUNT * column_count).enumerate().try_for_each(read_chunk)?;
        }
        Ok(HostMatrix::Bf16(values))
    }

    /// Quantizes a group's `slices` and then extracts `regions`, because the global scale covers the whole expert.
    fn quantize_group(&self, slices: &[TensorSlice], regions: &[SliceRegion], recipe: Recipe) -> Result<HostMatrix> {
        let read_slice = |slice: &TensorSlice| read_slice_rows(&self.reader, slice, 0..slice.rows.len());
        let values: Vec<_> = slices.iter().map(read_slice).collect::<Result<_>>()?;
        let parts = match &values[..] {
            [gate, up] => nvfp4::quantize_pair(gate, up, recipe).map(Vec::from),
            _ => nvfp4::quantize(&values[0], recipe).map(|packed| vec![packed]),
        };
        let parts = parts.map_err(|source| Error::Quantization {
            path: self.reader.path().to_owned(),
            name: slices[0].tensor_name.clone(),
            source,
        })?;
        let extract_part = |(part, region)| extract_packed_region(part, slices[0].column_count(), region);
        Ok(HostMatrix::Nvfp4(parts.iter().zip(regions).map(extract_part).collect()))
    }

    /// Reads the `regions` of a group's NVFP4 `slices` unchanged. If `part_count` is 1, they are concatenated.
    fn read_nvfp4_group(
        &self,
        slices: &[TensorSlice],
        regions: &[SliceRegion],
        part_count: usize,
    ) -> Result<HostMatrix> {
        let read_region = |(slice, SliceRegion { rows, columns }): (&TensorSlice, &SliceRegion)| {
            let packed =
                self.reader.read_nvfp4(&slice.tensor_name, &slice.tensor_shape, slice.locate_rows(rows.clone()))?;
            let region = SliceRegion { rows: 0..rows.len(), columns: columns.clone() };
            Ok(extract_packed_region(&packed, slice.column_count(), &region))
        };
        let mut parts: Vec<_> = slices.iter().zip(regions).map(read_region).collect::<Result<_>>()?;
        for later_part in parts.split_off(part_count) {
            parts[0].codes.extend(later_part.codes);
            parts[0].scales.extend(later_part.scales);
        }
        Ok(HostMatrix::Nvfp4(parts))
    }
}

impl<D: Device> WeightSource<D> for CheckpointWeights {
    fn load_matrix(&self, device: &D, request: &MatrixRequest) -> Result<Matrix<D>> {
        let spec = &request.spec.tensor;
        let local_groups = spec.get_local_groups(request.rank);
        let regions = spec.get_local_regions(request.rank);
        // Shapes are validated before allocating, so that a wrong size in the config is not reported as out of memory.
        for slice in spec.get_group_slices(local_groups.start) {
            read_slice_rows(&self.reader, &slice, 0..0)?;
        }
        mark_remote_groups_as_read(&self.reader, spec, request.rank);

        let mut matrix = device.allocate_matrix(request.shape, request.format())?;
        let read_group = |group: usize| {
            let slices = spec.get_group_slices(group);
            match request.encoding {
                MatrixEncoding::Bf16 => self.read_bf16_group(&slices, &regions, request.shape),
                MatrixEncoding::Quantize(recipe) => self.quantize_group(&slices, &regions, recipe),
                MatrixEncoding::StoredNvfp4 { part_count } => self.read_nvfp4_group(&slices, &regions, part_count),
            }
        };
        let chunk_size = get_read_chunk_size();
        for first_group in local_groups.clone().step_by(chunk_size) {
            let groups = first_group..local_groups.end.min(first_group + chunk_size);
            let results: Vec<_> = groups.clone().into_par_iter().map(read_group).collect();
            for (group, values) in groups.zip(results) {
                device.write_matrix_group(&mut matrix, group - local_groups.start, &values?)?;
            }
        }
        Ok(matrix)
    }

    fn load_vector(
        &self,
        device: &D,
        tensor_name: &str,
        length: usize,
        _identity_value: f32,
    ) -> Result<Tensor<D, f32>> {
        Ok(device.upload(&self.reader.read_tensor(tensor_name, &[length])?, length)?)
    }

    fn select_encoding(&self, spec: &WeightSpec, recipe: Option<Recipe>) -> Result<MatrixEncoding> {
        if !matches!(self.reader.weight_format(), WeightFormat::Nvfp4(_)) {
            return Ok(MatrixEncoding::from_recipe(recipe));
        }
        // A tensor that a quantized checkpoint stores in bf16 was excluded on purpose, so `recipe` does not apply.
        if !spec.role.supports_nvfp4()
            || !spec.tensor.iter_slices().all(|slice| self.reader.is_nvfp4(&slice.tensor_name))
        {
            return Ok(MatrixEncoding::Bf16);
        }
        let slices = spec.tensor.first_group();
        if spec.supports_scale_per_slice() {
            return Ok(MatrixEncoding::StoredNvfp4 { part_count: slices.len() });
        }
        // The modules of a fused attention projection stay in NVFP4 only if they have the same global scale.
        let read_global_scale = |slice: &TensorSlice| {
            Ok(self.reader.read_nvfp4(&slice.tensor_name, &slice.tensor_shape, 0..0)?.global_scale)
        };
        let global_scales: Vec<f32> = slices.iter().map(read_global_scale).collect::<Result<_>>()?;
        Ok(match global_scales.iter().all(|&scale| scale == global_scales[0]) {
            true => MatrixEncoding::StoredNvfp4 { part_count: 1 },
            false => MatrixEncoding::Bf16,
        })
    }

    fn contains_tensor(&self, tensor_name: &str) -> bool {
        self.reader.contains_weight(tensor_name)
    }

    fn list_tensor_names(&self) -> Option<Vec<String>> {
        Some(self.reader.iter_stored_tensors().map(|tensor| tensor.spec.name).collect())
    }

    fn read_master_values(&self, spec: &ShardedTensorSpec, rank: ParallelRank) -> Result<Option<Vec<f32>>> {
        read_local_values(&self.reader, spec, rank).map(Some)
    }

    fn validate_all_tensors_used(&self, config: &ModelConfig) -> Result<()> {
        let is_ignored =
            |name: &str| IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) || config.is_draft_tensor(name);
        match self.reader.iter_unread_names().find(|name| !is_ignored(name)) {
            Some(name) => Err(Error::UnusedTensor { path: self.reader.path().to_owned(), name: name.to_owned() }),
            None => Ok(()),
        }
    }
}

/// Copies `region` of an NVFP4 matrix with `column_count` columns.
fn extract_packed_region(packed: &Packed, column_count: usize, region: &SliceRegion) -> Packed {
    let SliceRegion { rows, columns } = region;
    let extract_bytes = |bytes: &[u8], columns_per_byte: usize| {
        let byte_range = columns.start / columns_per_byte..columns.end / columns_per_byte;
        let byte_rows = bytes.chunks(column_count / columns_per_byte).take(rows.end).skip(rows.start);
        Vec::from_iter(byte_rows.map(|row| &row[byte_range.clone()])).concat()
    };
    Packed {
        codes: extract_bytes(&packed.codes, 2),
        scales: extract_bytes(&packed.scales, BLOCK_SIZE),
        global_scale: packed.global_scale,
    }
}
