//! The file names of the samples and replays in a run directory.

use std::path::{Path, PathBuf};

/// The subdirectory of a run directory that contains samples and replays.
pub const ROLLOUTS_DIRECTORY_NAME: &str = "rollouts";
const EVAL_PREFIX: &str = "eval-";

/// The components of a file name such as `eval-000010.jsonl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RolloutFileName<'a> {
    /// The step that generated the rollout.
    pub step: u64,
    /// Whether the rollout is of the evaluation set.
    pub is_eval: bool,
    /// Everything after the first dot: `jsonl` for samples, `gif` for a replay.
    pub extension: &'a str,
}

impl<'a> RolloutFileName<'a> {
    /// Parses `file_name`, or returns `None` if it is not the name of a rollout file.
    pub fn from_file_name(file_name: &'a str) -> Option<Self> {
        let (step, extension) = file_name.trim_start_matches(EVAL_PREFIX).split_once('.')?;
        Some(Self { step: step.parse().ok()?, is_eval: file_name.starts_with(EVAL_PREFIX), extension })
    }

    /// Returns the path of the file in `run_directory`.
    pub fn to_path(self, run_directory: &Path) -> PathBuf {
        let prefix = if self.is_eval { EVAL_PREFIX } else { "" };
        run_directory.join(ROLLOUTS_DIRECTORY_NAME).join(format!("{prefix}{:06}.{}", self.step, self.extension))
    }
}
