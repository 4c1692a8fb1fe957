//! The classification of errors, from which HTTP statuses and Python exceptions follow.

use std::error::Error;

use serde::{Deserialize, Serialize};

/// The source of an error whose type belongs to another library.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// What caused an error, independent of the crate that reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// An argument, a setting or the content of a file is invalid or unsupported.
    InvalidInput,
    /// A file could not be read, written or downloaded.
    Io,
    /// The device does not have enough free memory.
    OutOfMemory,
    /// A log-probability or a gradient is NaN or infinite.
    NonFinite,
    /// The work was cancelled.
    Cancelled,
    /// A reward function, an environment or a remote server failed.
    External,
    /// The device, one of its libraries or another rank failed.
    Internal,
}

/// An error that knows its [`ErrorKind`].
pub trait HasErrorKind: Error {
    /// Returns the kind of the root cause.
    fn kind(&self) -> ErrorKind;
}

/// Formats `error` and its sources, separated by colons.
pub fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
