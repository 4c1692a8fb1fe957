//! Counting and reporting the samples that `on_error = "skip"` excludes.

use std::sync::atomic::{AtomicUsize, Ordering};

use rollout::TrajectoryGroup;
use tracing::warn;

use crate::error::{Error, Result};

/// If all samples fail in this many consecutive steps, the cause is the reward or the environment, and not the samples.
const MAX_CONSECUTIVE_EMPTY_STEPS: usize = 3;

/// The skipped samples of one rollout.
pub(super) struct SkippedSamples {
    count: usize,
    first_reason: Option<String>,
    includes_all_samples: bool,
}

impl SkippedSamples {
    /// Logs the skipped samples of `groups`, and removes the groups that have no other sample.
    pub fn remove_from_groups(groups: &mut Vec<TrajectoryGroup>) -> Self {
        let mut reasons = groups.iter().flat_map(|group| &group.skip_reasons);
        let count = reasons.clone().count();
        let first_reason = reasons.next().cloned();
        if let Some(reason) = &first_reason {
            warn!("skipped samples: {count}; the first is {reason}");
        }
        groups.retain(|group| !group.trajectories.is_empty());
        Self { count, first_reason, includes_all_samples: groups.is_empty() }
    }

    /// Returns the metric `SECTION/skipped_samples`, if any sample was skipped.
    pub fn get_metric(&self, section: &str) -> Option<(String, f64)> {
        (self.count > 0).then(|| (format!("{section}/skipped_samples"), self.count as f64))
    }

    /// Checks that an evaluation has a sample with a reward.
    pub fn validate_evaluation(&self) -> Result<()> {
        if self.includes_all_samples { Err(self.create_error("the evaluation".to_owned())) } else { Ok(()) }
    }

    /// Updates `empty_step_count`, the number of consecutive steps without any reward, and checks its limit.
    pub fn validate_step(&self, empty_step_count: &AtomicUsize) -> Result<()> {
        if !self.includes_all_samples {
            empty_step_count.store(0, Ordering::Relaxed);
        } else if empty_step_count.fetch_add(1, Ordering::Relaxed) + 1 >= MAX_CONSECUTIVE_EMPTY_STEPS {
            return Err(self.create_error(format!("{MAX_CONSECUTIVE_EMPTY_STEPS} consecutive steps")));
        }
        Ok(())
    }

    fn create_error(&self, scope: String) -> Error {
        rollout::Error::AllSamplesSkipped { scope, first_reason: self.first_reason.clone().unwrap_or_default() }.into()
    }
}
