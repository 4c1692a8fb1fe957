//! Detects what a chat template omits, by rendering a copy of the chat in which each text is a unique marker.
//!
//! Searching for the real texts would not do: templates trim and escape them, and a short one can occur by chance.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value};

use crate::error::{Error, Omission, Result};
use crate::message::{REASONING_KEY, get_content, get_reasoning, get_role, get_tool_calls, is_assistant_message};

const MARKER_PREFIX: &str = "HALFBYTEPROBE";
const MARKER_SUFFIX: char = 'X';

/// A chat with markers in place of the texts that must be rendered.
pub struct OmissionProbe {
    pub messages: Vec<Value>,
    pub variables: Map<String, Value>,
    /// For each marker, what is omitted if the rendering lacks it.
    omissions: Vec<Omission>,
}

impl OmissionProbe {
    /// In assistant messages that precede the last turn, a template may omit the text beside a tool call, and with
    /// `supports_reasoning` the reasoning: the model is given the same history when it samples.
    pub fn new(
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
        supports_reasoning: bool,
    ) -> Self {
        let mut omissions = Vec::new();
        let mut create_marker = |omission: Omission| {
            omissions.push(omission);
            Value::from(format!("{MARKER_PREFIX}{}{MARKER_SUFFIX}", omissions.len() - 1))
        };
        let mut messages = messages.to_vec();
        let history_length = messages.len().saturating_sub(usize::from(!add_generation_prompt));
        for (index, message) in messages.iter_mut().enumerate() {
            let is_history = index < history_length && is_assistant_message(message);
            let call_count = get_tool_calls(message).len();
            if has_text(get_content(message)) && !(is_history && call_count > 0) {
                let role = get_role(message).to_owned();
                message["content"] = create_marker(Omission::Content { index, role });
            }
            if has_text(get_reasoning(message)) && !(is_history && supports_reasoning) {
                message[REASONING_KEY] = create_marker(Omission::Reasoning { index });
            }
            for call_index in 0..call_count {
                message["tool_calls"][call_index]["function"]["name"] = create_marker(Omission::ToolCall { index });
            }
        }
        let mut variables = variables.clone();
        for tool in variables.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten() {
            let pointer = if tool["function"].is_object() { "/function/name" } else { "/name" };
            if let Some(name) = tool.pointer_mut(pointer) {
                *name = create_marker(Omission::Tool { name: name.as_str().unwrap_or_default().to_owned() });
            }
        }
        Self { messages, variables, omissions }
    }

    /// Returns an error for the first marker that `text`, the rendering of this probe, lacks.
    pub fn validate_rendering(self, text: &str) -> Result<()> {
        let parse_index = |suffix: &str| suffix.split_once(MARKER_SUFFIX)?.0.parse().ok();
        let rendered_indices: HashSet<usize> = text.split(MARKER_PREFIX).skip(1).filter_map(parse_index).collect();
        match self.omissions.into_iter().enumerate().find(|(index, _)| !rendered_indices.contains(index)) {
            Some((_, omission)) => Err(Error::TemplateOmits(omission)),
            None => Ok(()),
        }
    }
}

/// Hashes the properties of a chat that determine what a template omits. A dataset has few distinct structures.
pub fn hash_chat_structure(messages: &[Value], variables: &Map<String, Value>, add_generation_prompt: bool) -> u64 {
    let mut hasher = DefaultHasher::new();
    (add_generation_prompt, messages.len()).hash(&mut hasher);
    for message in messages {
        let has_texts = [get_content(message), get_reasoning(message)].map(has_text);
        (get_role(message), has_texts, get_tool_calls(message).len()).hash(&mut hasher);
    }
    for (name, value) in variables {
        name.hash(&mut hasher);
        match value.as_array().filter(|_| name == "tools") {
            Some(tools) => tools.iter().for_each(|tool| (&tool["type"], tool["name"].is_null()).hash(&mut hasher)),
            None => value.hash(&mut hasher),
        }
    }
    hasher.finish()
}

fn has_text(text: &str) -> bool {
    !text.trim_start().is_empty()
}
