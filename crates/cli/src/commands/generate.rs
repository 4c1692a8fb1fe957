//! `halfbyte generate`: samples completions and prints them as JSON lines.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args, value_parser};
use common::RngKey;
use distributed::RankContext;
use engine::{Completion, FinishReason, SamplingParams};
use ops::Device;
use rollout::{GroupRequest, LocalSource, generate_completion_groups};
use serde::Serialize;
use tokenizer::ChatTokenizer;
use tracing::warn;
use train::data::{Row, RowEncoder, read_rows};

use crate::policy_options::{LoadedPolicy, OUTPUT_CHUNK_SIZE, PolicyFiles, PolicyOptions, print_json_line};
use crate::ranks::run_on_driver;

#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true).args(["prompt", "input"]), allow_negative_numbers = true)]
pub struct GenerateArgs {
    /// A single prompt
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// A file whose rows have input_ids, prompt or messages
    #[arg(long, value_name = "F.jsonl")]
    input: Option<PathBuf>,
    /// The number of completions per prompt
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1 << 20))]
    samples: u32,
    /// The maximum number of tokens in a completion
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// The sampling temperature; 0 selects greedy decoding
    #[arg(long, default_value_t = 1.0)]
    temperature: f32,
    /// Nucleus sampling: sample from the smallest set of tokens with this cumulative probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// Sample from the TOP_K most likely tokens; 0 disables the limit
    #[arg(long, default_value_t = 0)]
    top_k: usize,
    /// The random seed; the same seed gives the same completions
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    policy: PolicyOptions,
}

#[derive(Serialize)]
struct GenerateOutput<'a> {
    input_ids: &'a [u32],
    output_ids: &'a [u32],
    logprobs: &'a [f32],
    /// The decoded completion, or null if the model has no tokenizer.
    text: Option<String>,
}

struct EncodedPrompts {
    prompts: Vec<Arc<[u32]>>,
    /// Whether a string prompt was encoded as raw text although the model has a chat template.
    bypasses_chat_template: bool,
}

impl GenerateArgs {
    pub fn run_command(&self) -> Result<()> {
        run_on_driver!(self.policy.device, self.policy.parallel, |context| self.generate_completions(context))
            .unwrap_or(Ok(()))
    }

    fn generate_completions<D: Device>(&self, context: RankContext<D>) -> Result<()> {
        let files = PolicyFiles::open(&self.policy)?;
        let encoder = files.create_row_encoder(true);
        let sampling_params = Arc::new(SamplingParams {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            stop_token_ids: encoder.get_stop_token_ids(),
            ..SamplingParams::default()
        });
        sampling_params.validate_values()?;
        let EncodedPrompts { prompts, bypasses_chat_template } = self.encode_prompts(encoder)?;
        let LoadedPolicy { mut engine, adapter } = files.load_policy(context)?;
        if bypasses_chat_template {
            warn!("a string prompt is encoded as raw text; add --chat to send it as a user message");
        }
        let sample_count = self.samples as usize;
        let create_group = |(index, prompt)| GroupRequest { prompt, rng_key: RngKey::new(self.seed).fold_in(index) };
        let groups: Vec<_> = (0..).zip(prompts).map(create_group).collect();
        let mut source = LocalSource::new(&mut engine, adapter);
        for chunk in groups.chunks(OUTPUT_CHUNK_SIZE.div_ceil(sample_count)) {
            let get_max_tokens = |_| self.max_tokens as usize;
            let results =
                generate_completion_groups(&mut source, chunk, sample_count, get_max_tokens, &sampling_params)?;
            for (group, completions) in chunk.iter().zip(results) {
                for completion in completions {
                    print_completion(files.tokenizer.as_ref(), &group.prompt, &completion)?;
                }
            }
        }
        Ok(())
    }

    fn encode_prompts(&self, encoder: RowEncoder) -> Result<EncodedPrompts> {
        let mut bypasses_chat_template = false;
        let mut encode_row = |row: Row| {
            bypasses_chat_template |= encoder.bypasses_chat_template(&row);
            encoder.encode_row(&row).map(Arc::from)
        };
        let prompts = match &self.input {
            Some(path) => read_rows(path, encode_row)?,
            None => {
                vec![encode_row(Row::from_iter([("prompt".into(), self.prompt.clone().into())])).context("--prompt")?]
            }
        };
        Ok(EncodedPrompts { prompts, bypasses_chat_template })
    }
}

fn print_completion(tokenizer: Option<&ChatTokenizer>, prompt: &[u32], completion: &Completion) -> Result<()> {
    let text_length = completion.tokens.len() - usize::from(completion.finish_reason == FinishReason::Stop);
    let text =
        tokenizer.map(|tokenizer| tokenizer.decode_continuation(prompt, &completion.tokens[..text_length], true));
    print_json_line(&GenerateOutput {
        input_ids: prompt,
        output_ids: &completion.tokens,
        logprobs: &completion.logprobs,
        text: text.transpose()?,
    })
}
