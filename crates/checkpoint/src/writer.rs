//! Writing a safetensors file in chunks, in any order and from any thread, so that no tensor has to fit in memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;
use common::{FileError, write_atomically};
use half::bf16;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, Result};

/// The name, type and shape of a tensor.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// The key of the tensor in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// Returns the number of elements.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns the size of the tensor in the file.
    pub fn byte_count(&self) -> usize {
        self.element_count() * self.dtype.bitsize() / 8
    }
}

/// Writes the data of a safetensors file whose header is already written.
pub struct TensorWriter {
    path: PathBuf,
    handle: File,
    byte_ranges: HashMap<String, Range<usize>>,
    remaining_bytes: AtomicUsize,
}

impl TensorWriter {
    /// Atomically writes a file with the tensors of `specs`. `write_data` must write each of their bytes once.
    pub fn write_file<T, E: From<Error>>(
        path: &Path,
        specs: Vec<TensorSpec>,
        write_data: impl FnOnce(&Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut data_result = None;
        let file_result = write_atomically(path, |temporary_path| {
            let writer = Self::write_header(path, File::create(temporary_path)?, specs)?;
            if data_result.insert(write_data(&writer)).is_err() {
                return Err(io::ErrorKind::Other.into());
            }
            assert_eq!(writer.remaining_bytes.into_inner(), 0, "write_data must write every declared tensor");
            Ok(())
        });
        // An error of `write_data` takes precedence, because it may concern an input file instead of `path`.
        let output = data_result.transpose()?;
        file_result.map_err(Error::from)?;
        Ok(output.expect("write_data ran before the file was renamed"))
    }

    fn write_header(path: &Path, handle: File, mut specs: Vec<TensorSpec>) -> io::Result<Self> {
        // Sorting by descending element size aligns every tensor.
        specs.sort_by_key(|spec| Reverse(spec.dtype.bitsize()));
        let mut data_size = 0;
        let assign_offsets = |spec: TensorSpec| {
            let start = data_size;
            data_size += spec.byte_count();
            (spec.name, TensorInfo { dtype: spec.dtype, shape: spec.shape, data_offsets: (start, data_size) })
        };
        let infos: Vec<_> = specs.into_iter().map(assign_offsets).collect();
        let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), infos.clone()).map_err(io::Error::other)?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let header = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
        handle.write_all_at(&header, 0)?;
        let to_file_range = |(start, end)| header.len() + start..header.len() + end;
        let byte_ranges = infos.into_iter().map(|(name, info)| (name, to_file_range(info.data_offsets))).collect();
        Ok(Self { path: path.to_owned(), handle, byte_ranges, remaining_bytes: data_size.into() })
    }

    /// Writes `bytes` at `byte_offset` within the declared tensor `name`.
    pub fn write_bytes(&self, name: &str, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        let byte_range = &self.byte_ranges[name];
        assert!(byte_offset + bytes.len() <= byte_range.len(), "the write exceeds the size of tensor {name}");
        self.remaining_bytes.fetch_sub(bytes.len(), Ordering::Relaxed);
        let result = self.handle.write_all_at(bytes, (byte_range.start + byte_offset) as u64);
        Ok(result.map_err(|error| FileError::from_io(&self.path, error))?)
    }
}

/// A named tensor in host memory.
pub struct HostTensor<T> {
    /// The key of the tensor in the file.
    pub name: String,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Its elements, in row-major order.
    pub values: Vec<T>,
}

/// An element type that [`write_tensors`] can store.
pub trait TensorElement: Pod {
    /// The corresponding safetensors type.
    const DTYPE: Dtype;
}

impl TensorElement for f32 {
    const DTYPE: Dtype = Dtype::F32;
}

impl TensorElement for bf16 {
    const DTYPE: Dtype = Dtype::BF16;
}

/// Atomically writes `tensors` as a safetensors file. The bytes do not depend on the order of `tensors`.
pub fn write_tensors<T: TensorElement>(path: &Path, tensors: &[HostTensor<T>]) -> Result<()> {
    let to_spec =
        |tensor: &HostTensor<T>| TensorSpec { name: tensor.name.clone(), dtype: T::DTYPE, shape: tensor.shape.clone() };
    let mut specs: Vec<_> = tensors.iter().map(to_spec).collect();
    specs.sort_by(|left, right| left.name.cmp(&right.name));
    // The writer of the safetensors crate creates a file that only its owner can read, which would lock out a server
    // that runs as another user.
    TensorWriter::write_file(path, specs, |writer| {
        tensors.iter().try_for_each(|tensor| writer.write_bytes(&tensor.name, 0, bytemuck::cast_slice(&tensor.values)))
    })
}
