//! HTTP requests for the files of one model: redirects, authorization, status codes and retries.

use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use common::format_error_chain;
use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, HeaderMap, LOCATION, RANGE};
use reqwest::{Method, StatusCode, Url, redirect};
use tracing::info;

use super::model_id::{is_commit, is_path_component};
use super::settings::HubSettings;
use crate::error::TransferError;

const MAX_REDIRECT_COUNT: usize = 10;
const MAX_RETRY_COUNT: usize = 5;
/// The length of the Hub's rate-limit window, which bounds a useful `Retry-After`.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);

/// What a HEAD request reports about a file.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// The name of the blob in the cache. On the Hub it is a checksum of the content.
    pub etag: String,
    pub byte_count: Option<u64>,
}

pub(super) struct HubClient<'a> {
    pub http_client: &'a Client,
    pub settings: &'a HubSettings,
    pub repository_id: &'a str,
}

/// Creates a client whose timeout applies to each read, and which leaves redirects to [`HubClient`].
pub(super) fn create_http_client(settings: &HubSettings) -> Result<Client, TransferError> {
    let builder = Client::builder().user_agent(concat!("halfbyte/", env!("CARGO_PKG_VERSION")));
    Ok(builder.redirect(redirect::Policy::none()).timeout(settings.download_timeout).build()?)
}

impl HubClient<'_> {
    /// Calls `request` until it succeeds, fails permanently, or has used all retries.
    pub fn retry_request<T>(
        &self,
        file_name: &str,
        request: impl FnMut() -> Result<T, TransferError>,
    ) -> Result<T, TransferError> {
        let backoff = ExponentialBuilder::new().with_min_delay(self.settings.retry_delay).with_jitter();
        let report_retry = |error: &TransferError, delay: Duration| {
            info!("retrying {file_name}: {}", format_error_chain(error));
            if let TransferError::Status { retry_after: Some(retry_after), .. } = *error {
                std::thread::sleep(retry_after.min(MAX_RETRY_AFTER).saturating_sub(delay));
            }
        };
        request
            .retry(backoff.with_max_times(MAX_RETRY_COUNT))
            .when(TransferError::is_retryable)
            .notify(report_retry)
            .call()
    }

    /// Returns the metadata of `file_name` at `revision`, or `None` if that revision has no such file.
    pub fn fetch_metadata(&self, revision: &str, file_name: &str) -> Result<Option<RemoteFile>, TransferError> {
        let (response, hub_headers) = self.send_request(Method::HEAD, revision, file_name, 0)?;
        let error_code = get_header(&hub_headers, "x-error-code");
        if response.status() == StatusCode::NOT_FOUND && error_code.is_none_or(|code| code == "EntryNotFound") {
            return Ok(None);
        }
        let is_linked = response.status().is_redirection();
        let response = if is_linked { response } else { validate_status(response)? };
        let get_either =
            |linked_name, name| get_header(&hub_headers, linked_name).or(get_header(response.headers(), name));
        let commit = get_header(&hub_headers, "x-repo-commit").or(Some(revision)).filter(|commit| is_commit(commit));
        let etag = get_either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        Ok(Some(RemoteFile {
            name: file_name.to_owned(),
            commit: commit.ok_or(TransferError::InvalidHeader { name: "X-Repo-Commit" })?.to_owned(),
            etag: etag
                .filter(|etag| is_path_component(etag))
                .ok_or(TransferError::InvalidHeader { name: "ETag" })?
                .into(),
            byte_count: get_either("x-linked-size", "content-length").and_then(|text| text.parse().ok()),
        }))
    }

    /// Requests `file` from `offset`. Returns the body and the offset at which it starts, which may be 0 instead.
    pub fn fetch_content(&self, file: &RemoteFile, offset: u64) -> Result<(Response, u64), TransferError> {
        let (response, _) = self.send_request(Method::GET, &file.commit, &file.name, offset)?;
        let is_expected_range = get_header(response.headers(), "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {offset}-")));
        match response.status() {
            StatusCode::PARTIAL_CONTENT if is_expected_range => Ok((response, offset)),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if offset > 0 => {
                self.fetch_content(file, 0)
            }
            _ => Ok((validate_status(response)?, 0)),
        }
    }

    /// Follows redirects. Returns the last response, and the first value that any response had for each header. A HEAD
    /// request stops at the redirect that describes a large file.
    fn send_request(
        &self,
        method: Method,
        revision: &str,
        file_name: &str,
        offset: u64,
    ) -> Result<(Response, HeaderMap), TransferError> {
        let endpoint = Url::parse(&self.settings.endpoint).map_err(|_| TransferError::InvalidEndpoint)?;
        let mut url = endpoint.clone();
        let segments = self.repository_id.split('/').chain(["resolve", revision]).chain(file_name.split('/'));
        url.path_segments_mut().map_err(|()| TransferError::InvalidEndpoint)?.pop_if_empty().extend(segments);
        let mut first_headers = HeaderMap::new();
        for _ in 0..MAX_REDIRECT_COUNT {
            let mut request = self.http_client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.settings.token.as_ref().filter(|_| url.origin() == endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if method == Method::HEAD {
                request = request.timeout(self.settings.metadata_timeout);
            }
            let response = request.send()?;
            for (name, value) in response.headers() {
                first_headers.entry(name).or_insert_with(|| value.clone());
            }
            let has_metadata = ["x-linked-etag", "x-linked-size"].iter().all(|name| first_headers.contains_key(*name));
            if !response.status().is_redirection() || method == Method::HEAD && has_metadata {
                return Ok((response, first_headers));
            }
            let location = get_header(response.headers(), LOCATION.as_str()).and_then(|text| url.join(text).ok());
            url = location.ok_or(TransferError::InvalidHeader { name: "Location" })?;
        }
        Err(TransferError::TooManyRedirects)
    }
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn validate_status(response: Response) -> Result<Response, TransferError> {
    if response.status() == StatusCode::OK {
        return Ok(response);
    }
    let seconds = get_header(response.headers(), "retry-after").and_then(|text| text.parse().ok());
    Err(TransferError::Status { status: response.status(), retry_after: seconds.map(Duration::from_secs) })
}
