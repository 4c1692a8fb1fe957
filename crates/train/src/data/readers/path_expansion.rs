//! Expands a directory or a glob pattern to its data files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use common::{FileError, read_json};
use glob::{MatchOptions, Pattern, glob_with};
use indexmap::IndexSet;
use serde::Deserialize;

use super::file_format::FileFormat;
use crate::data::error::{DataError, Result};

/// The JSON files in which the datasets library describes a dataset.
const METADATA_FILE_NAMES: [&str; 2] = ["dataset_info.json", "dataset_infos.json"];

/// The `state.json` that `Dataset.save_to_disk` writes.
#[derive(Deserialize)]
struct SavedDataset {
    #[serde(rename = "_data_files")]
    shards: Vec<SavedShard>,
}

#[derive(Deserialize)]
struct SavedShard {
    filename: PathBuf,
}

/// Returns the files of `path`, which is a file, a directory or a glob pattern, in a reproducible order.
pub fn expand_data_path(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        expand_directory(path)
    } else if path.exists() || !path.to_string_lossy().contains(['*', '?', '[']) {
        Ok(vec![path.to_owned()])
    } else {
        expand_pattern(path)
    }
}

fn expand_pattern(path: &Path) -> Result<Vec<PathBuf>> {
    // The existing part, such as the directory of the run file, may contain metacharacters.
    let directory = path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new(""));
    let suffix = path.strip_prefix(directory).expect("an ancestor is a prefix");
    let pattern = Path::new(&Pattern::escape(&directory.to_string_lossy())).join(suffix);
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut files = IndexSet::new();
    for entry in glob_with(&pattern.to_string_lossy(), options).map_err(|error| FileError::from_content(path, error))? {
        let entry = entry.map_err(|error| FileError::from_content(path, error))?;
        files.extend(if entry.is_dir() { expand_directory(&entry)? } else { vec![entry] });
    }
    if files.is_empty() {
        return Err(DataError::NoMatchingFiles { pattern: path.to_owned() });
    }
    Ok(files.into_iter().collect())
}

fn expand_directory(directory: &Path) -> Result<Vec<PathBuf>> {
    let files = list_data_files(directory)?;
    let Some(first_file) = files.first() else { return Err(DataError::NoDataFiles { path: directory.to_owned() }) };
    let get_relative_path = |file: &PathBuf| file.strip_prefix(directory).unwrap_or(file).to_owned();
    let splits = BTreeSet::from_iter(files.iter().filter_map(|file| get_split_name(&get_relative_path(file))));
    if splits.len() > 1 {
        return Err(DataError::MultipleSplits { path: directory.to_owned(), splits: splits.into_iter().collect() });
    }
    // Repositories often publish the same examples in two formats.
    let format = FileFormat::from_extension(first_file);
    if let Some(other_file) = files.iter().find(|file| FileFormat::from_extension(file) != format) {
        let files = Box::new([first_file, other_file].map(get_relative_path));
        return Err(DataError::MultipleFormats { path: directory.to_owned(), files });
    }
    Ok(files)
}

/// Lists the data files in `directory` and its subdirectories. Names that start with `.` or `_` are not data.
fn list_data_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let state_path = directory.join("state.json");
    if state_path.exists() && directory.join("dataset_info.json").exists() {
        let SavedDataset { shards } = read_json(&state_path)?;
        return Ok(shards.iter().map(|shard| directory.join(&shard.filename)).collect());
    }
    let mut paths: Vec<PathBuf> = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>())
        .map_err(|error| FileError::from_io(directory, error))?;
    paths.sort();
    let is_dataset_dict = directory.join("dataset_dict.json").exists();
    let mut files = Vec::new();
    let mut subdirectory_names = Vec::new();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if name.starts_with(['.', '_']) || METADATA_FILE_NAMES.contains(&name.as_str()) {
            continue;
        }
        if path.is_dir() {
            files.extend(list_data_files(&path)?);
            subdirectory_names.push(name);
        } else if !is_dataset_dict && FileFormat::from_extension(&path).is_some() {
            files.push(path);
        }
    }
    if is_dataset_dict && subdirectory_names.len() > 1 {
        return Err(DataError::MultipleSplits { path: directory.to_owned(), splits: subdirectory_names });
    }
    Ok(files)
}

/// Returns the first word of `relative_path` that names a split.
fn get_split_name(relative_path: &Path) -> Option<String> {
    let text = relative_path.to_string_lossy().to_lowercase();
    let is_split_name = |word: &&str| {
        matches!(*word, "train" | "training" | "test" | "testing" | "validation" | "valid" | "val" | "dev" | "eval")
    };
    text.split(|character: char| !character.is_alphabetic()).find(is_split_name).map(str::to_owned)
}
