//! The request log. It never contains prompts, token ids, headers, query strings or error messages, which can quote a
//! request.

use std::time::Instant;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use tracing::{debug, error, info};

/// The middleware that logs each response. For a stream, the latency is the time until its headers are sent.
pub async fn log_request(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let start_time = Instant::now();
    let response = next.run(request).await;
    let status = response.status().as_u16();
    let latency_ms = start_time.elapsed().as_millis();
    if response.status().is_server_error() {
        error!(%method, %path, status, latency_ms, "request");
    } else if response.status().is_success() && path.starts_with(protocol::sglang::HEALTH_PATH) {
        // Trainers and load balancers poll these endpoints.
        debug!(%method, %path, status, latency_ms, "request");
    } else {
        info!(%method, %path, status, latency_ms, "request");
    }
    response
}

/// The log entry of a generation that has finished, failed or lost its client.
pub struct GenerationSummary<'a> {
    pub id: &'a str,
    pub sample_count: usize,
    pub prompt_token_count: usize,
    pub completion_token_count: usize,
    pub start_time: Instant,
    pub is_finished: bool,
}

pub fn log_generation(summary: GenerationSummary) {
    info!(
        id = %summary.id,
        samples = summary.sample_count,
        prompt_tokens = summary.prompt_token_count,
        completion_tokens = summary.completion_token_count,
        latency_ms = summary.start_time.elapsed().as_millis(),
        "generation {}",
        if summary.is_finished { "finished" } else { "aborted" }
    );
}
