//! The errors of this crate.

use std::path::PathBuf;
use std::sync::Arc;

use common::{BoxError, ErrorKind, FileError, HasErrorKind, JsonError};
use serde_json::Value;

/// The result type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How a user replaces the chat template.
const TEMPLATE_OPTIONS: &str = "`chat_template` in a run file or in Python, `--chat-template` on the command line";

/// A part of a chat that a template does not render. `index` is that of the normalized message.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Omission {
    #[error("the content of message {} ({role})", index + 1)]
    Content { index: usize, role: String },
    #[error("the reasoning of message {}", index + 1)]
    Reasoning { index: usize },
    #[error("the tool call of message {}", index + 1)]
    ToolCall { index: usize },
    #[error("the tool `{name}` of `tools`")]
    Tool { name: String },
}

/// An error in loading a tokenizer, or in converting a text or a chat to tokens.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Repository(#[from] checkpoint::Error),
    #[error(transparent)]
    File(#[from] FileError),

    #[error("the text has {megabytes} MB, and the limit is {max_megabytes} MB")]
    TextTooLarge { megabytes: usize, max_megabytes: usize },
    #[error("tokenization failed")]
    Encoding(#[source] BoxError),
    #[error("detokenization failed")]
    Decoding(#[source] BoxError),

    #[error("the model has no chat template for this chat; name a Jinja file ({TEMPLATE_OPTIONS})")]
    MissingTemplate,
    #[error("the chat template is invalid")]
    InvalidTemplate(#[source] Arc<minijinja::Error>),
    #[error("{}", path.display())]
    InTemplateFile { path: PathBuf, source: Box<Error> },
    #[error(
        "the chat template omits {0}; move it into the `content` of a message that the template renders, remove it, or \
         name another template ({TEMPLATE_OPTIONS})"
    )]
    TemplateOmits(Omission),
    #[error("the chat template failed")]
    Rendering(#[source] minijinja::Error),

    #[error("`{key}` must be {expected}, but is a string that is not valid JSON")]
    InvalidEmbeddedJson { key: String, expected: &'static str, source: serde_json::Error },
    #[error("`{key}` must be {expected}")]
    UnexpectedType { key: String, expected: &'static str, source: JsonError },

    #[error("the list of messages is empty")]
    NoMessages,
    #[error("message {}", index + 1)]
    InMessage { index: usize, source: Box<Error> },
    #[error("a message must be an object with `role` and `content`")]
    MessageIsNotObject,
    #[error("`content` must be a string")]
    MissingContent,
    #[error("`content` has a part of type {part_type}, and only text is supported")]
    UnsupportedContentPart { part_type: Box<Value> },
    #[error("the role {role} is not one of system, developer, user, assistant and tool")]
    UnknownRole { role: Box<Value> },
    #[error("a tool call must have a function `name`")]
    MissingFunctionName,
    #[error("a {role} message has tool calls or reasoning; move them to an assistant message")]
    AssistantFieldInOtherRole { role: &'static str },
    #[error("an assistant message has a `tool_result` part; move it to a user message")]
    ToolResultInAssistantMessage,
    #[error("`{key}` must be a string")]
    InvalidReasoning { key: &'static str },
    #[error("`{key}` differs from the message's other reasoning; keep one of them")]
    ConflictingReasoning { key: &'static str },
    #[error("a `tool_call` message and the assistant message before it are one turn; give them the same loss flag")]
    ConflictingLossFlags,
    #[error("`{key}` masks a part of a message, which is not supported; set `weight` on the whole message")]
    PartialLossMask { key: &'static str },
    #[error("a message's `{key}` is {value}; it must be 0 or 1")]
    InvalidLossWeight { key: &'static str, value: Box<Value> },

    #[error("the chat has {count} assistant messages to train on, and the limit is {max_count}; split it")]
    TooManyAssistantMessages { count: usize, max_count: usize },
    #[error("the model has no eos_token to end a completion with")]
    MissingEosToken,
    #[error("the chat template renders an empty prompt for the message")]
    EmptyPrompt,
    #[error("the start of the assistant message cannot be located in the rendered chat")]
    CompletionNotFound,
}

impl Error {
    /// Adds the zero-based `index` of the message that caused this error, unless the error names it.
    pub(crate) fn with_message_index(self, index: usize) -> Self {
        match self {
            Self::TemplateOmits(_) => self,
            _ => Self::InMessage { index, source: Box::new(self) },
        }
    }
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Repository(error) => error.kind(),
            Self::File(error) => error.kind(),
            _ => ErrorKind::InvalidInput,
        }
    }
}
