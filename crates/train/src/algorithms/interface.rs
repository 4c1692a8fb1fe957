//! What the training loop needs from an algorithm.

use std::sync::Arc;

use checkpoint::TokenizerFiles;
use engine::{AdamWConfig, AdapterId, Engine, ModelFiles};
use envs::Reward;
use jiff::civil::Date;
use ops::Device;
use rollout::TrainingProgress;
use serde_json::Value;
use tokenizer::ChatTokenizer;

use super::setup::AlgorithmSetup;
use crate::config::RunConfig;
use crate::data::{DatasetSummary, ShuffledIndexSampler};
use crate::error::Result;
use crate::metrics::Metrics;

/// The state that training steps change.
pub struct TrainingState<D: Device> {
    pub engine: Engine<D>,
    /// The adapter that trains, or [`AdapterId::BASE`] in full-weight training.
    pub policy: AdapterId,
    /// The reference policy of the KL term, if there is one.
    pub reference: Option<AdapterId>,
    pub index_sampler: ShuffledIndexSampler,
}

/// What a training step or an evaluation logs.
#[derive(Default)]
pub struct StepOutput {
    pub metrics: Metrics,
    /// The lines of the step's file in `rollouts/`.
    pub sample_records: Vec<Value>,
    /// An animation of the episode with the highest reward.
    pub replay_gif: Option<Vec<u8>>,
}

/// The evaluation metric that selects the best policy.
pub struct SelectionMetric {
    pub name: &'static str,
    pub is_maximized: bool,
}

/// Upper bounds on the sequences of one step.
#[derive(Clone, Copy)]
pub struct StepSize {
    pub sequence_count: usize,
    /// The length of a prompt, or of an SFT sequence.
    pub input_tokens: usize,
    /// The number of tokens that a rollout adds to a prompt.
    pub sampled_tokens: usize,
}

pub trait TrainingAlgorithm: Sized {
    const SELECTION_METRIC: SelectionMetric;

    /// Reads and validates the data. It needs no weights, so its errors are reported before they are loaded.
    fn from_setup(setup: AlgorithmSetup) -> Result<Self>;

    fn summarize_dataset(&self) -> DatasetSummary;

    fn get_max_step_size(&self) -> StepSize;

    /// Runs one step. An error before the first optimizer step must leave the policy unchanged.
    fn train_step<D: Device>(
        &mut self,
        state: &mut TrainingState<D>,
        adamw_config: &AdamWConfig,
        progress: TrainingProgress,
    ) -> Result<StepOutput>;

    /// Measures `policy` on the held-out examples.
    fn evaluate_policy<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        progress: TrainingProgress,
    ) -> Result<StepOutput>;

    /// Like [`Self::evaluate_policy`], but never on rollout servers, so `policy` may be any adapter of `engine`.
    fn evaluate_on_trainer<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        progress: TrainingProgress,
    ) -> Result<StepOutput> {
        self.evaluate_policy(engine, policy, progress)
    }

    /// Returns whether evaluations run user code or call a server, whose results no digest of the inputs covers.
    fn has_external_reward(&self) -> bool {
        false
    }

    /// Returns the tokens that end a completion, if the algorithm samples any.
    fn get_stop_token_ids(&self) -> Option<Vec<u32>> {
        None
    }

    /// Formats the first `example_count` training examples as the model sees them.
    fn preview_examples(&self, example_count: usize) -> Result<String>;
}

/// Calls `function` with the tokenizer files of the run of `config`. If the initial adapter is gone, the run's result
/// has a copy of its files.
pub fn use_tokenizer_files<T>(config: &RunConfig, files: &ModelFiles, function: impl FnOnce(TokenizerFiles) -> T) -> T {
    let result_path = config.get_result_path();
    let adapter_directory = config.adapter.as_deref().map(|path| if path.exists() { path } else { &result_path });
    function(TokenizerFiles {
        repository: &files.repository,
        adapter_directory,
        chat_template: config.chat_template.as_deref(),
    })
}

/// Creates the algorithm of `config`. If `config.date`, which chat templates read, is unset, it is set to `stored_date`
/// or else to today.
pub fn create_algorithm<A: TrainingAlgorithm>(
    config: &mut RunConfig,
    files: &ModelFiles,
    stored_date: Option<Date>,
    reward: Option<Box<dyn Reward>>,
) -> Result<A> {
    let date = *config.date.get_or_insert(stored_date.unwrap_or_else(|| jiff::ZonedDateTime::now().date()));
    let tokenizer = use_tokenizer_files(config, files, |files| ChatTokenizer::from_files(files, Some(date)))?;
    let tokenizer = tokenizer.map(Arc::new);
    A::from_setup(AlgorithmSetup { config, model_config: &files.config, tokenizer, reward })
}
