//! The engine that every algorithm and interface is a client of.
//!
//! - Generation: [`Engine::add_request`], [`Engine::step`] and [`Engine::abort_request`].
//! - Training: [`Engine::score`], [`Engine::forward_backward`] and [`Engine::optim_step`].
//! - Adapters: [`Engine::add_adapter`], [`Engine::save_checkpoint`] and [`Engine::load_checkpoint`].
//!
//! The calls can interleave. A token's log-probability depends only on its prefix and the weights, so all of them agree
//! on it to the bit.

mod adapter_id;
mod adapter_registry;
mod cache;
mod checkpointing;
mod command;
mod config;
mod engine;
mod error;
mod executor;
mod generator;
mod graph_cache;
mod memory_manager;
mod memory_planner;
mod model_files;
mod model_runner;
mod parallel_options;
mod precision;
mod request;
mod sampler;
mod scheduler;
mod settings_error;
mod trainer;
mod training;
mod validation;
mod worker;

pub use adapter_id::AdapterId;
pub use cache::PAGE_SIZE;
pub use config::{EngineConfig, EngineLimits};
pub use engine::Engine;
pub use error::{Error, Result};
pub use memory_planner::{MemoryPlan, MemoryPlanRequest, Workload};
pub use model_files::*;
pub use ops::{TokenGradient, TokenScore};
pub use parallel_options::*;
pub use precision::*;
pub use request::{
    Completion, FinishReason, GenerationProgress, GenerationRequest, GenerationStats, GroupId, RequestId,
    RequestOutput, SampledToken, SamplingParams,
};
pub use settings_error::*;
pub use training::checkpoint_files::get_checkpoint_adapter_path;
pub use training::datum::{Datum, Loss, TrainingOutput};
pub use training::optimizer::AdamWConfig;
pub use validation::{validate_temperature, validate_tokens};
pub use worker::{run_worker, run_worker_loop};
