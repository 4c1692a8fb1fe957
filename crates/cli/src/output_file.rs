//! Writing a file that the user has named, without destroying an unrelated one.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use common::FileError;

/// The number of leading bytes by which an earlier output is recognized.
const HEADER_BYTES: u64 = 1 << 16;

/// Writes `content` to `path`. A file with content is replaced only if `is_earlier_output` accepts its first bytes.
pub fn write_output_file(path: &Path, content: &[u8], is_earlier_output: impl FnOnce(&[u8]) -> bool) -> Result<()> {
    let to_file_error = |error| FileError::from_io(path, error);
    if path.is_file() {
        let mut header = Vec::new();
        File::open(path).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header)).map_err(to_file_error)?;
        ensure!(
            header.is_empty() || is_earlier_output(&header),
            "{} exists, and this command did not write it; choose another path, or remove the file",
            path.display()
        );
    }
    Ok(fs::write(path, content).map_err(to_file_error)?)
}
