//! The record of the examples and columns that a run left out of its data files.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use common::{FileError, escape_control_characters, read_versioned_json};
use serde::{Deserialize, Serialize};

/// The file in a run directory that holds the [`ExampleCounts`].
pub const EXAMPLE_COUNTS_FILE_NAME: &str = "example_counts.json";

/// The counts of both splits of a dataset.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ExampleCounts {
    /// The counts of `data.train`.
    pub train: SplitCounts,
    /// The counts of `data.eval`.
    pub eval: SplitCounts,
}

/// The counts of the training examples or of the evaluation examples.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SplitCounts {
    /// The number of examples in the files, including the skipped ones.
    #[serde(rename = "total")]
    pub total_count: usize,
    skipped: Vec<SkippedExamples>,
    /// The columns that neither the model nor a reward receives.
    pub unused_columns: BTreeSet<String>,
}

/// The examples that were skipped for one reason.
#[derive(Clone, Serialize, Deserialize)]
struct SkippedExamples {
    /// A phrase that follows "skipped for".
    reason: String,
    count: usize,
    #[serde(rename = "first")]
    first_location: String,
}

impl ExampleCounts {
    /// Reads the counts of the run in `directory`. They are empty if the run has not recorded any.
    pub(crate) fn from_run_directory(directory: &Path) -> Result<Self, FileError> {
        let path = directory.join(EXAMPLE_COUNTS_FILE_NAME);
        if path.exists() { read_versioned_json(&path) } else { Ok(Self::default()) }
    }

    /// Returns one line for each split and reason for which examples were skipped.
    pub fn describe_skipped_examples(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (key, split) in [("data.train", &self.train), ("data.eval", &self.eval)] {
            for SkippedExamples { reason, count, first_location } in &split.skipped {
                let total_count = split.total_count;
                lines.push(escape_control_characters(&format!(
                    "{key}: {count} of {total_count} rows are skipped for {reason}; the first is {first_location}"
                )));
            }
        }
        lines
    }
}

impl SplitCounts {
    /// Counts the example at `location` as skipped for `reason`.
    pub fn record_skipped_example(&mut self, reason: impl Display, location: impl Display) {
        let reason = reason.to_string();
        match self.skipped.iter_mut().find(|skipped| skipped.reason == reason) {
            Some(skipped) => skipped.count += 1,
            None => self.skipped.push(SkippedExamples { reason, count: 1, first_location: location.to_string() }),
        }
    }
}
