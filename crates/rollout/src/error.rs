//! The errors of rollouts and of rollout servers.

use std::sync::Arc;
use std::time::Duration;

use common::{Cancelled, ErrorKind, FileError, HasErrorKind};
use protocol::authentication::{InvalidTokenError, TOKEN_VARIABLE};
use reqwest::StatusCode;

/// The result of a rollout operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a rollout failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Settings(#[from] engine::SettingsError),
    #[error(transparent)]
    Tokenizer(#[from] tokenizer::Error),
    #[error(transparent)]
    Environment(#[from] envs::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Token(#[from] InvalidTokenError),

    #[error("the reward returned {result_count} results for {sample_count} samples")]
    RewardCountMismatch { result_count: usize, sample_count: usize },
    #[error("`on_error` skipped every sample of {scope}; fix the reward or the environment: {first_reason}")]
    AllSamplesSkipped { scope: String, first_reason: String },
    #[error("{example_name}")]
    InExample { example_name: String, source: Box<Self> },
    #[error("{example_name}, episode {episode_number}")]
    InEpisode { example_name: String, episode_number: usize, source: Box<Self> },
    #[error("turn {turn_number} ({action_excerpt})")]
    InTurn { turn_number: usize, action_excerpt: String, source: Box<envs::Error> },
    #[error(
        "the first turn's context ({context_length} tokens) leaves no token to sample within rl.env.max_context ({max_context})"
    )]
    FirstContextTooLong { context_length: usize, max_context: usize },
    #[error("its rewards add up to {total_reward}")]
    NonFiniteReturn { total_reward: f64 },
    #[error("the model's chat template omits earlier assistant messages")]
    TemplateOmitsAssistantMessages,

    /// The message omits the URL, which may contain a secret.
    #[error("server {server_number} is not of the form http://HOST:PORT; a token goes in {TOKEN_VARIABLE}")]
    InvalidServerUrl { server_number: usize },
    #[error("creating the HTTP client failed")]
    HttpClient(#[source] reqwest::Error),
    #[error("rollout server {url}")]
    Server { url: String, source: Arc<ServerError> },
    #[error("no server was ready within rl.server_timeout, {timeout:?}")]
    NoServerReady { timeout: Duration, source: Box<Self> },
    #[error("none has loaded {version_name}")]
    VersionNotLoaded { version_name: String },
    #[error("the rollout prefetch thread has ended")]
    PrefetcherEnded,
}

impl Error {
    /// Returns the environment's error, if that is what ended an episode.
    pub(crate) fn get_environment_error(&self) -> Option<&envs::Error> {
        match self {
            Self::Environment(error) => Some(error),
            Self::InTurn { source, .. } => Some(source),
            _ => None,
        }
    }

    /// Returns whether `rl.env.on_error` applies to this error of an episode.
    pub(crate) fn is_episode_failure(&self) -> bool {
        matches!(self, Self::NonFiniteReturn { .. })
            || self.get_environment_error().is_some_and(envs::Error::is_episode_failure)
    }
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Cancelled(_) => ErrorKind::Cancelled,
            Self::Engine(error) => error.kind(),
            Self::Settings(error) => error.kind(),
            Self::Tokenizer(error) => error.kind(),
            Self::Environment(error) => error.kind(),
            Self::File(error) => error.kind(),
            Self::InExample { source, .. } | Self::InEpisode { source, .. } => source.kind(),
            Self::InTurn { source, .. } => source.kind(),
            Self::Token(_)
            | Self::FirstContextTooLong { .. }
            | Self::TemplateOmitsAssistantMessages
            | Self::InvalidServerUrl { .. } => ErrorKind::InvalidInput,
            Self::RewardCountMismatch { .. }
            | Self::AllSamplesSkipped { .. }
            | Self::NonFiniteReturn { .. }
            | Self::Server { .. }
            | Self::NoServerReady { .. }
            | Self::VersionNotLoaded { .. } => ErrorKind::External,
            Self::HttpClient(_) | Self::PrefetcherEnded => ErrorKind::Internal,
        }
    }
}

/// Why a request to one rollout server failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum ServerError {
    #[error("its request queue is full, or other runs are using all of its --max-adapters")]
    Busy,
    #[error("it is unresponsive")]
    Unresponsive,
    /// Only the root cause is displayed, because the outer errors repeat the URL.
    #[error("{}", get_root_cause(.0))]
    Connection(reqwest::Error),
    #[error("the response to {path} was {status}: {message}")]
    HttpStatus { path: String, status: StatusCode, message: String },
    #[error("{TOKEN_VARIABLE} is not its token")]
    Unauthorized(#[source] Box<Self>),
    #[error("the response to {path} is not that of a rollout server")]
    MalformedResponse { path: String, source: serde_json::Error },

    #[error("it runs other weights than {model_name}")]
    BaseModelMismatch { model_name: String },
    #[error("its --max-upload is less than the policy's {mebibytes} MiB")]
    UploadTooLarge { mebibytes: u64 },
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    AdapterExport(#[from] checkpoint::Error),

    /// Every rejection of a generation request is retried, because a server that has restarted rejects requests for
    /// the adapter that it has lost.
    #[error(transparent)]
    GenerationRejected(Box<Self>),
    #[error("it sampled with other weights than {version_name}")]
    VersionMismatch { version_name: String },
    #[error("it returned {actual} samples for {expected} requests")]
    SampleCountMismatch { expected: usize, actual: usize },
    #[error("a sample ended with {finish_reason}")]
    UnexpectedFinishReason { finish_reason: String },
    #[error("a sample has {token_count} tokens, but max_tokens is {max_tokens}")]
    InvalidTokenCount { token_count: usize, max_tokens: usize },
    #[error("a request has failed {attempt_count} times")]
    TooManyAttempts { attempt_count: usize, source: Box<Self> },
}

impl ServerError {
    /// Returns whether the request can succeed later, for example after the server has restarted.
    pub(crate) fn is_retryable(&self) -> bool {
        match self {
            Self::Busy
            | Self::Unresponsive
            | Self::Connection(_)
            | Self::GenerationRejected(_)
            | Self::VersionMismatch { .. }
            | Self::SampleCountMismatch { .. }
            | Self::UnexpectedFinishReason { .. }
            | Self::InvalidTokenCount { .. } => true,
            Self::HttpStatus { status, .. } => status.is_server_error() || *status == StatusCode::REQUEST_TIMEOUT,
            Self::Unauthorized(_)
            | Self::MalformedResponse { .. }
            | Self::BaseModelMismatch { .. }
            | Self::UploadTooLarge { .. }
            | Self::File(_)
            | Self::AdapterExport(_)
            | Self::TooManyAttempts { .. } => false,
        }
    }
}

fn get_root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    error.source().map_or(error, get_root_cause)
}
