//! Input columns other than the prompt: appending them to the prompt, and rejecting those that the model would not see.

use serde_json::Value;
use tokenizer::get_content;

use super::column::Column;
use super::column_names::{
    CONTEXT_COLUMNS, ColumnMapping, MEDIA_COLUMNS, REQUEST_COLUMNS, SYSTEM_COLUMNS, TOOL_COLUMNS,
};
use super::error::{DataError, Result};
use super::example::Prompt;
use super::row::Row;

/// Returns the columns of `data.columns.context` as text, each preceded by a blank line.
pub fn format_context(mapping: &ColumnMapping, row: &Row) -> Result<String> {
    let mut context = String::new();
    for name in &mapping.context {
        let text = Column::find_mapped(row, Some(name), &[])?.map(|column| format_value(column.value));
        if let Some(text) = text.filter(|text| !text.trim().is_empty()) {
            context += "\n\n";
            context += &text;
        }
    }
    Ok(context)
}

/// Appends `context` to the last user message of `messages`.
pub fn append_context(messages: &mut [Value], context: &str) -> Result<()> {
    if !context.is_empty() {
        let message = messages.iter_mut().rfind(|message| message["role"] == "user");
        let message = message.ok_or(DataError::ContextWithoutUserMessage)?;
        message["content"] = format!("{}{context}", get_content(message)).into();
    }
    Ok(())
}

/// Formats a list with one item per line, and an object with one `key: value` per line.
fn format_value(value: &Value) -> String {
    let lines: Vec<String> = match value {
        Value::String(text) => return text.clone(),
        Value::Array(items) => items.iter().filter(|item| !item.is_null()).map(format_value).collect(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| format!("{key}: {}", format_value(value)))
            .collect(),
        _ => return value.to_string(),
    };
    lines.join("\n")
}

/// Rejects a well-known input column of `row` whose content is missing from `prompt`, which was parsed from the column
/// `prompt_name`. Many datasets keep the columns from which their prompts were rendered; those are accepted.
pub fn validate_inputs_included(mapping: &ColumnMapping, row: &Row, prompt_name: &str, prompt: &Prompt) -> Result<()> {
    let texts: Vec<&str> = match prompt {
        Prompt::Tokens(_) => return Ok(()),
        Prompt::Text(text) => vec![text],
        Prompt::Chat(chat) => chat.messages.iter().map(get_content).collect(),
    };
    let find_omitted = |names: &[&str]| {
        let is_omitted = |(key, value): &(&String, &Value)| {
            // `A` to `D` are choices, but `a` to `d` are arbitrary names.
            let is_name = |name: &str| name == key.trim() || name.len() > 1 && name.eq_ignore_ascii_case(key.trim());
            names.iter().any(|name| is_name(name))
                && !prompt_name.eq_ignore_ascii_case(key.trim())
                && !mapping.has_explicit_role(key)
                && !is_included(value, &texts)
        };
        row.iter().find(is_omitted).map(|(key, _)| key.trim().to_owned())
    };
    let request_names: &[&str] = if mapping.prompt.is_none() { &REQUEST_COLUMNS } else { &[] };
    if let Some(name) = find_omitted(&CONTEXT_COLUMNS).or_else(|| find_omitted(request_names)) {
        return Err(DataError::OmittedInput { name, prompt_name: prompt_name.into() });
    }
    if let Some(name) = find_omitted(&MEDIA_COLUMNS) {
        return Err(DataError::UnsupportedMedia { name });
    }
    if mapping.system.is_none()
        && let Some(name) = find_omitted(&SYSTEM_COLUMNS)
    {
        return Err(DataError::OmittedSystemPrompt { name });
    }
    if matches!(prompt, Prompt::Text(_))
        && let Some(tools) = Column::find_mapped(row, mapping.tools.as_deref(), &TOOL_COLUMNS)?
        && !mapping.reward_only.iter().any(|name| name.eq_ignore_ascii_case(tools.name))
        && !is_included(tools.value, &texts)
    {
        return Err(DataError::ToolsWithRawText { name: tools.name.into() });
    }
    Ok(())
}

/// Returns whether each string and number in `value` occurs in one of `texts`.
fn is_included(value: &Value, texts: &[&str]) -> bool {
    let is_in_texts = |part: &str| part.is_empty() || texts.iter().any(|text| text.contains(part));
    match value {
        Value::Null | Value::Bool(_) => true,
        Value::Number(number) => is_in_texts(&number.to_string()),
        Value::String(text) if is_in_texts(text.trim()) => true,
        // A CSV cell holds a list as JSON.
        Value::String(text) => text
            .parse()
            .is_ok_and(|parsed: Value| (parsed.is_array() || parsed.is_object()) && is_included(&parsed, texts)),
        Value::Array(items) => items.iter().all(|item| is_included(item, texts)),
        Value::Object(fields) => fields.iter().all(|(key, value)| key == "role" || is_included(value, texts)),
    }
}
