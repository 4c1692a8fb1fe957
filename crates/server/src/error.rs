//! Errors in starting a server and in loading weights.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use common::{BoxError, ErrorKind, FileError, HasErrorKind};
use engine::SettingsError;
use protocol::authentication::{InvalidTokenError, TOKEN_VARIABLE};

/// Why a server could not start, load an adapter or weights, or continue to run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum ServerError {
    #[error("--host {host} is not an IP address or a known host name")]
    UnknownHost { host: String },
    #[error("other machines could reach {host}, so set a token in the environment variable {TOKEN_VARIABLE}")]
    TokenRequired { host: String },
    #[error("cannot listen on {address}")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("cannot report the server's address")]
    ReportAddress(#[source] io::Error),
    #[error("--allowed-folder {}", path.display())]
    InvalidAllowedDirectory { path: PathBuf, source: io::Error },
    #[error("the model's sampling defaults are invalid; correct them, or specify --ignore-generation-config")]
    InvalidGenerationConfig(#[source] FileError),

    #[error("the weights belong to a different model architecture")]
    ArchitectureMismatch,
    #[error("a server with {world_size} ranks accepts new adapters, but not new weights")]
    WeightUpdateWithSeveralRanks { world_size: usize },
    #[error("cannot open a device for the new weights")]
    OpenDevice(#[source] BoxError),
    #[error(
        "the adapter was trained with other number formats than the server's; start the server with --run or \
         --adapter, or specify the formats as options"
    )]
    AdapterPrecisionMismatch,

    #[error(transparent)]
    Token(#[from] InvalidTokenError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    Tokenizer(#[from] tokenizer::Error),
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Engine(#[from] engine::Error),
}

impl HasErrorKind for ServerError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownHost { .. }
            | Self::TokenRequired { .. }
            | Self::ArchitectureMismatch
            | Self::WeightUpdateWithSeveralRanks { .. }
            | Self::AdapterPrecisionMismatch => ErrorKind::InvalidInput,
            Self::Listen { .. } | Self::ReportAddress(_) | Self::InvalidAllowedDirectory { .. } => ErrorKind::Io,
            Self::OpenDevice(_) => ErrorKind::Internal,
            Self::Token(error) => error.kind(),
            Self::File(error) | Self::InvalidGenerationConfig(error) => error.kind(),
            Self::Checkpoint(error) => error.kind(),
            Self::Tokenizer(error) => error.kind(),
            Self::Settings(error) => error.kind(),
            Self::Engine(error) => error.kind(),
        }
    }
}
