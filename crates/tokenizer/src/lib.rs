//! Tokenization, chat templates and loss masks.

mod chat_template;
mod detokenizer;
mod embedded_json;
mod error;
mod jinja_template;
mod loss_mask;
mod message;
mod message_content;
mod omission_probe;
mod prefix_cached_encoder;
mod python_format;
mod special_tokens;
mod template_set;
mod tokenizer;
mod tools;

pub use chat_template::{FIRST_PLACEHOLDER, SECOND_PLACEHOLDER};
pub use detokenizer::IncrementalDetokenizer;
pub use embedded_json::{is_blank_string, parse_embedded_json};
pub use error::{Error, Omission, Result};
pub use loss_mask::{MaskedSequence, mask_chat, mask_completion};
pub use message::{
    Chat, create_message, get_content, is_assistant_message, is_system_message, is_trained_message, parse_messages,
};
pub use message_content::parse_text_content;
pub use tokenizer::{ChatTokenizer, get_stop_token_ids};
