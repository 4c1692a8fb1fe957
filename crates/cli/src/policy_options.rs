//! The options that `generate` and `score` share: the policy to load, and how input rows are tokenized.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use checkpoint::TokenizerFiles;
use clap::Args;
use distributed::RankContext;
use engine::{AdapterId, DeviceChoice, Engine, ModelFiles, ParallelOptions, Precision};
use model::{AdapterMode, AdapterSource};
use ops::Device;
use serde::Serialize;
use tokenizer::ChatTokenizer;
use train::data::RowEncoder;

/// The number of sequences that are processed before their results are printed.
pub const OUTPUT_CHUNK_SIZE: usize = 4096;

#[derive(Args)]
pub struct PolicyOptions {
    /// The model: a directory or a Hub id
    #[arg(long)]
    model: String,
    /// The directory of a PEFT adapter
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Use an adapter although it was trained on other weights than the model's
    #[arg(long)]
    allow_other_base_model: bool,
    /// The device to run on
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub device: DeviceChoice,
    #[command(flatten)]
    pub parallel: ParallelOptions,
    /// Format a string prompt as a user message with the chat template
    #[arg(long)]
    chat: bool,
    /// The system message for chats that have none; implies --chat
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// A Jinja file that replaces the chat template of the model and the adapter
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The date that is passed to the chat template [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    date: Option<jiff::civil::Date>,
    #[command(flatten)]
    precision: Precision,
}

/// The files of a policy. Inputs are validated against them before any weights are loaded.
pub struct PolicyFiles<'a> {
    options: &'a PolicyOptions,
    model_files: ModelFiles,
    pub tokenizer: Option<ChatTokenizer>,
}

/// An engine, and the id of the adapter that the options name.
pub struct LoadedPolicy<D: Device> {
    pub engine: Engine<D>,
    pub adapter: AdapterId,
}

impl<'a> PolicyFiles<'a> {
    pub fn open(options: &'a PolicyOptions) -> Result<Self> {
        let model_files = ModelFiles::open(&options.model)?
            .with_parallel_options(options.parallel)
            .with_other_base_model_allowed(options.allow_other_base_model);
        model_files.validate_adapter(options.adapter.as_deref())?;
        let tokenizer_files = TokenizerFiles {
            repository: &model_files.repository,
            adapter_directory: options.adapter.as_deref(),
            chat_template: options.chat_template.as_deref(),
        };
        let tokenizer = ChatTokenizer::from_files(tokenizer_files, options.date)?;
        Ok(Self { options, model_files, tokenizer })
    }

    pub fn create_row_encoder(&self, add_generation_prompt: bool) -> RowEncoder<'_> {
        RowEncoder {
            model_config: &self.model_files.config,
            tokenizer: self.tokenizer.as_ref(),
            is_chat: self.options.chat,
            system_prompt: self.options.system.as_deref(),
            add_generation_prompt,
        }
    }

    pub fn load_policy<D: Device>(&self, context: RankContext<D>) -> Result<LoadedPolicy<D>> {
        let adapter_directory = self.options.adapter.as_deref();
        let metadata = self.model_files.resolve_metadata(&self.options.precision, adapter_directory)?;
        let engine_config = self.model_files.create_engine_config(context.world_size(), metadata, None)?;
        let mut engine = Engine::new(context, &engine_config)?;
        let adapter = match adapter_directory {
            Some(directory) => {
                engine.add_adapter(&AdapterSource::Directory(directory.into()), AdapterMode::Inference)?
            }
            None => AdapterId::BASE,
        };
        Ok(LoadedPolicy { engine, adapter })
    }
}

/// Prints `value` as one line of JSON. An `f32` is written in the shortest form that parses to the same `f32`.
pub fn print_json_line(value: &impl Serialize) -> Result<()> {
    // JSON need not escape DEL and the C1 controls, but terminals interpret them.
    let mut line = String::new();
    for character in serde_json::to_string(value)?.chars() {
        match character.is_control() {
            true => line += &format!("\\u{:04x}", u32::from(character)),
            false => line.push(character),
        }
    }
    Ok(writeln!(io::stdout(), "{line}")?)
}
