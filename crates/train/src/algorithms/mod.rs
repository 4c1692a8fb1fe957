//! The training algorithms. Each is one implementation of [`TrainingAlgorithm`].

mod interface;
mod rl;
mod rl_task;
mod rollout_backend;
mod sample_records;
mod setup;
mod sft;
mod skipped_samples;

pub use interface::{StepOutput, StepSize, TrainingAlgorithm, TrainingState, create_algorithm, use_tokenizer_files};
pub use rl::{PolicyUpdate, RlAlgorithm, update_policy};
pub use sft::SftAlgorithm;
