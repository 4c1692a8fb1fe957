//! Parses the `content` of a message: a string, or a list of parts in OpenAI's or Anthropic's format.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::python_format::serialize_json;
use crate::tools::parse_tool_calls;

/// Separates text parts under a template that reads a string, as in vLLM.
pub const PART_SEPARATOR: &str = "\n";
/// The types of parts whose payload is not text.
const MEDIA_PART_TYPES: [&str; 9] =
    ["image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file", "document"];

/// The parts of a message, by kind.
#[derive(Default)]
pub struct MessageContent {
    pub texts: Vec<String>,
    pub reasoning_texts: Vec<String>,
    pub tool_calls: Vec<Value>,
    /// Anthropic's `tool_result` parts, as tool messages that are not yet normalized.
    pub tool_messages: Vec<Value>,
}

impl MessageContent {
    pub fn from_value(content: &Value) -> Result<Self> {
        let mut parsed = Self::default();
        match content {
            Value::Array(parts) => parts.iter().try_for_each(|part| parsed.add_part(part))?,
            Value::String(_) | Value::Object(_) => parsed.add_part(content)?,
            _ => return Err(Error::MissingContent),
        }
        Ok(parsed)
    }

    /// Like [`Self::from_value`], but a result that is data instead of text becomes its JSON.
    pub fn from_tool_result(content: &Value) -> Result<Self> {
        let is_part = |part: &Value| {
            let part_type = part["type"].as_str().unwrap_or_default();
            part_type.ends_with("text") && part["text"].is_string() || MEDIA_PART_TYPES.contains(&part_type)
        };
        if content.is_string() || is_part(content) || content.as_array().is_some_and(|parts| parts.iter().any(is_part))
        {
            return Self::from_value(content);
        }
        let text = serialize_json(content).map_err(Error::Rendering)?;
        Ok(Self { texts: vec![text], ..Self::default() })
    }

    fn add_part(&mut self, part: &Value) -> Result<()> {
        let create_error = || Error::UnsupportedContentPart { part_type: part["type"].clone().into() };
        let get_text = |keys: &[&str]| {
            let value = keys.iter().map(|key| &part[key]).find(|value| !value.is_null()).unwrap_or(part);
            // Mistral nests text parts in a thinking part.
            if value.is_array() {
                parse_text_content(value)
            } else {
                value.as_str().map(Into::into).ok_or_else(create_error)
            }
        };
        match part["type"].as_str().unwrap_or("text") {
            "text" | "input_text" | "output_text" => self.texts.push(get_text(&["text"])?),
            "refusal" => self.texts.push(get_text(&["refusal"])?),
            "thinking" | "reasoning" | "reasoning_text" => {
                self.reasoning_texts.push(get_text(&["thinking", "reasoning", "text"])?);
            }
            "tool_use" => self.tool_calls.extend(parse_tool_calls("tool_use", part)?),
            "tool_result" => {
                let content = if part["content"].is_null() { &"".into() } else { &part["content"] };
                let id = &part["tool_use_id"];
                self.tool_messages.push(serde_json::json!({"role": "tool", "content": content, "tool_call_id": id}));
            }
            _ => return Err(create_error()),
        }
        Ok(())
    }
}

/// Returns the text of a string or of a list of text parts, such as Anthropic's `system`.
pub fn parse_text_content(value: &Value) -> Result<String> {
    let content = MessageContent::from_value(value)?;
    if content.reasoning_texts.len() + content.tool_calls.len() + content.tool_messages.len() > 0 {
        return Err(Error::MissingContent);
    }
    Ok(content.texts.join(PART_SEPARATOR))
}
