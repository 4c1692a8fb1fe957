//! Access control: a bearer token, or without one, requests from the local machine only.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::api_error::{ApiError, Result};
use crate::request_body::drain_body;
use crate::state::ServerState;

/// The middleware that rejects unauthorized requests.
pub async fn authenticate_request(
    State(state): State<Arc<ServerState>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let result = match &state.bearer_token {
        Some(token) => validate_bearer_token(request.headers(), token),
        None => validate_local_request(request.headers()),
    };
    if let Err(error) = result {
        drain_body(request.into_body().into_data_stream()).await;
        return Err(error);
    }
    Ok(next.run(request).await)
}

pub fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn validate_bearer_token(headers: &HeaderMap, expected_token: &str) -> Result<()> {
    let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, token)) if token.trim().as_bytes().ct_eq(expected_token.as_bytes()).into() => Ok(()),
        _ => Err(ApiError::Unauthorized),
    }
}

/// Rejects requests from web pages, which can reach a loopback address directly or through DNS rebinding. A browser then
/// sends an `Origin` header, or a `Host` header that is not local.
fn validate_local_request(headers: &HeaderMap) -> Result<()> {
    let is_local = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    };
    let has_remote_host =
        headers.get(header::HOST).is_some_and(|host| !Authority::try_from(host.as_bytes()).is_ok_and(is_local));
    if has_remote_host || headers.contains_key(header::ORIGIN) {
        return Err(ApiError::NonLocalRequest);
    }
    Ok(())
}
