//! The dataset example that rewards and environments receive.

use serde_json::{Map, Value};

/// One example of a dataset.
#[derive(Clone, Debug, Default)]
pub struct Example {
    /// The source location for error messages, such as `train.jsonl, line 7`.
    pub name: String,
    /// A string for a raw text prompt, or the list of messages for a chat.
    pub prompt: Value,
    /// Whether the prompt ends with `<think>`, so that a completion starts inside its reasoning block.
    pub starts_in_reasoning: bool,
    /// The label, or null if there is none. A reward that requires a label rejects null during validation.
    pub label: Value,
    /// The other columns under their names in the file, including the column that provided the label.
    pub columns: Map<String, Value>,
}

impl Example {
    /// Returns the column in which a framework passes metadata to rewards, or all columns if it is missing or null.
    pub(crate) fn get_metadata(&self, column_name: &str) -> Value {
        let column = self.columns.get(column_name).filter(|value| !value.is_null());
        column.cloned().unwrap_or_else(|| self.columns.clone().into())
    }
}
