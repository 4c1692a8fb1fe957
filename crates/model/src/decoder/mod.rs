//! The whole model: embedding, layers, final norm and LM head. Sampling, scoring and training share one forward pass.

mod activations;
mod batch;
mod meta_twin;
mod model;
mod passes;
mod training;

pub use activations::Activations;
pub use batch::{DeviceBatch, ModelBatch};
pub use model::Model;
pub use passes::{ForwardMode, ForwardOutput};
pub use training::WeightInfo;
