//! `checksums.json`, by which a damaged checkpoint is detected.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use checkpoint::TensorReader;
use common::{ContentHasher, FileError, read_json};

use crate::config::RunConfig;
use crate::config_record::write_config_dependent_file;
use crate::file_digest::{hash_files, list_entries};

const CHECKSUMS_FILE_NAME: &str = "checksums.json";
/// The files that every checkpoint has, with or without checksums.
const REQUIRED_FILE_NAMES: [&str; 3] = ["optimizer.json", "first_moment.safetensors", "second_moment.safetensors"];

/// The checksum of each file, by its path relative to the checkpoint.
type Checksums = BTreeMap<PathBuf, String>;

fn list_files_recursively(directory: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut paths = Vec::new();
    for path in list_entries(directory)? {
        paths.extend(if path.is_dir() { list_files_recursively(&path)? } else { vec![path] });
    }
    Ok(paths)
}

/// Writes the checksums of all files in the checkpoint `directory`.
pub fn write_checksums(directory: &Path, config: &RunConfig) -> Result<(), FileError> {
    let mut checksums = Checksums::new();
    for path in list_files_recursively(directory)? {
        let relative_path = path.strip_prefix(directory).expect("the path was listed in the directory");
        checksums.insert(relative_path.to_owned(), hash_files(ContentHasher::default(), &[&path])?);
    }
    let path = directory.join(CHECKSUMS_FILE_NAME);
    let text = serde_json::to_string_pretty(&checksums).map_err(|error| FileError::from_content(&path, error))?;
    // The checksum of the config is not cryptographic, so it is as private as the config.
    write_config_dependent_file(&path, &(text + "\n"), config)
}

/// Returns an error that names the first damaged file of the checkpoint `directory`.
pub fn verify_checkpoint(directory: &Path) -> Result<(), FileError> {
    let checksums_path = directory.join(CHECKSUMS_FILE_NAME);
    if !checksums_path.exists() {
        return verify_file_structure(directory);
    }
    for (relative_path, expected) in read_json::<Checksums>(&checksums_path)? {
        let path = directory.join(relative_path);
        if hash_files(ContentHasher::default(), &[&path])? != expected {
            return Err(FileError::from_content(&path, "the content does not match its checksum"));
        }
    }
    Ok(())
}

/// Detects missing and truncated files without checksums. The first release wrote none, and neither does a process
/// that is killed right after it has saved.
fn verify_file_structure(directory: &Path) -> Result<(), FileError> {
    let mut paths = list_files_recursively(directory)?;
    paths.extend(REQUIRED_FILE_NAMES.map(|name| directory.join(name)));
    if !directory.join("master_weights.safetensors").exists() {
        let adapter_directory = engine::get_checkpoint_adapter_path(directory);
        paths.extend(["adapter_config.json", "adapter_model.safetensors"].map(|name| adapter_directory.join(name)));
    }
    for path in paths {
        std::fs::File::open(&path).map_err(|error| FileError::from_io(&path, error))?;
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("json") => _ = read_json::<serde::de::IgnoredAny>(&path)?,
            Some("safetensors") => {
                _ = TensorReader::open(&path).map_err(|error| FileError::from_content(&path, error))?
            }
            _ => {}
        }
    }
    Ok(())
}

/// Returns whether `error` shows damage. Other errors, such as a denied permission, must not cost the run any steps.
pub fn indicates_damage(error: &FileError) -> bool {
    match error {
        FileError::Io { source, .. } => matches!(source.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData),
        FileError::UnsupportedVersion { .. } => false,
        _ => true,
    }
}
