//! The options that `train` and `eval` share: the run file and its overrides.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use engine::{DeviceChoice, Precision};
use train::config::RunConfig;

#[derive(Args)]
pub struct RunFileOptions {
    /// The run file
    #[arg(value_name = "RUN.toml")]
    run_file: PathBuf,
    /// Overrides of keys in the run file, such as rl.samples=8
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// The device to run on; equivalent to the override device=DEVICE
    #[arg(long, ignore_case = true)]
    device: Option<DeviceChoice>,
    #[command(flatten)]
    precision: Precision,
}

impl RunFileOptions {
    /// Appends the override `adapter=DIRECTORY` if `adapter_directory` is given.
    pub fn with_adapter(mut self, adapter_directory: Option<String>) -> Self {
        self.overrides.extend(adapter_directory.map(|directory| format!("adapter={directory}")));
        self
    }

    pub fn overrides_adapter(&self) -> bool {
        self.overrides.iter().any(|entry| entry.split('=').next().map(str::trim) == Some("adapter"))
    }

    /// Reads the run file, and applies the overrides and then the flags.
    pub fn read_config(&self) -> Result<RunConfig> {
        let mut config = RunConfig::from_file(&self.run_file, &self.overrides)?;
        config.device = self.device.unwrap_or(config.device);
        config.set_precision(self.precision.clone().with_defaults(config.get_precision()));
        Ok(config)
    }
}
