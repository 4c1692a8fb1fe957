//! The errors of loading a model or an adapter.

use std::path::PathBuf;

use common::{ErrorKind, FileError, HasErrorKind};
use distributed::{ParallelConfig, ParallelConfigError};

/// The reason why a model or an adapter cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the fields")]
pub enum Error {
    /// A config file is unreadable, invalid or unsupported.
    #[error(transparent)]
    File(#[from] FileError),
    /// A checkpoint or an adapter directory is unreadable or does not match the model.
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    /// The device failed.
    #[error(transparent)]
    Device(#[from] ops::Error),
    /// The parallel configuration is invalid for the model.
    #[error(transparent)]
    ParallelConfig(#[from] ParallelConfigError),
    /// No valid parallel configuration has the requested sizes.
    #[error("{reason}; valid parallel configurations include {}", format_alternatives(alternatives))]
    NoParallelConfig { reason: ParallelConfigError, alternatives: Vec<ParallelConfig> },
    /// The checkpoint has a tensor that no layer loads.
    #[error("{}: tensor {name} is not used by the model that the config describes", path.display())]
    UnusedTensor { path: PathBuf, name: String },
    /// Quantizing a tensor during loading failed.
    #[error("{}: tensor {name} cannot be quantized", path.display())]
    Quantization { path: PathBuf, name: String, source: nvfp4::Error },
    /// Activations are quantized only as the inputs of NVFP4 matrices.
    #[error("activations are nvfp4, but the model has no NVFP4 weights")]
    NoNvfp4Weights,
    /// The global scale of a trained NVFP4 matrix depends on all of its values.
    #[error(
        "full-weight training quantizes each NVFP4 matrix on a single rank, but {size_name} = {size} splits {module_name}"
    )]
    ShardedNvfp4Training { size_name: &'static str, size: usize, module_name: String },
    /// The master weights and the optimizer state of full-weight training exceed the free memory.
    #[error(
        "training all {:.2} billion weights needs {:.1} GB for master values, gradients and moments, but {:.1} GB are \
         free; train a LoRA, with a rank above 0",
        *parameter_count as f64 / 1e9,
        *required_bytes as f64 / 1e9,
        *free_bytes as f64 / 1e9
    )]
    MasterWeightsOutOfMemory { parameter_count: usize, required_bytes: usize, free_bytes: usize },
}

/// The result of loading a model or an adapter.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => error.kind(),
            Self::Checkpoint(error) => error.kind(),
            Self::Device(error) => error.kind(),
            Self::MasterWeightsOutOfMemory { .. } => ErrorKind::OutOfMemory,
            Self::ParallelConfig(_)
            | Self::NoParallelConfig { .. }
            | Self::UnusedTensor { .. }
            | Self::Quantization { .. }
            | Self::NoNvfp4Weights
            | Self::ShardedNvfp4Training { .. } => ErrorKind::InvalidInput,
        }
    }
}

fn format_alternatives(alternatives: &[ParallelConfig]) -> String {
    Vec::from_iter(alternatives.iter().map(ToString::to_string)).join(", and ")
}
