//! A download client for the Hugging Face Hub that shares its cache and its locks with `huggingface_hub`.
//!
//! The `hf-hub` crate 1.0 is not used: it verifies, retries and resumes nothing, and it caches error responses as files.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod model_id;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub(crate) use model_id::HubModelId;
pub(crate) use settings::HubSettings;
pub(crate) use snapshot::HubSnapshot;
