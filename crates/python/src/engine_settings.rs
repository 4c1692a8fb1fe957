//! The keyword arguments of `halfbyte.Engine`.

use std::path::PathBuf;

use anyhow::Result;
use checkpoint::TokenizerFiles;
use common::parse_json;
use distributed::RankContext;
use engine::{AdapterId, DeviceChoice, Engine, ModelFiles, Precision};
use model::BackwardMode;
use ops::Device;
use serde::Deserialize;
use train::config::{LoraConfig, validate_micro_batch_tokens};

#[derive(Deserialize)]
pub struct EngineSettings {
    pub model: String,
    pub adapter: Option<PathBuf>,
    pub allow_other_base_model: bool,
    lora: Option<LoraConfig>,
    pub seed: u64,
    pub device: DeviceChoice,
    pub chat: bool,
    pub system: Option<String>,
    chat_template: Option<PathBuf>,
    pub date: Option<jiff::civil::Date>,
    micro_batch_tokens: Option<usize>,
    backward: Option<BackwardMode>,
    #[serde(skip)]
    pub precision: Precision,
}

impl EngineSettings {
    /// Parses and validates one flat object, which also holds the keys of [`Precision`].
    pub fn from_json(json: &str) -> Result<Self> {
        let value = serde_json::from_str(json)?;
        let precision = Precision { weights: parse_json(&value)?, ..parse_json(&value)? };
        let settings = Self { precision, ..parse_json(&value)? };
        validate_micro_batch_tokens(settings.micro_batch_tokens)?;
        settings
            .lora
            .clone()
            .unwrap_or_default()
            .validate_combination(settings.adapter.as_deref(), settings.backward)?;
        Ok(settings)
    }

    /// Returns the tokenizer files of the policy.
    pub fn get_tokenizer_files<'a>(&'a self, files: &'a ModelFiles) -> TokenizerFiles<'a> {
        TokenizerFiles {
            repository: &files.repository,
            adapter_directory: self.adapter.as_deref(),
            chat_template: self.chat_template.as_deref(),
        }
    }

    /// Loads the model. Returns the engine and its policy, which is the base model without `adapter` and `lora`.
    pub fn create_engine<D: Device>(&self, device: D, files: &ModelFiles) -> Result<(Engine<D>, AdapterId)> {
        let lora = self.lora.clone().unwrap_or_default();
        let metadata = files.resolve_metadata(&self.precision, self.adapter.as_deref())?;
        let config = files.create_engine_config(1, metadata, lora.get_backward_mode(self.backward))?;
        let mut engine = Engine::new(RankContext::single(device), &config)?;
        engine.tokenizer_overrides = self.get_tokenizer_files(files).read_overrides()?;
        engine.limits.max_batch_tokens = self.micro_batch_tokens.unwrap_or(engine.limits.max_batch_tokens);
        let policy = match self.adapter.is_some() || self.lora.is_some() {
            true => train::add_initial_policy(&mut engine, &lora, self.adapter.as_deref(), self.seed)?,
            false => AdapterId::BASE,
        };
        Ok((engine, policy))
    }
}
