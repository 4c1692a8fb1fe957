//! The task of an RL run: its prompts, and the reward function or environment that scores their completions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use common::{ContentHasher, RngKey, escape_control_characters};
use engine::SamplingParams;
use envs::{EnvironmentConfig, Example, Reward, RewardConfig};
use rollout::{
    EncodedPrompt, EpisodeRenderer, MultiTurnGenerator, SingleTurnGenerator, TrajectoryGenerator,
    validate_first_context,
};
use serde_json::Value;
use tokenizer::{Chat, ChatTokenizer};

use super::interface::StepSize;
use super::setup::AlgorithmSetup;
use crate::config::RlConfig;
use crate::data::{
    ColumnConsumer, Dataset, EncodedExample, EncodedRow, EpisodeExample, Prompt, PromptExample, SkipReason,
};
use crate::error::{Error, Result};

impl EncodedExample for Arc<EncodedPrompt> {
    fn max_sequence_length(&self) -> usize {
        self.tokens.len()
    }

    fn hash_content(&self, hasher: &mut ContentHasher) {
        hasher.add_json(&(&self.tokens[..], &self.example.label, &self.example.columns, &self.chat.messages));
    }

    fn free_column_values(&mut self) {
        let prompt = Arc::get_mut(self).expect("a prompt is not shared while it is loaded");
        prompt.example.columns.values_mut().for_each(|value| *value = Value::Null);
    }
}

/// The inputs of every rollout.
pub(super) struct RlTask {
    pub config: RlConfig,
    pub dataset: Dataset<Arc<EncodedPrompt>>,
    pub tokenizer: Arc<ChatTokenizer>,
    /// The sampling parameters of training rollouts.
    pub sampling_params: Arc<SamplingParams>,
    pub root_key: RngKey,
    /// The number of consecutive steps, up to the latest, in which every sample was skipped.
    pub empty_step_count: AtomicUsize,
    /// For episodes, the maximum length of a context and its completion.
    max_context: Option<usize>,
}

impl RlTask {
    /// Loads the prompts, and creates the generator of their trajectories.
    pub fn load_with_generator(mut setup: AlgorithmSetup) -> Result<(Self, Box<dyn TrajectoryGenerator>)> {
        let config = setup.config.rl.clone().unwrap_or_default();
        let reward = setup.reward.take();
        let model_context = setup.model_config.max_position_embeddings;
        let environment_config = config.environment.clone().map(|environment| EnvironmentConfig {
            max_context: environment.max_context.min(model_context),
            ..environment
        });
        let max_context = environment_config.as_ref().map(|environment| environment.max_context);
        let LoadedTask { dataset, tokenizer, generator } = match environment_config {
            Some(_) if reward.is_some() => return Err(Error::RewardWithEnvironment),
            Some(environment_config) => load_multi_turn_task(&setup, environment_config, config.max_tokens)?,
            None => load_single_turn_task(&setup, &config, reward)?,
        };
        let sampling_params = Arc::new(config.get_sampling_params(setup.create_row_encoder().get_stop_token_ids()));
        let root_key = RngKey::new(setup.config.seed);
        Ok((
            Self {
                config,
                dataset,
                tokenizer,
                sampling_params,
                root_key,
                empty_step_count: AtomicUsize::new(0),
                max_context,
            },
            generator,
        ))
    }

    pub fn get_max_step_size(&self) -> StepSize {
        let input_tokens = self.dataset.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
        StepSize {
            sequence_count: self.config.prompts_per_step * self.config.samples_per_prompt,
            input_tokens,
            sampled_tokens: self.max_context.map_or(self.config.max_tokens, |max_context| max_context - input_tokens),
        }
    }

    pub fn preview_examples(&self, generator: &dyn TrajectoryGenerator, example_count: usize) -> Result<String> {
        let mut preview = "The sampled tokens are trained; their position is marked ⟦...⟧.\n".to_owned();
        for prompt in self.dataset.train.iter().take(example_count) {
            let Example { name, label, columns, .. } = &prompt.example;
            let context = generator.get_first_context(prompt)?;
            let text = self.tokenizer.decode_tokens(&context, false)?;
            let column_names: Vec<_> = columns.keys().collect();
            let body = format!("{text}⟦...⟧\nlabel: {label}\ncolumns for the reward: {column_names:?}");
            preview += &format!("\n== {name}: {} tokens\n{}\n", context.len(), escape_control_characters(&body));
        }
        Ok(preview)
    }
}

struct LoadedTask {
    dataset: Dataset<Arc<EncodedPrompt>>,
    tokenizer: Arc<ChatTokenizer>,
    generator: Box<dyn TrajectoryGenerator>,
}

fn list_examples(dataset: &Dataset<Arc<EncodedPrompt>>) -> Vec<&Example> {
    dataset.iter().map(|prompt| &prompt.example).collect()
}

fn load_single_turn_task(
    setup: &AlgorithmSetup,
    config: &RlConfig,
    reward: Option<Box<dyn Reward>>,
) -> Result<LoadedTask> {
    let is_builtin = reward.is_none() && config.reward.as_ref().is_none_or(RewardConfig::has_only_builtin_terms);
    let column_consumer = if is_builtin { ColumnConsumer::BuiltinReward } else { ColumnConsumer::UserCode };
    let dataset = load_single_turn_prompts(setup, column_consumer)?;
    let tokenizer =
        setup.tokenizer.clone().ok_or_else(|| Error::MissingTokenizer { model_name: setup.config.model.clone() })?;
    let mut reward = match reward {
        Some(reward) => reward,
        None => config.reward.clone().unwrap_or_default().create_reward()?,
    };
    reward.validate_examples(&list_examples(&dataset))?;
    let generator = Box::new(SingleTurnGenerator::new(reward, Arc::clone(&tokenizer), config.max_tokens));
    Ok(LoadedTask { dataset, tokenizer, generator })
}

fn load_single_turn_prompts(
    setup: &AlgorithmSetup,
    column_consumer: ColumnConsumer,
) -> Result<Dataset<Arc<EncodedPrompt>>> {
    let encoder = setup.create_row_encoder();
    let parser = setup.create_row_parser();
    let max_length = setup.get_max_example_length(1);
    let has_raw_text_prompt = AtomicBool::new(false);
    let dataset = Dataset::load(setup.config.data.get_files(column_consumer), |name, row| -> Result<_> {
        let PromptExample { prompt, label, columns } = parser.parse_prompt_example(row)?;
        let tokens = encoder.encode_prompt(&prompt)?;
        if tokens.len() > max_length {
            return Ok(EncodedRow::Skipped(SkipReason::TooLong { max_length }));
        }
        engine::validate_tokens(encoder.model_config, &tokens, 1)?;
        let prompt = match prompt {
            Prompt::Tokens(_) => {
                encoder.tokenizer.map(|tokenizer| tokenizer.decode_tokens(&tokens, false)).transpose()?.into()
            }
            Prompt::Text(text) => {
                has_raw_text_prompt.store(true, Ordering::Relaxed);
                text.into()
            }
            Prompt::Chat(chat) => chat.messages.into(),
        };
        let starts_in_reasoning =
            encoder.tokenizer.map_or(Ok(false), |tokenizer| tokenizer.is_reasoning_open(&tokens))?;
        let example = Example { name, prompt, starts_in_reasoning, label, columns };
        Ok(EncodedRow::Example(Arc::new(EncodedPrompt { tokens: tokens.into(), example, chat: Chat::default() })))
    })?;
    if has_raw_text_prompt.into_inner() {
        setup.report_raw_text_prompts();
    }
    Ok(dataset)
}

fn load_multi_turn_task(
    setup: &AlgorithmSetup,
    config: EnvironmentConfig,
    max_tokens_per_turn: usize,
) -> Result<LoadedTask> {
    let tokenizer =
        setup.tokenizer.clone().filter(|tokenizer| tokenizer.has_chat_template()).ok_or(Error::MissingChatTemplate)?;
    let parser = setup.create_row_parser();
    let stop_token_ids = setup.create_row_encoder().get_stop_token_ids();
    let max_length = setup.get_max_example_length(1);
    let dataset = Dataset::load(setup.config.data.get_files(ColumnConsumer::UserCode), |name, row| -> Result<_> {
        let EpisodeExample { chat, label, columns } = parser.parse_episode_example(row)?;
        let renderer = EpisodeRenderer { tokenizer: &tokenizer, chat: &chat, stop_token_ids: &stop_token_ids };
        let tokens = renderer.encode_shared_prefix()?;
        if tokens.len() > max_length {
            return Ok(EncodedRow::Skipped(SkipReason::TooLong { max_length }));
        }
        // At least one token of the first observation or the generation prompt follows the shared prefix.
        validate_first_context(tokens.len() + 1, config.max_context)?;
        let example = Example { name, prompt: chat.messages.clone().into(), label, columns, ..Example::default() };
        Ok(EncodedRow::Example(Arc::new(EncodedPrompt { tokens: tokens.into(), example, chat })))
    })?;
    let mut environment = config.create_environment()?;
    environment.validate_examples(&list_examples(&dataset))?;
    let generator =
        MultiTurnGenerator::new(environment, config, Arc::clone(&tokenizer), stop_token_ids, max_tokens_per_turn);
    Ok(LoadedTask { dataset, tokenizer, generator: Box::new(generator) })
}
