//! The errors of rewards and environments. A variant with a `source` adds context, such as the term or the sample.
#![expect(missing_docs, reason = "the messages document the variants and their fields")]

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use common::{BoxError, Cancelled, ErrorKind, HasErrorKind};
use reqwest::StatusCode;
use serde_json::Value;

use crate::excerpt::format_excerpt;

/// The result type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in creating or running a reward or an environment.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("reward `{name}`")]
    RewardTerm { name: String, source: Box<Self> },
    #[error("{example_name}, sample {sample_number} ({completion_excerpt})")]
    Sample { example_name: String, sample_number: usize, completion_excerpt: String, source: Box<Self> },
    #[error("in a call with this sample and {other_sample_count} more")]
    BatchedCall { other_sample_count: usize, source: PythonError },
    #[error("rl.env")]
    EnvironmentStartup { source: Box<Self> },
    #[error("`{method}`")]
    EnvironmentCall { method: &'static str, source: Box<Self> },
    #[error("{example_name}")]
    InvalidExample { example_name: String, source: ExampleError },
    #[error("{endpoint}")]
    Http { endpoint: String, source: HttpError },

    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Python(#[from] PythonError),
    #[error(transparent)]
    Game(#[from] games::Error),
    #[error(transparent)]
    Cancelled(#[from] Cancelled),

    /// The process of an episode has crashed or timed out, which another of its episodes may have caused.
    #[error(transparent)]
    WorkerFailed(PythonError),
    #[error(
        "{message}; to exclude such samples and continue, set `on_error = \"skip\"` for this reward or environment"
    )]
    SampleFailed { message: String },

    #[error("cannot start {}; set HALFBYTE_PYTHON to use another interpreter", interpreter.display())]
    SpawnInterpreter { interpreter: PathBuf, source: io::Error },
    #[error("the reply of the Python worker is malformed")]
    MalformedReply { source: serde_json::Error },
    #[error("the Python worker replied to call {call_index}, which is not pending")]
    UnexpectedReply { call_index: usize },
    #[error("cannot create the HTTP client")]
    HttpClient { source: reqwest::Error },
    #[error("the reward is a callable that was passed to `halfbyte.train`; pass it again, or set rl.reward")]
    CallableNotProvided,
    #[error("an earlier call of the reward function is still running")]
    CallableStillRunning,
    #[error("the function has a parameter `{parameter}`, but no example has that column; the columns are {columns:?}")]
    MissingColumn { parameter: String, columns: Vec<String> },
    #[error(
        "the result has the keys {actual_keys:?} but no `{}`; set `key` to the key that holds the reward",
        expected_keys.join("` or `")
    )]
    MissingRewardKey { expected_keys: Vec<String>, actual_keys: Vec<String> },
    #[error("the result is {}, which is not a finite number", format_excerpt(text))]
    NonNumericReward { text: String },
    #[error("the reward {value:e} is too large: the weighted sum must fit in an f32")]
    RewardOverflow { value: f64 },
    #[error(
        "the sample has no reward, because `{}` returned None; set `if_none = 0` to accept that",
        term_names.join("` and `")
    )]
    MissingReward { term_names: Vec<String> },
}

impl Error {
    /// Returns whether a method of an environment has failed, as opposed to its startup or a cancellation.
    pub fn is_episode_failure(&self) -> bool {
        matches!(self, Self::EnvironmentCall { source, .. } if source.kind() == ErrorKind::External)
    }

    /// Returns whether another episode in the same process may have caused this failure.
    pub fn is_worker_failure(&self) -> bool {
        matches!(self, Self::EnvironmentCall { source, .. } if matches!(**source, Self::WorkerFailed(_)))
    }
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::RewardTerm { source, .. }
            | Self::Sample { source, .. }
            | Self::EnvironmentStartup { source }
            | Self::EnvironmentCall { source, .. } => source.kind(),
            Self::Game(error) => error.kind(),
            Self::Cancelled(_) => ErrorKind::Cancelled,
            Self::InvalidExample { .. } | Self::Config(_) | Self::CallableNotProvided | Self::MissingColumn { .. } => {
                ErrorKind::InvalidInput
            }
            _ => ErrorKind::External,
        }
    }
}

/// An invalid `rl.reward` or `rl.env`.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("`{key}` must be {expected}, but is {value}")]
    InvalidValue { key: &'static str, value: String, expected: String },
    #[error("`{key}` does not apply to the {category} `{name}`")]
    InapplicableKey { key: &'static str, category: &'static str, name: String },
    #[error("{value} is not a reward; expected a string, a table with `use`, or a list of strings and tables")]
    InvalidRewardType { value: toml::Value },
    #[error("there is no term with a nonzero weight")]
    NoWeightedTerm,
    #[error("the value is not valid TOML; strings in a table or list need quotes")]
    InvalidInlineToml,
    #[error("`{text}` is not a reward; expected one of {builtin_names}, FILE.py:FUNCTION, MODULE:FUNCTION or a URL")]
    UnknownReward { text: String, builtin_names: String },
    #[error("the function name is missing; name a function in the file, as in `{path}:compute_score`")]
    MissingFunctionName { path: String },
    #[error(r#"`regex` requires `pattern`, as in {{ use = "regex", pattern = '^\d+$' }}"#)]
    MissingPattern,
    #[error("the pattern `{pattern}` is invalid: {reason}")]
    InvalidPattern { pattern: String, reason: String },
    #[error("the reward's URL is invalid")]
    InvalidUrl { source: BoxError },
    #[error("the reward's URL must start with http:// or https://")]
    UnsupportedUrlScheme,
    #[error("a password in the reward's URL would be stored in the run directory; use `token_env`")]
    CredentialsInUrl,
    // The value of `token_env` is omitted, because a user may have set it to the token itself.
    #[error("the environment variable that `token_env` names is not set")]
    MissingToken,
    #[error("the token is not a valid HTTP header value")]
    InvalidToken { source: reqwest::header::InvalidHeaderValue },
    #[error("`use` is missing")]
    MissingEnvironment,
    #[error("`{text}` is not an environment; expected nibble, mario, FILE.py:CLASS or MODULE:CLASS")]
    UnknownEnvironment { text: String },
    #[error("mario requires `rom`, the path of your own copy of Super Mario Bros.; nibble requires no ROM")]
    MissingRom,
}

/// The reason why a reward or an environment rejects an example.
#[derive(Debug, thiserror::Error)]
pub enum ExampleError {
    #[error("there is no `label`{}", format_column_list(columns))]
    MissingLabel { columns: Vec<String> },
    #[error("the label is empty")]
    EmptyLabel,
    #[error("the label is an empty list")]
    EmptyLabelList,
    #[error("the label is {label}; write it as a string, so that its text is unambiguous")]
    AmbiguousLabel { label: Value },
    #[error("the label {} does not contain exactly one number", format_excerpt(label))]
    NonNumericLabel { label: String },
    #[error("the label {} is not JSON", format_excerpt(label))]
    NonJsonLabel { label: String, source: serde_json::Error },
    #[error("there is no `level`")]
    MissingLevel,
    #[error("`level` is {value}; expected a non-negative integer")]
    InvalidLevel { value: Value },
    #[error("`reset` has a parameter `{parameter}`, but the example has no such column")]
    MissingResetArgument { parameter: String },
}

fn format_column_list(columns: &[String]) -> String {
    if columns.is_empty() { String::new() } else { format!("; the example has `{}`", columns.join("`, `")) }
}

/// A failure of user code in a Python worker.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PythonError {
    /// An exception, an invalid return value or an exit status, which the worker formatted in its own process.
    #[error("{message}")]
    Reported { message: String },
    #[error("the call did not return within `timeout` ({timeout:?})")]
    Timeout { timeout: Duration },
    #[error("the Python process exited")]
    Disconnected,
}

/// A failed request to a reward server.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error(transparent)]
    Transport(reqwest::Error),
    #[error("the response has status {status} and body {body_excerpt}")]
    Status { status: StatusCode, body_excerpt: String, retry_after: Option<Duration> },
    #[error("there was no response within `timeout` ({timeout:?})")]
    Timeout { timeout: Duration },
    #[error("the response is longer than {max_bytes} bytes")]
    ResponseTooLarge { max_bytes: usize },
    #[error("the response {body_excerpt} is not JSON")]
    NonJsonResponse { body_excerpt: String },
    /// The response is JSON, but holds no valid reward.
    #[error(transparent)]
    InvalidReward(Box<Error>),
}
