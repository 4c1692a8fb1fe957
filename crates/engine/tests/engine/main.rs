//! Tests of the engine on every back end.

mod adapter_files;
mod adapter_registry;
mod batch_invariance;
mod episodes;
mod fixtures;
mod full_weights;
mod generation;
mod glm;
mod multi_turn;
mod oracles;
mod parallel;
mod parallel_checkpoints;
mod policy;
mod ranks;
mod repeatability;
#[path = "../support/mod.rs"]
mod support;
mod training;
