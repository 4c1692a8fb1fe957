//! Adds an adapter's update to the weights on which it was trained, and measures how much of it rounding retains.

mod job;
mod layer_merger;
mod plan;
mod retention;
mod rounding;
mod settings;
mod update;

pub use job::MergeJob;
pub use retention::{MergeReport, UpdateRetention};
pub use settings::{MergeSettings, MergedFormat, Rounding};
