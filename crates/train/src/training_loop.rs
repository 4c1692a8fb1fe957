//! The loop that SFT and RL share: step, evaluate, log, save.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use common::{CancellationToken, ErrorKind, HasErrorKind, ensure_not_cancelled, format_error_chain};
use distributed::RankContext;
use envs::Reward;
use ops::Device;
use rollout::TrainingProgress;
use tracing::{info, warn};

use crate::algorithms::{RlAlgorithm, SftAlgorithm, TrainingAlgorithm};
use crate::best_policy::BestEvaluation;
use crate::checkpoint_retention::find_last_good_step;
use crate::config::RunConfig;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::run_directory::write_policy;
use crate::run_state::RunState;

/// What a caller gives a run besides its config. Build it with `..TrainingControls::default()`.
#[derive(Default)]
pub struct TrainingControls {
    /// The reward to use in place of `rl.reward`. The run still stores `rl.reward`, and compares it when resuming.
    pub reward: Option<Box<dyn Reward>>,
    /// When it is cancelled, the run saves its last complete step and ends with [`Error::Stopped`].
    pub cancellation_token: CancellationToken,
    /// The run sets it before its first step. Until then the run has nothing to save, and may react slowly to
    /// cancellation.
    pub has_started_training: Arc<AtomicBool>,
}

/// Runs or resumes the run that `config` describes. Returns the directory of the adapter or the trained model.
pub fn run_training<D: Device>(
    context: RankContext<D>,
    config: RunConfig,
    controls: TrainingControls,
) -> Result<PathBuf> {
    let result = match config.sft {
        Some(_) => run_algorithm::<D, SftAlgorithm>(context, config, controls),
        None => run_algorithm::<D, RlAlgorithm>(context, config, controls),
    };
    result.map_err(|error| if error.kind() == ErrorKind::Cancelled { Error::Stopped } else { error })
}

fn run_algorithm<D: Device, A: TrainingAlgorithm>(
    context: RankContext<D>,
    config: RunConfig,
    controls: TrainingControls,
) -> Result<PathBuf> {
    let TrainingControls { reward, cancellation_token, has_started_training } = controls;
    let run = RunState::<D, A>::start_or_resume(context, config, reward)?;
    TrainingLoop { run, cancellation_token }.run_remaining_steps(&has_started_training)
}

struct TrainingLoop<D: Device, A> {
    run: RunState<D, A>,
    cancellation_token: CancellationToken,
}

impl<D: Device, A: TrainingAlgorithm> TrainingLoop<D, A> {
    fn run_remaining_steps(mut self, has_started_training: &AtomicBool) -> Result<PathBuf> {
        ensure_not_cancelled(&self.cancellation_token)?;
        self.run.training.engine.cancellation_token = self.cancellation_token.clone();
        let initial_step = self.run.progress.step;
        let last_metrics = self.run.logger.get_last_metrics();
        let is_evaluated = last_metrics.is_some_and(|metrics| metrics.get(A::SELECTION_METRIC.name).is_some());
        if self.run.has_reward_changed || self.is_eval_step(initial_step) && !is_evaluated {
            let metrics = self.evaluate_policy(initial_step)?;
            self.run.logger.log_evaluation(initial_step, metrics)?;
        }

        has_started_training.store(true, Ordering::Relaxed);
        for step in initial_step + 1..=self.run.step_count {
            let optimizer_step_count = self.get_optimizer_step_count();
            if let Err(error) = self.run_step(step) {
                // Whatever failed, the earlier steps can be saved if this one has not changed the policy.
                if self.get_optimizer_step_count() == optimizer_step_count
                    && self.run.progress.step < step
                    && let Err(save_error) = self.save_checkpoint()
                {
                    // A caller takes a cancellation to mean that the run was saved.
                    if error.kind() == ErrorKind::Cancelled {
                        return Err(save_error);
                    }
                    warn!("{}", format_error_chain(&save_error));
                }
                return Err(Error::InStep { step, source: Box::new(error) });
            }
        }
        if let Some(BestEvaluation { step, metric, value, .. }) = &self.run.best_policy.evaluation {
            let result_name = self.run.config.get_result_name();
            let path = &self.run.best_policy.path;
            info!("the best {metric} was {value:.4}, at step {step}; that {result_name} is {}", path.display());
        }
        Ok(self.run.directory.result_path().to_owned())
    }

    fn get_optimizer_step_count(&self) -> Option<u64> {
        self.run.training.engine.get_optimizer_step_count(self.run.training.policy).ok()
    }

    fn run_step(&mut self, step: usize) -> Result<()> {
        ensure_not_cancelled(&self.cancellation_token)?;
        let run = &mut self.run;
        let adamw_config = run.config.optimizer.get_adamw_config(step, run.step_count);
        let progress = get_training_progress(run, step - 1, &self.cancellation_token);
        let output = run.algorithm.train_step(&mut run.training, &adamw_config, progress)?;
        run.logger.write_rollouts(step, false, &output)?;
        let mut metrics = output.metrics;
        metrics.insert("train/epoch", run.training.index_sampler.get_epoch());

        // A step whose evaluation fails is still logged and saved. Resuming then repeats the evaluation.
        let eval_result = match self.is_eval_step(step) {
            true => self.evaluate_policy(step).map(|eval_metrics| metrics.extend(eval_metrics)),
            false => Ok(()),
        };
        let run = &mut self.run;
        run.logger.log_step(step, metrics)?;
        run.progress.step = step;
        run.progress.sampled_example_count = run.training.index_sampler.sampled_count();
        if step == run.step_count || step.is_multiple_of(run.config.save_every) || eval_result.is_err() {
            self.save_checkpoint()?;
        }
        eval_result
    }

    fn is_eval_step(&self, step: usize) -> bool {
        let run = &self.run;
        run.dataset_summary.eval_example_count > 0
            && (step == run.step_count || step.is_multiple_of(run.config.eval_every))
    }

    /// Evaluates the policy after `step`, and saves it if it is the best so far.
    fn evaluate_policy(&mut self, step: usize) -> Result<Metrics> {
        let run = &mut self.run;
        let progress = get_training_progress(run, step, &self.cancellation_token);
        let policy = run.training.policy;
        let output = run.algorithm.evaluate_policy(&mut run.training.engine, policy, progress);
        let output = output.map_err(|error| Error::InEvaluation(Box::new(error)))?;
        run.logger.write_rollouts(step, true, &output)?;

        let value = output.metrics.get(A::SELECTION_METRIC.name).expect("an evaluation reports its selection metric");
        run.best_policy.save_if_better::<D, A>(&mut run.training.engine, policy, step, value)?;
        Ok(output.metrics)
    }

    /// Saves the last logged step, unless it already has a checkpoint.
    fn save_checkpoint(&mut self) -> Result<()> {
        let step = self.run.progress.step;
        if step > self.run.last_saved_step {
            let RunState { config, training, directory, progress, .. } = &mut self.run;
            directory.checkpoints.save_checkpoint(&mut training.engine, training.policy, config, progress)?;
            self.run.last_saved_step = step;
            self.remove_old_checkpoints()?;
            let RunState { training, directory, .. } = &mut self.run;
            write_policy(&mut training.engine, training.policy, directory.result_path())?;
            info!("saved step {step}");
        }
        Ok(())
    }

    /// Removes all but the last `keep_checkpoints` checkpoints and, if the run has regressed, its last good one.
    fn remove_old_checkpoints(&self) -> Result<()> {
        let RunState { config, directory, progress, logger, .. } = &self.run;
        if config.keep_checkpoints == 0 {
            return Ok(());
        }
        let steps = directory.checkpoints.list_steps()?;
        let (old_steps, recent_steps) = steps.split_at(steps.len().saturating_sub(config.keep_checkpoints));
        // Values of an earlier reward must not hide a regression under the present one.
        let reward_change = progress.changes.iter().rfind(|change| change.key == A::SELECTION_METRIC.name);
        let history = logger.history();
        let change_index =
            history.partition_point(|logged| reward_change.is_some_and(|change| logged.step <= change.step));
        let good_steps =
            [history, &history[change_index..]].map(|history| find_last_good_step(history, old_steps, recent_steps));
        for &step in old_steps {
            if good_steps.contains(&Some(step)) {
                info!("keeping the checkpoint of step {step}, because the later ones have worse training metrics");
            } else {
                directory.checkpoints.remove_checkpoint(step)?;
            }
        }
        Ok(())
    }
}

fn get_training_progress<'a, D: Device, A>(
    run: &RunState<D, A>,
    completed_step_count: usize,
    cancellation_token: &'a CancellationToken,
) -> TrainingProgress<'a> {
    let epoch = run.training.index_sampler.get_epoch();
    TrainingProgress { completed_step_count, total_step_count: run.step_count, epoch, cancellation_token }
}
