//! Reading whole text and JSON files, with errors that name the path.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;

use crate::error::{BoxError, ErrorKind, HasErrorKind};

/// Enough for a shard index that names a million tensors.
const MAX_JSON_MEGABYTES: u64 = 100;

/// A JSON value that does not match its type. The message names the key.
pub type JsonError = serde_path_to_error::Error<serde_json::Error>;

/// An error in reading, writing or parsing a file.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the fields")]
pub enum FileError {
    /// The operating system reported an error.
    #[error("{}", path.display())]
    Io { path: PathBuf, source: io::Error },
    /// The content is malformed.
    #[error("{}", path.display())]
    InvalidContent { path: PathBuf, source: BoxError },
    /// The file exceeds the size limit of its type.
    #[error("{}: the file is larger than {max_megabytes} MB, the limit for this type of file", path.display())]
    TooLarge { path: PathBuf, max_megabytes: u64 },
    /// A later release wrote the file.
    #[error("{}: format version {version} requires a later release of halfbyte", path.display())]
    UnsupportedVersion { path: PathBuf, version: u32 },
}

impl FileError {
    /// Attaches `path` to an I/O error.
    pub fn from_io(path: &Path, source: io::Error) -> Self {
        Self::Io { path: path.to_owned(), source }
    }

    /// Attaches `path` to a parser's error.
    pub fn from_content(path: &Path, source: impl Into<BoxError>) -> Self {
        Self::InvalidContent { path: path.to_owned(), source: source.into() }
    }
}

impl HasErrorKind for FileError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { .. } => ErrorKind::Io,
            _ => ErrorKind::InvalidInput,
        }
    }
}

/// Reads a UTF-8 file and removes its byte order mark.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    Ok(remove_byte_order_mark(fs::read_to_string(path).map_err(|error| FileError::from_io(path, error))?))
}

/// Like [`read_text`], but rejects a file above `max_megabytes`, because parsing takes many times its size.
pub fn read_text_with_limit(path: &Path, max_megabytes: u64) -> Result<String, FileError> {
    let max_bytes = max_megabytes * 1_000_000;
    let wrap_io_error = |error| FileError::from_io(path, error);
    let file = fs::File::open(path).map_err(wrap_io_error)?;
    let file_size = file.metadata().map_err(wrap_io_error)?.len();
    let mut text = String::new();
    // A pipe or a device reports a size of 0, so the read is limited too.
    if file_size <= max_bytes {
        text.reserve(file_size as usize);
        file.take(max_bytes + 1).read_to_string(&mut text).map_err(wrap_io_error)?;
    }
    if file_size.max(text.len() as u64) > max_bytes {
        return Err(FileError::TooLarge { path: path.to_owned(), max_megabytes });
    }
    Ok(remove_byte_order_mark(text))
}

fn remove_byte_order_mark(text: String) -> String {
    text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text)
}

/// Reads a JSON file as `T`.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    let text = read_text_with_limit(path, MAX_JSON_MEGABYTES)?;
    let value = serde_json::from_str(&text).map_err(|error| FileError::from_content(path, error))?;
    parse_json(&value).map_err(|error| FileError::from_content(path, error))
}

/// Deserializes `value` as `T`.
pub fn parse_json<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T, JsonError> {
    serde_path_to_error::deserialize(value)
}

#[test]
fn size_limit_applies_to_a_file_without_an_end() {
    assert!(matches!(read_text_with_limit(Path::new("/dev/zero"), 1), Err(FileError::TooLarge { .. })));
}
