//! LoRA adapters in the file format of PEFT.
//!
//! The LoRA weights of experts are read and written in three layouts; see [`AdapterLayout`].

mod config;
mod export;
mod layout;
mod linear_spec;
mod metadata;
mod reader;
mod weights;
mod writer;

pub use export::export_adapter;
pub use layout::AdapterLayout;
pub use linear_spec::{LinearModule, LinearSpec, LoraGroupCounts, SublayerKind};
pub use metadata::{AdapterMetadata, read_adapter_metadata};
pub use reader::{AdapterReader, validate_adapter_directory};
pub use weights::{LoraRankConfig, LoraWeights, ModuleLoraWeights};
pub use writer::write_adapter;
