//! Normalizes chat messages from the formats of datasets and APIs to transformers' format.

use serde_json::{Map, Value, json};

use crate::embedded_json::{is_blank_string, parse_embedded_json};
use crate::error::{Error, Result};
use crate::message_content::{MessageContent, PART_SEPARATOR};
use crate::tools::{parse_tool_calls, parse_tools};

/// The keys with which Miles, OpenAI, ms-swift, Axolotl and others exclude an assistant message from the loss.
const LOSS_WEIGHT_KEYS: [&str; 9] =
    ["step_loss_mask", "weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "training", "trainable"];
/// torchtune's flag, which has the opposite meaning.
const MASKED_KEY: &str = "masked";
/// Axolotl's keys for a loss mask within a message.
const PARTIAL_LOSS_KEYS: [&str; 2] = ["train_detail", "training_detail"];
/// The key of the reasoning in a normalized message.
pub(crate) const REASONING_KEY: &str = "reasoning_content";
/// [`REASONING_KEY`] and its aliases.
pub(crate) const REASONING_KEYS: [&str; 3] = [REASONING_KEY, "thinking", "reasoning"];
/// The key that retains the texts of a `content` of several parts, for templates that join them by themselves.
pub(crate) const TEXT_PARTS_KEY: &str = "text_parts";

type Fields = Map<String, Value>;

/// The input of a chat template.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// The messages: objects with a `role` and a string `content`.
    pub messages: Vec<Value>,
    /// The other variables of the template, such as `tools`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// Adds the non-null entries of the object `value` to the variables, unless it is a blank string. Errors name `key`.
    pub fn add_variables(&mut self, key: &str, value: &Value) -> Result<()> {
        if !is_blank_string(value) {
            let mut variables: Fields = parse_embedded_json(key, value, "an object")?;
            if let Some(tools) = variables.shift_remove("tools") {
                self.set_tools("tools", &tools)?;
            }
            self.variables.extend(variables.into_iter().filter(|(_, value)| !value.is_null()));
        }
        Ok(())
    }

    /// Sets the variable `tools` to the list `value`, unless it is empty or a blank string. Errors name `key`.
    pub fn set_tools(&mut self, key: &str, value: &Value) -> Result<()> {
        let tools = parse_tools(key, value, false)?;
        if !tools.is_empty() {
            self.variables.insert("tools".into(), tools.into());
        }
        Ok(())
    }

    /// Appends `value`, OpenAI's legacy `functions`, to the variable `tools`. Errors name `key`.
    pub fn add_functions(&mut self, key: &str, value: &Value) -> Result<()> {
        append_items(&mut self.variables, "tools", parse_tools(key, value, true)?);
        Ok(())
    }
}

/// Returns the message `{"role": role, "content": content}`.
pub fn create_message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Returns whether the role of `message` is `assistant`.
pub fn is_assistant_message(message: &Value) -> bool {
    get_role(message) == "assistant"
}

/// Returns whether the role of `message` is `system` or `developer`.
pub fn is_system_message(message: &Value) -> bool {
    matches!(get_role(message), "system" | "developer")
}

/// Returns the content of a normalized message.
pub fn get_content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Returns the role of `message`. It is the first field, so a scan is faster than hashing the key.
pub(crate) fn get_role(message: &Value) -> &str {
    let field = message.as_object().and_then(|fields| fields.iter().find(|(key, _)| *key == "role"));
    field.and_then(|(_, role)| role.as_str()).unwrap_or_default()
}

pub(crate) fn get_reasoning(message: &Value) -> &str {
    message[REASONING_KEY].as_str().filter(|_| is_assistant_message(message)).unwrap_or_default()
}

pub(crate) fn get_tool_calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

/// Returns the parts that the content was joined from, or the content itself if it was replaced since.
pub(crate) fn get_text_parts(message: &Value) -> Vec<&str> {
    let parts: Vec<&str> = message[TEXT_PARTS_KEY].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let content = get_content(message);
    if !parts.is_empty() && parts.join(PART_SEPARATOR) == content { parts } else { vec![content] }
}

/// Returns whether `message` is an assistant message that no loss flag excludes.
pub fn is_trained_message(message: &Value) -> Result<bool> {
    let mut is_trained = is_assistant_message(message);
    for key in LOSS_WEIGHT_KEYS.into_iter().chain([MASKED_KEY]) {
        let value = &message[key];
        let flag = match value.as_f64().or(value.as_bool().map(f64::from)) {
            Some(0.0) => false,
            Some(1.0) => true,
            _ if value.is_null() => continue,
            _ => return Err(Error::InvalidLossWeight { key, value: value.clone().into() }),
        };
        is_trained &= flag != (key == MASKED_KEY);
    }
    match PARTIAL_LOSS_KEYS.into_iter().find(|key| !message[key].is_null()) {
        Some(key) => Err(Error::PartialLossMask { key }),
        None => Ok(is_trained),
    }
}

/// Normalizes a non-empty list of messages in the format of OpenAI, Anthropic, ShareGPT or ms-swift. The result can
/// have another length: tool results become separate messages, and consecutive `tool_call` messages become one.
pub fn parse_messages(messages: &[Value]) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(Error::NoMessages);
    }
    let mut normalized = Vec::with_capacity(messages.len());
    for (index, message) in messages.iter().enumerate() {
        append_message(&mut normalized, message).map_err(|error| error.with_message_index(index))?;
    }
    Ok(normalized)
}

fn append_message(messages: &mut Vec<Value>, message: &Value) -> Result<()> {
    let mut fields = parse_fields(message)?;
    let source_role = fields.shift_remove("role").or_else(|| fields.shift_remove("from")).unwrap_or_default();
    let role_name = source_role.as_str().unwrap_or_default().trim().to_lowercase();
    // Most templates would print any other role verbatim, or drop the message.
    let role = match role_name.as_str() {
        "system" => "system",
        "developer" => "developer",
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" | "function_call" | "tool_call" => "assistant",
        "tool" | "observation" | "function" | "function_response" | "tool_response" | "ipython" => "tool",
        _ => return Err(Error::UnknownRole { role: source_role.into() }),
    };
    let source_content = ["content", "value", "refusal"].into_iter().find_map(|key| fields.shift_remove(key));
    let mut content = match (&source_content, role_name.as_str()) {
        (None, _) => MessageContent::default(),
        (Some(calls), "function_call" | "tool_call") => {
            MessageContent { tool_calls: parse_tool_calls("content", calls)?, ..MessageContent::default() }
        }
        (Some(result), _) if role == "tool" => MessageContent::from_tool_result(result)?,
        (Some(content), _) => MessageContent::from_value(content)?,
    };
    validate_part_loss_flags(source_content.as_ref().filter(|_| role == "assistant"))?;
    for key in ["tool_calls", "function_call"] {
        if let Some(value) = fields.shift_remove(key) {
            // Some exports have each call both as a part and in a field.
            let mut calls = parse_tool_calls(key, &value)?;
            calls.retain(|call| !content.tool_calls.contains(call));
            content.tool_calls.extend(calls);
        }
    }
    if role == "assistant" {
        normalize_reasoning(&mut fields, &content.reasoning_texts)?;
    } else if !content.tool_calls.is_empty() || !content.reasoning_texts.is_empty() {
        return Err(Error::AssistantFieldInOtherRole { role });
    }
    if source_content.is_none() && content.tool_calls.is_empty() && !fields.contains_key(REASONING_KEY) {
        return Err(Error::MissingContent);
    }

    let has_only_results = !content.tool_messages.is_empty() && content.texts.is_empty();
    if role == "assistant" && !content.tool_messages.is_empty() {
        return Err(Error::ToolResultInAssistantMessage);
    }
    content.tool_messages.iter().try_for_each(|tool_message| append_message(messages, tool_message))?;
    if has_only_results {
        return Ok(());
    }
    let mut normalized = Fields::from_iter([("role".to_owned(), role.into())]);
    normalized.insert("content".into(), content.texts.join(PART_SEPARATOR).into());
    normalized.extend(fields);
    if content.texts.len() > 1 {
        normalized.insert(TEXT_PARTS_KEY.into(), content.texts.into());
    }
    append_items(&mut normalized, "tool_calls", content.tool_calls);
    match messages.last_mut().filter(|last| role_name == "tool_call" && is_assistant_message(last)) {
        Some(last) => merge_tool_call_message(last, &normalized.into())?,
        None => messages.push(normalized.into()),
    }
    Ok(())
}

/// Returns the fields of `message`, an object or its JSON string, with lowercase keys.
fn parse_fields(message: &Value) -> Result<Fields> {
    let parsed = message.as_str().and_then(|text| text.parse::<Value>().ok());
    let fields = parsed.as_ref().unwrap_or(message).as_object().ok_or(Error::MessageIsNotObject)?;
    // Columnar formats fill the keys that only other messages have with nulls, which templates would treat as values.
    let non_null_fields = fields.iter().filter(|(_, value)| !value.is_null());
    Ok(non_null_fields.map(|(key, value)| (key.to_lowercase(), value.clone())).collect())
}

/// Moves the reasoning from its aliases and from `reasoning_parts` to [`REASONING_KEY`].
fn normalize_reasoning(fields: &mut Fields, reasoning_parts: &[String]) -> Result<()> {
    let mut reasoning = (!reasoning_parts.is_empty()).then(|| reasoning_parts.join(PART_SEPARATOR));
    for key in REASONING_KEYS {
        let Some(value) = fields.shift_remove(key) else { continue };
        let Value::String(text) = value else { return Err(Error::InvalidReasoning { key }) };
        match &reasoning {
            Some(existing) if text.trim().is_empty() || text.trim() == existing.trim() => {}
            Some(existing) if !existing.trim().is_empty() => return Err(Error::ConflictingReasoning { key }),
            _ => reasoning = Some(text),
        }
    }
    fields.extend(reasoning.map(|text| (REASONING_KEY.to_owned(), text.into())));
    Ok(())
}

/// Rejects content in which a part is excluded from the loss.
fn validate_part_loss_flags(content: Option<&Value>) -> Result<()> {
    for part in content.and_then(Value::as_array).into_iter().flatten() {
        let is_excluded = |key: &&str| part[key] == false || part[key].as_f64().is_some_and(|weight| weight != 1.0);
        if let Some(key) = LOSS_WEIGHT_KEYS.into_iter().find(is_excluded) {
            return Err(Error::PartialLossMask { key });
        }
    }
    Ok(())
}

/// Appends the calls of ms-swift's `tool_call` message to the assistant message of the same turn.
fn merge_tool_call_message(assistant_message: &mut Value, call_message: &Value) -> Result<()> {
    if is_trained_message(assistant_message)? != is_trained_message(call_message)? {
        return Err(Error::ConflictingLossFlags);
    }
    let fields = assistant_message.as_object_mut().expect("a normalized message is an object");
    append_items(fields, "tool_calls", get_tool_calls(call_message).to_vec());
    normalize_reasoning(fields, call_message[REASONING_KEY].as_str().map(str::to_owned).as_slice())
}

/// Appends `items` to the list at `key`. No empty list is created, because templates test whether the key exists.
fn append_items(fields: &mut Fields, key: &str, items: Vec<Value>) {
    match fields.get_mut(key) {
        Some(Value::Array(existing)) => existing.extend(items),
        _ if items.is_empty() => {}
        _ => drop(fields.insert(key.into(), items.into())),
    }
}
