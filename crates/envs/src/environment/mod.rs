//! Multi-turn environments: the games, and user-defined Python classes.

mod config;
mod contention_monitor;
mod episode_worker;
mod game;
mod interface;
mod python_class;
mod reply_router;

pub use config::EnvironmentConfig;
pub use interface::{Environment, Episode, ResetOutput, StepOutput};
