//! The run directory: the resolved config, checkpoints and results. A run can resume from it after a kill at any time.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use checkpoint::peft::AdapterLayout;
use common::{FileError, replace_directory, write_atomically};
use engine::{AdapterId, Engine};
use ops::Device;
use report::{EXAMPLE_COUNTS_FILE_NAME, ExampleCounts, METRICS_FILE_NAME, ROLLOUTS_DIRECTORY_NAME};

use crate::checkpoint_store::{CheckpointStore, remove_directory_if_exists};
use crate::config::RunConfig;
use crate::config_record::{CONFIG_FILE_NAME, read_config_record, read_record_checksum, write_config_record};
use crate::error::{Error, Result};
use crate::metrics::read_history;
use crate::run_settings::{RecordedChange, validate_same_attempt};

/// Holds the policy versions that rollout servers load.
pub const VERSIONS_DIRECTORY_NAME: &str = "published";
const BEST_DIRECTORY_NAME: &str = "best";
const REFERENCE_DIRECTORY_NAME: &str = "reference";
const CHECKPOINTS_DIRECTORY_NAME: &str = "checkpoints";
const CHANGES_FILE_NAME: &str = "changes.jsonl";
/// Locked while a run uses the directory. Its presence also marks the directory as a run directory.
const LOCK_FILE_NAME: &str = "halfbyte.lock";

/// The output directory of a run, locked for this process.
pub struct RunDirectory {
    path: PathBuf,
    result_path: PathBuf,
    pub checkpoints: CheckpointStore,
    _locks: [File; 2],
}

impl RunDirectory {
    /// Creates the output directory of `config` if necessary, and locks it.
    pub fn open_and_lock(config: &RunConfig) -> Result<Self> {
        let path = config.output_directory.clone();
        let result_name = config.get_result_name();
        let contains_model = |name: &&str| Path::new(&config.model).starts_with(path.join(name));
        if [result_name, BEST_DIRECTORY_NAME, CHECKPOINTS_DIRECTORY_NAME].iter().any(contains_model) {
            return Err(Error::ModelInOutputDirectory);
        }
        let written_names = [
            CONFIG_FILE_NAME,
            result_name,
            BEST_DIRECTORY_NAME,
            REFERENCE_DIRECTORY_NAME,
            VERSIONS_DIRECTORY_NAME,
            CHECKPOINTS_DIRECTORY_NAME,
            CHANGES_FILE_NAME,
            METRICS_FILE_NAME,
            EXAMPLE_COUNTS_FILE_NAME,
            ROLLOUTS_DIRECTORY_NAME,
        ];
        let checkpoints = CheckpointStore::new(path.join(CHECKPOINTS_DIRECTORY_NAME));
        if let Some(entry_name) = written_names.into_iter().find(|name| path.join(name).exists())
            && !path.join(LOCK_FILE_NAME).exists()
            && read_record_checksum(&path).is_none()
            && !checkpoints.has_run_checkpoint()
        {
            return Err(Error::NotRunDirectory { path, entry_name });
        }
        let directory =
            Self { _locks: create_and_lock(&path)?, result_path: config.get_result_path(), checkpoints, path };
        if directory.result_path.exists() && directory.checkpoints.list_steps()?.is_empty() {
            return Err(Error::ResultWithoutCheckpoint {
                path: directory.path,
                is_full_model: config.lora.is_disabled(),
            });
        }
        Ok(directory)
    }

    /// Records which examples and columns the run leaves out.
    pub fn write_example_counts(&self, counts: &ExampleCounts) -> Result<(), FileError> {
        common::write_versioned_json(&self.path.join(EXAMPLE_COUNTS_FILE_NAME), counts)
    }

    /// Returns the directory of the latest saved adapter or model.
    pub fn result_path(&self) -> &Path {
        &self.result_path
    }

    /// Returns the directory of the policy with the best evaluation.
    pub fn get_best_path(&self) -> PathBuf {
        self.path.join(BEST_DIRECTORY_NAME)
    }

    /// Returns the directory of the copy of the initial adapter, which the KL term uses.
    pub fn get_reference_path(&self) -> PathBuf {
        self.path.join(REFERENCE_DIRECTORY_NAME)
    }

    /// Checks that a run without a checkpoint discards no steps but those that `config` repeats.
    pub fn validate_restart(&self, config: &RunConfig) -> Result<()> {
        if !self.path.join(CONFIG_FILE_NAME).exists() || read_history(&self.path)?.iter().all(|logged| logged.step == 0)
        {
            return Ok(());
        }
        validate_same_attempt(&read_config_record(&self.path)?, config)
            .map_err(|source| Error::DifferentRun { path: self.path.clone(), source })
    }

    /// Stores `config`. A run that is not resumed also removes what an attempt without a checkpoint has left.
    pub fn begin_run(&self, config: &RunConfig, resumed_step: Option<usize>) -> Result<(), FileError> {
        if resumed_step.is_none() {
            remove_directory_if_exists(&self.get_best_path())?;
            remove_directory_if_exists(&self.get_reference_path())?;
        }
        remove_directory_if_exists(&self.path.join(VERSIONS_DIRECTORY_NAME))?;
        self.checkpoints.clean_up_after(resumed_step)?;
        write_config_record(&self.path, config)
    }

    /// Replaces the list of the changes that the run has resumed with. The file exists only if there are any.
    pub fn write_changes(&self, changes: &[RecordedChange]) -> Result<(), FileError> {
        let path = self.path.join(CHANGES_FILE_NAME);
        if changes.is_empty() && !path.exists() {
            return Ok(());
        }
        let lines: String = changes.iter().map(|change| format!("{}\n", serde_json::json!(change))).collect();
        write_atomically(&path, |temporary_path| fs::write(temporary_path, lines))
    }
}

/// Writes `policy` to `directory`, as an adapter or as a full model.
///
/// The policies of one run differ only in their tensor file, so replacing one file at a time is atomic in effect.
pub fn write_policy<D: Device>(engine: &mut Engine<D>, policy: AdapterId, directory: &Path) -> Result<()> {
    replace_directory(directory, |temporary_path| {
        match policy == AdapterId::BASE {
            true => engine.save_model(temporary_path)?,
            false => engine.save_adapter(policy, temporary_path, AdapterLayout::Peft)?,
        }
        Ok(engine.tokenizer_overrides.write_files(temporary_path)?)
    })
}

/// Locks the lock file, and also `directory`, which stays locked if that file is deleted. NFS can lock only the file.
fn create_and_lock(directory: &Path) -> Result<[File; 2]> {
    let [lock_file, directory_handle] = fs::create_dir_all(directory)
        .and_then(|()| Ok([File::create(directory.join(LOCK_FILE_NAME))?, File::open(directory)?]))
        .map_err(|source| Error::RunDirectoryNotWritable { path: directory.to_owned(), source })?;
    let lock_directory = |()| match directory_handle.try_lock() {
        Err(TryLockError::Error(_)) => Ok(()),
        result => result,
    };
    match lock_file.try_lock().and_then(lock_directory) {
        Ok(()) => Ok([lock_file, directory_handle]),
        Err(TryLockError::WouldBlock) => Err(Error::RunDirectoryInUse { path: directory.to_owned() }),
        Err(TryLockError::Error(source)) => Err(Error::RunDirectoryNotLockable { path: directory.to_owned(), source }),
    }
}
