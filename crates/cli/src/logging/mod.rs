//! The `tracing` subscriber: log lines and progress bars on standard error.

mod format;
mod progress_layer;
mod stderr;
mod subscriber;

pub use format::{set_process_rank, set_thread_rank};
pub use stderr::{print_to_stderr, suspend_progress_bars};
pub use subscriber::init_logging;
