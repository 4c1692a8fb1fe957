//! `halfbyte serve`: runs the HTTP inference server.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::{ArgGroup, Args};
use common::CancellationToken;
use cuda::Cuda;
use engine::{DeviceChoice, ModelFiles, ParallelOptions, Precision};
use server::{ServedModel, ServerOptions, run_server};
use train::config::RunConfig;
use train::find_latest_result;

use crate::device::open_cpu;
use crate::ranks::{DriverContext, start_ranks};
use crate::signals::cancel_on_signal;

#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true).args(["model", "run_file"]))]
pub struct ServeArgs {
    /// The model: a directory or a Hub id
    #[arg(long)]
    model: Option<String>,
    /// Act as a rollout server for a run, with its model, precision, device and parallel configuration
    #[arg(long = "run", value_name = "RUN.toml")]
    run_file: Option<PathBuf>,
    /// Overrides of keys in that run file
    #[arg(value_name = "KEY=VALUE", conflicts_with = "model")]
    overrides: Vec<String>,
    /// The directory of a PEFT adapter, for requests that do not name another one
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Use an adapter although it was trained on other weights than the model's
    #[arg(long)]
    allow_other_base_model: bool,
    /// The device to run on [default: auto]
    #[arg(long, ignore_case = true)]
    device: Option<DeviceChoice>,
    /// A Jinja file that replaces the chat template of the model and of all adapters
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The date that is passed to the chat template [default: the day on which the server starts]
    #[arg(long, value_name = "YYYY-MM-DD")]
    date: Option<jiff::civil::Date>,
    #[command(flatten)]
    parallel: ParallelOptions,
    #[command(flatten)]
    server_options: ServerOptions,
    #[command(flatten)]
    precision: Precision,
}

impl ServeArgs {
    pub fn run_command(self) -> Result<()> {
        let run_config = self.run_file.map(|path| RunConfig::from_file(&path, &self.overrides)).transpose()?;
        let run_config = run_config.as_ref();
        let parallel =
            run_config.filter(|_| self.parallel.is_unspecified()).map_or(self.parallel, |config| config.parallel);
        let device_choice = self.device.or(run_config.map(|config| config.device)).unwrap_or_default();
        let Some(context) = start_ranks(device_choice, parallel)? else { return Ok(()) };
        let shutdown_token = CancellationToken::new();
        let is_listening = Arc::new(AtomicBool::new(false));
        let message = "stopping after the requests in flight; press Ctrl-C again to quit at once";
        cancel_on_signal(shutdown_token.clone(), is_listening.clone(), message)?;
        let model_name = run_config.map(|config| &config.model).or(self.model.as_ref());
        let files = ModelFiles::open(model_name.expect("clap requires --model or --run"))?
            .with_other_base_model_allowed(self.allow_other_base_model);
        let precision = match run_config {
            Some(config) => resolve_run_precision(&files, config, self.precision)?,
            None => self.precision,
        };
        let model = ServedModel {
            files: files.with_parallel_options(parallel),
            precision,
            adapter_directory: self.adapter,
            date: self.date,
            chat_template: self.chat_template.or(run_config.and_then(|config| config.chat_template.clone())),
        };
        let options = self.server_options;
        let print_address = |address| {
            is_listening.store(true, Ordering::Relaxed);
            writeln!(io::stdout(), "http://{address}")
        };
        match context {
            DriverContext::Cuda(context) => {
                run_server(context, || Ok(Cuda::new()?), model, options, shutdown_token, print_address)?
            }
            DriverContext::Cpu(context) => {
                run_server(context, || Ok(open_cpu()?), model, options, shutdown_token, print_address)?
            }
        }
        Ok(())
    }
}

/// Returns the precision with which the trainer of `config` runs, after applying `flags`.
fn resolve_run_precision(files: &ModelFiles, config: &RunConfig, flags: Precision) -> Result<Precision> {
    let adapter_directory = find_latest_result(config).filter(|_| !config.lora.is_disabled());
    let metadata =
        files.resolve_metadata(&flags.with_defaults(config.get_precision()), adapter_directory.as_deref())?;
    Ok(files.get_explicit_precision(&metadata))
}
