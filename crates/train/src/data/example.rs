//! Examples after parsing and before tokenization.

use serde_json::Value;
use tokenizer::{Chat, MaskedSequence};

use super::row::Row;

/// The input of the model.
pub enum Prompt {
    /// Token ids.
    Tokens(Vec<u32>),
    /// Raw text, to which no chat template is applied.
    Text(String),
    /// Messages for the chat template.
    Chat(Chat),
}

/// An example for SFT.
pub enum SftExample {
    /// Token ids with a loss mask.
    Tokens(MaskedSequence),
    /// Raw text.
    Text {
        /// The text that is not trained, which may be empty.
        prompt: String,
        /// The text that is trained.
        completion: String,
    },
    /// A conversation.
    Chat {
        /// All of its messages.
        chat: Chat,
        /// The indices of the trained messages, in ascending order.
        trained_indices: Vec<usize>,
    },
}

/// An example for single-turn RL.
pub struct PromptExample {
    /// The prompt to sample completions for.
    pub prompt: Prompt,
    /// The ground truth for the reward function, or null.
    pub label: Value,
    /// The other columns, for the reward function.
    pub columns: Row,
}

/// An example for an environment.
pub struct EpisodeExample {
    /// The messages before the first observation, of which there may be none.
    pub chat: Chat,
    /// The ground truth for the environment, or null.
    pub label: Value,
    /// The other columns, for the environment.
    pub columns: Row,
}
