//! The `halfbyte` command, and what it shares with the Python package: logging, device selection and starting ranks.
//!
//! Results go to standard output; logs and progress bars go to standard error.

mod adapter_options;
mod bench;
mod command_line;
mod commands;
mod device;
mod error_kind;
mod logging;
mod output_file;
mod policy_options;
mod ranks;
mod run_file_options;
mod signals;
mod size_parsers;

pub use command_line::{create_thread_pool, run_command_line, run_main};
pub use commands::train::run_training;
pub use device::AnyDevice;
pub use error_kind::find_error_kind;
pub use logging::init_logging;
pub use signals::TERMINATION_SIGNALS;
