//! `halfbyte._native`, the native half of the Python package. `python/halfbyte/` wraps it in the public API.

mod engine;
mod engine_settings;
mod error;
mod hosted_reward;
mod job;
mod loss;
mod memory;
mod training;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    use crate::error::convert_to_exception;
    #[pymodule_export]
    use crate::{
        engine::Engine,
        error::{
            Error, ExternalError, FileError, InvalidInputError, NonFiniteError, OutOfMemoryError, RewardTimeout,
            Terminated,
        },
        training::{format_toml_value, run_training},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const REWARD_CALLER_SOURCE: &str = envs::REWARD_CALLER_SOURCE;

    #[pymodule_export]
    const TERMINATION_SIGNALS: [i32; 7] = halfbyte::TERMINATION_SIGNALS;

    /// Runs the command line, and returns its exit status.
    #[pyfunction]
    fn run_command(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| halfbyte::run_main(arguments))
    }

    /// Like `run_command`, but raises a failure.
    #[pyfunction]
    fn execute_command(py: Python, arguments: Vec<OsString>) -> PyResult<()> {
        py.detach(|| halfbyte::run_command_line(arguments)).map_err(convert_to_exception)
    }

    #[pyfunction]
    fn set_default_interpreter(interpreter: PathBuf) {
        envs::set_default_interpreter(interpreter);
    }
}
