//! Quantized checkpoints: what their configs declare, and how their weights are stored.

mod config;
mod coverage;
mod exclusions;
pub(crate) mod fp8_weights;
pub(crate) mod nvfp4_weights;
mod provenance;

pub use config::WeightFormat;
pub use coverage::QuantizationCoverage;
pub use exclusions::{ExcludedExperts, QuantizationExclusions};
pub use nvfp4_weights::Nvfp4TensorNames;
pub use provenance::{
    Bf16ExpertsMarker, QuantizationProvenance, has_merged_expert_update, read_activation_recipe, requires_bf16_experts,
};
