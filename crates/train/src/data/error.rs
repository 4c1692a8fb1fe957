//! Errors in reading and encoding data files.

use std::io;
use std::path::PathBuf;
use std::str::Utf8Error;

use arrow_schema::DataType;
use common::{BoxError, ErrorKind, FileError, HasErrorKind};
use serde_json::Number;

use super::row::SourceLocation;

pub type Result<T, E = DataError> = std::result::Result<T, E>;

/// An error in reading a data file, or in converting one of its rows to tokens.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum DataError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Tokenizer(#[from] tokenizer::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error("{location}")]
    InRow { location: SourceLocation, source: BoxError },

    // Files.
    #[error("{} has no rows", path.display())]
    EmptyFile { path: PathBuf },
    #[error("{}: no file matches this pattern", pattern.display())]
    NoMatchingFiles { pattern: PathBuf },
    #[error("{}: the directory has no JSONL, JSON, CSV, TSV, Parquet or Arrow file", path.display())]
    NoDataFiles { path: PathBuf },
    #[error(
        "{}: the directory has several splits ({}); name the subdirectory of one, or use a pattern such as \
         `train-*.parquet`",
        path.display(),
        format_column_names(splits)
    )]
    MultipleSplits { path: PathBuf, splits: Vec<String> },
    #[error(
        "{}: `{}` and `{}` have different formats; select the files with a pattern such as `*.parquet`",
        path.display(),
        files[0].display(),
        files[1].display()
    )]
    MultipleFormats { path: PathBuf, files: Box<[PathBuf; 2]> },
    #[error("{}: the file is {description}", path.display())]
    UnsupportedFormat { path: PathBuf, description: &'static str },
    #[error("the file cannot be read past this line; it may be truncated or corrupt")]
    UnreadableText(#[source] io::Error),
    #[error("the line is not valid UTF-8 (byte {byte:#04x}); convert the file to UTF-8, for example with iconv")]
    InvalidUtf8 { byte: u8 },
    #[error("`{name}` cannot be read; if it is not needed, add it to data.columns.ignore")]
    UnreadableValue { name: String, source: ValueError },
    #[error("expected one JSON object per line, or one array of objects")]
    RowIsNotObject,
    /// `reason` is the parser's message without its position, which is relative to the row instead of the file.
    #[error("the row is not valid JSON: {reason} at line {line}, column {column}")]
    InvalidJson { reason: String, line: usize, column: usize },
    #[error("the array is truncated")]
    TruncatedArray,
    #[error("unexpected text after the array")]
    TextAfterArray,
    #[error("a quote is opened and never closed")]
    UnclosedQuote,
    #[error("there are spaces after the delimiters, which would become part of the values; remove them")]
    SpacesAfterDelimiters,
    #[error("the header has two columns `{name}`")]
    DuplicateColumn { name: String },
    #[error(
        "the row has {cell_count} cells, but the header names {} columns ({}); check that values are quoted and that \
         the header is the first line",
        header.len(),
        header.join(", ")
    )]
    CellCountMismatch { cell_count: usize, header: Vec<String> },
    #[error(
        "the prompt is in `{column}`, but the first row's is in `{first_column}`; use a separate file for each schema"
    )]
    MixedSchemas { column: &'static str, first_column: &'static str },
    #[error("no example remains: this row and all others are skipped, this one for {0}")]
    AllRowsSkipped(SkipReason),

    // Columns.
    #[error("data.columns names `{name}`, but the row has {}", format_column_names(available))]
    MissingMappedColumn { name: String, available: Vec<String> },
    #[error(
        "there is no `prompt`, `messages` or `input_ids`; the row has {}. A run file can name the column in \
         data.columns.prompt",
        format_column_names(available)
    )]
    MissingPrompt { available: Vec<String> },
    #[error(
        "there is no `completion`; the row has {}. Name the column in data.columns.completion",
        format_column_names(available)
    )]
    MissingCompletion { available: Vec<String> },
    #[error("both `{first}` and `{second}` could be the prompt; remove one, or name one in data.columns.prompt")]
    AmbiguousPrompt { first: String, second: String },
    #[error("`{name}` is empty")]
    EmptyColumn { name: String },
    #[error("`{name}` must be {expected}")]
    InvalidColumnType { name: String, expected: &'static str },
    #[error("`{name}` is {value}; write it as a string, so that its formatting is unambiguous")]
    FloatAsText { name: String, value: Number },
    #[error(
        "the model would not see `{name}`, which is not part of `{prompt_name}`. Append it to the prompt with \
         data.columns.context = \"{name}\", skip it with data.columns.ignore, or pass it only to the reward with \
         data.columns.reward_only. Without a run file, remove the column"
    )]
    OmittedInput { name: String, prompt_name: String },
    #[error(
        "the model would not see the system prompt in `{name}`, because the example has another one or is raw text; \
         remove the column, or add it to data.columns.ignore"
    )]
    OmittedSystemPrompt { name: String },
    #[error(
        "the model would not see `{name}`, because only text is supported; remove the column, or add it to \
         data.columns.ignore"
    )]
    UnsupportedMedia { name: String },
    #[error(
        "the model would not see `{name}`, because the prompt is raw text; set data.chat = true, or add the column to \
         data.columns.ignore"
    )]
    ToolsWithRawText { name: String },
    #[error("data.columns.context requires a string prompt or a user message to append to")]
    ContextWithoutUserMessage,
    #[error(
        "`{name}` is 0, which can mean an undesirable completion or an answer; write `false` to skip the example, or \
         add the column to data.columns.ignore"
    )]
    AmbiguousDesirability { name: String },
    #[error(
        "the completion is a conversation that starts with another prompt; to train on that conversation, name its \
         column in data.columns.prompt"
    )]
    CompletionHasOtherPrompt,

    // Chats.
    #[error("the chat has no assistant message")]
    MissingAssistantMessage(#[source] Box<DataError>),
    #[error("the chat has no assistant message to train on")]
    NoTrainedMessages,
    #[error("`prompt` ends with an assistant message, which cannot be continued")]
    PromptEndsWithAssistantMessage,
    #[error("the chat has no message before its assistant message")]
    ChatHasNoPrompt,
    #[error("an episode is a chat, so its prompt cannot be `input_ids`")]
    EpisodeWithTokenIds,

    // Token ids.
    #[error("the model has no tokenizer.json, so rows must have `input_ids`")]
    MissingTokenizer,
    #[error("`attention_mask` must have a 0 or a 1 for each entry of `{name}`")]
    InvalidAttentionMask { name: String },
    #[error("`labels` must repeat `input_ids`, with {ignore_index} for tokens that are not trained")]
    InvalidLabels { ignore_index: i64 },
    #[error("`{name}` has {entry_count} entries for {token_count} tokens")]
    MaskLengthMismatch { name: String, entry_count: usize, token_count: usize },
    #[error("the row has no token to train on")]
    NoTrainedTokens,
}

/// An error in converting a value of a Parquet or Arrow file.
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("it is binary data that is not UTF-8 text")]
    BinaryIsNotText,
    #[error("its type is JSON, but its value is not")]
    InvalidJson(#[source] serde_json::Error),
    #[error("the type {0} is not supported")]
    UnsupportedType(DataType),
}

/// The reason why a valid row is left out of a dataset. Its message follows "skipped for".
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum SkipReason {
    #[error("having more than {max_length} tokens, which is data.max_length or the limit of the model's context")]
    TooLong { max_length: usize },
    #[error("being marked undesirable with `label: false`, which data.columns.ignore = \"label\" disables")]
    Undesirable,
}

impl DataError {
    /// Attaches `location` to an error in reading or decompressing text.
    pub(super) fn from_read(location: &SourceLocation, error: io::Error) -> Self {
        Self::from_row(location, Self::UnreadableText(error))
    }

    /// Names the line of the invalid byte in `bytes`, the text of the row that starts at `location`.
    pub(super) fn from_invalid_utf8(location: &SourceLocation, bytes: &[u8], error: Utf8Error) -> Self {
        let offset = error.valid_up_to();
        let number = location.number + bytes[..offset].iter().filter(|&&byte| byte == b'\n').count();
        Self::from_row(&SourceLocation { number, ..location.clone() }, Self::InvalidUtf8 { byte: bytes[offset] })
    }

    /// Adds the `location` of the row that caused `source`.
    pub(super) fn from_row(location: &SourceLocation, source: impl Into<BoxError>) -> Self {
        Self::InRow { location: location.clone(), source: source.into() }
    }
}

impl HasErrorKind for DataError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => error.kind(),
            Self::Tokenizer(error) => error.kind(),
            Self::Engine(error) => error.kind(),
            _ => ErrorKind::InvalidInput,
        }
    }
}

fn format_column_names(names: &[String]) -> String {
    if names.is_empty() { "no values".into() } else { format!("`{}`", names.join("`, `")) }
}
