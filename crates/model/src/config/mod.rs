//! The family-independent description of a model: the dimensions, constants and tensor names of every layer.

mod error;
mod feed_forward;
mod layer;
mod mixer;
mod model;
mod module;
mod parallel;

pub use error::ConfigError;
pub use feed_forward::{FeedForwardConfig, MlpConfig, MoeConfig, RouterLayerConfig, RouterScoring};
pub use layer::LayerConfig;
pub use mixer::{GqaLayerConfig, IndexerLayerConfig, MixerConfig, MlaLayerConfig, QkNormConfig, RopeConfig};
pub use model::ModelConfig;
pub use module::{LinearConfig, NormConfig};
