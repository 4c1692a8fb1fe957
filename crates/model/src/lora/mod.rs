//! LoRA adapters on a device: their description, their weights, and the forward and backward pass of the update.

mod adapter;
mod layer;
mod source;
mod spec;

pub(crate) use adapter::LinearId;
pub use adapter::LoraAdapter;
pub(crate) use layer::{LoraLayer, LoraValues};
pub use source::AdapterSource;
pub(crate) use source::sample_local_values;
pub use spec::{AdapterMode, LoraSpec, LoraTargets};
