//! Decoder models: their configs, their layers with forward and backward passes, and LoRA, written once for all devices.
//!
//! A file in `families` turns `config.json` into a [`ModelConfig`], a list of per-layer configs that also name the
//! tensors. [`Model::load`] builds one rank's layers from that list and a [`WeightSource`]. No layer knows its family.

mod adapter_loader;
mod cache_spec;
mod config;
mod decoder;
mod error;
mod families;
mod layers;
mod loader;
mod lora;
mod weights;

pub use cache_spec::CacheSpec;
pub use config::{
    ConfigError, FeedForwardConfig, GqaLayerConfig, IndexerLayerConfig, LayerConfig, LinearConfig, MixerConfig,
    MlaLayerConfig, MlpConfig, ModelConfig, MoeConfig, NormConfig, QkNormConfig, RopeConfig, RouterLayerConfig,
    RouterScoring,
};
pub use decoder::{Activations, DeviceBatch, ForwardMode, ForwardOutput, Model, ModelBatch, WeightInfo};
pub use error::{Error, Result};
pub use loader::{
    CheckpointWeights, MatrixEncoding, MatrixRequest, ShapeOnlyWeights, WeightRole, WeightSource, WeightSpec,
    compute_fingerprint,
};
pub use lora::{AdapterMode, AdapterSource, LoraAdapter, LoraSpec, LoraTargets};
pub use weights::{BackwardMode, Parameter, ParameterPart, WeightSnapshot};
