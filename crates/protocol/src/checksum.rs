//! Which files a weight update consists of, and the checksum with which both sides verify them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use common::FileError;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

const MAX_FILE_NAME_BYTES: usize = 200;
const READ_BUFFER_BYTES: usize = 1 << 18;

/// Returns whether a file called `name` is part of an adapter or a model. An accepted name cannot escape its directory.
pub fn is_weight_file_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && name.len() <= MAX_FILE_NAME_BYTES
        && !name.starts_with('.')
        && (name.ends_with(".safetensors") || name.ends_with(".json"))
}

/// Returns the sorted names in `directory` that [`is_weight_file_name`] accepts.
pub fn list_weight_files(directory: &Path) -> Result<Vec<String>, FileError> {
    let entries = fs::read_dir(directory)
        .and_then(Iterator::collect::<io::Result<Vec<_>>>)
        .map_err(|error| FileError::from_io(directory, error))?;
    let mut names: Vec<String> = entries
        .into_iter()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| is_weight_file_name(name))
        .collect();
    names.sort();
    Ok(names)
}

/// Returns the SHA-256 of what `sha256sum` prints for the weight files in `directory`.
pub fn compute_checksum(directory: &Path) -> Result<String, FileError> {
    let format_line = |name: String| {
        let path = directory.join(&name);
        let digest = hash_file(&path).map_err(|error| FileError::from_io(&path, error))?;
        Ok(format!("{digest}  {name}\n"))
    };
    let listing = list_weight_files(directory)?.into_par_iter().map(format_line).collect::<Result<String, _>>()?;
    Ok(format_digest(Sha256::new_with_prefix(listing)))
}

fn hash_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; READ_BUFFER_BYTES];
    while let byte_count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..byte_count]);
    }
    Ok(format_digest(hasher))
}

fn format_digest(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
