//! The errors of this crate. [`Error`] names the file, and its source describes the cause.
#![expect(missing_docs, reason = "the messages document the variants and their fields")]

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::{BoxError, ErrorKind, FileError, HasErrorKind, JsonError};
use safetensors::Dtype;

/// The result of reading or writing model files.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in locating, reading or writing model files.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("model `{name}` is not a directory")]
    Hub { name: String, source: HubError },
    #[error("{}", path.display())]
    Repository { path: PathBuf, source: RepositoryError },
    #[error("{}: {key}", path.display())]
    QuantizationConfig { path: PathBuf, key: &'static str, source: Box<QuantizationConfigError> },
    #[error("{}: tensor {name}", path.display())]
    Tensor { path: PathBuf, name: String, source: Box<TensorError> },
    #[error("{}", path.display())]
    Adapter { path: PathBuf, source: Box<AdapterError> },
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => error.kind(),
            Self::Hub { .. } | Self::Repository { source: RepositoryError::MissingFile { .. }, .. } => ErrorKind::Io,
            Self::Tensor { source, .. } if matches!(**source, TensorError::Read(_)) => ErrorKind::Io,
            _ => ErrorKind::InvalidInput,
        }
    }
}

/// The reason why the Hugging Face Hub cannot provide a model.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the name is not a Hub id of the form owner/name or owner/name@REVISION")]
    InvalidId,
    #[error("its {file_name} is not cached, and HF_HUB_OFFLINE is set")]
    NotCached { file_name: String },
    #[error("the Hub has no {file_name} for it at revision {revision}")]
    MissingFile { file_name: String, revision: String },
    #[error("the cache has several commits of it; select one with owner/name@COMMIT: {}", commits.join(", "))]
    AmbiguousCommit { commits: Vec<String>, source: Box<HubError> },
    #[error("downloading its {file_name} from the Hub failed")]
    Download { file_name: String, source: Box<TransferError> },
    #[error("writing to the cache failed; HF_HOME sets its location")]
    Cache(#[from] FileError),
    #[error("starting the download threads failed")]
    ThreadPool(#[from] rayon::ThreadPoolBuildError),
}

/// The reason why a request to the Hub failed.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("HF_ENDPOINT is not an HTTP URL")]
    InvalidEndpoint,
    #[error(transparent)]
    Request(reqwest::Error),
    #[error(
        "the response has status {status}{}",
        match status.as_u16() {
            401 | 403 => "; check the model id, and set HF_TOKEN if the model is private or gated",
            404 => "; check the model id and the revision",
            _ => "",
        }
    )]
    Status { status: reqwest::StatusCode, retry_after: Option<Duration> },
    #[error("the response has no valid {name} header; check HF_ENDPOINT and any proxy")]
    InvalidHeader { name: &'static str },
    #[error("there are too many redirects; check HF_ENDPOINT and any proxy")]
    TooManyRedirects,
    #[error("the transfer was interrupted; the next attempt resumes it")]
    Interrupted(#[source] io::Error),
    #[error("received {actual} bytes, expected {expected}")]
    SizeMismatch { expected: u64, actual: u64 },
    #[error("the content does not match the Hub's checksum; check HF_ENDPOINT and any proxy")]
    ChecksumMismatch,
    #[error(transparent)]
    File(#[from] FileError),
}

impl TransferError {
    pub(crate) fn is_retryable(&self) -> bool {
        match self {
            Self::Request(error) => !error.is_builder(),
            Self::Status { status, .. } => matches!(status.as_u16(), 408 | 429 | 500..),
            Self::Interrupted(_) | Self::SizeMismatch { .. } | Self::ChecksumMismatch => true,
            Self::InvalidEndpoint | Self::InvalidHeader { .. } | Self::TooManyRedirects | Self::File(_) => false,
        }
    }
}

impl From<reqwest::Error> for TransferError {
    /// Removes the URL, which may contain a signature or a password.
    fn from(error: reqwest::Error) -> Self {
        Self::Request(error.without_url())
    }
}

/// A defect of a model directory or of a safetensors file.
#[derive(Debug, thiserror::Error)]
pub enum RepositoryError {
    #[error("the directory is unfinished; rerun the command that was writing it")]
    Unfinished,
    #[error("the file name `{file_name}` points outside this directory")]
    PathTraversal { file_name: String },
    #[error("the path is not a regular file")]
    NotRegularFile,
    #[error("{file_name} is missing")]
    MissingFile { file_name: String },
    #[error("the model has neither model.safetensors nor an index of shards")]
    MissingWeights,
    #[error("the file is truncated, or not a safetensors file")]
    InvalidHeaderLength,
    #[error("the safetensors header is corrupt")]
    InvalidHeader(#[source] serde_json::Error),
    #[error(
        "the file is {}: its header describes {expected} bytes, but it has {actual}",
        if actual < expected { "truncated" } else { "corrupt" }
    )]
    FileSizeMismatch { expected: u64, actual: u64 },
    #[error("no tensor name contains `{pattern}`; correct or remove that value of keep")]
    UnmatchedPattern { pattern: String },
    #[error("the config declares NVFP4, but no tensor is stored in NVFP4")]
    MissingNvfp4Tensors,
}

/// A `quantization_config` that is invalid or unsupported.
#[derive(Debug, thiserror::Error)]
pub enum QuantizationConfigError {
    #[error("{key} = {value} is not supported; only NVFP4 and block-scaled FP8 can be read")]
    UnsupportedValue { key: &'static str, value: serde_json::Value },
    #[error("a transform_config, which rotates weights and activations, is not supported")]
    UnsupportedTransform,
    #[error("the checkpoint was written by a later version of halfbyte")]
    UnsupportedVersion,
    #[error("the `halfbyte` entry is invalid")]
    InvalidProvenance(#[source] JsonError),
    #[error("the module patterns cannot be compiled")]
    InvalidPatterns(#[source] regex::Error),
}

/// A defect of one tensor.
#[derive(Debug, thiserror::Error)]
pub enum TensorError {
    #[error("is missing")]
    Missing,
    #[error("is also in another shard")]
    Duplicate,
    #[error("has shape {actual:?}, but the config implies {expected:?}")]
    ShapeMismatch { expected: Vec<usize>, actual: Vec<usize> },
    #[error("has type {actual}, expected {expected}")]
    DtypeMismatch { expected: Dtype, actual: Dtype },
    #[error("has type {actual}, expected BF16, F16 or F32")]
    NotFloat { actual: Dtype },
    #[error("contains NaN or infinity")]
    NonFinite,
    #[error("cannot be read")]
    Read(#[source] io::Error),
    #[error("is not an NVFP4 matrix")]
    NotNvfp4,
    #[error("is an NVFP4 scale, but neither config.json nor hf_quant_config.json declares NVFP4")]
    UndeclaredNvfp4,
    #[error("is FP8, which is supported only for matrices of a model whose config has a weight_block_size")]
    UndeclaredFp8,
    #[error("is {value}, not a positive number")]
    InvalidGlobalScale { value: f32 },
    #[error("contains NaN or a negative scale")]
    InvalidBlockScale,
}

/// A PEFT adapter that is invalid, unsupported, or incompatible with the model.
#[derive(Debug, thiserror::Error)]
pub enum AdapterError {
    #[error(
        "the path is not a directory with an adapter_config.json{}",
        nested_adapter.as_ref().map(|path| format!("; {} is", path.display())).unwrap_or_default()
    )]
    NotAnAdapter { nested_adapter: Option<PathBuf> },
    #[error(
        "the adapter was trained on {trained_on}, and {model} has other weights ({weight_name} differs); use the original \
         weights, or override this check with --allow-other-base-model (allow_other_base_model in a run file or Python)"
    )]
    BaseModelMismatch { trained_on: String, model: String, weight_name: String },
    #[error("the setting {key} = {value} is not supported")]
    UnsupportedSetting { key: String, value: serde_json::Value },
    #[error("rank {rank} is outside the range 1 to {max_rank}")]
    InvalidRank { rank: usize, max_rank: usize },
    #[error("the pattern `{pattern}` cannot be used")]
    InvalidPattern { pattern: String, source: BoxError },
    #[error("the target `{target}` matches none of the projections that halfbyte can adapt")]
    UnmatchedTarget { target: String },
    #[error("{module} is targeted but has no LoRA weights")]
    MissingWeights { module: String },
    #[error("the experts of {module} differ in a LoRA matrix that halfbyte.json declares shared")]
    SharedMatrixMismatch { module: String },
    #[error("{module} differs in rank or alpha from the layer's first expert")]
    RankConfigMismatch { module: String },
    #[error("tensor {name} belongs to no projection of this model that halfbyte can adapt")]
    UnusedTensor { name: String },
    #[error("the adapter has no LoRA weights")]
    Empty,
    #[error("PEFT before 0.19 used another layout for the LoRA weights of experts, which is not supported")]
    LegacyExpertLayout,
    #[error("the path already exists; choose a new directory")]
    DestinationExists,
}

impl RepositoryError {
    pub(crate) fn with_path(self, path: &Path) -> Error {
        Error::Repository { path: path.to_owned(), source: self }
    }
}

impl TensorError {
    pub(crate) fn with_tensor(self, path: &Path, name: &str) -> Error {
        Error::Tensor { path: path.to_owned(), name: name.to_owned(), source: Box::new(self) }
    }
}

impl AdapterError {
    pub(crate) fn with_path(self, path: &Path) -> Error {
        Error::Adapter { path: path.to_owned(), source: Box::new(self) }
    }
}
