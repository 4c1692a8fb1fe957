//! `halfbyte train`: runs or resumes SFT or RL.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::Result;
use clap::Args;
use train::TrainingControls;
use train::config::RunConfig;

use crate::ranks::{is_worker_process, run_on_driver};
use crate::run_file_options::RunFileOptions;
use crate::signals::cancel_on_signal;

#[derive(Args)]
pub struct TrainArgs {
    /// Validate the run file, the dataset and the reward, and show the first examples with their trained tokens marked
    #[arg(long)]
    dry_run: bool,
    /// The initial adapter; equivalent to the override adapter=DIR
    #[arg(long, value_name = "DIR")]
    adapter: Option<String>,
    #[command(flatten)]
    run_file_options: RunFileOptions,
}

impl TrainArgs {
    pub fn run_command(self) -> Result<()> {
        let config = self.run_file_options.with_adapter(self.adapter).read_config()?;
        if self.dry_run {
            return Ok(write!(io::stdout(), "{}", common::sanitize_message(&train::describe_run(config)?))?);
        }
        let controls = TrainingControls::default();
        if is_worker_process(config.parallel)? {
            return run_training(config, controls).map(drop);
        }
        let message =
            "stopping after the current forward pass to save a checkpoint; press Ctrl-C again to quit without saving";
        cancel_on_signal(controls.cancellation_token.clone(), controls.has_started_training.clone(), message)?;
        Ok(writeln!(io::stdout(), "{}", run_training(config, controls)?.display())?)
    }
}

/// Runs or resumes `config` on the device and ranks that it names, and returns the directory of the trained adapter or
/// model. It must be called inside the pool from [`crate::create_thread_pool`].
pub fn run_training(config: RunConfig, controls: TrainingControls) -> Result<PathBuf> {
    let result_path = config.get_result_path();
    if is_worker_process(config.parallel)? {
        // The caller must not abandon a worker on cancellation, because the driver needs it to save a checkpoint.
        controls.has_started_training.store(true, Ordering::Relaxed);
    }
    let driver_result =
        run_on_driver!(config.device, config.parallel, |context| train::run_training(context, config, controls)?);
    Ok(driver_result.unwrap_or(result_path))
}
