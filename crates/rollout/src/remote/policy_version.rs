//! The policy at one step, as files that servers load.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use checkpoint::peft::{AdapterLayout, LinearSpec, export_adapter};
use common::{ContentHasher, FileError};
use engine::{AdapterId, Engine};
use ops::Device;
use protocol::checksum::{compute_checksum, list_weight_files};
use protocol::weight_update::{format_policy_version_name, format_version_name_prefix};

use crate::error::Result;

/// The subdirectory of a version that holds its adapter in the layout that SGLang reads.
const PER_EXPERT_DIRECTORY_NAME: &str = "per-expert";

/// An adapter or a full model after some step. Dropping it removes its directory.
pub struct PolicyVersion {
    /// The number of steps that the policy has been trained for.
    pub step: usize,
    /// The SHA-256 checksum of its files.
    pub checksum: String,
    /// It contains a hash of the run, the step and the checksum, so that no other policy has the same name.
    pub(super) name: String,
    pub(super) directory: PathBuf,
    pub(super) byte_count: u64,
    /// Whether it is an adapter, and not all weights of the model.
    pub(super) is_adapter: bool,
    /// Serializes the per-expert export, which several servers can request at once.
    export_lock: Mutex<()>,
}

/// Returns the prefix of the names of all versions that are written to `versions_directory`.
pub(super) fn get_version_name_prefix(versions_directory: &Path) -> String {
    let mut hasher = ContentHasher::default();
    hasher.add_json(&versions_directory.to_string_lossy());
    format_version_name_prefix(&hasher.finish_hex())
}

impl PolicyVersion {
    /// Writes the current weights of `policy` to a subdirectory of `versions_directory`.
    pub(super) fn write_from_engine<D: Device>(
        engine: &mut Engine<D>,
        policy: AdapterId,
        versions_directory: &Path,
        step: usize,
    ) -> Result<Self> {
        // The version is created first, so that its drop removes the files after an error.
        let mut version = Self {
            step,
            checksum: String::new(),
            name: String::new(),
            directory: versions_directory.join(format!("step-{step:06}")),
            byte_count: 0,
            is_adapter: policy != AdapterId::BASE,
            export_lock: Mutex::default(),
        };
        match version.is_adapter {
            true => engine.save_adapter(policy, &version.directory, AdapterLayout::Compact)?,
            false => engine.save_model(&version.directory)?,
        }
        for file_name in list_weight_files(&version.directory)? {
            let path = version.directory.join(file_name);
            version.byte_count += fs::metadata(&path).map_err(|error| FileError::from_io(&path, error))?.len();
        }
        version.checksum = compute_checksum(&version.directory)?;
        version.name =
            format_policy_version_name(&get_version_name_prefix(versions_directory), step, &version.checksum);
        Ok(version)
    }

    /// Returns the directory of the adapter in the per-expert layout. The first call writes it.
    pub(super) fn export_per_expert(&self, linears: &[LinearSpec]) -> checkpoint::Result<PathBuf> {
        let _guard = self.export_lock.lock().expect("no export has panicked");
        let directory = self.directory.join(PER_EXPERT_DIRECTORY_NAME);
        if !directory.exists() {
            export_adapter(&self.directory, &directory, None, linears, AdapterLayout::PerExpert)?;
        }
        Ok(directory)
    }
}

impl Drop for PolicyVersion {
    fn drop(&mut self) {
        // The parent is removed only if it is empty. The next start of the run removes whatever remains.
        _ = fs::remove_dir_all(&self.directory)
            .and_then(|()| fs::remove_dir(self.directory.parent().unwrap_or(&self.directory)));
    }
}
