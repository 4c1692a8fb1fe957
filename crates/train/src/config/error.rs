//! Errors in a run file or its overrides.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use common::{BoxError, ErrorKind, FileError, HasErrorKind};

/// Why a config was rejected.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum ConfigError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the working directory is not accessible")]
    WorkingDirectory(#[source] io::Error),
    #[error("{}, line {line}: {message}", path.display())]
    InvalidSyntax { path: PathBuf, line: usize, message: String },
    #[error("the config")]
    NotRepresentableInToml(#[source] toml::ser::Error),
    /// Names the file or value in which `source` was found.
    #[error("{config_name}{}", if *has_overrides { " with its overrides" } else { "" })]
    InConfig { config_name: String, has_overrides: bool, source: Box<Self> },
    /// Names the table or key whose validator in another crate returned `source`.
    #[error("{key}")]
    InKey { key: &'static str, source: BoxError },
    /// A key is unknown or missing, or its value has the wrong type. `key` is `None` for the top-level table.
    #[error("{}{message}", key.as_ref().map_or(String::new(), |key| format!("{key}: ")))]
    SchemaMismatch { key: Option<String>, message: String },
    #[error("{key} must be {expected}, but is {value}")]
    InvalidValue { key: &'static str, value: String, expected: String },

    #[error("the override `{assignment}` is not of the form key=value")]
    MalformedOverride { assignment: String },
    #[error("the override `{key:.40}...` nests more than {max_depth} deep")]
    OverrideTooDeep { key: String, max_depth: usize },
    #[error("in the override of `{overridden_key}`, `{key}` is not a table")]
    OverrideOfNonTable { overridden_key: String, key: String },

    #[error("set either `steps` or `epochs`")]
    AmbiguousRunLength,
    #[error("a run has [sft] or [rl]; for both, make two runs")]
    BothSftAndRl,
    #[error("data.train names no file")]
    NoTrainingFiles,
    #[error("lora.targets is empty")]
    NoLoraTargets,
    #[error(
        "lora.rank = 0 trains the model itself, so there can be no `adapter`; merge it with `halfbyte export` first"
    )]
    AdapterWithFullWeights,
    #[error("backward = \"high-precision\" needs lora.rank = 0: LoRA training holds no unquantized experts")]
    HighPrecisionWithLora,
    #[error("optim: min_lr needs a decay, `linear` or `cosine`")]
    MinLrWithoutDecay,
    #[error("rl.env computes the reward, so there can be no rl.reward")]
    RewardWithEnvironment,
    #[error("rl.overlong_buffer does not apply to episodes; put the length penalty in the environment's reward")]
    OverlongBufferWithEnvironment,
    #[error("with rl.temperature = 0 or rl.top_k = 1 all samples are equal, so every advantage is 0")]
    GreedyTrainingSamples,
    #[error("with rl.eval_temperature = 0 all of rl.eval_samples would be equal")]
    RepeatedGreedyEvalSamples,
}

impl ConfigError {
    /// Attaches `key` to the error of another crate's validator.
    pub(super) fn from_key(key: &'static str, source: impl Into<BoxError>) -> Self {
        Self::InKey { key, source: source.into() }
    }
}

impl HasErrorKind for ConfigError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => error.kind(),
            Self::WorkingDirectory(_) => ErrorKind::Io,
            _ => ErrorKind::InvalidInput,
        }
    }
}

/// Returns [`ConfigError::InvalidValue`] unless `is_valid`. `expected` completes the phrase "`key` must be".
pub(super) fn validate_value(
    key: &'static str,
    value: impl Display,
    is_valid: bool,
    expected: impl Display,
) -> Result<(), ConfigError> {
    if is_valid {
        return Ok(());
    }
    Err(ConfigError::InvalidValue { key, value: value.to_string(), expected: expected.to_string() })
}

/// Checks that `count` is in `1..=max_count`.
pub(super) fn validate_count(key: &'static str, count: usize, max_count: usize) -> Result<(), ConfigError> {
    validate_value(key, count, (1..=max_count).contains(&count), format_args!("from 1 to {max_count}"))
}
