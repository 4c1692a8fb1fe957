//! The parsed headers of safetensors files, and reads of raw elements.
//!
//! Tensors are read with `pread` and never mapped, so a checkpoint does not count towards resident memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use common::FileError;
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, RepositoryError, Result, TensorError};

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The size of the little-endian header length at the start of a file.
const LENGTH_PREFIX_BYTES: u64 = 8;

/// The tensors of one or several files, by name.
pub(crate) struct TensorIndex {
    /// The single file or the shard index, which errors name if no shard applies.
    pub path: PathBuf,
    pub entries: BTreeMap<String, TensorEntry>,
}

/// One stored tensor.
pub(crate) struct TensorEntry {
    pub name: String,
    pub info: TensorInfo,
    file: Arc<ShardFile>,
    was_read: AtomicBool,
}

struct ShardFile {
    path: PathBuf,
    handle: File,
    data_offset: u64,
}

impl TensorIndex {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), entries: BTreeMap::new() }
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let mut index = Self::new(path);
        index.add_file(path)?;
        Ok(index)
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let (file, header) = read_header(path)?;
        let file = Arc::new(file);
        for (name, info) in header.tensors() {
            let entry =
                TensorEntry { name: name.clone(), info: info.clone(), file: file.clone(), was_read: false.into() };
            if self.entries.insert(name.clone(), entry).is_some() {
                return Err(TensorError::Duplicate.with_tensor(path, &name));
            }
        }
        Ok(())
    }

    pub fn has_dtype(&self, name: &str, dtype: Dtype) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.info.dtype == dtype)
    }

    /// Returns the tensor `name` and marks it as read.
    pub fn get_entry(&self, name: &str) -> Result<&TensorEntry> {
        let entry = self.entries.get(name).ok_or_else(|| TensorError::Missing.with_tensor(&self.path, name))?;
        entry.mark_as_read();
        Ok(entry)
    }
}

impl TensorEntry {
    pub fn file_path(&self) -> &Path {
        &self.file.path
    }

    pub fn was_read(&self) -> bool {
        self.was_read.load(Ordering::Relaxed)
    }

    pub fn mark_as_read(&self) {
        self.was_read.store(true, Ordering::Relaxed);
    }

    /// Attaches the file and the tensor name to `error`.
    pub fn wrap_error(&self, error: TensorError) -> Error {
        error.with_tensor(&self.file.path, &self.name)
    }

    pub fn validate_shape(&self, expected: &[usize]) -> Result<&Self> {
        if self.info.shape != expected {
            let actual = self.info.shape.clone();
            return Err(self.wrap_error(TensorError::ShapeMismatch { expected: expected.to_vec(), actual }));
        }
        Ok(self)
    }

    pub fn validate_dtype(&self, expected: Dtype) -> Result<&Self> {
        if self.info.dtype != expected {
            return Err(self.wrap_error(TensorError::DtypeMismatch { expected, actual: self.info.dtype }));
        }
        Ok(self)
    }

    /// Reads `elements` of a bf16, f16 or f32 tensor.
    pub fn read_floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        match self.info.dtype {
            Dtype::BF16 => self.read_elements::<u16>(elements).map(|values| {
                // A shift vectorizes. The conversion of `half` also quiets NaN, which prevents that.
                values.into_iter().map(|bits| f32::from_bits(u32::from(bits) << 16)).collect()
            }),
            Dtype::F16 => self.read_elements::<f16>(elements).map(|values| values.to_f32_vec()),
            Dtype::F32 => self.read_elements(elements),
            actual => Err(self.wrap_error(TensorError::NotFloat { actual })),
        }
    }

    /// Reads `elements` of the tensor's bytes, reinterpreted as an array of `T`.
    pub fn read_elements<T: Pod>(&self, elements: Range<usize>) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(elements.len());
        let offset = self.file.data_offset + (self.info.data_offsets.0 + elements.start * size_of::<T>()) as u64;
        let result = self.file.handle.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset);
        result.map(|()| values).map_err(|error| self.wrap_error(TensorError::Read(error)))
    }
}

fn read_header(path: &Path) -> Result<(ShardFile, Metadata)> {
    let wrap_io_error = |error| FileError::from_io(path, error);
    let handle = File::open(path).map_err(wrap_io_error)?;
    let file_size = handle.metadata().map_err(wrap_io_error)?.len();
    let mut prefix = [0; LENGTH_PREFIX_BYTES as usize];
    let header_size = handle.read_exact_at(&mut prefix, 0).map_or(u64::MAX, |()| u64::from_le_bytes(prefix));
    if header_size > MAX_HEADER_BYTES.min(file_size.saturating_sub(LENGTH_PREFIX_BYTES)) {
        return Err(RepositoryError::InvalidHeaderLength.with_path(path));
    }
    let mut header_bytes = vec![0; header_size as usize];
    handle.read_exact_at(&mut header_bytes, LENGTH_PREFIX_BYTES).map_err(wrap_io_error)?;
    let header: Metadata =
        serde_json::from_slice(&header_bytes).map_err(|error| RepositoryError::InvalidHeader(error).with_path(path))?;
    let data_offset = LENGTH_PREFIX_BYTES + header_size;
    let expected = data_offset.saturating_add(header.data_len() as u64);
    if file_size != expected {
        return Err(RepositoryError::FileSizeMismatch { expected, actual: file_size }.with_path(path));
    }
    Ok((ShardFile { path: path.to_owned(), handle, data_offset }, header))
}
