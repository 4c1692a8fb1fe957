//! The responses of OpenAI's API, with vLLM's token ids.
#![expect(missing_docs, reason = "OpenAI's API reference documents the fields")]

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Returns a [`ModelList`] of the base model and the loaded adapters.
pub const MODELS_PATH: &str = "/v1/models";

/// A text completion, a chat completion, or one event of a stream of either.
#[derive(Debug, Serialize)]
pub struct CompletionResponse<'a> {
    pub id: String,
    pub object: &'static str,
    pub created: i64,
    pub model: &'a str,
    pub system_fingerprint: Option<&'a str>,
    pub choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// One sample, or its new tokens in a stream.
#[derive(Debug, Serialize)]
pub struct Choice<'a> {
    pub index: usize,
    pub finish_reason: Option<FinishReason>,
    #[serde(flatten)]
    pub content: ChoiceContent<'a>,
    pub logprobs: Option<Logprobs>,
    #[serde(flatten)]
    pub token_ids: Option<TokenIds<'a>>,
}

/// Why a sample ended.
#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    Stop,
    Length,
}

/// The text of a choice, under the key that its endpoint uses.
#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChoiceContent<'a> {
    Text(&'a str),
    Message(ChatMessage<'a>),
    Delta(ChatMessage<'a>),
}

/// An assistant message. In a stream, only the first delta has a `role`.
#[derive(Debug, Serialize)]
pub struct ChatMessage<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    pub content: &'a str,
}

/// What `return_token_ids` adds to a choice. In a stream, only the first event has `prompt_token_ids`.
#[derive(Debug, Serialize)]
pub struct TokenIds<'a> {
    pub token_ids: Vec<u32>,
    pub prompt_token_ids: Option<&'a [u32]>,
}

/// The log-probabilities of a choice, in the format of its endpoint.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<ChatLogprob>,
    },
    Text {
        tokens: Vec<String>,
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<Map<String, Value>>,
        text_offset: Vec<usize>,
    },
}

/// A token of a chat completion, or an entry of its `top_logprobs`.
#[derive(Debug, Serialize)]
pub struct ChatLogprob {
    pub token: String,
    pub logprob: f32,
    pub bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_logprobs: Option<Vec<ChatLogprob>>,
}

/// The token counts of a request.
#[derive(Debug, Serialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}

/// The response of [`MODELS_PATH`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelList {
    pub object: String,
    pub data: Vec<ModelCard>,
}

/// The base model, or an adapter whose `parent` is the base model.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelCard {
    pub id: String,
    pub object: String,
    pub created: i64,
    pub owned_by: String,
    pub parent: Option<String>,
    pub max_model_len: Option<usize>,
}

/// OpenAI's error body, with the keys that SGLang's clients read after a weight update.
#[derive(Debug, Serialize)]
pub struct ErrorResponse<'a> {
    pub error: ErrorDetails<'a>,
    pub success: bool,
    pub error_message: &'a str,
}

/// The `error` object of an [`ErrorResponse`].
#[derive(Debug, Serialize)]
pub struct ErrorDetails<'a> {
    pub message: &'a str,
    #[serde(rename = "type")]
    pub error_type: &'static str,
    pub param: Option<&'a str>,
    /// The HTTP status code.
    pub code: &'a str,
}
