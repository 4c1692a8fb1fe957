//! `halfbyte score`: prints the log-probabilities of given sequences as JSON lines.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use common::ProgressSpan;
use distributed::RankContext;
use engine::{Datum, TokenScore, validate_temperature};
use ops::Device;
use serde::Serialize;
use train::data::read_rows;

use crate::logging::suspend_progress_bars;
use crate::policy_options::{LoadedPolicy, OUTPUT_CHUNK_SIZE, PolicyFiles, PolicyOptions, print_json_line};
use crate::ranks::run_on_driver;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct ScoreArgs {
    /// A file whose rows have input_ids, prompt or messages; a row's output_ids, if any, are appended
    #[arg(long, value_name = "F.jsonl")]
    input: PathBuf,
    /// The divisor of the logits
    #[arg(long, default_value_t = 1.0)]
    temperature: f32,
    #[command(flatten)]
    policy: PolicyOptions,
}

#[derive(Serialize)]
struct ScoreOutput {
    logprobs: Vec<f32>,
}

impl ScoreArgs {
    pub fn run_command(&self) -> Result<()> {
        run_on_driver!(self.policy.device, self.policy.parallel, |context| self.score_rows(context)).unwrap_or(Ok(()))
    }

    fn score_rows<D: Device>(&self, context: RankContext<D>) -> Result<()> {
        validate_temperature(self.temperature)?;
        let files = PolicyFiles::open(&self.policy)?;
        let encoder = files.create_row_encoder(false);
        let data = read_rows(&self.input, |row| {
            encoder.encode_row_with_output(&row).map(|tokens| Datum::new(tokens, 1).with_temperature(self.temperature))
        })?;
        let LoadedPolicy { mut engine, adapter } = files.load_policy(context)?;
        let progress = ProgressSpan::new("scoring", Some(data.len()));
        for chunk in data.chunks(OUTPUT_CHUNK_SIZE) {
            let scores = engine.score_with_progress(adapter, chunk, |datum_count| progress.advance_by(datum_count))?;
            suspend_progress_bars(|| scores.iter().try_for_each(|token_scores| print_logprobs(token_scores)))?;
        }
        Ok(())
    }
}

fn print_logprobs(token_scores: &[TokenScore]) -> Result<()> {
    print_json_line(&ScoreOutput { logprobs: token_scores.iter().map(|score| score.logprob).collect() })
}
