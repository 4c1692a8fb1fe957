//! The errors of device operations.

use common::{BoxError, ErrorKind, HasErrorKind};

/// The reason why a device operation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An allocation failed.
    #[error("the device is out of memory: failed to allocate {requested_bytes} bytes")]
    OutOfMemory {
        /// The size of the allocation.
        requested_bytes: usize,
    },
    /// The device or one of its libraries is missing or failed. The value is the back end's typed error.
    #[error(transparent)]
    Backend(BoxError),
}

impl Error {
    /// Wraps the typed error of a back end.
    pub fn from_backend(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Backend(Box::new(error))
    }
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            Self::Backend(_) => ErrorKind::Internal,
        }
    }
}

/// The result of a device operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;
