//! The errors of a training run.

use std::io;
use std::path::PathBuf;

use common::{Cancelled, ErrorKind, FileError, HasErrorKind, format_bytes};

use crate::config::ConfigError;
use crate::data::DataError;

/// The result of a training operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    /// The run was cancelled, after saving its last complete step.
    #[error("stopped; the same command resumes")]
    Stopped,
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    Device(#[from] ops::Error),
    #[error(transparent)]
    Model(#[from] model::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Settings(#[from] engine::SettingsError),
    #[error(transparent)]
    Tokenizer(#[from] tokenizer::Error),
    #[error(transparent)]
    Environment(#[from] envs::Error),
    #[error(transparent)]
    Rollout(#[from] rollout::Error),
    #[error(transparent)]
    Report(#[from] report::Error),

    #[error("step {step}")]
    InStep { step: usize, source: Box<Self> },
    #[error("evaluating")]
    InEvaluation(#[source] Box<Self>),
    #[error("saving step {step} failed")]
    InCheckpoint { step: usize, source: Box<Self> },
    #[error("copying the weights for the KL term")]
    ReferenceSnapshot(#[source] engine::Error),

    #[error("`model` is within `out`, where the run would overwrite it; choose another `out`")]
    ModelInOutputDirectory,
    #[error(
        "`adapter` is within `out`, where the run would overwrite it; to resume leave it out, or choose another `out`"
    )]
    AdapterInOutputDirectory,
    #[error("{} is not a run directory, and a run would overwrite its {entry_name}; choose another `out`", path.display())]
    NotRunDirectory { path: PathBuf, entry_name: &'static str },
    #[error("the run directory {} cannot be written", path.display())]
    RunDirectoryNotWritable { path: PathBuf, source: io::Error },
    #[error("{} cannot be locked", path.display())]
    RunDirectoryNotLockable { path: PathBuf, source: io::Error },
    #[error("another run is using {}", path.display())]
    RunDirectoryInUse { path: PathBuf },
    #[error(
        "{} has {} but no checkpoint to resume from; choose another `out`",
        path.display(),
        if *is_full_model { "a model" } else { "an adapter" }
    )]
    ResultWithoutCheckpoint { path: PathBuf, is_full_model: bool },
    #[error("{} holds a different run; choose another `out`, or remove that directory", path.display())]
    DifferentRun { path: PathBuf, source: ResumeMismatch },
    #[error("{} has no intact checkpoint; restore one, or choose another `out` and start from `adapter/`", path.display())]
    NoIntactCheckpoint { path: PathBuf, source: FileError },
    #[error(
        "the learning rate or micro_batch_tokens was edited in {}, which is the run's record; undo the edit, and set \
         the new value in an override, as in optim.lr=1e-5, or in another run file",
        path.display()
    )]
    EditedConfigRecord { path: PathBuf },
    #[error("{} is already at step {step}, past steps = {step_count}", path.display())]
    AlreadyPastLastStep { path: PathBuf, step: usize, step_count: usize },
    #[error("{} {mismatch}; leave out [lora] to keep that", path.display())]
    LoraConflictsWithAdapter { path: PathBuf, mismatch: AdapterMismatch },

    #[error("a reward was given, but a run with [sft] does not use one")]
    RewardWithSft,
    #[error("a reward was given, but rl.env computes the reward")]
    RewardWithEnvironment,
    #[error("{model_name} has no tokenizer.json, which rewards need")]
    MissingTokenizer { model_name: String },
    #[error("rl.env needs a model with a chat template")]
    MissingChatTemplate,
    #[error("there are no held-out examples; name their file in data.eval")]
    NoEvalExamples,
    #[error(
        "the servers' log-probabilities differ from the trainer's by {logprob_abs_diff:.2} on average, so they cannot \
         be running its policy"
    )]
    ServerPolicyMismatch { logprob_abs_diff: f64 },
    #[error(
        "the run needs {} ({} for weights, {} for trainable parameters and {} for activations), but {device_name} has \
         {} free; {}; see `halfbyte plan`",
        format_bytes(*required_bytes),
        format_bytes(*weight_bytes),
        format_bytes(*trainable_bytes),
        format_bytes(*activation_bytes),
        format_bytes(*free_bytes),
        format_suggestions(suggestions)
    )]
    InsufficientMemory {
        required_bytes: usize,
        weight_bytes: usize,
        trainable_bytes: usize,
        activation_bytes: usize,
        free_bytes: usize,
        device_name: String,
        suggestions: Vec<String>,
    },
}

fn format_suggestions(suggestions: &[String]) -> String {
    match suggestions {
        [] => "no smaller setting fits".to_owned(),
        _ => format!("it would fit with {}", suggestions.join(", or with ")),
    }
}

impl From<Cancelled> for Error {
    fn from(_: Cancelled) -> Self {
        Self::Stopped
    }
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Stopped => ErrorKind::Cancelled,
            Self::Config(error) => error.kind(),
            Self::Data(error) => error.kind(),
            Self::File(error) => error.kind(),
            Self::Checkpoint(error) => error.kind(),
            Self::Device(error) => error.kind(),
            Self::Model(error) => error.kind(),
            Self::Engine(error) | Self::ReferenceSnapshot(error) => error.kind(),
            Self::Settings(error) => error.kind(),
            Self::Tokenizer(error) => error.kind(),
            Self::Environment(error) => error.kind(),
            Self::Rollout(error) => error.kind(),
            Self::Report(error) => error.kind(),
            Self::InStep { source, .. } | Self::InEvaluation(source) | Self::InCheckpoint { source, .. } => {
                source.kind()
            }
            Self::RunDirectoryNotWritable { .. } | Self::RunDirectoryNotLockable { .. } => ErrorKind::Io,
            Self::ModelInOutputDirectory
            | Self::AdapterInOutputDirectory
            | Self::NotRunDirectory { .. }
            | Self::RunDirectoryInUse { .. }
            | Self::ResultWithoutCheckpoint { .. }
            | Self::DifferentRun { .. }
            | Self::NoIntactCheckpoint { .. }
            | Self::EditedConfigRecord { .. }
            | Self::AlreadyPastLastStep { .. }
            | Self::LoraConflictsWithAdapter { .. }
            | Self::RewardWithSft
            | Self::RewardWithEnvironment
            | Self::MissingTokenizer { .. }
            | Self::MissingChatTemplate
            | Self::NoEvalExamples => ErrorKind::InvalidInput,
            Self::ServerPolicyMismatch { .. } => ErrorKind::External,
            Self::InsufficientMemory { .. } => ErrorKind::OutOfMemory,
        }
    }
}

/// How a run differs from the one whose checkpoints are in its output directory.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum ResumeMismatch {
    #[error("{key} is {current_value}, but was {stored_value}")]
    Setting { key: String, current_value: String, stored_value: String },
    #[error("the `kwargs` of {key} have changed; only credentials such as `api_key` may")]
    Kwargs { key: String },
    #[error("the model's stop tokens (`eos_token_id`) have changed")]
    StopTokens,
    #[error("the model's tokenizer files or the chat template have changed")]
    Tokenizer,
    #[error("reference/ is not the adapter that it started from")]
    Reference,
    #[error("the learning rate decays over {stored_step_count} steps, so `steps` cannot change")]
    DecaySchedule { stored_step_count: usize },
    #[error("the model's weights or config are not those that it was trained on")]
    Model,
    #[error("`adapter` is not the adapter that it started from")]
    InitialAdapter,
    #[error("the examples of data.train or their tokens have changed")]
    TrainingExamples,
}

/// The property of an initial adapter that contradicts a key of `[lora]`.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum AdapterMismatch {
    #[error("has rank {rank} and alpha {alpha}")]
    RankConfig { rank: usize, alpha: f64 },
    #[error("targets {}", match (mlp, attention) {
        (true, true) => "mlp and attention",
        (true, false) => "only mlp",
        (false, _) => "only attention",
    })]
    Targets { mlp: bool, attention: bool },
    #[error("has the layout {}", if *shared_outer { "shared-outer" } else { "per-expert" })]
    Sharing { shared_outer: bool },
}
