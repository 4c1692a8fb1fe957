//! The tokens and the text of one sample: incremental detokenization and stop strings.

use std::sync::Arc;

use engine::{FinishReason, SampledToken};
use tokenizer::{ChatTokenizer, IncrementalDetokenizer};

/// How the tokens of a sample are converted to text.
#[derive(Clone)]
pub struct DetokenizationOptions {
    /// The non-empty strings that end the sample.
    pub stop_strings: Arc<[String]>,
    /// Whether the text includes the stop string or stop token.
    pub include_stop: bool,
    pub skip_special_tokens: bool,
}

/// Why a sample ended.
pub enum StopCondition {
    Token(u32),
    String(String),
    Length,
}

/// The output of one sample so far.
pub struct SampleOutput {
    pub prompt: Arc<[u32]>,
    pub tokens: Vec<SampledToken>,
    /// The number of characters before each token. It is valid only with a `detokenizer`.
    pub text_offsets: Vec<usize>,
    pub stop_condition: Option<StopCondition>,
    /// The number of tokens that earlier events of a stream contained.
    pub sent_token_count: usize,
    sent_byte_count: usize,
    text: String,
    character_count: usize,
    options: DetokenizationOptions,
    /// Set if the text is needed before the sample ends.
    detokenizer: Option<IncrementalDetokenizer>,
}

impl SampleOutput {
    pub fn new(
        prompt: Arc<[u32]>,
        options: DetokenizationOptions,
        detokenizer: Option<IncrementalDetokenizer>,
    ) -> Self {
        Self {
            prompt,
            tokens: Vec::new(),
            text_offsets: Vec::new(),
            stop_condition: None,
            sent_token_count: 0,
            sent_byte_count: 0,
            text: String::new(),
            character_count: 0,
            options,
            detokenizer,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.stop_condition.is_some()
    }

    /// Returns the text. Until the sample ends, a suffix that could be the start of a stop string is withheld.
    pub fn get_text(&self) -> &str {
        if self.is_finished() {
            return &self.text;
        }
        let find_overlap = |stop_string: &String| {
            (1..stop_string.len())
                .rev()
                .find(|&length| self.text.as_bytes().ends_with(&stop_string.as_bytes()[..length]))
        };
        let withheld_length = self.options.stop_strings.iter().filter_map(find_overlap).max().unwrap_or(0);
        &self.text[..self.text.len() - withheld_length]
    }

    pub fn get_unsent_text(&self) -> &str {
        &self.get_text()[self.sent_byte_count..]
    }

    pub fn get_unsent_tokens(&self) -> &[SampledToken] {
        &self.tokens[self.sent_token_count..]
    }

    pub fn mark_as_sent(&mut self) {
        self.sent_token_count = self.tokens.len();
        self.sent_byte_count = self.get_text().len();
    }

    /// Appends `tokens` up to the first that completes a stop string. `finish_reason` applies to the last of `tokens`.
    pub fn append_tokens(
        &mut self,
        tokens: Vec<SampledToken>,
        finish_reason: Option<FinishReason>,
        tokenizer: Option<&ChatTokenizer>,
    ) -> tokenizer::Result<()> {
        let mut tokens = tokens.into_iter().peekable();
        while !self.is_finished()
            && let Some(token) = tokens.next()
        {
            self.append_token(token, finish_reason.filter(|_| tokens.peek().is_none()), tokenizer)?;
        }
        Ok(())
    }

    fn append_token(
        &mut self,
        token: SampledToken,
        finish_reason: Option<FinishReason>,
        tokenizer: Option<&ChatTokenizer>,
    ) -> tokenizer::Result<()> {
        let token_id = token.id;
        let previous_length = self.text.len();
        self.tokens.push(token);
        self.text_offsets.push(self.character_count);
        match (finish_reason, &mut self.detokenizer, tokenizer) {
            (None, Some(detokenizer), _) => self.text += &detokenizer.decode_next(token_id)?,
            (Some(reason), _, Some(tokenizer)) => {
                // Decoding all tokens also flushes a character that the last tokens left incomplete.
                let mut token_ids: Vec<u32> = self.tokens.iter().map(|token| token.id).collect();
                if reason == FinishReason::Stop && !self.options.include_stop {
                    token_ids.pop();
                }
                let full_text =
                    tokenizer.decode_continuation(&self.prompt, &token_ids, self.options.skip_special_tokens)?;
                self.text += full_text.get(previous_length..).unwrap_or_default();
            }
            _ => {}
        }
        self.character_count += self.text[previous_length..].chars().count();
        self.stop_condition = finish_reason.map(|reason| match reason {
            FinishReason::Stop => StopCondition::Token(token_id),
            FinishReason::Length => StopCondition::Length,
        });
        self.truncate_at_stop_string(previous_length);
        Ok(())
    }

    /// Ends the sample at the first stop string, given that the first `searched_length` bytes contain none.
    fn truncate_at_stop_string(&mut self, searched_length: usize) {
        let find_match = |stop_string: &String| {
            let start = self.text.floor_char_boundary(searched_length.saturating_sub(stop_string.len()));
            self.text[start..].find(stop_string).map(|offset| (start + offset, stop_string.clone()))
        };
        if let Some((offset, stop_string)) = self.options.stop_strings.iter().filter_map(find_match).min() {
            self.text.truncate(offset + if self.options.include_stop { stop_string.len() } else { 0 });
            self.stop_condition = Some(StopCondition::String(stop_string));
        }
    }
}
