//! Workers that run users' Python code.
//!
//! The protocol is JSON Lines. A worker first sends `{"ready": ...}`, and then one reply per call, in any order. At any
//! time it may send `{"terminated": message}`, which is its last line.

mod process;
mod target;
mod worker;

pub(crate) use process::{ProcessWorker, PythonProcess, WorkerSettings, get_default_worker_count};
pub use process::{REWARD_CALLER_SOURCE, set_default_interpreter};
pub(crate) use target::{PythonTarget, is_file_path};
pub use worker::{PythonWorker, WorkerLauncher};
pub(crate) use worker::{receive_handshake, receive_reply};
