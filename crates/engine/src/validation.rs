//! Checks of inputs that fronts also run before they load any weights.

use model::ModelConfig;

use crate::error::{Error, Result};

/// Checks that the model can read `tokens` and then generate `reserved_count` more.
pub fn validate_tokens(config: &ModelConfig, tokens: &[u32], reserved_count: usize) -> Result<()> {
    let token_count = tokens.len();
    let context_length = config.max_position_embeddings;
    if tokens.is_empty() {
        return Err(Error::EmptySequence);
    }
    if token_count + reserved_count > context_length {
        return Err(match reserved_count {
            0 => Error::SequenceTooLong { token_count, context_length },
            _ => Error::PromptTooLong { token_count, context_length },
        });
    }
    match tokens.iter().find(|&&token| token as usize >= config.vocab_size) {
        Some(&token_id) => Err(Error::TokenOutOfRange { token_id, vocab_size: config.vocab_size }),
        None => Ok(()),
    }
}

/// Checks a sampling or scoring temperature.
pub fn validate_temperature(temperature: f32) -> Result<()> {
    match temperature == 0.0 || (1e-4..=1e4).contains(&temperature) {
        true => Ok(()),
        false => Err(Error::from_invalid_value("temperature", temperature, "0, or from 0.0001 to 10000")),
    }
}
