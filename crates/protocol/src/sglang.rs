//! SGLang's native API. Responses deserialize from SGLang's as well as halfbyte's, so every field has a default.
#![expect(missing_docs, reason = "docs/serving.md documents the fields")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::weight_update::ModelFingerprint;

/// Takes a [`GenerateRequest`], and returns a [`GenerateResponse`] for each sample.
pub const GENERATE_PATH: &str = "/generate";
/// Returns a [`ModelInfo`].
pub const MODEL_INFO_PATH: &str = "/model_info";
/// Needs no token.
pub const HEALTH_PATH: &str = "/health";
/// The value of [`ModelInfo::engine`] by which a trainer recognizes a halfbyte server.
pub const ENGINE_NAME: &str = "halfbyte";

/// The batch request that a trainer sends: one entry of `input_ids` and of `sampling_params` for each sample.
#[derive(Debug, Serialize)]
pub struct GenerateRequest<'a> {
    pub input_ids: Vec<&'a [u32]>,
    pub sampling_params: Vec<SamplingParams<'a>>,
    pub lora_path: Option<&'a str>,
    pub return_logprob: bool,
    /// -1 omits the log-probabilities of the prompt.
    pub logprob_start_len: i32,
}

/// The sampling parameters of one sample.
#[derive(Debug, Serialize)]
pub struct SamplingParams<'a> {
    pub temperature: f64,
    pub top_p: f64,
    /// -1 disables top-k.
    pub top_k: i64,
    pub max_new_tokens: usize,
    pub stop_token_ids: &'a [u32],
    #[serde(flatten)]
    pub random_state: RandomState,
}

/// What determines the random numbers of a sample.
#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RandomState {
    /// The bits of an RNG key. SGLang rejects this extension.
    SamplingKey(u64),
    /// A seed, which SGLang reads as a signed 64-bit integer.
    SamplingSeed(u64),
}

/// One sample. In a stream, each event repeats all tokens so far.
#[derive(Debug, Serialize, Deserialize)]
pub struct GenerateResponse {
    #[serde(skip_deserializing)]
    pub text: String,
    #[serde(skip_deserializing)]
    pub output_ids: Vec<u32>,
    pub meta_info: MetaInfo,
    /// The index of the sample, in a stream.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
}

/// The details of a sample, and the weights that generated it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MetaInfo {
    #[serde(skip_deserializing)]
    pub id: String,
    pub finish_reason: Option<FinishReason>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub weight_version: Option<String>,
    pub lora_name: Option<String>,
    pub checksum: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_token_logprobs: Option<Vec<TokenLogprob>>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub output_top_logprobs: Option<Vec<Vec<TokenLogprob>>>,
}

/// The JSON array `[logprob, token_id, text]`.
#[derive(Debug, Serialize, Deserialize)]
pub struct TokenLogprob(pub f32, pub u32, pub Option<String>);

/// Why a sample ended.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum FinishReason {
    /// `matched` is the stop token's id or the stop string.
    Stop {
        #[serde(default)]
        matched: Value,
    },
    /// The sample reached `max_new_tokens`.
    Length {
        #[serde(default)]
        length: usize,
    },
    /// Any other reason of SGLang's, such as an abort.
    #[serde(untagged)]
    Other(Value),
}

/// The state of a server.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelInfo {
    pub engine: Option<String>,
    pub engine_version: Option<String>,
    pub model_path: Option<String>,
    pub is_generation: bool,
    pub max_model_len: Option<usize>,
    pub weight_version: Option<String>,
    pub checksum: Option<String>,
    pub fingerprint: Option<ModelFingerprint>,
    /// The checksum of each loaded adapter, by name.
    #[serde(skip_deserializing)]
    pub loaded_adapters: BTreeMap<String, Option<String>>,
    #[serde(rename = "queue")]
    pub queue_capacity: usize,
    #[serde(rename = "max_upload")]
    pub max_upload_bytes: Option<u64>,
    /// The number of samples that are running or waiting.
    #[serde(rename = "samples")]
    pub unfinished_sample_count: usize,
    /// The number of tokens sampled since the server started.
    #[serde(rename = "tokens")]
    pub sampled_token_count: usize,
}

#[test]
fn finish_reason_falls_back_to_other_for_unknown_types() {
    let parse_reason = |text| serde_json::from_str::<FinishReason>(text).unwrap();
    assert!(matches!(parse_reason(r#"{"type": "stop"}"#), FinishReason::Stop { .. }));
    assert!(matches!(parse_reason(r#"{"type": "length", "length": 3}"#), FinishReason::Length { length: 3 }));
    assert!(matches!(parse_reason(r#"{"type": "abort", "message": "restart"}"#), FinishReason::Other(_)));
}
