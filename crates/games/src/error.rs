//! Errors in loading a ROM, emulating it and encoding a replay.

use std::io;
use std::path::PathBuf;

use common::{BoxError, ErrorKind, HasErrorKind};

/// The result type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in starting or running a game.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("the ROM {}", path.display())]
    Rom { path: PathBuf, source: RomError },
    #[error("the emulator failed")]
    Emulator { source: BoxError },
    #[error("cannot encode the replay as a GIF")]
    GifEncoding(#[from] gif::EncodingError),
}

/// The reason why a ROM file was rejected.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum RomError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the file is a zip archive; extract the .nes file")]
    ZipArchive,
    #[error("the file is not an iNES file: the `NES` signature is missing")]
    MissingSignature,
    #[error(
        "the header specifies mapper {mapper}, {program_kilobytes} KB of PRG ROM and {graphics_kilobytes} KB of CHR \
         ROM; Super Mario Bros. has mapper 0, 32 KB and 8 KB"
    )]
    UnexpectedHeader { mapper: u8, program_kilobytes: u32, graphics_kilobytes: u32 },
    #[error("the file is truncated at {actual_bytes} of {expected_bytes} bytes")]
    Truncated { actual_bytes: usize, expected_bytes: usize },
    #[error("the emulator cannot run the program")]
    Emulator { source: BoxError },
    #[error(
        "the level timer did not start within {timeout_seconds} seconds of pressing Start, so the program is not \
         Super Mario Bros."
    )]
    StartTimeout { timeout_seconds: u32 },
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Rom { source: RomError::Io(_), .. } => ErrorKind::Io,
            Self::Rom { .. } => ErrorKind::InvalidInput,
            Self::Emulator { .. } | Self::GifEncoding(_) => ErrorKind::External,
        }
    }
}
