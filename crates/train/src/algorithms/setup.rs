//! The inputs from which an algorithm loads its dataset.

use std::sync::Arc;

use envs::Reward;
use model::ModelConfig;
use tokenizer::ChatTokenizer;
use tracing::info;

use crate::config::RunConfig;
use crate::data::{RowEncoder, RowParser};

pub struct AlgorithmSetup<'a> {
    pub config: &'a RunConfig,
    pub model_config: &'a ModelConfig,
    pub tokenizer: Option<Arc<ChatTokenizer>>,
    /// The reward to use in place of `rl.reward`.
    pub reward: Option<Box<dyn Reward>>,
}

impl AlgorithmSetup<'_> {
    pub fn create_row_encoder(&self) -> RowEncoder<'_> {
        RowEncoder {
            model_config: self.model_config,
            tokenizer: self.tokenizer.as_deref(),
            is_chat: self.config.data.is_chat,
            system_prompt: self.config.data.system_prompt.as_deref(),
            add_generation_prompt: true,
        }
    }

    pub fn create_row_parser(&self) -> RowParser<'_> {
        RowParser {
            columns: self.config.data.columns.clone(),
            template_variables: self.config.data.chat_template_kwargs.clone(),
            ..self.create_row_encoder().create_row_parser()
        }
    }

    /// Returns the maximum length of an example, if `reserved_count` further tokens must fit in the model's context.
    pub fn get_max_example_length(&self, reserved_count: usize) -> usize {
        let max_length = self.config.data.max_length.unwrap_or(usize::MAX);
        max_length.min(self.model_config.max_position_embeddings - reserved_count)
    }

    /// Reports that the dataset has raw text prompts, if the model is a chat model: that is rarely intended.
    pub fn report_raw_text_prompts(&self) {
        if self.tokenizer.as_deref().is_some_and(ChatTokenizer::has_chat_template) {
            info!("string prompts are raw text; set data.chat = true to send them as a user message");
        }
    }
}
