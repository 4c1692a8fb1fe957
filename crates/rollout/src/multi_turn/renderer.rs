//! Renders the observations of an episode with the chat template.

use common::common_prefix_length;
use serde_json::Value;
use tokenizer::{Chat, ChatTokenizer, FIRST_PLACEHOLDER, SECOND_PLACEHOLDER, create_message, get_content};

use crate::error::{Error, Result};

/// Extends the chat of one example with observations.
#[derive(Clone, Copy)]
pub struct EpisodeRenderer<'a> {
    /// The model's tokenizer, which must have a chat template.
    pub tokenizer: &'a ChatTokenizer,
    /// The messages that precede the first observation.
    pub chat: &'a Chat,
    /// The tokens that end a completion.
    pub stop_token_ids: &'a [u32],
}

impl EpisodeRenderer<'_> {
    /// Returns the example's messages followed by `observation`. If they end with a user message, the observation is
    /// appended to it, because many templates reject two consecutive user messages.
    fn append_observation(&self, observation: &str) -> Vec<Value> {
        let mut messages = self.chat.messages.clone();
        match messages.last_mut().filter(|last| last["role"] == "user") {
            Some(_) if observation.is_empty() => {}
            Some(last) => last["content"] = format!("{}\n\n{observation}", get_content(last)).into(),
            None => messages.push(create_message("user", observation)),
        }
        messages
    }

    /// Returns the context whose first observation is `observation`.
    pub(super) fn encode_first_context(&self, observation: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_chat(&self.append_observation(observation), &self.chat.variables, true)?)
    }

    /// Returns the tokens with which every context starts, whatever the observation.
    pub fn encode_shared_prefix(&self) -> Result<Vec<u32>> {
        let mut tokens = self.encode_first_context(FIRST_PLACEHOLDER)?;
        for observation in ["", "0", " 0"] {
            tokens.truncate(common_prefix_length(&tokens, &self.encode_first_context(observation)?));
        }
        Ok(tokens)
    }

    /// Returns the tokens between `previous_completion` and the next one: the end of the assistant message, unless it
    /// was sampled, then `observation` and the generation prompt.
    pub(super) fn encode_observation(&self, previous_completion: &[u32], observation: &str) -> Result<Vec<u32>> {
        let mut messages = self.append_observation("?");
        messages.extend([create_message("assistant", SECOND_PLACEHOLDER), create_message("user", observation)]);
        let rendered = self.tokenizer.render_chat(&messages, &self.chat.variables, true)?;
        let (_, suffix) = rendered.split_once(SECOND_PLACEHOLDER).ok_or(Error::TemplateOmitsAssistantMessages)?;
        let mut tokens = self.tokenizer.encode_text(suffix, false)?;
        // The first stop token ends the assistant message only if no text precedes it: a template that does not
        // terminate assistant messages can still terminate the observation.
        if let Some(stop_index) = tokens.iter().position(|token| self.stop_token_ids.contains(token))
            && tokens.get(stop_index) == previous_completion.last()
            && self.tokenizer.decode_tokens(&tokens[..stop_index], false)?.trim().is_empty()
        {
            tokens.drain(..=stop_index);
        }
        Ok(tokens)
    }
}
