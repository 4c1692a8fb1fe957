//! Training runs: their config, data, losses, the SFT and RL algorithms, and the run directory.

mod algorithms;
mod best_policy;
mod checkpoint_checksums;
mod checkpoint_retention;
mod checkpoint_store;
mod collapse_detector;
pub mod config;
mod config_record;
pub mod data;
mod error;
mod file_digest;
mod initial_policy;
mod inspection;
pub mod losses;
pub mod memory_plan;
mod metrics;
mod metrics_logger;
mod rollout_metrics;
mod run_directory;
mod run_identity;
mod run_settings;
mod run_state;
mod statistics;
mod training_loop;

pub use algorithms::{PolicyUpdate, update_policy};
pub use error::{AdapterMismatch, Error, Result, ResumeMismatch};
pub use initial_policy::add_initial_policy;
pub use inspection::{describe_run, evaluate_run, find_latest_result};
pub use metrics::{LOGPROB_ABS_DIFF, Metrics};
pub use rollout_metrics::compute_rollout_metrics;
pub use statistics::compute_mean;
pub use training_loop::{TrainingControls, run_training};
