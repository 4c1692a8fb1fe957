//! What a run logs: a summary line per step, `metrics.jsonl`, TensorBoard events, rollouts and collapse warnings.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use common::{FileError, write_atomically};
use report::{METRICS_FILE_NAME, ROLLOUTS_DIRECTORY_NAME, RolloutFileName, TensorBoardWriter};
use tracing::{info, warn};

use crate::algorithms::StepOutput;
use crate::collapse_detector::CollapseDetector;
use crate::config::RunConfig;
use crate::error::Result;
use crate::metrics::{LOGPROB_ABS_DIFF, LoggedStep, Metrics, read_history};

const RECORDS_EXTENSION: &str = "jsonl";
const REPLAY_EXTENSION: &str = "gif";

pub struct MetricsLogger {
    run_directory: PathBuf,
    step_count: usize,
    history: Vec<LoggedStep>,
    tensorboard: TensorBoardWriter,
    /// Present in RL runs.
    collapse_detector: Option<CollapseDetector>,
}

impl MetricsLogger {
    /// Keeps what was logged up to `resumed_step`, and removes the steps that will be run again.
    pub fn new(config: &RunConfig, step_count: usize, resumed_step: Option<usize>) -> Result<Self> {
        let run_directory = config.output_directory.clone();
        let mut history = read_history(&run_directory)?;
        history.retain(|logged| Some(logged.step) <= resumed_step);
        let mut collapse_detector = config.rl.clone().map(CollapseDetector::new);
        if let Some(detector) = &mut collapse_detector {
            for logged in &history {
                detector.observe_step(&logged.metrics);
            }
        }
        let rollouts_directory = run_directory.join(ROLLOUTS_DIRECTORY_NAME);
        remove_rollouts_after(&rollouts_directory, resumed_step)
            .map_err(|error| FileError::from_io(&rollouts_directory, error))?;
        let tensorboard = rewrite_history(&run_directory, &history)?;
        Ok(Self { run_directory, step_count, history, tensorboard, collapse_detector })
    }

    pub fn history(&self) -> &[LoggedStep] {
        &self.history
    }

    pub fn get_last_metrics(&self) -> Option<&Metrics> {
        self.history.last().map(|logged| &logged.metrics)
    }

    /// Adds evaluation metrics to the line of `step`, which is created if it is not the last line.
    pub fn log_evaluation(&mut self, step: usize, metrics: Metrics) -> Result<()> {
        let Some(logged) = self.history.last_mut().filter(|logged| logged.step == step) else {
            return self.log_step(step, metrics);
        };
        info!("{}", format_summary(step, self.step_count, &metrics));
        logged.metrics.extend(metrics);
        self.tensorboard = rewrite_history(&self.run_directory, &self.history)?;
        Ok(())
    }

    /// Appends the line of `step`, and flushes it, so that it is durable before the step's checkpoint.
    pub fn log_step(&mut self, step: usize, mut metrics: Metrics) -> Result<()> {
        info!("{}", format_summary(step, self.step_count, &metrics));
        let warnings = self.collapse_detector.as_mut().map(|detector| detector.observe_step(&metrics));
        for warning in warnings.unwrap_or_default() {
            warn!("{}.", warning.message);
            metrics.insert(format!("warning/{}", warning.name), 1.0);
        }
        let path = self.run_directory.join(METRICS_FILE_NAME);
        append_line(&path, &metrics.to_json(step)).map_err(|error| FileError::from_io(&path, error))?;
        self.tensorboard.log_scalars(step, metrics.iter())?;
        self.history.push(LoggedStep { step, metrics });
        Ok(())
    }

    /// Writes the sample records and the replay of a step or an evaluation, if it has any records.
    pub fn write_rollouts(&self, step: usize, is_eval: bool, output: &StepOutput) -> Result<(), FileError> {
        if output.sample_records.is_empty() {
            return Ok(());
        }
        let write_file = |extension, content: &[u8]| {
            let path = RolloutFileName { step: step as u64, is_eval, extension }.to_path(&self.run_directory);
            write_atomically(&path, |temporary_path| {
                fs::create_dir_all(self.run_directory.join(ROLLOUTS_DIRECTORY_NAME))?;
                fs::write(temporary_path, content)
            })
        };
        let lines: String = output.sample_records.iter().map(|record| format!("{record}\n")).collect();
        write_file(RECORDS_EXTENSION, lines.as_bytes())?;
        output.replay_gif.as_ref().map_or(Ok(()), |gif| write_file(REPLAY_EXTENSION, gif))
    }
}

/// Replaces `metrics.jsonl` with `history`, and recreates the TensorBoard events from it.
fn rewrite_history(run_directory: &Path, history: &[LoggedStep]) -> Result<TensorBoardWriter> {
    let lines: String = history.iter().map(|logged| format!("{}\n", logged.metrics.to_json(logged.step))).collect();
    write_atomically(&run_directory.join(METRICS_FILE_NAME), |temporary_path| fs::write(temporary_path, lines))?;
    Ok(TensorBoardWriter::from_run_directory(run_directory)?)
}

fn append_line(path: &Path, line: &serde_json::Value) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    file.write_all(format!("{line}\n").as_bytes())?;
    file.sync_data()
}

/// Removes the rollout files, including temporary ones, of the steps after `last_retained_step`.
fn remove_rollouts_after(directory: &Path, last_retained_step: Option<usize>) -> io::Result<()> {
    if !directory.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let file_name = entry.file_name();
        let step = RolloutFileName::from_file_name(file_name.to_string_lossy().trim_end_matches(".draft"))
            .filter(|name| [RECORDS_EXTENSION, REPLAY_EXTENSION].contains(&name.extension))
            .map(|name| name.step as usize);
        if step > last_retained_step {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn format_summary(step: usize, step_count: usize, metrics: &Metrics) -> String {
    let format_metric = |name: &str, label: &str, precision: usize| {
        metrics.get(name).map(|value| format!("  {label} {value:.precision$}"))
    };
    let fields = [
        format_metric("rollout/raw_reward", "reward", 3).or_else(|| format_metric("train/loss", "loss", 4)),
        format_metric("rollout/turns", "turns", 1),
        format_metric("rollout/response_len/mean", "length", 1),
        format_metric("train/entropy_loss", "entropy", 3),
        format_metric("train/kl_loss", "KL", 4),
        format_metric("train/grad_norm", "grad norm", 3),
        format_metric("perf/step_time", "seconds", 1),
        format_metric("rollout/staleness", "staleness", 0),
        // The mismatch is not rounded, so that only an exact 0 is displayed as 0.
        metrics.get(LOGPROB_ABS_DIFF).map(|mismatch| format!("  mismatch {mismatch}")),
        format_metric("eval/reward", "held-out reward", 3),
        format_metric("eval/loss", "held-out loss", 4),
    ];
    let fields: String = fields.into_iter().flatten().collect();
    format!("step {step:>width$}/{step_count}{fields}", width = step_count.to_string().len())
}
