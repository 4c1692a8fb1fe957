//! Tiny random models for halfbyte's tests, written as real Hugging Face model directories.

mod config;
mod model_directory;
mod weights;

pub use config::{FAMILIES, create_config, create_divisible_config, create_smooth_config};
pub use model_directory::{create_model, create_model_from_config};
pub use weights::create_tensors;
