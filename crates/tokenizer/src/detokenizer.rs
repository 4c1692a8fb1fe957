//! Detokenization of a stream of tokens.

use tokenizers::DecodeStream;

use crate::error::{Error, Result};

/// Converts tokens to text one at a time, buffering those that end inside a UTF-8 character.
pub struct IncrementalDetokenizer(DecodeStream);

impl IncrementalDetokenizer {
    pub(crate) fn new(stream: DecodeStream) -> Self {
        Self(stream)
    }

    /// Returns the text that `token` completes, which may be empty.
    pub fn decode_next(&mut self, token: u32) -> Result<String> {
        let text = self.0.step(&[token]).map_err(Error::Decoding)?;
        Ok(text.unwrap_or_default())
    }
}
