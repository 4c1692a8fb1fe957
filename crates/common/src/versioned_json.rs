//! JSON files that record the version of their format.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::atomic_write::write_json;
use crate::file::{FileError, parse_json, read_json};

/// The format version of the adapters, checkpoints and run directories that this release writes.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format_version: u32,
    #[serde(flatten)]
    content: T,
}

/// Writes the fields of `content` after a `format_version` key, atomically.
pub fn write_versioned_json(path: &Path, content: &impl Serialize) -> Result<(), FileError> {
    write_json(path, &Versioned { format_version: FORMAT_VERSION, content })
}

/// Reads what [`write_versioned_json`] wrote. The version is checked first, since a later format may have other fields.
pub fn read_versioned_json<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    let Versioned { format_version, content } = read_json(path)?;
    if format_version > FORMAT_VERSION {
        return Err(FileError::UnsupportedVersion { path: path.to_owned(), version: format_version });
    }
    parse_json(&content).map_err(|error| FileError::from_content(path, error))
}
