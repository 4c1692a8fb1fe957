//! The errors of parsing `config.json`.

use common::{ErrorKind, HasErrorKind, JsonError};
use serde_json::Value;

/// The reason why the content of `config.json` is rejected.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the fields")]
pub enum ConfigError {
    /// A key is missing or has the wrong type.
    #[error(transparent)]
    Json(#[from] JsonError),
    /// `eos_token_id` is neither a token id nor a list of them.
    #[error("eos_token_id")]
    InvalidEosTokenId(#[source] serde_json::Error),
    /// A key that this model needs is missing or null.
    #[error("{key} is missing")]
    MissingKey { key: &'static str },
    /// A setting selects arithmetic that is not implemented.
    #[error("{key} = {value} is not supported")]
    UnsupportedSetting { key: String, value: Box<Value> },
    /// No family has this `model_type`.
    #[error("model_type {model_type} is not supported; supported values: {}", supported.join(", "))]
    UnsupportedModelType { model_type: Box<Value>, supported: Vec<&'static str> },
    /// No kernel exists for this dimension.
    #[error("{key} = {value} is not supported; supported values: {supported:?}")]
    UnsupportedDimension { key: &'static str, value: usize, supported: &'static [usize] },
    /// A count is zero or too large.
    #[error("{key} is {value}, outside 1 to {max}")]
    OutOfRange { key: &'static str, value: usize, max: usize },
    /// A dimension does not have the alignment that GEMMs require.
    #[error("{key}, {value}, is not a multiple of {alignment}")]
    Misaligned { key: &'static str, value: usize, alignment: usize },
    /// A constant is zero, negative or not finite.
    #[error("{key} is {value}, not a positive number")]
    NotPositive { key: &'static str, value: f32 },
    /// The query heads cannot be grouped evenly.
    #[error("num_key_value_heads, {kv_head_count}, does not divide num_attention_heads, {query_head_count}")]
    UnevenHeadGroups { kv_head_count: usize, query_head_count: usize },
    /// A per-layer list is too short.
    #[error("{key} has no entry for layer {layer_index}")]
    MissingLayerEntry { key: &'static str, layer_index: usize },
    /// A per-layer list has an unknown entry.
    #[error("{key} has {value} for layer {layer_index}, not \"{}\" or \"{}\"", expected[0], expected[1])]
    InvalidLayerEntry { key: &'static str, layer_index: usize, value: Box<Value>, expected: [&'static str; 2] },
    /// Layer 0 has no indexer.
    #[error("the first layer shares the top-k keys of an earlier layer, but has none")]
    FirstLayerWithoutIndexer,
}

impl HasErrorKind for ConfigError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}
