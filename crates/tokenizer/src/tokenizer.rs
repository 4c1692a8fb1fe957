//! Conversion between text and token ids.

use std::path::Path;

use checkpoint::{ChatTemplateSources, MAX_TOKENIZER_MEGABYTES, ModelRepository, TokenizerFiles};
use common::{BoxError, FileError, common_prefix_length, read_text_with_limit};
use jiff::civil::Date;
use serde_json::{Map, Value};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use crate::detokenizer::IncrementalDetokenizer;
use crate::error::{Error, Result};
use crate::special_tokens::DeclaredTokens;
use crate::template_set::TemplateSet;

/// The limit on one text. It exceeds any context length; tokenization can use 100 times the size of its input.
const MAX_TEXT_MEGABYTES: usize = 8;
/// The number of tokens that covers [`REASONING_START`] and trailing whitespace, even at one byte per token.
const REASONING_TAG_TOKEN_COUNT: usize = 16;
/// A text that every vocabulary can encode.
const SAMPLE_TEXT: &str = "a";
pub(crate) const REASONING_START: &str = "<think>";
pub(crate) const REASONING_END: &str = "</think>";

/// A model's tokenizer and chat templates.
pub struct ChatTokenizer {
    tokenizer: Tokenizer,
    declared_tokens: DeclaredTokens,
    date: Date,
    templates: TemplateSet,
    eos_token_id: Option<u32>,
    /// The special tokens that the tokenizer adds before a raw text, such as BOS.
    prefix_tokens: Vec<u32>,
    /// The special tokens that the tokenizer adds after a raw text, such as EOS.
    suffix_tokens: Vec<u32>,
    /// A token of ordinary text. Decoders strip the space that starts a text, but not the one that follows this token.
    context_token: Option<u32>,
}

impl ChatTokenizer {
    /// Like [`Self::from_files`], with only the model's files.
    pub fn open(repository: &ModelRepository, date: Option<Date>) -> Result<Option<Self>> {
        Self::from_files(TokenizerFiles::from_model(repository), date)
    }

    /// Loads the tokenizer, or returns `None` if there is no `tokenizer.json`. Chat templates see `date` as the current
    /// date; it defaults to today.
    pub fn from_files(files: TokenizerFiles, date: Option<Date>) -> Result<Option<Self>> {
        let date = date.unwrap_or_else(|| jiff::ZonedDateTime::now().date());
        let Some(path) = files.find_definition()? else { return Ok(None) };
        let declared_tokens = DeclaredTokens::from_files(files)?;
        let tokenizer = build_tokenizer(&read_text_with_limit(&path, MAX_TOKENIZER_MEGABYTES)?, &declared_tokens)
            .map_err(|error| FileError::from_content(&path, error))?;
        let templates = TemplateSet::new(&files.read_templates()?, &declared_tokens, date);
        if let (Some(path), Err(error)) =
            (files.chat_template.map(Path::to_owned), templates.select_template(&Map::new()))
        {
            return Err(Error::InTemplateFile { path, source: error.into() });
        }
        let eos_token = declared_tokens.iter_named_tokens().find(|(name, _)| *name == "eos_token");
        let eos_token_id = eos_token.and_then(|(_, text)| tokenizer.token_to_id(text));
        let mut prefix_tokens = encode_with_options(&tokenizer, "", true)?;
        let sample_tokens =
            encode_with_options(&tokenizer, SAMPLE_TEXT, true).unwrap_or_else(|_| prefix_tokens.clone());
        let suffix_tokens = prefix_tokens.split_off(common_prefix_length(&prefix_tokens, &sample_tokens));
        let text_tokens = &sample_tokens[prefix_tokens.len()..sample_tokens.len() - suffix_tokens.len()];
        Ok(Some(Self {
            declared_tokens,
            date,
            templates,
            eos_token_id,
            prefix_tokens,
            suffix_tokens,
            // Without a decoder, spaces are separators that are not part of any token.
            context_token: text_tokens.last().copied().filter(|_| tokenizer.get_decoder().is_some()),
            tokenizer,
        }))
    }

    /// Returns this tokenizer with other chat templates. The vocabulary is shared.
    pub fn with_templates(&self, sources: &ChatTemplateSources) -> Self {
        Self {
            tokenizer: self.tokenizer.clone(),
            declared_tokens: self.declared_tokens.clone(),
            templates: TemplateSet::new(sources, &self.declared_tokens, self.date),
            prefix_tokens: self.prefix_tokens.clone(),
            suffix_tokens: self.suffix_tokens.clone(),
            ..*self
        }
    }

    /// Returns whether there is a chat template, even an invalid one.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// Returns the tokenizer's end-of-sequence token, which the model's config does not always list.
    pub fn eos_token_id(&self) -> Option<u32> {
        self.eos_token_id
    }

    /// Tokenizes a text that the model continues. `add_bos_token` prepends the tokenizer's BOS token, if it adds one
    /// and `text` does not start with it; it must be false for the output of a chat template.
    pub fn encode_text(&self, text: &str, add_bos_token: bool) -> Result<Vec<u32>> {
        let mut tokens = encode_with_options(&self.tokenizer, text, false)?;
        if add_bos_token && !tokens.starts_with(&self.prefix_tokens) {
            tokens.splice(..0, self.prefix_tokens.iter().copied());
        }
        Ok(tokens)
    }

    /// Tokenizes a complete raw text, with one BOS and one EOS token if the tokenizer adds them.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.encode_text(text, true)?;
        if !tokens.ends_with(&self.suffix_tokens) {
            tokens.extend(&self.suffix_tokens);
        }
        Ok(tokens)
    }

    /// Renders the chat template with `messages` and `variables`. With `add_generation_prompt`, the text ends where the
    /// next assistant message starts.
    pub fn render_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        self.templates.select_template(variables)?.render_chat(messages, variables, add_generation_prompt)
    }

    /// Rejects a chat of which the template omits a part.
    pub(crate) fn validate_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<()> {
        self.templates.select_template(variables)?.validate_chat(messages, variables, add_generation_prompt)
    }

    /// Tokenizes the result of [`Self::render_chat`]. It is an error if the template omits a part of the chat.
    pub fn encode_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<Vec<u32>> {
        let text = self.render_chat(messages, variables, add_generation_prompt)?;
        self.validate_chat(messages, variables, add_generation_prompt)?;
        self.encode_text(&text, false)
    }

    /// Returns the text of `tokens`.
    pub fn decode_tokens(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        let options = DecodeOptions::default().with_skip_special_tokens(skip_special_tokens);
        self.tokenizer.decode(tokens, &options).map_err(Error::Decoding)
    }

    /// Returns the text of a completion, without its stop token or other special tokens.
    pub fn decode_completion(&self, tokens: &[u32], ends_with_stop_token: bool) -> Result<String> {
        self.decode_tokens(&tokens[..tokens.len() - usize::from(ends_with_stop_token)], true)
    }

    /// Returns the text that `tokens` append to `prompt`, which unlike their text alone keeps a leading space.
    pub fn decode_continuation(&self, prompt: &[u32], tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.decode_after_context(self.get_context_token(prompt), tokens, skip_special_tokens)
    }

    /// Returns a detokenizer for the tokens after `prompt`, which arrive one at a time.
    pub fn create_detokenizer(&self, prompt: &[u32], skip_special_tokens: bool) -> IncrementalDetokenizer {
        let options = DecodeOptions::default().with_skip_special_tokens(skip_special_tokens);
        let context = Vec::from_iter(self.get_context_token(prompt));
        IncrementalDetokenizer::new(self.tokenizer.decode_stream(context, options))
    }

    /// Returns a substitute for the last token of `prompt`, which may be an incomplete character. After a special token,
    /// a new text starts.
    fn get_context_token(&self, prompt: &[u32]) -> Option<u32> {
        let last_token = &prompt[prompt.len().checked_sub(1)?..];
        let decode_token = |skip_special_tokens| self.decode_tokens(last_token, skip_special_tokens).ok();
        self.context_token.filter(|_| decode_token(true) == decode_token(false))
    }

    fn decode_after_context(&self, context: Option<u32>, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        let context_text = self.decode_tokens(context.as_slice(), skip_special_tokens)?;
        let text = self.decode_tokens(&[context.as_slice(), tokens].concat(), skip_special_tokens)?;
        match text.strip_prefix(&context_text) {
            Some(continuation) => Ok(continuation.to_owned()),
            None => self.decode_tokens(tokens, skip_special_tokens),
        }
    }

    /// Returns whether `prompt` ends with `<think>`, and [`Self::decode_completion`] would keep that tag.
    pub fn is_reasoning_open(&self, prompt: &[u32]) -> Result<bool> {
        let suffix = &prompt[prompt.len().saturating_sub(REASONING_TAG_TOKEN_COUNT)..];
        let ends_with_tag = |skip_special_tokens| {
            self.decode_tokens(suffix, skip_special_tokens).map(|text| text.trim_end().ends_with(REASONING_START))
        };
        Ok(ends_with_tag(false)? && ends_with_tag(true)?)
    }

    /// Returns the bytes of `token`, which may be an incomplete UTF-8 character. An unknown id has none.
    pub fn get_token_bytes(&self, token: u32) -> Vec<u8> {
        let text = self.decode_after_context(self.context_token, &[token], false).unwrap_or_default();
        let is_incomplete = text.contains(char::REPLACEMENT_CHARACTER);
        let vocabulary_entry = is_incomplete.then(|| self.tokenizer.id_to_token(token)).flatten();
        vocabulary_entry.and_then(|entry| decode_vocabulary_entry(&entry)).unwrap_or(text.into_bytes())
    }
}

/// Returns the tokens that end a completion: the tokenizer's EOS token, followed by those of the model's config.
pub fn get_stop_token_ids(tokenizer: Option<&ChatTokenizer>, config_stop_token_ids: &[u32]) -> Vec<u32> {
    let eos_token_id = tokenizer.and_then(ChatTokenizer::eos_token_id);
    eos_token_id.into_iter().chain(config_stop_token_ids.iter().copied()).collect()
}

fn build_tokenizer(definition: &str, declared_tokens: &DeclaredTokens) -> Result<Tokenizer, BoxError> {
    let mut fields: Map<String, Value> = serde_json::from_str(definition)?;
    if let Value::Array(entries) = fields.entry("added_tokens").or_insert(Value::Array(Vec::new())) {
        declared_tokens.merge_into(entries);
    }
    // `tokenizers::from_str` does the same after parsing the vocabulary once more.
    let mut definition = fields.into();
    tokenizers::canonicalize_value(&mut definition)?;
    tokenizers::from_json(&serde_json::to_string(&definition)?)
}

fn encode_with_options(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
    let megabytes = text.len().div_ceil(1_000_000);
    if megabytes > MAX_TEXT_MEGABYTES {
        return Err(Error::TextTooLarge { megabytes, max_megabytes: MAX_TEXT_MEGABYTES });
    }
    // `tokenizer.json` can enable padding and truncation, which would silently change the input.
    let options =
        EncodeOptions::default().with_add_special_tokens(add_special_tokens).without_padding().without_truncation();
    let mut tokens = Vec::new();
    tokenizer.encode_into(text, &options, &mut tokens).map_err(Error::Encoding)?;
    Ok(tokens.into_iter().map(|token| token.id()).collect())
}

/// Decodes a byte-fallback entry such as `<0xE2>`, or an entry of a byte-level vocabulary.
fn decode_vocabulary_entry(entry: &str) -> Option<Vec<u8>> {
    if let Some(digits) = entry.strip_prefix("<0x") {
        return u8::from_str_radix(digits.trim_end_matches('>'), 16).ok().map(|byte| vec![byte]);
    }
    // Byte-level vocabularies map the unprintable bytes, in ascending order, to the characters from U+0100 on.
    let get_unprintable_byte = |index: usize| (0..=32).chain(127..=160).chain([173]).nth(index);
    let decode_character =
        |character: char| u8::try_from(character).ok().or_else(|| get_unprintable_byte(character as usize - 256));
    entry.chars().map(decode_character).collect()
}
