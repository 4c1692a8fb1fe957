//! The errors of the quantizer.

use common::{ErrorKind, HasErrorKind};

use crate::packed::BLOCK_SIZE;

/// The reason why values cannot be quantized.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The format has no code for NaN or infinity.
    #[error("the values contain NaN or infinity")]
    NonFinite,
    /// The values do not fill a whole number of blocks.
    #[error("the value count ({value_count}) is not a multiple of the block size ({BLOCK_SIZE})")]
    PartialBlock {
        /// The length of the input.
        value_count: usize,
    },
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NonFinite => ErrorKind::NonFinite,
            Self::PartialBlock { .. } => ErrorKind::InvalidInput,
        }
    }
}
