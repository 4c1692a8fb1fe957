//! Reading the tensors of a model or of one safetensors file, with validation and dequantization.

use std::ops::Range;
use std::path::{Path, PathBuf};

use common::read_json;
use half::{bf16, f16};
use nvfp4::Packed;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::error::{RepositoryError, Result, TensorError};
use crate::file_names::{SHARD_INDEX_FILE, ShardIndex, WEIGHTS_FILE};
use crate::quantization::{Nvfp4TensorNames, WeightFormat, fp8_weights, nvfp4_weights};
use crate::repository::ModelRepository;
use crate::tensor_index::{TensorEntry, TensorIndex};
use crate::writer::TensorSpec;

/// A tensor and the file that contains it.
pub struct StoredTensor<'a> {
    /// The name, type and shape of the tensor.
    pub spec: TensorSpec,
    /// The path of its shard.
    pub file: &'a Path,
}

/// Reads the tensors of one or several files by name, and tracks which of them were read.
pub struct TensorReader {
    index: TensorIndex,
    weight_format: WeightFormat,
}

impl TensorReader {
    /// Opens one safetensors file.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { index: TensorIndex::from_file(path)?, weight_format: WeightFormat::Float })
    }

    /// Opens the weights of a model, sharded or not.
    pub fn from_repository(repository: &ModelRepository) -> Result<Self> {
        let weight_format = WeightFormat::read(repository)?;
        let index = read_shard_headers(repository)?;
        match (weight_format, index.entries.keys().find(|name| nvfp4_weights::is_global_scale(name))) {
            (WeightFormat::Nvfp4(_), None) => Err(RepositoryError::MissingNvfp4Tensors.with_path(&index.path)),
            (WeightFormat::Float | WeightFormat::Fp8 { .. }, Some(name)) => {
                Err(TensorError::UndeclaredNvfp4.with_tensor(&index.path, name))
            }
            _ => Ok(Self { index, weight_format }),
        }
    }

    /// Returns whether the files that need no download list the tensor `name`. Errors in those files are left for
    /// [`Self::from_repository`] to report.
    pub fn is_tensor_cached(repository: &ModelRepository, name: &str) -> bool {
        match TensorIndex::from_file(&repository.path().join(WEIGHTS_FILE)) {
            Ok(index) => index.entries.contains_key(name),
            Err(_) => read_json::<ShardIndex>(&repository.path().join(SHARD_INDEX_FILE))
                .is_ok_and(|index| index.weight_map.contains_key(name)),
        }
    }

    /// Lists the names of a model's stored tensors. The shards of a Hub model are not downloaded.
    pub fn list_tensor_names(repository: &ModelRepository) -> Result<Vec<String>> {
        Ok(match locate_weights(repository)? {
            WeightsLocation::SingleFile(path) => TensorIndex::from_file(&path)?.entries.into_keys().collect(),
            WeightsLocation::ShardIndex(path) => read_json::<ShardIndex>(&path)?.weight_map.into_keys().collect(),
        })
    }

    /// Returns whether the weight `name` is stored, in any format.
    pub fn contains_weight(&self, name: &str) -> bool {
        self.get_info(name).is_some() || self.is_nvfp4(name)
    }

    /// Returns the path of the single file or of the shard index, for error messages.
    pub fn path(&self) -> &Path {
        &self.index.path
    }

    /// Returns the format that the model's config declares.
    pub fn weight_format(&self) -> WeightFormat {
        self.weight_format
    }

    /// Returns the header entry of the stored tensor `name`, if it exists.
    pub fn get_info(&self, name: &str) -> Option<&TensorInfo> {
        self.index.entries.get(name).map(|entry| &entry.info)
    }

    /// Returns the shape of the stored tensor `name`, if it exists.
    pub fn get_shape(&self, name: &str) -> Option<&[usize]> {
        self.get_info(name).map(|info| info.shape.as_slice())
    }

    /// Iterates over the tensors as they are stored, ordered by name.
    pub fn iter_stored_tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        self.index.entries.values().map(|entry| StoredTensor {
            spec: TensorSpec { name: entry.name.clone(), dtype: entry.info.dtype, shape: entry.info.shape.clone() },
            file: entry.file_path(),
        })
    }

    /// Iterates over the tensors of the dequantized model: FP8 and NVFP4 weights appear as bf16, without their scales.
    pub fn iter_dequantized_tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        self.iter_stored_tensors().filter(|tensor| !self.is_scale(&tensor.spec.name)).map(|mut tensor| {
            let spec = &mut tensor.spec;
            let unpacked_name = spec.name.strip_suffix(nvfp4_weights::PACKED_SUFFIX);
            if let Some(name) = unpacked_name.filter(|name| self.is_nvfp4(name)) {
                spec.name = name.to_owned();
            }
            if self.is_nvfp4(&spec.name) {
                spec.dtype = Dtype::BF16;
                if let Some(column_count) = spec.shape.last_mut() {
                    *column_count *= 2;
                }
            } else if spec.dtype == Dtype::F8_E4M3 {
                spec.dtype = Dtype::BF16;
            }
            tensor
        })
    }

    /// Returns whether the stored tensor `name` is a quantization scale of weights, activations or the KV cache.
    fn is_scale(&self, name: &str) -> bool {
        let is_fp8 = |weight_name: &str| self.index.has_dtype(weight_name, Dtype::F8_E4M3);
        name.strip_suffix(fp8_weights::SCALE_SUFFIX).is_some_and(is_fp8)
            || matches!(self.weight_format, WeightFormat::Nvfp4(_)) && nvfp4_weights::is_scale(&self.index, name)
    }

    /// Iterates over the names of the tensors that have not been read.
    pub fn iter_unread_names(&self) -> impl Iterator<Item = &str> {
        self.index.entries.values().filter(|entry| !entry.was_read()).map(|entry| entry.name.as_str())
    }

    /// Marks the weight `name` and its scales as read.
    pub fn mark_as_read(&self, name: &str) {
        let entries = self.index.entries.range(name.to_owned()..).map(|(_, entry)| entry);
        entries.take_while(|entry| entry.name.starts_with(name)).for_each(TensorEntry::mark_as_read);
    }

    /// Reads the tensor `name`, which must be finite and have `shape`.
    pub fn read_tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.read_elements(name, shape, 0..shape.iter().product())
    }

    /// Reads `elements` of the tensor `name`, which must be finite and have `shape`.
    ///
    /// FP8 and NVFP4 weights are dequantized. For those, `elements` must be whole rows, and for NVFP4 of one matrix.
    pub fn read_elements(&self, name: &str, shape: &[usize], elements: Range<usize>) -> Result<Vec<f32>> {
        let values = if self.is_nvfp4(name) {
            self.read_nvfp4(name, shape, elements)?.decode()
        } else {
            let entry = self.index.get_entry(name)?.validate_shape(shape)?;
            match entry.info.dtype {
                Dtype::F8_E4M3 => fp8_weights::read_rows(&self.index, self.weight_format, entry, elements)?,
                _ => entry.read_floats(elements)?,
            }
        };
        nvfp4::compute_amax(&values).map_err(|_| {
            let path = self.index.entries.get(name).map_or(self.path(), TensorEntry::file_path);
            TensorError::NonFinite.with_tensor(path, name)
        })?;
        Ok(values)
    }

    /// Reads the stored bytes of `elements` of the tensor `name`. bf16, f16 and f32 elements must be finite.
    pub fn read_raw_bytes(&self, name: &str, elements: Range<usize>) -> Result<Vec<u8>> {
        let entry = self.index.get_entry(name)?;
        let bit_width = entry.info.dtype.bitsize();
        let bytes = entry.read_elements(elements.start * bit_width / 8..elements.end * bit_width / 8)?;
        let is_finite = match entry.info.dtype {
            Dtype::BF16 => are_all_finite::<2>(&bytes, bf16::INFINITY.to_bits()),
            Dtype::F16 => are_all_finite::<2>(&bytes, f16::INFINITY.to_bits()),
            Dtype::F32 => are_all_finite::<4>(&bytes, bf16::INFINITY.to_bits()),
            _ => true,
        };
        if is_finite { Ok(bytes) } else { Err(entry.wrap_error(TensorError::NonFinite)) }
    }

    /// Returns whether the weight `name`, such as `lm_head.weight`, is stored in NVFP4.
    pub fn is_nvfp4(&self, name: &str) -> bool {
        matches!(self.weight_format, WeightFormat::Nvfp4(_)) && nvfp4_weights::find_layout(&self.index, name).is_some()
    }

    /// Returns the names of the stored tensors of the weight `name`, if it is stored in NVFP4.
    pub fn get_nvfp4_tensor_names(&self, name: &str) -> Option<Nvfp4TensorNames> {
        let layout = nvfp4_weights::find_layout(&self.index, name).filter(|_| self.is_nvfp4(name))?;
        Some(layout.get_tensor_names(name))
    }

    /// Reads whole rows of an NVFP4 matrix, or of one matrix in a stack, without dequantizing them. `shape` and
    /// `elements` count values, not bytes.
    pub fn read_nvfp4(&self, name: &str, shape: &[usize], elements: Range<usize>) -> Result<Packed> {
        nvfp4_weights::read_rows(&self.index, name, shape, elements)
    }

    /// Returns the value that represents `global_scale` in the layout of the NVFP4 weight `name`.
    pub fn encode_global_scale(&self, name: &str, global_scale: f32) -> Result<f32> {
        nvfp4_weights::encode_global_scale(&self.index, name, global_scale)
    }
}

enum WeightsLocation {
    SingleFile(PathBuf),
    ShardIndex(PathBuf),
}

/// Prefers the single file, as transformers does, but does not ask the Hub for it if the shard index is cached.
fn locate_weights(repository: &ModelRepository) -> Result<WeightsLocation> {
    let is_cached = |file_name| repository.path().join(file_name).exists();
    if (is_cached(WEIGHTS_FILE) || !is_cached(SHARD_INDEX_FILE))
        && let Some(path) = repository.get_optional_file(WEIGHTS_FILE)?
    {
        return Ok(WeightsLocation::SingleFile(path));
    }
    let location = repository.get_optional_file(SHARD_INDEX_FILE)?.map(WeightsLocation::ShardIndex);
    location.ok_or_else(|| RepositoryError::MissingWeights.with_path(Path::new(repository.name())))
}

fn read_shard_headers(repository: &ModelRepository) -> Result<TensorIndex> {
    let index_path = match locate_weights(repository)? {
        WeightsLocation::SingleFile(path) => return TensorIndex::from_file(&path),
        WeightsLocation::ShardIndex(path) => path,
    };
    let mut index = TensorIndex::new(&index_path);
    for path in repository.get_required_files(&read_json::<ShardIndex>(&index_path)?.list_shard_names())? {
        index.add_file(&path)?;
    }
    Ok(index)
}

/// Checks floats of `BYTE_WIDTH` bytes. `exponent_mask` selects the exponent in the two highest bytes of each.
fn are_all_finite<const BYTE_WIDTH: usize>(bytes: &[u8], exponent_mask: u16) -> bool {
    let get_high_bits = |float: &[u8; BYTE_WIDTH]| u16::from_le_bytes([float[BYTE_WIDTH - 2], float[BYTE_WIDTH - 1]]);
    // A fold vectorizes, unlike a search that exits early.
    let floats = bytes.as_chunks().0.iter();
    floats.fold(0, |max_exponent, float| max_exponent.max(get_high_bits(float) & exponent_mask)) != exponent_mask
}
