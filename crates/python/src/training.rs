//! `halfbyte.train`.

use std::path::PathBuf;

use envs::RewardTermConfig;
use pyo3::prelude::*;
use train::TrainingControls;
use train::config::{RunConfig, remove_nulls};

use crate::error::convert_to_exception;
use crate::hosted_reward::RewardHost;
use crate::job::run_job;
use crate::memory::MemoryReleaseGuard;

/// Formats a JSON value as the TOML value of an override.
#[pyfunction]
pub fn format_toml_value(json: &str) -> PyResult<String> {
    let format_value = || Ok(toml::Value::try_from(remove_nulls(serde_json::from_str(json)?))?.to_string());
    format_value().map_err(convert_to_exception)
}

/// `config` is the path of a run file, or else JSON. `callables` replace the reward's `<callable>` terms, in order.
#[pyfunction]
pub fn run_training(
    py: Python,
    config: PathBuf,
    is_file: bool,
    overrides: Vec<String>,
    callables: Vec<Py<PyAny>>,
) -> PyResult<PathBuf> {
    run_job(py, halfbyte::create_thread_pool().map_err(convert_to_exception)?.into(), move |context| {
        let _memory_guard = MemoryReleaseGuard;
        let config = match is_file {
            true => RunConfig::from_file(&config, &overrides)?,
            false => RunConfig::from_json(serde_json::from_str(&config.to_string_lossy())?, &overrides)?,
        };
        let host = RewardHost::new(context.clone());
        let reward_config = config.rl.as_ref().and_then(|rl| rl.reward.as_ref()).filter(|_| !callables.is_empty());
        let mut callables = callables.into_iter();
        let mut create_launcher = |term: &RewardTermConfig| {
            Ok(host.create_launcher(callables.next().ok_or(envs::Error::CallableNotProvided)?, term))
        };
        let controls = TrainingControls {
            reward: reward_config
                .map(|reward| reward.create_reward_with_callables(&mut create_launcher))
                .transpose()?,
            cancellation_token: context.cancellation_token.clone(),
            has_started_training: context.needs_graceful_stop.clone(),
        };
        halfbyte::run_training(config, controls).inspect_err(|error| {
            if !host.wait_until_idle() {
                tracing::error!("{error:#}; the reward cannot be interrupted, so this is raised once it returns");
            }
        })
    })
}
