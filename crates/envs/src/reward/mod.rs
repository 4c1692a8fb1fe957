//! Single-turn rewards. Every reward is a weighted sum of terms, and each type of term has its own module.

mod batch;
mod builtin;
mod config;
mod http;
mod interface;
mod python_client;
mod python_function;
mod python_request;
mod source;
mod term;
mod term_config;
mod weighted_sum;

pub use batch::{RewardBatch, RewardSample};
pub use config::RewardConfig;
pub use interface::{Reward, RewardResult};
pub use python_request::RewardSignature;
pub use term_config::RewardTermConfig;
