//! Tokenizes rows and examples for a model.

use engine::{Datum, validate_tokens};
use model::ModelConfig;
use tokenizer::{ChatTokenizer, MaskedSequence, get_stop_token_ids, mask_chat, mask_completion};

use super::error::{DataError, Result};
use super::example::{Prompt, SftExample};
use super::row::Row;
use super::row_parser::RowParser;
use super::token_columns::parse_output_ids;

/// Converts rows to token ids that are valid for a model.
#[derive(Clone, Copy)]
pub struct RowEncoder<'a> {
    /// The config that token ids and lengths are validated against.
    pub model_config: &'a ModelConfig,
    /// The model's tokenizer, if it has one.
    pub tokenizer: Option<&'a ChatTokenizer>,
    /// Whether a string prompt is a user message instead of raw text.
    pub is_chat: bool,
    /// The system message of chats that have none. It implies `is_chat`.
    pub system_prompt: Option<&'a str>,
    /// Whether the model will generate a completion after the tokens.
    pub add_generation_prompt: bool,
}

impl<'a> RowEncoder<'a> {
    /// Returns the validated tokens of the prompt of `row`.
    pub fn encode_row(&self, row: &Row) -> Result<Vec<u32>> {
        let tokens = self.encode_prompt(&self.create_row_parser().parse_prompt(row)?)?;
        validate_tokens(self.model_config, &tokens, self.add_generation_prompt.into())?;
        Ok(tokens)
    }

    /// Like [`Self::encode_row`], but appends the row's `output_ids`, which the output of `generate` has.
    pub fn encode_row_with_output(&self, row: &Row) -> Result<Vec<u32>> {
        let mut tokens = self.encode_row(row)?;
        tokens.extend(parse_output_ids(row)?.unwrap_or_default());
        validate_tokens(self.model_config, &tokens, 0)?;
        Ok(tokens)
    }

    /// Tokenizes `prompt` without validating the tokens against the model.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(match prompt {
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Text(text) if self.add_generation_prompt => self.require_tokenizer()?.encode_text(text, true)?,
            Prompt::Text(text) => self.require_tokenizer()?.encode_document(text)?,
            Prompt::Chat(chat) => {
                self.require_tokenizer()?.encode_chat(&chat.messages, &chat.variables, self.add_generation_prompt)?
            }
        })
    }

    /// Returns the training data of `example`, or `None` if one of its sequences has more than `max_length` tokens.
    pub fn encode_sft_example(&self, example: SftExample, max_length: usize) -> Result<Option<Vec<Datum>>> {
        let stop_token_ids = self.get_stop_token_ids();
        let sequences = match example {
            SftExample::Tokens(sequence) => Some(vec![sequence]),
            SftExample::Text { prompt, completion } => {
                Some(vec![mask_completion(self.require_tokenizer()?, &prompt, &completion, &stop_token_ids)?])
            }
            SftExample::Chat { chat, trained_indices } => {
                mask_chat(self.require_tokenizer()?, &chat, &trained_indices, &stop_token_ids, max_length)?
            }
        };
        let Some(sequences) = sequences else { return Ok(None) };
        let mut data = Vec::with_capacity(sequences.len());
        for MaskedSequence { tokens, targets } in sequences {
            if tokens.len() > max_length {
                return Ok(None);
            }
            if targets.is_empty() {
                return Err(DataError::NoTrainedTokens);
            }
            validate_tokens(self.model_config, &tokens, 0)?;
            data.push(Datum::with_targets(tokens, targets));
        }
        Ok(Some(data))
    }

    /// Returns whether `row` is raw text although the model has a chat template, which is rarely intended.
    pub fn bypasses_chat_template(&self, row: &Row) -> bool {
        let parser = self.create_row_parser();
        parser.has_chat_template && matches!(parser.parse_prompt(row), Ok(Prompt::Text(_)))
    }

    /// Returns the tokens that end a completion.
    pub fn get_stop_token_ids(&self) -> Vec<u32> {
        get_stop_token_ids(self.tokenizer, &self.model_config.eos_token_ids)
    }

    /// Returns a parser with the chat settings of this encoder and the default column names.
    pub fn create_row_parser(&self) -> RowParser<'a> {
        RowParser {
            is_chat: self.is_chat,
            system_prompt: self.system_prompt,
            has_chat_template: self.tokenizer.is_some_and(ChatTokenizer::has_chat_template),
            ..RowParser::default()
        }
    }

    /// Returns the tokenizer, or an error if the model has none.
    pub fn require_tokenizer(&self) -> Result<&'a ChatTokenizer> {
        self.tokenizer.ok_or(DataError::MissingTokenizer)
    }
}
