//! `best/`: the policy with the best evaluation, ranked by the present reward.

use std::fs;
use std::path::{Path, PathBuf};

use common::{CancellationToken, FileError, read_versioned_json, write_versioned_json};
use engine::{AdapterId, Engine};
use model::{AdapterMode, AdapterSource};
use ops::Device;
use rollout::TrainingProgress;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::algorithms::TrainingAlgorithm;
use crate::error::{Error, Result};
use crate::metrics::LoggedStep;
use crate::run_directory::write_policy;
use crate::run_settings::RecordedChange;

/// In the directory of the best policy, the [`BestEvaluation`].
const EVALUATION_FILE_NAME: &str = "held_out.json";

/// The evaluation result of the best policy so far.
#[derive(Serialize, Deserialize)]
pub struct BestEvaluation {
    pub step: usize,
    pub metric: String,
    pub value: f64,
    /// The digest of the held-out examples.
    #[serde(rename = "rows")]
    pub eval_digest: String,
    /// In full-weight training, the value of the initial weights, if it is no longer the one logged at step 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    initial_value: Option<f64>,
}

/// The directory of the best policy, and its evaluation.
pub struct BestPolicy {
    pub path: PathBuf,
    pub evaluation: Option<BestEvaluation>,
    eval_digest: String,
    initial_value: Option<f64>,
}

impl BestPolicy {
    /// Reads the evaluation in `path`, unless it used other held-out examples than those of `eval_digest`.
    pub fn open(path: PathBuf, eval_digest: &str) -> Result<Self, FileError> {
        let evaluation_path = path.join(EVALUATION_FILE_NAME);
        let stored: Option<BestEvaluation> =
            evaluation_path.exists().then(|| read_versioned_json(&evaluation_path)).transpose()?;
        let evaluation = stored.filter(|stored| stored.eval_digest == eval_digest);
        let initial_value = evaluation.as_ref().and_then(|evaluation| evaluation.initial_value);
        Ok(Self { path, evaluation, eval_digest: eval_digest.to_owned(), initial_value })
    }

    /// Saves `policy` if `value`, its evaluation after `step`, is the best so far.
    pub fn save_if_better<D: Device, A: TrainingAlgorithm>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        step: usize,
        value: f64,
    ) -> Result<()> {
        let metric = A::SELECTION_METRIC;
        let is_better_than =
            |best: &BestEvaluation| if metric.is_maximized { value > best.value } else { value < best.value };
        if !self.evaluation.as_ref().is_none_or(is_better_than) {
            return Ok(());
        }
        // After a kill between the two writes, the step has no checkpoint yet, so it is run again. The old record
        // is removed first, so that it never describes the new weights. If that fails, so does writing.
        _ = fs::remove_file(self.path.join(EVALUATION_FILE_NAME));
        write_policy(engine, policy, &self.path)?;
        let Self { eval_digest, initial_value, .. } = self;
        let evaluation = BestEvaluation {
            step,
            metric: metric.name.into(),
            value,
            eval_digest: eval_digest.clone(),
            initial_value: *initial_value,
        };
        Ok(write_versioned_json(&self.path.join(EVALUATION_FILE_NAME), self.evaluation.insert(evaluation))?)
    }

    /// Detects whether the reward has changed, by repeating an evaluation: no digest covers a reward's imports, data
    /// or server. `engine` must not have loaded the checkpoint yet.
    ///
    /// An adapter is evaluated again, and keeps competing. A second full model does not fit in memory, so there the
    /// initial weights are evaluated, and after a change the ranking restarts.
    pub fn apply_present_reward<D: Device, A: TrainingAlgorithm>(
        &mut self,
        engine: &mut Engine<D>,
        algorithm: &mut A,
        history: &[LoggedStep],
        resumed_step: usize,
        total_step_count: usize,
    ) -> Result<Option<RecordedChange>> {
        let metric = A::SELECTION_METRIC.name;
        let get_logged = |step, name| history.iter().find(|logged| logged.step == step)?.metrics.get(name);
        let mut reevaluate_policy = |engine: &mut Engine<D>, policy, step| {
            info!("evaluating step {step} again, in case the reward has changed");
            let progress = TrainingProgress {
                completed_step_count: step,
                total_step_count,
                epoch: get_logged(step, "train/epoch").unwrap_or_default(),
                cancellation_token: &CancellationToken::new(),
            };
            let result = algorithm.evaluate_on_trainer(engine, policy, progress);
            let metrics = result.map_err(|error| Error::InEvaluation(Box::new(error)))?.metrics;
            Ok::<_, Error>(metrics.get(metric).expect("an evaluation reports its selection metric"))
        };

        let (previous, value) = if engine.model().is_trainable() {
            let value = reevaluate_policy(engine, AdapterId::BASE, 0)?;
            let logged_value = get_logged(0, metric);
            let previous = std::mem::replace(&mut self.initial_value, (logged_value != Some(value)).then_some(value));
            let Some(previous) = previous.or(logged_value).filter(|&previous| previous != value) else {
                return Ok(None);
            };
            let Some(best) = self.evaluation.take() else { return Ok(None) };
            let destination = move_aside(&self.path, best.step)?;
            warn!(
                "the reward has changed, so the model that the previous one ranked best is now {}",
                destination.display()
            );
            (previous, value)
        } else {
            let Some(best) = self.evaluation.as_mut() else { return Ok(None) };
            let adapter = engine.add_adapter(&AdapterSource::Directory(self.path.clone()), AdapterMode::Inference)?;
            let value = reevaluate_policy(engine, adapter, best.step)?;
            engine.remove_adapter(adapter)?;
            let previous = std::mem::replace(&mut best.value, value);
            if previous == value {
                return Ok(None);
            }
            write_versioned_json(&self.path.join(EVALUATION_FILE_NAME), best)?;
            warn!(
                "the reward has changed: the {metric} of {} was {previous:.4}, and is {value:.4}",
                self.path.display()
            );
            (previous, value)
        };
        Ok(Some(RecordedChange {
            step: resumed_step,
            key: metric.into(),
            previous: previous.into(),
            value: value.into(),
        }))
    }
}

/// Renames `path` to `best-step-N`, with a further suffix if that exists, and returns the new path.
fn move_aside(path: &Path, step: usize) -> Result<PathBuf, FileError> {
    let suffixes = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
    let mut candidates = suffixes.map(|suffix| path.with_file_name(format!("best-step-{step:06}{suffix}")));
    let destination = candidates.find(|candidate| !candidate.exists()).expect("the sequence is infinite");
    fs::rename(path, &destination).map_err(|error| FileError::from_io(path, error))?;
    Ok(destination)
}
