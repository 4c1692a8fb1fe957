//! The column names of the known dataset schemas, and the user's mapping of other names.

use serde::{Deserialize, Serialize};
use serde_with::formats::PreferMany;
use serde_with::{OneOrMany, serde_as};

/// The columns that can hold a prompt, in tiers of descending priority. The first tier that occurs in a row is used, and
/// it must yield exactly one column.
pub const PROMPT_COLUMN_TIERS: [&[&str]; 5] = [
    &["input_ids", "messages", "conversations", "prompt"],
    &["instruction"],
    &["question", "problem", "input"],
    &["text"],
    &["chosen"],
];
/// The prompt columns whose text is a user message whenever the model has a chat template.
pub const USER_MESSAGE_COLUMNS: [&str; 3] = ["instruction", "question", "problem"];
/// The columns that can hold a completion, in descending priority.
pub const COMPLETION_COLUMNS: [&str; 7] = ["completion", "output", "response", "solution", "answer", "label", "chosen"];
/// The columns that can hold a label, in descending priority.
pub const LABEL_COLUMNS: [&str; 8] =
    ["label", "reward_model.ground_truth", "ground_truth", "answer", "solution", "completion", "output", "response"];
/// The columns that can hold a system prompt.
pub const SYSTEM_COLUMNS: [&str; 4] = ["system", "system_prompt", "system_message", "system_instruction"];
/// The columns that can hold tool definitions, in descending priority.
pub const TOOL_COLUMNS: [&str; 2] = ["tools", "functions"];
/// The columns in which unpaired preference datasets mark an undesirable completion with `false`.
pub const DESIRABILITY_COLUMNS: [&str; 2] = ["label", "kto_tag"];
/// The columns that have a 1 for each trained token of `input_ids`.
pub const LOSS_MASK_COLUMNS: [&str; 3] = ["completion_mask", "assistant_masks", "loss_mask"];
/// The other columns that modify a prompt.
pub const PROMPT_MODIFIER_COLUMNS: [&str; 4] = ["attention_mask", "chat_template_kwargs", "labels", "output_ids"];

/// The columns that can hold a part of the request, unless `data.columns.prompt` selects one.
pub const REQUEST_COLUMNS: [&str; 6] = ["prompt", "instruction", "question", "problem", "query", "input"];
/// The columns with input that a completion depends on, but that has no standard position in a prompt.
pub const CONTEXT_COLUMNS: [&str; 30] = [
    "context",
    "contexts",
    "sql_context",
    "passage",
    "passages",
    "paragraph",
    "paragraphs",
    "document",
    "documents",
    "article",
    "story",
    "background",
    "table",
    "schema",
    "starter_code",
    "choices",
    "answer_choices",
    "options",
    "endings",
    "option1",
    "option_a",
    "choice1",
    "opa",
    "A",
    "B",
    "C",
    "D",
    "history",
    "chat_history",
    "conversation_history",
];
/// The columns with input that is not text.
pub const MEDIA_COLUMNS: [&str; 6] = ["image", "images", "video", "videos", "audio", "audios"];

/// The `[data.columns]` table: the file's column names, or dotted paths into its columns.
#[serde_as]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(missing_docs, reason = "the user documentation describes the keys")]
pub struct ColumnMapping {
    #[serde(alias = "messages")]
    pub prompt: Option<String>,
    pub completion: Option<String>,
    pub label: Option<String>,
    pub system: Option<String>,
    pub tools: Option<String>,
    #[serde_as(as = "OneOrMany<_, PreferMany>")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub context: Vec<String>,
    #[serde_as(as = "OneOrMany<_, PreferMany>")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<String>,
    #[serde_as(as = "OneOrMany<_, PreferMany>")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reward_only: Vec<String>,
}

impl ColumnMapping {
    /// Iterates over the paths that the user mapped to a part of an example.
    pub(super) fn iter_mapped_paths(&self) -> impl Iterator<Item = &str> {
        let single_paths = [&self.prompt, &self.completion, &self.label, &self.system, &self.tools];
        single_paths.into_iter().flatten().chain(&self.context).map(String::as_str)
    }

    /// Returns whether the user assigned the column `name` a role, which replaces the role that its name implies.
    pub(super) fn has_explicit_role(&self, name: &str) -> bool {
        let reward_only = self.reward_only.iter().map(String::as_str);
        self.iter_mapped_paths().chain(reward_only).any(|path| is_path_in_column(path, name))
    }
}

/// Returns whether `path` is the column `name`, or a dotted path into it.
pub fn is_path_in_column(path: &str, name: &str) -> bool {
    path.split_at_checked(name.trim().len()).is_some_and(|(prefix, suffix)| {
        prefix.eq_ignore_ascii_case(name.trim()) && (suffix.is_empty() || suffix.starts_with('.'))
    })
}
