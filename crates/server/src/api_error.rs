//! The errors of HTTP requests, and their status codes.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use common::{ErrorKind, FileError, HasErrorKind, format_error_chain};
use protocol::authentication::TOKEN_VARIABLE;
use protocol::openai::{ErrorDetails, ErrorResponse};
use serde_json::{Value, json};

use crate::error::ServerError;

/// The limit on an error message, which can quote the request.
const MAX_MESSAGE_BYTES: usize = 2000;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// Why an HTTP request failed.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    // Authentication and routing.
    #[error("send the server's token as `Authorization: Bearer TOKEN`")]
    Unauthorized,
    #[error(
        "without a token in {TOKEN_VARIABLE}, the server accepts only requests for localhost, and none from web pages"
    )]
    NonLocalRequest,
    #[error("there is no endpoint {method} {path}")]
    UnknownEndpoint { method: Method, path: String },
    #[error("the endpoint {path} does not support the method {method}")]
    MethodNotAllowed { method: Method, path: String },
    #[error("no model or adapter is called `{name}`; see /v1/models")]
    UnknownModel { name: String },

    // Bodies.
    #[error("the body could not be read")]
    ReadBody(#[from] axum::Error),
    #[error("the body did not arrive within {timeout:?}")]
    BodyTimeout { timeout: Duration },
    #[error("the body is larger than --max-body, {max_mib} MiB")]
    BodyTooLarge { max_mib: usize },
    #[error("too many request bodies are being read")]
    BodyMemoryExhausted,
    #[error("the body is not valid JSON")]
    InvalidJson(#[source] serde_json::Error),
    #[error("{name} must be a JSON object")]
    NotAnObject { name: &'static str },

    // Fields.
    #[error("`{key}`")]
    InField { key: &'static str, source: Box<ApiError> },
    #[error("`{key}`")]
    InvalidFieldType { key: &'static str, source: serde_json::Error },
    #[error("`{key}` must be {expected}")]
    InvalidFieldValue { key: &'static str, expected: &'static str },
    #[error("`{key}` is missing")]
    MissingField { key: &'static str },
    #[error("`{key}` is not supported")]
    UnknownField { key: String },
    #[error("`{key}` is not supported; omit it, or set it to {disabled_value}")]
    UnsupportedFeature { key: &'static str, disabled_value: Box<Value> },
    #[error("`{first}` and `{second}` are mutually exclusive")]
    ConflictingFields { first: &'static str, second: &'static str },
    #[error("specify exactly one of `input_ids` and `text`")]
    AmbiguousPrompt,
    #[error("`{key}` has more than {max_count} entries")]
    TooManyEntries { key: &'static str, max_count: usize },
    #[error("an entry of `{key}` has more than {max_bytes} bytes")]
    EntryTooLong { key: &'static str, max_bytes: usize },

    // Generation.
    #[error("the model has no tokenizer.json, so only /generate with `input_ids` is available")]
    MissingTokenizer,
    #[error("invalid prompt")]
    InvalidPrompt(#[source] engine::Error),
    #[error("the maximum number of new tokens must be at least 1")]
    ZeroMaxTokens,
    #[error(
        "prompt length ({prompt_length}) + max_tokens ({max_tokens}) exceeds the server's context of \
         {max_sequence_length} tokens"
    )]
    SequenceTooLong { prompt_length: usize, max_tokens: usize, max_sequence_length: usize },
    #[error("the number of top log-probabilities is {count}; it must be at most {max_count}")]
    TooManyTopLogprobs { count: usize, max_count: usize },
    #[error("the request has more samples than the server's --queue, {capacity}")]
    TooManySamples { capacity: usize },
    #[error("the queue of {capacity} samples is full")]
    QueueFull { capacity: usize },
    #[error(transparent)]
    Detokenization(tokenizer::Error),
    #[error(
        "the generated tokens and log-probabilities exceed --max-output, {max_mib} MiB; request fewer samples, tokens \
         or top log-probabilities at once"
    )]
    OutputTooLarge { max_mib: usize },
    #[error("the server is shutting down")]
    EngineStopped,
    #[error("the request's task failed")]
    TaskFailed(#[from] tokio::task::JoinError),

    // Adapters and weights.
    #[error("`{key}` must have 1 to {max_bytes} bytes, and no control characters")]
    InvalidName { key: &'static str, max_bytes: usize },
    #[error("`{name}` is the name of the base model")]
    AdapterNamedAsModel { name: String },
    #[error("the server has reached --max-adapters, {max_count}, and trainers are using theirs; retry later")]
    AdaptersInUse { max_count: usize },
    #[error("the server has reached --max-adapters, {max_count}; unload one first")]
    TooManyAdapters { max_count: usize },
    #[error("the files have the checksum {actual}, not {expected}")]
    ChecksumMismatch { actual: String, expected: String },
    #[error("the server has no --allowed-folder; upload the files instead")]
    NoAllowedDirectory,
    #[error("{path:?} is not a directory within the --allowed-folder")]
    DirectoryNotAllowed { path: PathBuf },
    #[error("the directory entry {name:?} is not a file within the --allowed-folder")]
    FileNotAllowed { name: OsString },

    // Uploads.
    #[error(transparent)]
    InvalidQuery(#[from] QueryRejection),
    #[error("an upload must be multipart/form-data")]
    NotMultipart(#[source] multer::Error),
    #[error(transparent)]
    InvalidMultipart(#[from] multer::Error),
    #[error("the upload has more than {max_mib} MiB outside of any file")]
    MultipartBufferFull { max_mib: usize },
    #[error("the part {name:?} is a duplicate, or is not a .safetensors or .json file with a plain name")]
    InvalidFileName { name: String },
    #[error("an upload may have at most {max_count} files")]
    TooManyFiles { max_count: usize },
    #[error("the upload is larger than --max-upload, {max_mib} MiB")]
    UploadTooLarge { max_mib: usize },
    #[error("the upload cannot be stored")]
    StoreUpload(#[source] io::Error),

    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Tokenizer(#[from] tokenizer::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Load(#[from] ServerError),
}

impl ApiError {
    /// Adds the `key` of the object in which this error occurred.
    pub fn with_parent_key(self, key: &'static str) -> Self {
        Self::InField { key, source: Box::new(self) }
    }

    pub fn get_status(&self) -> StatusCode {
        match self {
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::NonLocalRequest
            | Self::NoAllowedDirectory
            | Self::DirectoryNotAllowed { .. }
            | Self::FileNotAllowed { .. } => StatusCode::FORBIDDEN,
            Self::UnknownEndpoint { .. } | Self::UnknownModel { .. } => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed { .. } => StatusCode::METHOD_NOT_ALLOWED,
            Self::BodyTimeout { .. } => StatusCode::REQUEST_TIMEOUT,
            Self::BodyTooLarge { .. } | Self::UploadTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BodyMemoryExhausted | Self::QueueFull { .. } | Self::AdaptersInUse { .. } => {
                StatusCode::TOO_MANY_REQUESTS
            }
            Self::StoreUpload(_) => StatusCode::INSUFFICIENT_STORAGE,
            _ => match self.kind() {
                // The server reads only files that the request names or uploads.
                ErrorKind::InvalidInput | ErrorKind::Io => StatusCode::BAD_REQUEST,
                ErrorKind::OutOfMemory | ErrorKind::Cancelled => StatusCode::SERVICE_UNAVAILABLE,
                ErrorKind::NonFinite | ErrorKind::External | ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            },
        }
    }

    /// Returns the body of the response, or the last event of a stream that has already started.
    pub fn to_json(&self) -> Value {
        let status = self.get_status();
        let message = format_error_chain(self);
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let error_type = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let error = ErrorDetails { message, error_type, param: None, code: status.as_str() };
        json!(ErrorResponse { error, success: false, error_message: message })
    }
}

impl HasErrorKind for ApiError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::InField { source, .. } => source.kind(),
            Self::InvalidPrompt(error) | Self::Engine(error) => error.kind(),
            Self::File(error) => error.kind(),
            Self::Tokenizer(error) => error.kind(),
            Self::Load(error) => error.kind(),
            Self::StoreUpload(_) => ErrorKind::Io,
            Self::EngineStopped => ErrorKind::Cancelled,
            Self::Detokenization(_) | Self::TaskFailed(_) => ErrorKind::Internal,
            _ => ErrorKind::InvalidInput,
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = self.get_status();
        let headers = match status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (status, headers, Json(self.to_json())).into_response()
    }
}

#[test]
fn status_follows_the_error_kind() {
    let get_status = |error| ApiError::Load(ServerError::Engine(error)).get_status();
    assert_eq!(get_status(engine::Error::EmptySequence), StatusCode::BAD_REQUEST);
    assert_eq!(get_status(engine::Error::AdapterTooLarge), StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(get_status(engine::Error::NonFiniteLogprob), StatusCode::INTERNAL_SERVER_ERROR);
    let device_error = engine::Error::Worker { rank: 1, kind: ErrorKind::Internal, message: "device lost".into() };
    assert_eq!(get_status(device_error), StatusCode::INTERNAL_SERVER_ERROR);
}
