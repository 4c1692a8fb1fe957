//! The loss mask of SFT: the tokens that the model would have to sample, after the prompt that it would be given.
//!
//! Chat templates do not mark assistant messages, and many render a turn differently once another follows it. So each
//! assistant message is rendered as the last message and compared with its generation prompt. Messages share a sequence
//! if the tokens of one are a prefix of the other's; otherwise the engine's prefix tree still computes their common
//! prefix only once.

use common::common_prefix_length;
use serde_json::Value;

use crate::chat_template::{FIRST_PLACEHOLDER, SECOND_PLACEHOLDER};
use crate::error::{Error, Omission, Result};
use crate::message::{Chat, create_message, get_content, get_reasoning, get_role, get_tool_calls};
use crate::prefix_cached_encoder::PrefixCachedEncoder;
use crate::tokenizer::{ChatTokenizer, REASONING_END, REASONING_START};

/// Bounds the quadratic cost of a chat: each trained message is rendered with all messages before it.
const MAX_TRAINED_MESSAGES: usize = 1000;

/// A token sequence with its loss mask.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MaskedSequence {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// The positions of the trained tokens, in ascending order.
    pub targets: Vec<usize>,
}

impl MaskedSequence {
    /// Creates a sequence in which all tokens from position `first_target` on are trained.
    fn new(tokens: Vec<u32>, first_target: usize) -> Self {
        Self { targets: (first_target..tokens.len()).collect(), tokens }
    }
}

/// Tokenizes the raw text `prompt`, which may be empty, and `completion`. The completion and its stop token are trained.
pub fn mask_completion(
    tokenizer: &ChatTokenizer,
    prompt: &str,
    completion: &str,
    stop_token_ids: &[u32],
) -> Result<MaskedSequence> {
    let EncodedTurn { mut tokens, prompt_length } =
        encode_turn(tokenizer, prompt, completion, |text| tokenizer.encode_text(text, true))?;
    if !tokens[prompt_length..].last().is_some_and(|token| stop_token_ids.contains(token)) {
        tokens.push(get_eos_token_id(stop_token_ids)?);
    }
    Ok(MaskedSequence::new(tokens, prompt_length.max(1)))
}

/// Returns the sequences that train the messages of `chat` at `trained_indices`, which ascend, or `None` if one of the
/// sequences has more than `max_length` tokens.
pub fn mask_chat(
    tokenizer: &ChatTokenizer,
    chat: &Chat,
    trained_indices: &[usize],
    stop_token_ids: &[u32],
    max_length: usize,
) -> Result<Option<Vec<MaskedSequence>>> {
    if trained_indices.len() > MAX_TRAINED_MESSAGES {
        return Err(Error::TooManyAssistantMessages { count: trained_indices.len(), max_count: MAX_TRAINED_MESSAGES });
    }
    let encoder = PrefixCachedEncoder::new(tokenizer, stop_token_ids)?;
    let mut masker = ChatMasker { tokenizer, chat, stop_token_ids, encoder };
    let mut sequences: Vec<MaskedSequence> = Vec::new();
    let mut validated_roles = Vec::new();
    // In reverse order, an overlong chat is detected first, and earlier messages can merge into a later sequence.
    for &index in trained_indices.iter().rev() {
        let sequence = masker.mask_message(index).map_err(|error| error.with_message_index(index))?;
        if sequence.tokens.len() > max_length {
            return Ok(None);
        }
        // The longest prompt contains the others, but what a template omits can depend on the prompt's last role.
        let history = &chat.messages[..index];
        let last_role = history.last().map(get_role);
        if !validated_roles.contains(&last_role) {
            tokenizer.validate_chat(history, &chat.variables, true)?;
            validated_roles.push(last_role);
        }
        match sequences.last_mut() {
            Some(later) if later.tokens[..later.targets[0]].starts_with(&sequence.tokens) => {
                later.targets.splice(..0, sequence.targets);
            }
            _ => sequences.push(sequence),
        }
    }
    sequences.reverse();
    Ok(Some(sequences))
}

/// A rendered chat, split at the start of its last assistant message.
struct RenderedTurn {
    prompt: String,
    completion: String,
}

impl RenderedTurn {
    fn new(prompt: &str, completion: &str) -> Self {
        Self { prompt: prompt.to_owned(), completion: completion.to_owned() }
    }
}

/// The tokens of a prompt followed by those of its completion.
struct EncodedTurn {
    tokens: Vec<u32>,
    prompt_length: usize,
}

/// Tokenizes `prompt` and `completion` so that no token spans both, because sampling tokenizes the prompt by itself.
fn encode_turn(
    tokenizer: &ChatTokenizer,
    prompt: &str,
    completion: &str,
    mut encode_text: impl FnMut(&str) -> Result<Vec<u32>>,
) -> Result<EncodedTurn> {
    let prompt_tokens = encode_text(prompt)?;
    let prompt_length = prompt_tokens.len();
    let mut tokens = encode_text(&[prompt, completion].concat())?;
    if !tokens.starts_with(&prompt_tokens) {
        tokens = [prompt_tokens, tokenizer.encode_text(completion, false)?].concat();
    }
    Ok(EncodedTurn { tokens, prompt_length })
}

/// Locates the assistant messages of one chat in its renderings.
struct ChatMasker<'a> {
    tokenizer: &'a ChatTokenizer,
    chat: &'a Chat,
    stop_token_ids: &'a [u32],
    encoder: PrefixCachedEncoder<'a>,
}

impl ChatMasker<'_> {
    /// Returns the chat up to the stop token of the message at `index`, with that message trained.
    fn mask_message(&mut self, index: usize) -> Result<MaskedSequence> {
        let message = &self.chat.messages[index];
        let RenderedTurn { prompt, completion } = self.render_turn(index)?;
        validate_rendered_message(message, index, &completion)?;
        let EncodedTurn { mut tokens, prompt_length } =
            encode_turn(self.tokenizer, &prompt, &completion, |text| self.encoder.encode_text(text))?;
        if prompt_length == 0 {
            return Err(Error::EmptyPrompt);
        }

        // The template's stop token is the first one after those that occur in the message itself.
        let is_stop_token = |token: &u32| self.stop_token_ids.contains(token);
        let literal_stop_count =
            self.tokenizer.encode_text(&message.to_string(), false)?.into_iter().filter(is_stop_token).count();
        let stop_position =
            (prompt_length..tokens.len()).filter(|&position| is_stop_token(&tokens[position])).nth(literal_stop_count);
        match stop_position {
            Some(position) => tokens.truncate(position + 1),
            None => {
                while tokens.len() > prompt_length && self.is_whitespace(tokens[tokens.len() - 1])? {
                    tokens.pop();
                }
                tokens.extend(self.infer_turn_terminator(index)?);
            }
        }
        Ok(MaskedSequence::new(tokens, prompt_length))
    }

    /// Renders the chat up to and including the message at `index`, and splits the text at the start of that message.
    fn render_turn(&mut self, index: usize) -> Result<RenderedTurn> {
        let history = &self.chat.messages[..index];
        let message = &self.chat.messages[index];
        let prompt = self.render_messages(history, true)?;
        let full_text = self.render_messages(&self.chat.messages[..=index], false)?;
        if let Some(content) = restore_reasoning(get_content(message), &prompt, &full_text) {
            let mut placeholder_message = message.clone();
            placeholder_message["content"] = FIRST_PLACEHOLDER.into();
            let probe_text = self.render_messages(&[history, &[placeholder_message]].concat(), false)?;
            let (_, turn_suffix) =
                probe_text.rsplit_once(FIRST_PLACEHOLDER).ok_or_else(|| create_content_error(index))?;
            return Ok(RenderedTurn { prompt, completion: [content, turn_suffix].concat() });
        }
        if let Some(completion) = full_text.strip_prefix(&prompt) {
            return Ok(RenderedTurn { completion: completion.to_owned(), prompt });
        }
        let history_length = get_common_prefix(&prompt, &self.render_messages(history, false)?).len();
        let (history_text, generation_prompt) = prompt.split_at(history_length);
        if let Some(turn_text) = full_text.strip_prefix(history_text) {
            if let Some(completion) = turn_text.trim_start().strip_prefix(generation_prompt.trim_start()) {
                return Ok(RenderedTurn::new(&prompt, completion));
            }
            // The generation prompt contains text that this message lacks, such as a reasoning block.
            let prompt_tokens = self.encoder.encode_text(&prompt)?;
            let full_tokens = self.encoder.encode_text(&full_text)?;
            let common_tokens = &full_tokens[..common_prefix_length(&prompt_tokens, &full_tokens)];
            let decoded_prefix = self.tokenizer.decode_tokens(common_tokens, false)?;
            let prefix = match full_text.starts_with(&decoded_prefix) {
                true => &decoded_prefix,
                false => get_common_prefix(&prompt, &full_text),
            };
            return Ok(RenderedTurn::new(prefix, &full_text[prefix.len()..]));
        }
        // The message changes how earlier messages are rendered, so its text is extracted and appended to the prompt.
        let placeholder_message = create_message("assistant", FIRST_PLACEHOLDER);
        let probe_text = self.render_messages(&[history, &[placeholder_message]].concat(), false)?;
        let prefix = get_common_prefix(&full_text, probe_text.split(FIRST_PLACEHOLDER).next().unwrap_or_default());
        let turn_start = match generation_prompt.is_empty() {
            true => prefix.trim_end().len(),
            false => prefix.rfind(generation_prompt).ok_or(Error::CompletionNotFound)?,
        };
        Ok(RenderedTurn::new(&prompt, &full_text[turn_start + generation_prompt.len()..]))
    }

    /// Returns the tokens that end the message at `index` under a template that does not terminate turns: the tag of the
    /// next role if that is a stop token, or else the EOS token.
    fn infer_turn_terminator(&self, index: usize) -> Result<Vec<u32>> {
        let messages = &self.chat.messages;
        let has_tool_calls = !get_tool_calls(&messages[index]).is_empty();
        let is_tool_next = messages.get(index + 1).map_or(has_tool_calls, |next| next["role"] == "tool");
        let probe_messages = [
            create_message("user", "?"),
            create_message("assistant", FIRST_PLACEHOLDER),
            create_message(if is_tool_next { "tool" } else { "user" }, SECOND_PLACEHOLDER),
        ];
        // A template that rejects these messages has no tag for that role.
        let probe_text = self.render_messages(&probe_messages, false).unwrap_or_default();
        let (separator, _) = probe_text
            .split_once(FIRST_PLACEHOLDER)
            .and_then(|(_, suffix)| suffix.split_once(SECOND_PLACEHOLDER))
            .unwrap_or_default();
        let tokens = self.tokenizer.encode_text(separator, false)?;
        for (position, &token) in tokens.iter().enumerate() {
            if self.stop_token_ids.contains(&token) {
                return Ok(tokens[..=position].to_vec());
            }
            if !self.is_whitespace(token)? {
                break;
            }
        }
        Ok(vec![get_eos_token_id(self.stop_token_ids)?])
    }

    fn render_messages(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        self.tokenizer.render_chat(messages, &self.chat.variables, add_generation_prompt)
    }

    fn is_whitespace(&self, token: u32) -> Result<bool> {
        Ok(self.tokenizer.decode_tokens(&[token], false)?.trim().is_empty())
    }
}

/// Checks that `completion` contains the last word of `message`, which is at `index`, its reasoning and its tool calls.
fn validate_rendered_message(message: &Value, index: usize, completion: &str) -> Result<()> {
    let content = get_content(message);
    let last_word = content.split_whitespace().next_back().unwrap_or_default();
    if !completion.contains(last_word.rsplit(REASONING_END).next().unwrap_or_default()) {
        return Err(create_content_error(index));
    }
    // An occurrence within the content does not count.
    let is_rendered = |text: &str| completion.matches(text).count() > content.matches(text).count();
    let reasoning = get_reasoning(message).trim();
    if !reasoning.is_empty() && !is_rendered(reasoning) {
        return Err(Error::TemplateOmits(Omission::Reasoning { index }));
    }
    if !get_tool_calls(message).iter().filter_map(|call| call["function"]["name"].as_str()).all(is_rendered) {
        return Err(Error::TemplateOmits(Omission::ToolCall { index }));
    }
    Ok(())
}

fn create_content_error(index: usize) -> Error {
    Error::TemplateOmits(Omission::Content { index, role: "assistant".into() })
}

/// Returns `content` as the completion if the template altered its reasoning in `full_text`. Some templates drop the
/// reasoning even of the last message, as DeepSeek-R1's does, or insert an empty reasoning block before it.
fn restore_reasoning<'a>(content: &'a str, prompt: &str, full_text: &str) -> Option<&'a str> {
    let (reasoning, _) = content.rsplit_once(REASONING_END)?;
    let reasoning = reasoning.trim().trim_start_matches(REASONING_START).split(REASONING_END).next()?.trim();
    let turn_text = &full_text[get_common_prefix(full_text, prompt).len()..];
    let has_added_block = turn_text.matches(REASONING_END).count() > content.matches(REASONING_END).count();
    if turn_text.contains(reasoning) && !has_added_block {
        return None;
    }
    let completion = match prompt.trim_end().ends_with(REASONING_START) {
        true => content.trim_start().trim_start_matches(REASONING_START).trim_start(),
        false => content,
    };
    Some(completion.trim_end())
}

fn get_eos_token_id(stop_token_ids: &[u32]) -> Result<u32> {
    stop_token_ids.first().copied().ok_or(Error::MissingEosToken)
}

fn get_common_prefix<'a>(first: &'a str, second: &str) -> &'a str {
    &first[..first.floor_char_boundary(common_prefix_length(first.as_bytes(), second.as_bytes()))]
}
