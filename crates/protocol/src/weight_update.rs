//! The endpoints that load adapters and replace weights. They extend SGLang's with uploads and checksums.
#![expect(missing_docs, reason = "docs/serving.md documents the fields")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Takes a [`LoadAdapterRequest`].
pub const LOAD_ADAPTER_PATH: &str = "/load_lora_adapter";
/// Takes an [`UnloadAdapterRequest`].
pub const UNLOAD_ADAPTER_PATH: &str = "/unload_lora_adapter";
/// Takes an [`UpdateWeightsRequest`].
pub const UPDATE_WEIGHTS_PATH: &str = "/update_weights_from_disk";
/// Takes a multipart form of files, with the query parameters `lora_name` and `checksum`.
pub const UPLOAD_ADAPTER_PATH: &str = "/upload_lora_adapter";
/// Takes a multipart form of files, with the query parameters `weight_version` and `checksum`.
pub const UPLOAD_WEIGHTS_PATH: &str = "/upload_weights";

/// Returns the prefix of the names of a run's policy versions. `run_hash` has at least 8 hexadecimal digits.
pub fn format_version_name_prefix(run_hash: &str) -> String {
    format!("halfbyte-{run_hash:.8}-")
}

/// Returns the name under which a trainer loads its policy. A server may evict an adapter with such a name.
pub fn format_policy_version_name(prefix: &str, step: usize, checksum: &str) -> String {
    format!("{prefix}{step}-{checksum:.12}")
}

/// Returns whether `name` has the form of [`format_policy_version_name`].
pub fn is_policy_version_name(name: &str) -> bool {
    let is_hash = |text: &str, length| text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    matches!(name.split('-').collect::<Vec<_>>()[..], ["halfbyte", run_hash, step, checksum]
        if is_hash(run_hash, 8) && step.parse::<usize>().is_ok() && is_hash(checksum, 12))
}

/// Loads the adapter in the server's directory `lora_path`.
#[derive(Debug, Serialize)]
pub struct LoadAdapterRequest {
    pub lora_name: String,
    pub lora_path: String,
}

/// Unloads an adapter.
#[derive(Debug, Serialize)]
pub struct UnloadAdapterRequest {
    pub lora_name: String,
}

/// Replaces all weights with those in the server's directory `model_path`.
#[derive(Debug, Serialize)]
pub struct UpdateWeightsRequest {
    pub model_path: String,
    pub weight_version: String,
}

/// The response to every successful request of this module.
#[derive(Debug, Serialize)]
pub struct UpdateResponse {
    pub success: bool,
    pub error_message: Option<String>,
    pub message: String,
    /// The checksum of each loaded adapter, by name.
    pub loaded_adapters: BTreeMap<String, Option<String>>,
    pub weight_version: String,
    pub checksum: Option<String>,
}

/// Identifies a base model without reading all of its weights.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ModelFingerprint {
    pub is_nvfp4: bool,
    /// The digest of the name, the shape and the first values of each tensor.
    pub digest: String,
}

impl ModelFingerprint {
    /// Returns whether the models are known to differ. A quantized checkpoint can be the same model as an unquantized
    /// one, so their fingerprints never conflict.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.is_nvfp4 == other.is_nvfp4 && self.digest != other.digest
    }
}
