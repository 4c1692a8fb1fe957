//! The HTTP client of one rollout server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use engine::{Completion, FinishReason};
use protocol::sglang::{
    self, ENGINE_NAME, GENERATE_PATH, GenerateRequest, GenerateResponse, HEALTH_PATH, MODEL_INFO_PATH, MetaInfo,
    ModelInfo, RandomState, TokenLogprob,
};
use reqwest::multipart::Form;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::policy_version::PolicyVersion;
use crate::error::ServerError;
use crate::source::SampleRequest;

/// The HTTP settings that all servers of a run share.
pub(super) struct HttpSettings {
    pub client: reqwest::Client,
    pub bearer_token: Option<String>,
    /// A server that does not respond to a `GET` request within this time is considered unresponsive.
    pub health_timeout: Duration,
}

pub(super) struct ServerClient {
    pub url: String,
    pub settings: Arc<HttpSettings>,
    /// Whether the last [`ModelInfo`] came from halfbyte, and not from SGLang.
    is_halfbyte: AtomicBool,
}

impl ServerClient {
    pub fn new(url: String, settings: Arc<HttpSettings>) -> Self {
        Self { url, settings, is_halfbyte: AtomicBool::new(false) }
    }

    pub fn is_halfbyte(&self) -> bool {
        self.is_halfbyte.load(Ordering::Relaxed)
    }

    fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.settings.client.request(method, format!("{}{path}", self.url));
        self.settings.bearer_token.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T, ServerError> {
        send_request(self.build_request(Method::GET, path).timeout(self.settings.health_timeout)).await
    }

    pub async fn post_json(&self, path: &str, body: &impl Serialize) -> Result<(), ServerError> {
        send_request(self.build_request(Method::POST, path).json(body)).await.map(|IgnoredAny| ())
    }

    pub async fn post_form(&self, path: &str, form: Form) -> Result<(), ServerError> {
        send_request(self.build_request(Method::POST, path).multipart(form)).await.map(|IgnoredAny| ())
    }

    /// Returns whether the health check times out. Its status is ignored, because a busy SGLang reports itself as
    /// unhealthy.
    pub async fn is_unresponsive(&self) -> bool {
        let response = self.build_request(Method::GET, HEALTH_PATH).timeout(self.settings.health_timeout).send().await;
        response.is_err_and(|error| error.is_timeout())
    }

    pub async fn fetch_model_info(&self) -> Result<ModelInfo, ServerError> {
        let info: ModelInfo = self.get_json(MODEL_INFO_PATH).await?;
        self.is_halfbyte.store(info.engine.as_deref() == Some(ENGINE_NAME), Ordering::Relaxed);
        Ok(info)
    }

    /// Generates the completions of `requests` with `version`, in one HTTP request.
    pub async fn generate_completions(
        &self,
        version: &PolicyVersion,
        requests: &[SampleRequest],
    ) -> Result<Vec<Completion>, ServerError> {
        let is_halfbyte = self.is_halfbyte();
        let body = GenerateRequest {
            input_ids: requests.iter().map(|request| &request.prompt[..]).collect(),
            sampling_params: requests.iter().map(|request| convert_sampling_params(request, is_halfbyte)).collect(),
            lora_path: version.is_adapter.then_some(version.name.as_str()),
            return_logprob: true,
            logprob_start_len: -1,
        };
        let responses: Vec<GenerateResponse> =
            send_request(self.build_request(Method::POST, GENERATE_PATH).json(&body)).await.map_err(|error| {
                if error.is_retryable() { error } else { ServerError::GenerationRejected(Box::new(error)) }
            })?;
        if responses.len() != requests.len() {
            return Err(ServerError::SampleCountMismatch { expected: requests.len(), actual: responses.len() });
        }
        let convert_response = |(response, request): (GenerateResponse, &SampleRequest)| {
            validate_version(&response.meta_info, version, is_halfbyte)?;
            convert_to_completion(response.meta_info, request.max_tokens)
        };
        responses.into_iter().zip(requests).map(convert_response).collect()
    }
}

fn convert_sampling_params(request: &SampleRequest, is_halfbyte: bool) -> sglang::SamplingParams<'_> {
    let params = &*request.sampling_params;
    let random_bits = request.rng_key.random_bits();
    sglang::SamplingParams {
        temperature: params.temperature.into(),
        top_p: params.top_p.into(),
        top_k: if params.top_k == 0 { -1 } else { params.top_k.try_into().unwrap_or(i64::MAX) },
        max_new_tokens: request.max_tokens,
        stop_token_ids: &params.stop_token_ids,
        // SGLang rejects unknown parameters, and its seeds are signed.
        random_state: match is_halfbyte {
            true => RandomState::SamplingKey(random_bits),
            false => RandomState::SamplingSeed(random_bits >> 1),
        },
    }
}

/// Checks that a sample was generated with `version`. SGLang reports the version of full weights only.
fn validate_version(meta_info: &MetaInfo, version: &PolicyVersion, is_halfbyte: bool) -> Result<(), ServerError> {
    let is_expected = match is_halfbyte {
        true => meta_info.checksum.as_ref() == Some(&version.checksum),
        false => version.is_adapter || meta_info.weight_version.as_ref() == Some(&version.name),
    };
    if is_expected { Ok(()) } else { Err(ServerError::VersionMismatch { version_name: version.name.clone() }) }
}

fn convert_to_completion(meta_info: MetaInfo, max_tokens: usize) -> Result<Completion, ServerError> {
    let finish_reason = match meta_info.finish_reason {
        Some(sglang::FinishReason::Stop { .. }) => FinishReason::Stop,
        Some(sglang::FinishReason::Length { .. }) => FinishReason::Length,
        other => {
            let finish_reason = envs::format_excerpt(&serde_json::json!(other).to_string());
            return Err(ServerError::UnexpectedFinishReason { finish_reason });
        }
    };
    let entries = meta_info.output_token_logprobs.unwrap_or_default();
    if !(1..=max_tokens).contains(&entries.len()) {
        return Err(ServerError::InvalidTokenCount { token_count: entries.len(), max_tokens });
    }
    let (logprobs, tokens) = entries.into_iter().map(|TokenLogprob(logprob, token, _)| (logprob, token)).unzip();
    Ok(Completion { tokens, logprobs, finish_reason })
}

async fn send_request<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, ServerError> {
    let response = request.send().await.map_err(ServerError::Connection)?;
    let status = response.status();
    let path = response.url().path().to_owned();
    let body = response.bytes().await.map_err(ServerError::Connection)?;
    if status.is_success() {
        return serde_json::from_slice(&body).map_err(|source| ServerError::MalformedResponse { path, source });
    }
    let error = ServerError::HttpStatus { path, status, message: extract_error_message(&body) };
    Err(match status {
        StatusCode::TOO_MANY_REQUESTS => ServerError::Busy,
        StatusCode::UNAUTHORIZED => ServerError::Unauthorized(Box::new(error)),
        _ => error,
    })
}

/// Returns the message of an error body in OpenAI's or SGLang's format, or else the start of the body.
fn extract_error_message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let message =
        ["/error/message", "/error_message", "/message"].into_iter().find_map(|key| json.pointer(key)?.as_str());
    message.map_or_else(|| envs::format_excerpt(&String::from_utf8_lossy(body)), common::escape_control_characters)
}
