//! The checkpoints of a run: saving them atomically, finding the last intact one, and removing old ones.

use std::path::{Path, PathBuf};
use std::{fs, io};

use common::{FileError, format_error_chain, read_versioned_json, rename_durably, write_versioned_json};
use engine::{AdapterId, Engine};
use ops::Device;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::checkpoint_checksums::{indicates_damage, verify_checkpoint, write_checksums};
use crate::config::RunConfig;
use crate::config_record::{CONFIG_FILE_NAME, read_config_record, write_config_record};
use crate::error::{Error, Result};
use crate::file_digest::list_entries;
use crate::run_identity::InputDigests;
use crate::run_settings::RecordedChange;

/// A checkpoint that is being written or removed.
const TEMPORARY_CHECKPOINT_NAME: &str = "draft";
/// In each checkpoint, the [`RunProgress`].
const PROGRESS_FILE_NAME: &str = "run.json";

/// What a checkpoint holds besides the engine's state and the config.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunProgress {
    pub step: usize,
    #[serde(rename = "rows_drawn")]
    pub sampled_example_count: usize,
    #[serde(rename = "inputs")]
    pub input_digests: InputDigests,
    #[serde(default)]
    pub changes: Vec<RecordedChange>,
}

/// The state of a run at its last intact checkpoint.
pub struct StoredRun {
    pub config: RunConfig,
    pub progress: RunProgress,
}

/// The `checkpoints` subdirectory of a run directory.
pub struct CheckpointStore {
    path: PathBuf,
}

impl CheckpointStore {
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub fn get_path(&self, step: usize) -> PathBuf {
        self.path.join(format!("step-{step:06}"))
    }

    /// Returns the steps that have a checkpoint, in ascending order.
    pub fn list_steps(&self) -> Result<Vec<usize>, FileError> {
        let paths = if self.path.exists() { list_entries(&self.path)? } else { Vec::new() };
        let parse_step = |path: &PathBuf| path.file_name()?.to_str()?.strip_prefix("step-")?.parse().ok();
        let mut steps: Vec<usize> = paths.iter().filter_map(parse_step).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    fn read_progress(&self, step: usize) -> Result<RunProgress, FileError> {
        read_versioned_json(&self.get_path(step).join(PROGRESS_FILE_NAME))
    }

    /// Returns whether there is a checkpoint that halfbyte wrote, and not only one of another tool.
    pub fn has_run_checkpoint(&self) -> bool {
        self.list_steps().is_ok_and(|steps| steps.into_iter().any(|step| self.read_progress(step).is_ok()))
    }

    /// Reads the last intact checkpoint, and warns of each later one. Returns `None` if there are no checkpoints.
    pub fn find_last_intact(&self) -> Result<Option<StoredRun>> {
        let mut damaged = Vec::new();
        for step in self.list_steps()?.into_iter().rev() {
            let path = self.get_path(step);
            match self.read_progress(step).and_then(|progress| verify_checkpoint(&path).map(|()| progress)) {
                Ok(progress) => {
                    for (damaged_step, error) in damaged {
                        let cause = format_error_chain(&error);
                        warn!(
                            "the checkpoint of step {damaged_step} is damaged ({cause}); falling back to step {step}"
                        );
                    }
                    // The first release stored the config only in the run directory.
                    let config_directory = match path.join(CONFIG_FILE_NAME).exists() {
                        true => &path,
                        false => self.path.parent().expect("the checkpoints are in a run directory"),
                    };
                    return Ok(Some(StoredRun { config: read_config_record(config_directory)?, progress }));
                }
                Err(error) if indicates_damage(&error) => damaged.push((step, error)),
                Err(error) => return Err(error.into()),
            }
        }
        match damaged.into_iter().next() {
            Some((_, source)) => Err(Error::NoIntactCheckpoint { path: self.path.clone(), source }),
            None => Ok(None),
        }
    }

    /// Removes an unfinished checkpoint, and renames the damaged ones after `resumed_step` to `damaged-step-N`.
    pub fn clean_up_after(&self, resumed_step: Option<usize>) -> Result<(), FileError> {
        remove_directory_if_exists(&self.path.join(TEMPORARY_CHECKPOINT_NAME))?;
        for step in self.list_steps()?.into_iter().filter(|&step| Some(step) > resumed_step) {
            let destination = self.path.join(format!("damaged-step-{step:06}"));
            remove_directory_if_exists(&destination)?;
            fs::rename(self.get_path(step), &destination).map_err(|error| FileError::from_io(&destination, error))?;
        }
        Ok(())
    }

    /// Writes a checkpoint atomically. The checksums follow, so that they do not delay a save that SIGKILL may cut off.
    pub fn save_checkpoint<D: Device>(
        &self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        config: &RunConfig,
        progress: &RunProgress,
    ) -> Result<()> {
        let temporary_path = self.path.join(TEMPORARY_CHECKPOINT_NAME);
        let mut write_checkpoint = || -> Result<()> {
            engine.save_checkpoint(policy, &temporary_path)?;
            write_config_record(&temporary_path, config)?;
            write_versioned_json(&temporary_path.join(PROGRESS_FILE_NAME), progress)?;
            let path = self.get_path(progress.step);
            rename_durably(&temporary_path, &path).map_err(|error| FileError::from_io(&path, error))?;
            Ok(write_checksums(&path, config)?)
        };
        write_checkpoint().map_err(|error| {
            // On a full disk, this frees the space again. The first error is the one to report.
            _ = remove_directory_if_exists(&temporary_path);
            Error::InCheckpoint { step: progress.step, source: Box::new(error) }
        })
    }

    pub fn remove_checkpoint(&self, step: usize) -> Result<(), FileError> {
        // The rename keeps a partly removed checkpoint from being listed.
        let temporary_path = self.path.join(TEMPORARY_CHECKPOINT_NAME);
        let path = self.get_path(step);
        fs::rename(&path, &temporary_path).map_err(|error| FileError::from_io(&path, error))?;
        remove_directory_if_exists(&temporary_path)
    }
}

pub fn remove_directory_if_exists(directory: &Path) -> Result<(), FileError> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(FileError::from_io(directory, error)),
        _ => Ok(()),
    }
}
