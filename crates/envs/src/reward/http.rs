//! A client for reward servers that implement the protocol of Miles.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use common::Cancelled;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, StatusCode, Url};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::batch::{RewardBatch, RewardSample};
use super::term::{RewardTerm, TermOutput};
use super::term_config::RewardTermConfig;
use crate::error::{ConfigError, Error, HttpError, Result};
use crate::excerpt::format_excerpt;
use crate::runtime::block_on;

const DEFAULT_MAX_CONCURRENCY: usize = 16;
const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// Retries a failed request after 0.25, 1 and 4 seconds.
const RETRY_POLICY: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_factor(4.0).with_max_times(3);

/// A term that posts each sample to a server.
pub struct HttpReward {
    url: Url,
    config: RewardTermConfig,
    client: Client,
}

impl HttpReward {
    pub fn new(url: Url, config: &RewardTermConfig) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(variable_name) = &config.token_env {
            headers.insert(AUTHORIZATION, read_bearer_token(variable_name)?);
        }
        // A redirect would turn the POST into a GET, or send the samples to a host that the user did not specify.
        let mut builder = Client::builder().default_headers(headers).redirect(reqwest::redirect::Policy::none());
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        let client = builder.build().map_err(|source| Error::HttpClient { source })?;
        Ok(Self { url, config: config.clone(), client })
    }

    /// Requests the reward of `sample`. The term's timeout covers all attempts together.
    async fn request_reward(&self, sample: &RewardSample<'_>) -> Result<TermOutput, HttpError> {
        let mut body = sample.get_miles_prompt();
        body["response"] = sample.completion.into();
        body["label"] = sample.example.label.clone();
        body["metadata"] = sample.example.get_metadata("metadata");
        let timeout = self.config.get_timeout();
        let deadline = Instant::now() + timeout;
        let adjust_delay = |error: &HttpError, delay: Option<Duration>| {
            let delay = delay?.max(get_retry_after(error).unwrap_or_default());
            // Without time for another attempt, the last error is more informative than a timeout.
            (delay < deadline.saturating_duration_since(Instant::now())).then_some(delay)
        };
        let attempts = (|| self.post_json(&body)).retry(RETRY_POLICY).when(is_retryable).adjust(adjust_delay);
        let response = timeout_at(deadline, attempts).await.map_err(|_| HttpError::Timeout { timeout })??;
        TermOutput::from_json(response, self.config.key.as_deref())
            .map_err(|error| HttpError::InvalidReward(error.into()))
    }

    async fn post_json(&self, request_body: &Value) -> Result<Value, HttpError> {
        // The query string of the URL may contain an API key.
        let to_transport_error = |error: reqwest::Error| HttpError::Transport(error.without_url());
        let request = self.client.post(self.url.clone()).json(request_body);
        let mut response = request.send().await.map_err(to_transport_error)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(to_transport_error)? {
            if body.len() + chunk.len() > MAX_RESPONSE_BYTES {
                return Err(HttpError::ResponseTooLarge { max_bytes: MAX_RESPONSE_BYTES });
            }
            body.extend(chunk);
        }
        let format_body = || format_excerpt(&String::from_utf8_lossy(&body));
        let status = response.status();
        if !status.is_success() {
            let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            let retry_after = seconds.map(Duration::from_secs);
            return Err(HttpError::Status { status, body_excerpt: format_body(), retry_after });
        }
        serde_json::from_slice(&body).map_err(|_| HttpError::NonJsonResponse { body_excerpt: format_body() })
    }

    /// Formats the URL for error messages, without its query string.
    fn format_endpoint(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }
}

fn read_bearer_token(variable_name: &str) -> Result<HeaderValue, ConfigError> {
    let token = std::env::var(variable_name).ok().filter(|token| !token.trim().is_empty());
    let token = token.ok_or(ConfigError::MissingToken)?;
    common::register_secret(token.trim());
    let header = HeaderValue::try_from(format!("Bearer {}", token.trim()));
    let mut header = header.map_err(|source| ConfigError::InvalidToken { source })?;
    header.set_sensitive(true);
    Ok(header)
}

fn is_retryable(error: &HttpError) -> bool {
    match error {
        HttpError::Transport(_) => true,
        HttpError::Status { status, .. } => status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS,
        _ => false,
    }
}

/// Returns whether `error` shows that the server is unreachable or misconfigured, which no sample causes.
fn is_server_unusable(error: &HttpError) -> bool {
    match error {
        HttpError::Transport(error) => error.is_connect(),
        HttpError::Status { status, .. } => status.is_redirection() || matches!(status.as_u16(), 401 | 403..=405),
        _ => false,
    }
}

fn get_retry_after(error: &HttpError) -> Option<Duration> {
    match error {
        HttpError::Status { retry_after, .. } => *retry_after,
        _ => None,
    }
}

impl RewardTerm for HttpReward {
    fn compute_outputs(&mut self, batch: &RewardBatch) -> Result<Vec<TermOutput>> {
        let request_indexed_reward = async |sample_index: usize| {
            let output = self.request_reward(&batch.samples[sample_index]).await.or_else(|source| {
                let is_fatal = is_server_unusable(&source);
                let error =
                    batch.add_sample_context(sample_index, Error::Http { endpoint: self.format_endpoint(), source });
                if is_fatal { Err(error) } else { TermOutput::from_failure(&error, self.config.get_error_policy()) }
            })?;
            Ok::<_, Error>((sample_index, output))
        };
        let responses = stream::iter(0..batch.samples.len())
            .map(&request_indexed_reward)
            .buffer_unordered(self.config.workers.unwrap_or(DEFAULT_MAX_CONCURRENCY));
        let result = block_on(batch.cancellation_token.run_until_cancelled(responses.try_collect::<Vec<_>>()));
        let mut outputs = result.ok_or(Cancelled)??;
        outputs.sort_by_key(|(sample_index, _)| *sample_index);
        Ok(outputs.into_iter().map(|(_, output)| output).collect())
    }
}
