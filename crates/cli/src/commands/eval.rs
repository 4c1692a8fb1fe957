//! `halfbyte eval`: prints the evaluation metrics of a run's adapter or model.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use train::{evaluate_run, find_latest_result};

use crate::ranks::run_on_driver;
use crate::run_file_options::RunFileOptions;

#[derive(Args)]
pub struct EvalArgs {
    /// The adapter to evaluate [default: the run's latest, else its initial adapter]
    #[arg(long, value_name = "DIR")]
    adapter: Option<String>,
    /// With lora.rank = 0, the trained model to evaluate [default: the run's latest]
    #[arg(long, value_name = "DIR", conflicts_with = "adapter")]
    trained: Option<PathBuf>,
    /// Evaluate the base model, without an adapter
    #[arg(long, conflicts_with_all = ["adapter", "trained"])]
    base: bool,
    #[command(flatten)]
    run_file_options: RunFileOptions,
}

impl EvalArgs {
    pub fn run_command(self) -> Result<()> {
        let options = self.run_file_options.with_adapter(self.adapter);
        let config = options.read_config()?;
        ensure!(
            config.lora.is_disabled() || self.trained.is_none(),
            "--trained is for runs with lora.rank = 0; use --adapter"
        );
        let result_directory = if self.base {
            None
        } else if options.overrides_adapter() {
            config.adapter.clone()
        } else {
            self.trained.or_else(|| find_latest_result(&config))
        };
        let result_name = config.get_result_name();
        let metrics = run_on_driver!(config.device, config.parallel, |context| {
            evaluate_run(context, config, result_directory.as_deref())?
        });
        let Some(metrics) = metrics else { return Ok(()) };
        let metric_entries = metrics.iter().map(|(name, value)| (name, json!(value)));
        let output: Value = [(result_name, json!(result_directory))].into_iter().chain(metric_entries).collect();
        Ok(writeln!(io::stdout(), "{output}")?)
    }
}
