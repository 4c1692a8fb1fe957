//! The content that must be unchanged for a run to resume: its model, tokenizer, initial adapter and examples.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use checkpoint::{MODEL_CONFIG_FILE, ModelRepository, TensorReader};
use common::{ContentHasher, FileError};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::RunConfig;
use crate::error::{Result, ResumeMismatch};
use crate::file_digest::{hash_files, list_entries};

/// The files of a model that determine how completions are decoded and how the turns of episodes are encoded.
const TOKENIZER_FILE_NAMES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

/// The digests of a run's inputs, which each checkpoint records. Older checkpoints lack those that have a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputDigests {
    model: String,
    /// The digest of the inodes, sizes and timestamps of the model's files, when `model` was computed.
    #[serde(default)]
    model_file_status: String,
    adapter: Option<String>,
    #[serde(rename = "rows")]
    train_examples: String,
    /// Only in RL. In SFT, the tokens of the examples reflect all that the tokenizer contributes.
    #[serde(default)]
    tokenizer: Option<String>,
    #[serde(default)]
    stop_token_ids: Option<Vec<u32>>,
    /// The run's copy of the initial adapter, if the KL term uses it.
    #[serde(default)]
    reference: Option<String>,
}

/// [`InputDigests`] whose model digest is computed on another thread, while the ranks load the weights.
pub struct PendingDigests {
    digests: InputDigests,
    model_thread: Option<JoinHandle<Result<String, FileError>>>,
}

impl PendingDigests {
    /// Hashes the inputs. The model's digest in `stored` is kept if no file of the model was touched since, and the
    /// initial adapter's if its directory is gone, because a resumed run no longer needs it.
    pub fn start_hashing(
        config: &RunConfig,
        model: &ModelRepository,
        train_digest: String,
        stop_token_ids: Option<Vec<u32>>,
        stored: Option<&InputDigests>,
    ) -> Result<Self> {
        let adapter = match (&config.adapter, stored.and_then(|stored| stored.adapter.as_ref())) {
            (Some(directory), Some(digest)) if !directory.exists() => Some(digest.clone()),
            (Some(directory), _) => Some(hash_adapter(directory)?),
            (None, _) => None,
        };
        let tokenizer = config.rl.is_some().then(|| hash_tokenizer_files(config, model)).transpose()?;
        // Opening the reader downloads the tensor files of a Hub model.
        TensorReader::from_repository(model)?;
        let config_path = model.get_required_file(MODEL_CONFIG_FILE)?;
        let model_file_status = hash_file_status(&config_path)?;
        let unchanged = stored.filter(|stored| stored.model_file_status == model_file_status);
        let digests = InputDigests {
            model: unchanged.map(|stored| stored.model.clone()).unwrap_or_default(),
            model_file_status,
            adapter,
            train_examples: train_digest,
            tokenizer,
            stop_token_ids,
            reference: None,
        };
        let model_thread = unchanged.is_none().then(|| std::thread::spawn(move || hash_weights(&config_path)));
        Ok(Self { digests, model_thread })
    }

    /// Compares the digests that are available before the weights are loaded.
    pub fn validate_unchanged(&self, stored: &InputDigests) -> Result<(), ResumeMismatch> {
        let current = &self.digests;
        if current.adapter != stored.adapter {
            Err(ResumeMismatch::InitialAdapter)
        } else if current.train_examples != stored.train_examples {
            Err(ResumeMismatch::TrainingExamples)
        } else if stored.stop_token_ids.is_some() && current.stop_token_ids != stored.stop_token_ids {
            Err(ResumeMismatch::StopTokens)
        } else if stored.tokenizer.is_some() && current.tokenizer != stored.tokenizer {
            Err(ResumeMismatch::Tokenizer)
        } else {
            Ok(())
        }
    }

    pub fn wait_for_digests(mut self) -> Result<InputDigests, FileError> {
        if let Some(thread) = self.model_thread {
            self.digests.model = thread.join().expect("hashing does not panic")?;
        }
        Ok(self.digests)
    }
}

impl InputDigests {
    /// Hashes the run's copy of its initial adapter, if `directory` exists.
    pub fn add_reference(&mut self, directory: &Path) -> Result<(), FileError> {
        self.reference = directory.exists().then(|| hash_adapter(directory)).transpose()?;
        Ok(())
    }

    /// Compares the digests that [`PendingDigests::validate_unchanged`] omits.
    pub fn validate_weights_unchanged(&self, stored: &Self) -> Result<(), ResumeMismatch> {
        if self.model != stored.model {
            Err(ResumeMismatch::Model)
        } else if stored.reference.is_some() && self.reference != stored.reference {
            Err(ResumeMismatch::Reference)
        } else {
            Ok(())
        }
    }
}

/// Returns the safetensors files in the directory of `config_path`.
fn list_tensor_files(config_path: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut paths = list_entries(config_path.parent().expect("a file has a parent directory"))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    Ok(paths)
}

/// Returns the digest of a JSON config and of the safetensors files in its directory.
fn hash_weights(config_path: &Path) -> Result<String, FileError> {
    let mut hasher = ContentHasher::default();
    hasher.add_json(&common::read_json::<Value>(config_path)?);
    hash_files(hasher, &list_tensor_files(config_path)?)
}

fn hash_adapter(directory: &Path) -> Result<String, FileError> {
    hash_weights(&directory.join("adapter_config.json"))
}

/// Returns a digest that changes when a file that [`hash_weights`] reads is written or replaced.
fn hash_file_status(config_path: &Path) -> Result<String, FileError> {
    let mut hasher = ContentHasher::default();
    for path in list_tensor_files(config_path)?.iter().map(PathBuf::as_path).chain([config_path]) {
        let status = path.metadata().map_err(|error| FileError::from_io(path, error))?;
        hasher.add_json(&(status.ino(), status.size(), status.mtime(), status.ctime(), status.ctime_nsec()));
    }
    Ok(hasher.finish_hex())
}

fn hash_tokenizer_files(config: &RunConfig, model: &ModelRepository) -> Result<String> {
    let mut paths = Vec::new();
    for file_name in TOKENIZER_FILE_NAMES {
        paths.extend(model.get_optional_file(file_name)?);
    }
    paths.extend(config.chat_template.clone());
    Ok(hash_files(ContentHasher::default(), &paths)?)
}
