//! The errors of the engine.

use std::path::PathBuf;

use common::{Cancelled, ErrorKind, FileError, HasErrorKind, format_bytes};

use crate::adapter_id::AdapterId;

/// The result of an engine method.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an engine method or a request failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("{name} is {value}; it must be {expected}")]
    InvalidValue { name: &'static str, value: String, expected: &'static str },
    #[error("there are no tokens")]
    EmptySequence,
    #[error("sequence length ({token_count}) exceeds the model's context length ({context_length})")]
    SequenceTooLong { token_count: usize, context_length: usize },
    #[error(
        "prompt length ({token_count}) leaves no tokens to generate in the model's context length ({context_length})"
    )]
    PromptTooLong { token_count: usize, context_length: usize },
    #[error("token id {token_id} is outside the model's vocabulary of {vocab_size}")]
    TokenOutOfRange { token_id: u32, vocab_size: usize },
    #[error("sequence {index}: target positions must be ascending, at least 1 and below the sequence length")]
    InvalidTargets { index: usize },
    #[error("sequence {index} has no tokens to train on")]
    NoTargets { index: usize },
    #[error("the loss returned {actual} gradients for {expected} tokens")]
    GradientCountMismatch { actual: usize, expected: usize },
    #[error("{0:?} is not loaded")]
    UnknownAdapter(AdapterId),
    #[error("there is no adapter to train")]
    NotTrainable,
    #[error("only a LoRA adapter that was loaded for training can be saved")]
    NoMasterWeights,
    #[error("an adapter cannot be stored together with full weights")]
    AdapterWithFullWeights,
    #[error("{}: the checkpoint holds an adapter, but all weights are being trained", .0.display())]
    UnexpectedAdapterCheckpoint(PathBuf),
    #[error("{}: the checkpoint holds full weights, which require a LoRA rank of 0", .0.display())]
    UnexpectedFullWeightCheckpoint(PathBuf),
    #[error("{}: tensor {name} is not a parameter of this model", path.display())]
    UnexpectedTensor { path: PathBuf, name: String },

    #[error(
        "one sequence needs a KV cache of {required_tokens} tokens ({}), but only {available_tokens} tokens ({}) fit",
        format_bytes(required_tokens * bytes_per_token),
        format_bytes(available_tokens * bytes_per_token)
    )]
    KvCacheTooSmall { required_tokens: usize, available_tokens: usize, bytes_per_token: usize },
    #[error("a KV cache of {token_count} tokens does not fit in the {} that are free", format_bytes(*free_bytes))]
    KvCacheTooLarge { token_count: usize, free_bytes: usize },
    #[error(
        "the optimizer state needs {}, but {} are free; use a LoRA of lower rank",
        format_bytes(*required_bytes),
        format_bytes(*free_bytes)
    )]
    OptimizerStateTooLarge { required_bytes: usize, free_bytes: usize },
    #[error(
        "training on a micro-batch of {token_count} tokens needs {}, but {} are free; use fewer tokens, or a LoRA of \
         lower rank",
        format_bytes(*required_bytes),
        format_bytes(*free_bytes)
    )]
    MicroBatchTooLarge { token_count: usize, required_bytes: usize, free_bytes: usize },
    #[error("with this adapter there would be no memory left for sampling")]
    AdapterTooLarge,

    #[error("a log-probability is not finite")]
    NonFiniteLogprob,
    #[error("the gradient is not finite")]
    NonFiniteGradient,
    #[error("rank {rank}: {message}")]
    Worker { rank: usize, kind: ErrorKind, message: String },
    #[error("the ranks are out of step since an earlier error")]
    RanksOutOfStep,

    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    Convert(#[from] convert::Error),
    #[error(transparent)]
    Settings(#[from] crate::settings_error::SettingsError),
    #[error(transparent)]
    Model(#[from] model::Error),
    #[error(transparent)]
    Device(#[from] ops::Error),
    #[error(transparent)]
    Rpc(#[from] distributed::RpcError),
}

impl Error {
    pub(crate) fn from_invalid_value(name: &'static str, value: impl ToString, expected: &'static str) -> Self {
        Self::InvalidValue { name, value: value.to_string(), expected }
    }
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::InvalidValue { .. }
            | Self::EmptySequence
            | Self::SequenceTooLong { .. }
            | Self::PromptTooLong { .. }
            | Self::TokenOutOfRange { .. }
            | Self::InvalidTargets { .. }
            | Self::NoTargets { .. }
            | Self::GradientCountMismatch { .. }
            | Self::UnknownAdapter(_)
            | Self::NotTrainable
            | Self::NoMasterWeights
            | Self::AdapterWithFullWeights
            | Self::UnexpectedAdapterCheckpoint(_)
            | Self::UnexpectedFullWeightCheckpoint(_)
            | Self::UnexpectedTensor { .. } => ErrorKind::InvalidInput,
            Self::KvCacheTooSmall { .. }
            | Self::KvCacheTooLarge { .. }
            | Self::OptimizerStateTooLarge { .. }
            | Self::MicroBatchTooLarge { .. }
            | Self::AdapterTooLarge => ErrorKind::OutOfMemory,
            Self::NonFiniteLogprob | Self::NonFiniteGradient => ErrorKind::NonFinite,
            Self::RanksOutOfStep => ErrorKind::Internal,
            Self::Cancelled(_) => ErrorKind::Cancelled,
            Self::Worker { kind, .. } => *kind,
            Self::File(error) => error.kind(),
            Self::Checkpoint(error) => error.kind(),
            Self::Convert(error) => error.kind(),
            Self::Settings(error) => error.kind(),
            Self::Model(error) => error.kind(),
            Self::Device(error) => error.kind(),
            Self::Rpc(error) => error.kind(),
        }
    }
}
