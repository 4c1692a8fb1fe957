//! Supervised fine-tuning: maximize the likelihood of the completions in the dataset.
//!
//! The engine packs the sequences of a step into prefix trees. So there is no padding, no sequence attends to another,
//! and a shared system message is computed once per micro-batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use common::{ContentHasher, ProgressSpan, escape_control_characters};
use engine::{AdamWConfig, AdapterId, Datum, Engine, Loss, TokenScore};
use ops::Device;
use rollout::TrainingProgress;
use tokenizer::ChatTokenizer;

use super::interface::{SelectionMetric, StepOutput, StepSize, TrainingAlgorithm, TrainingState};
use super::setup::AlgorithmSetup;
use crate::data::{
    ColumnConsumer, DataError, Dataset, DatasetSummary, EncodedExample, EncodedRow, SftExample, SkipReason,
};
use crate::error::{Error, Result};
use crate::losses::CrossEntropyLoss;
use crate::metrics::Metrics;
use crate::statistics::compute_mean;

/// The sequences of one example. A chat has several if its template rewrites earlier turns.
struct EncodedSftExample {
    /// The file and line of the example.
    name: String,
    data: Vec<Datum>,
}

impl EncodedExample for EncodedSftExample {
    fn max_sequence_length(&self) -> usize {
        self.data.iter().map(|datum| datum.tokens.len()).max().unwrap_or(0)
    }

    fn hash_content(&self, hasher: &mut ContentHasher) {
        hasher.add_json(&self.data.iter().map(|datum| (&datum.tokens, &datum.targets)).collect::<Vec<_>>());
    }
}

pub struct SftAlgorithm {
    dataset: Dataset<EncodedSftExample>,
    batch_size: usize,
    tokenizer: Option<Arc<ChatTokenizer>>,
}

impl TrainingAlgorithm for SftAlgorithm {
    const SELECTION_METRIC: SelectionMetric = SelectionMetric { name: "eval/loss", is_maximized: false };

    fn from_setup(setup: AlgorithmSetup) -> Result<Self> {
        if setup.reward.is_some() {
            return Err(Error::RewardWithSft);
        }
        let encoder = setup.create_row_encoder();
        let parser = setup.create_row_parser();
        let max_length = setup.get_max_example_length(0);
        let has_raw_text_prompt = AtomicBool::new(false);
        let dataset = Dataset::load(setup.config.data.get_files(ColumnConsumer::None), |name, row| {
            if parser.is_undesirable(row)? {
                return Ok(EncodedRow::Skipped(SkipReason::Undesirable));
            }
            let example = parser.parse_sft_example(row)?;
            if matches!(&example, SftExample::Text { prompt, .. } if !prompt.is_empty()) {
                has_raw_text_prompt.store(true, Ordering::Relaxed);
            }
            let data = encoder.encode_sft_example(example, max_length)?;
            Ok::<_, DataError>(match data {
                Some(data) => EncodedRow::Example(EncodedSftExample { name, data }),
                None => EncodedRow::Skipped(SkipReason::TooLong { max_length }),
            })
        })?;
        if has_raw_text_prompt.into_inner() {
            setup.report_raw_text_prompts();
        }
        Ok(Self { dataset, batch_size: setup.config.examples_per_step(), tokenizer: setup.tokenizer })
    }

    fn summarize_dataset(&self) -> DatasetSummary {
        self.dataset.compute_summary()
    }

    fn get_max_step_size(&self) -> StepSize {
        StepSize {
            sequence_count: self.batch_size * self.dataset.iter().map(|example| example.data.len()).max().unwrap_or(1),
            input_tokens: self.dataset.iter().map(EncodedExample::max_sequence_length).max().unwrap_or(0),
            sampled_tokens: 0,
        }
    }

    fn train_step<D: Device>(
        &mut self,
        state: &mut TrainingState<D>,
        adamw_config: &AdamWConfig,
        _: TrainingProgress,
    ) -> Result<StepOutput> {
        let start = Instant::now();
        let data = collect_data(state.index_sampler.sample_examples(&self.dataset.train, self.batch_size));
        let mut loss = CrossEntropyLoss::new(&data);
        let progress = ProgressSpan::new("training", Some(data.len()));
        let output =
            state.engine.forward_backward(state.policy, &data, &mut |datum: &Datum, scores: &[TokenScore]| {
                progress.advance_by(1);
                loss.compute_gradients(datum, scores)
            })?;
        let grad_norm = state.engine.optim_step(state.policy, adamw_config)?;

        let step_seconds = start.elapsed().as_secs_f64();
        let metrics = Metrics::from_iter([
            ("train/loss", loss.mean_loss()),
            ("train/entropy_loss", loss.mean_entropy()),
            ("train/grad_norm", grad_norm),
            ("train/lr-pg_0", adamw_config.lr),
            ("train/tokens", output.token_count as f64),
            ("train/loss_tokens", loss.target_count()),
            ("perf/step_time", step_seconds),
            ("perf/actor_train_tok_per_s", output.token_count as f64 / step_seconds),
        ]);
        Ok(StepOutput { metrics, ..StepOutput::default() })
    }

    fn evaluate_policy<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        _: TrainingProgress,
    ) -> Result<StepOutput> {
        let data = collect_data(&self.dataset.eval);
        let progress = ProgressSpan::new("evaluating", Some(data.len()));
        let scores = engine.score_with_progress(policy, &data, |scored_count| progress.advance_by(scored_count))?;
        let loss = compute_mean(scores.iter().flatten().map(|score| -f64::from(score.logprob)));
        Ok(StepOutput { metrics: Metrics::from_iter([(Self::SELECTION_METRIC.name, loss)]), ..StepOutput::default() })
    }

    fn preview_examples(&self, example_count: usize) -> Result<String> {
        let iter_data = || self.dataset.train.iter().flat_map(|example| &example.data);
        let token_count: usize = iter_data().map(|datum| datum.tokens.len()).sum();
        let target_count: usize = iter_data().map(|datum| datum.targets.len()).sum();
        let mut preview = format!("{target_count} of {token_count} tokens are trained; they are marked ⟦like this⟧.\n");
        for EncodedSftExample { name, data } in self.dataset.train.iter().take(example_count) {
            for datum in data {
                let text = escape_control_characters(&format_datum(self.tokenizer.as_deref(), datum)?);
                preview += &format!("\n== {name}: {} of {} tokens\n{text}\n", datum.targets.len(), datum.tokens.len());
            }
        }
        Ok(preview)
    }
}

fn collect_data<'a>(examples: impl IntoIterator<Item = &'a EncodedSftExample>) -> Vec<Datum> {
    examples.into_iter().flat_map(|example| example.data.iter().cloned()).collect()
}

/// Returns the text of `datum`, or its token ids if there is no tokenizer, with each run of targets in brackets.
fn format_datum(tokenizer: Option<&ChatTokenizer>, datum: &Datum) -> Result<String> {
    let is_target = |position: &usize| datum.targets.binary_search(position).is_ok();
    let positions: Vec<usize> = (0..datum.tokens.len()).collect();
    let format_run = |run: &[usize]| {
        let tokens = &datum.tokens[run[0]..][..run.len()];
        let text = match tokenizer {
            Some(tokenizer) => tokenizer.decode_tokens(tokens, false)?,
            None => format!("{tokens:?}"),
        };
        Ok(if is_target(&run[0]) { format!("⟦{text}⟧") } else { text })
    };
    positions.chunk_by(|left, right| is_target(left) == is_target(right)).map(format_run).collect()
}
