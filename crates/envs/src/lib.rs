//! Rewards (built-in ones, Python functions, HTTP endpoints and their weighted sums) and multi-turn environments.
//!
//! A run deserializes a [`RewardConfig`], [creates](RewardConfig::create_reward) the [`Reward`], validates every
//! [`Example`] once, and then [computes the rewards](Reward::compute_rewards) of each [`RewardBatch`]. An
//! [`EnvironmentConfig`] creates an [`Environment`] in the same way; its episodes are asynchronous.

mod config;
mod environment;
mod error;
mod error_policy;
mod example;
mod excerpt;
mod python;
mod reward;
mod runtime;

pub use config::expand_shorthand;
pub use environment::{Environment, EnvironmentConfig, Episode, ResetOutput, StepOutput};
pub use error::{ConfigError, Error, ExampleError, HttpError, PythonError, Result};
pub use error_policy::ErrorPolicy;
pub use example::Example;
pub use excerpt::format_excerpt;
pub use python::{PythonWorker, REWARD_CALLER_SOURCE, WorkerLauncher, set_default_interpreter};
pub use reward::{Reward, RewardBatch, RewardConfig, RewardResult, RewardSample, RewardSignature, RewardTermConfig};
