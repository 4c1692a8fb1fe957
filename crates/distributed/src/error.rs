//! Errors in starting ranks and in the communication between them.

use std::io;
use std::time::Duration;

use common::{ErrorKind, HasErrorKind};

/// An invalid variable of the launcher.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum LauncherError {
    #[error("{name} is {value:?}, not a number")]
    NotANumber { name: &'static str, value: String },
    #[error("the world size is {world_size}, but {name} is not set")]
    MissingVariable { name: &'static str, world_size: usize },
    #[error("{name} is {rank}, which is not below the world size ({world_size})")]
    RankOutOfRange { name: &'static str, rank: usize, world_size: usize },
    #[error("{name} is {world_size}, which exceeds the maximum of {max_world_size} ranks")]
    TooManyRanks { name: &'static str, world_size: usize, max_world_size: usize },
    #[error("MASTER_PORT gives port {port}, which is outside 1 to 65535")]
    InvalidPort { port: usize },
}

/// The reason for which the ranks did not connect.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum RendezvousError {
    #[error("ranks {missing_ranks:?} did not connect within {timeout:?}")]
    Timeout { missing_ranks: Vec<usize>, timeout: Duration },
    #[error("received the handshake {actual:?}, but expected one like {expected:?} from ranks {missing_ranks:?}")]
    UnexpectedHandshake { actual: String, expected: String, missing_ranks: Vec<usize> },
    #[error("rank 0 closed the connection before all ranks had connected")]
    DriverExited(#[source] io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A failure of the control channel between ranks.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum RpcError {
    #[error("the rendezvous at {host}:{port} failed")]
    Rendezvous { host: String, port: u16, source: RendezvousError },
    #[error("rank {rank} has ended")]
    Disconnected { rank: usize, source: io::Error },
    #[error("rank {rank}: {message}")]
    RankFailed { rank: usize, message: String },
    #[error("a message for rank {rank} could not be encoded")]
    Encode { rank: usize, source: rmp_serde::encode::Error },
    #[error("a message from rank {rank} could not be decoded; all ranks must run the same build of halfbyte")]
    Decode { rank: usize, source: rmp_serde::decode::Error },
}

impl HasErrorKind for LauncherError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

impl HasErrorKind for RpcError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Internal
    }
}
