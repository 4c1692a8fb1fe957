//! The errors of this crate. [`Error`] names the path, and its source describes the cause.
#![expect(missing_docs, reason = "the messages document the variants and their fields")]

use std::path::{Path, PathBuf};

use common::{ErrorKind, FileError, HasErrorKind};

/// The result of a conversion.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in quantizing, merging or saving a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{}", path.display())]
    Source { path: PathBuf, source: Box<SourceError> },
    #[error("{}", path.display())]
    OutputDirectory { path: PathBuf, source: OutputDirectoryError },
    #[error("starting the conversion threads failed")]
    ThreadPool(#[from] rayon::ThreadPoolBuildError),
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Checkpoint(error) => error.kind(),
            Self::File(error) => error.kind(),
            Self::Source { .. } | Self::OutputDirectory { .. } => ErrorKind::InvalidInput,
            Self::ThreadPool(_) => ErrorKind::Internal,
        }
    }
}

/// The reason why the source model cannot be converted.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("num_hidden_layers is missing or not a non-negative integer")]
    MissingLayerCount,
    #[error("the model is already NVFP4, and loads without conversion")]
    AlreadyNvfp4,
    #[error("there is nothing to quantize: no tensor is named as a routed expert's weight")]
    NoExperts,
    #[error("there is nothing to quantize: the options keep every expert unquantized")]
    AllExpertsExcluded,
    #[error("shards in different directories have the same name")]
    DuplicateShardName,
    #[error("tensor {name} already exists; is the model quantized?")]
    DuplicateTensor { name: String },
    #[error("tensor {name}, of shape {shape:?}")]
    ExpertShape { name: String, shape: Vec<usize>, source: ExpertShapeError },
    #[error("tensor {name} has been removed since the model was loaded")]
    RemovedTensor { name: String },
    #[error("tensor {name} overflows when the adapter is merged into it")]
    MergeOverflow { name: String },
}

/// The reason why an expert's tensor cannot be quantized.
#[derive(Debug, thiserror::Error)]
pub enum ExpertShapeError {
    #[error("it is neither a matrix nor a stack of matrices")]
    NotAMatrix,
    #[error("its rows do not consist of whole blocks of 16 values")]
    PartialBlock,
    #[error("its up projection {up_name} is missing")]
    MissingUpProjection { up_name: String },
    #[error("it differs in shape from {paired_name}")]
    PairMismatch { paired_name: String },
    #[error("it is not one of a fused pair laid out as [experts, outputs, inputs]")]
    UnsupportedFusedLayout,
}

/// The reason why a conversion cannot write to its output directory.
#[derive(Debug, thiserror::Error)]
pub enum OutputDirectoryError {
    #[error("another process is writing to the directory")]
    Locked,
    #[error("the directory is not empty; choose another one")]
    NotEmpty,
    #[error("a later version of halfbyte wrote the directory; choose another one, or remove it")]
    UnsupportedVersion,
    #[error(
        "the directory contains a conversion with other settings, listed in {}; choose another one, or remove it",
        manifest_path.display()
    )]
    SettingsMismatch { manifest_path: PathBuf },
    #[error(
        "the directory contains a conversion of other weights, or the source files have changed or moved; \
         choose another one, or remove it"
    )]
    SourceMismatch,
}

impl SourceError {
    pub(crate) fn with_path(self, path: &Path) -> Error {
        Error::Source { path: path.to_owned(), source: Box::new(self) }
    }
}

impl OutputDirectoryError {
    pub(crate) fn with_path(self, path: &Path) -> Error {
        Error::OutputDirectory { path: path.to_owned(), source: self }
    }
}
