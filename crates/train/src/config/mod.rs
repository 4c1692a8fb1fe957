//! The run file. `docs/run-file.md` describes each key.

mod data;
mod error;
mod lora;
mod optimizer;
mod parsing;
mod rl;
mod run;
mod secrets;

pub use data::DataConfig;
pub use error::ConfigError;
pub use lora::{LoraConfig, LoraSharing, LoraTarget};
pub use optimizer::{LearningRateDecay, OptimizerConfig};
pub use parsing::remove_nulls;
pub use rl::{KlReference, RlAlgorithmPreset, RlConfig};
pub use run::{RunConfig, SftConfig, validate_micro_batch_tokens};
pub(crate) use secrets::{is_credential_name, may_contain_secrets};
