//! The `on_error` key of a reward term or an environment.

use common::format_error_chain;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What a run does if a reward or an environment fails on a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorPolicy {
    /// The run stops.
    #[default]
    Stop,
    /// The sample is excluded from its group.
    Skip,
}

impl ErrorPolicy {
    /// Returns the message of a sample's `error` if the sample is skipped, and otherwise an error that names `on_error`.
    pub fn handle_failure(self, error: &(dyn std::error::Error + 'static)) -> Result<String> {
        let message = format_error_chain(error);
        match self {
            Self::Stop => Err(Error::SampleFailed { message }),
            Self::Skip => Ok(message),
        }
    }
}
