//! The directory that a conversion writes, and its manifest of finished shards.
//!
//! Until all other files are on disk, the manifest is named [`ModelRepository::UNFINISHED_MARKER`].

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::iter::Sum;
use std::path::{Path, PathBuf};

use checkpoint::{MODEL_CONFIG_FILE, ModelRepository};
use common::{FORMAT_VERSION, FileError, read_json, rename_durably, write_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{OutputDirectoryError, Result};

pub(crate) const QUANTIZE_MANIFEST_FILE: &str = "halfbyte_quantize.json";
const UNFINISHED_MARKER: &str = ModelRepository::UNFINISHED_MARKER;
/// The suffix of the temporary files of [`common::write_atomically`].
const TEMPORARY_SUFFIX: &str = ".draft";

/// Statistics of a layer's weights that can be summed over shards.
pub(crate) trait LayerStats: Copy + Send + Sum + Serialize + DeserializeOwned {}

impl<S: Copy + Send + Sum + Serialize + DeserializeOwned> LayerStats for S {}

#[derive(Serialize, Deserialize)]
struct Manifest<S> {
    format_version: u32,
    settings: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<Value>,
    #[serde(rename = "source_stamp")]
    source_fingerprint: String,
    shards: BTreeMap<String, FinishedShard<S>>,
}

#[derive(Serialize, Deserialize)]
struct FinishedShard<S> {
    #[serde(rename = "bytes")]
    file_size: u64,
    #[serde(rename = "layers")]
    layer_stats: BTreeMap<String, S>,
}

pub(crate) struct OutputDirectory<S> {
    path: PathBuf,
    manifest_file: &'static str,
    manifest: Manifest<S>,
    was_created: bool,
    _lock: File,
}

impl<S: LayerStats> OutputDirectory<S> {
    /// Opens and locks a new or empty directory, or one that the same conversion has written to.
    pub fn open(path: &Path, manifest_file: &'static str, settings: Value, source_fingerprint: String) -> Result<Self> {
        let wrap_io_error = |error: io::Error| FileError::from_io(path, error);
        let was_created = !path.exists();
        let lock = fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(wrap_io_error)?;
        // Some network file systems do not support locks, so other errors are ignored.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(OutputDirectoryError::Locked.with_path(path));
        }
        let file_names = list_file_names(path).map_err(wrap_io_error)?;
        let contains_only = |is_allowed: fn(&str) -> bool| {
            file_names.iter().all(|name| name == "lost+found" || is_allowed(&name.to_string_lossy()))
        };
        let mut manifest = Manifest {
            format_version: FORMAT_VERSION,
            settings,
            summary: None,
            source_fingerprint,
            shards: BTreeMap::new(),
        };
        match [UNFINISHED_MARKER, manifest_file].map(|name| path.join(name)).iter().find(|file| file.exists()) {
            // A run that ended before its first shard does not constrain the settings of the next run.
            Some(_) if contains_only(|name| name == UNFINISHED_MARKER || name.ends_with(TEMPORARY_SUFFIX)) => {}
            Some(manifest_path) => {
                let previous = read_json(manifest_path)?;
                manifest.validate_resumable(&previous, manifest_path).map_err(|error| error.with_path(path))?;
                manifest = read_json(manifest_path)?;
            }
            None if contains_only(|name| name.strip_suffix(TEMPORARY_SUFFIX) == Some(UNFINISHED_MARKER)) => {}
            None => return Err(OutputDirectoryError::NotEmpty.with_path(path)),
        }
        let directory = Self { path: path.to_owned(), manifest_file, manifest, was_created, _lock: lock };
        if !directory.is_finished() {
            directory.mark_unfinished()?;
        }
        Ok(directory)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_finished(&self) -> bool {
        [self.manifest_file, MODEL_CONFIG_FILE].iter().all(|name| self.path.join(name).exists())
            && !self.path.join(UNFINISHED_MARKER).exists()
    }

    /// Returns whether the manifest lists the shard `file_name`, and its file has the recorded size.
    pub fn has_shard(&self, file_name: &str) -> bool {
        let shard = self.manifest.shards.get(file_name);
        shard.is_some_and(|shard| self.get_file_size(file_name).ok() == Some(shard.file_size))
    }

    /// Writes the marker that halfbyte checks, and removes `config.json` so that other tools reject the directory too.
    pub fn mark_unfinished(&self) -> Result<()> {
        write_json(&self.path.join(UNFINISHED_MARKER), &self.manifest)?;
        if self.path.join(MODEL_CONFIG_FILE).exists() { self.remove_file(MODEL_CONFIG_FILE) } else { Ok(()) }
    }

    pub fn record_shard(&mut self, file_name: &str, layer_stats: BTreeMap<String, S>) -> Result<()> {
        let shard = FinishedShard { file_size: self.get_file_size(file_name)?, layer_stats };
        self.manifest.shards.insert(file_name.to_owned(), shard);
        self.mark_unfinished()
    }

    /// Removes the shards and the marker of a conversion that is abandoned.
    pub fn remove_shards(&self) -> Result<()> {
        for file_name in self.manifest.shards.keys().map(String::as_str).chain([UNFINISHED_MARKER]) {
            self.remove_file(file_name)?;
        }
        if self.was_created {
            // This fails, as intended, if other files have been added to the directory.
            let _ = fs::remove_dir(&self.path);
        }
        Ok(())
    }

    /// Adds `summary` to the manifest, and renames the manifest to its final name.
    pub fn mark_finished(&mut self, summary: Option<Value>) -> Result<()> {
        self.manifest.summary = summary;
        let marker_path = self.path.join(UNFINISHED_MARKER);
        write_json(&marker_path, &self.manifest)?;
        let manifest_path = self.path.join(self.manifest_file);
        Ok(rename_durably(&marker_path, &manifest_path).map_err(|error| FileError::from_io(&manifest_path, error))?)
    }

    /// Sums the statistics of `layer_name` over all finished shards.
    pub fn get_layer_stats(&self, layer_name: &str) -> S {
        self.manifest.shards.values().filter_map(|shard| shard.layer_stats.get(layer_name)).copied().sum()
    }

    fn get_file_size(&self, file_name: &str) -> Result<u64> {
        let path = self.path.join(file_name);
        Ok(path.metadata().map_err(|error| FileError::from_io(&path, error))?.len())
    }

    fn remove_file(&self, file_name: &str) -> Result<()> {
        let path = self.path.join(file_name);
        Ok(fs::remove_file(&path).map_err(|error| FileError::from_io(&path, error))?)
    }
}

impl<S> Manifest<S> {
    /// Checks that `previous` describes the same conversion. Its statistics are untyped, since it may be another kind.
    fn validate_resumable(&self, previous: &Manifest<Value>, manifest_path: &Path) -> Result<(), OutputDirectoryError> {
        if previous.format_version > FORMAT_VERSION {
            return Err(OutputDirectoryError::UnsupportedVersion);
        }
        if previous.settings != self.settings {
            return Err(OutputDirectoryError::SettingsMismatch { manifest_path: manifest_path.to_owned() });
        }
        if previous.source_fingerprint != self.source_fingerprint {
            return Err(OutputDirectoryError::SourceMismatch);
        }
        Ok(())
    }
}

fn list_file_names(directory: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect()
}
