//! A chat template, which receives normalized messages in the format that it reads.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::{Mutex, OnceLock, PoisonError};

use jiff::civil::Date;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::jinja_template::JinjaTemplate;
use crate::message::{
    REASONING_KEYS, TEXT_PARTS_KEY, create_message, get_content, get_role, get_text_parts, get_tool_calls,
    is_assistant_message,
};
use crate::omission_probe::{OmissionProbe, hash_chat_structure};
use crate::python_format::serialize_json;

/// Replaces the content of a message, to find the text that a chat template renders around it.
pub const FIRST_PLACEHOLDER: &str = "HALFBYTEFIRSTMARK";
/// Like [`FIRST_PLACEHOLDER`], for a second message of the same chat.
pub const SECOND_PLACEHOLDER: &str = "HALFBYTESECONDMARK";
/// Mistral's templates require nine characters.
const PROBE_CALL_ID: &str = "call00001";
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// Bounds the memory of the cache of validated chat structures.
const MAX_CACHED_STRUCTURES: usize = 1 << 16;

/// The forms of `content` that a template renders for one role.
#[derive(Clone, Copy, PartialEq)]
enum ContentFormat {
    String,
    Parts,
    FirstPart,
    StringOrParts,
}

/// A compiled chat template.
pub struct ChatTemplate {
    template: JinjaTemplate,
    /// Other templates drop the role `developer`, or print a name that the model was not trained on.
    supports_developer_role: bool,
    /// If so, the template omits the reasoning of earlier turns on purpose.
    supports_reasoning: bool,
    /// One entry for each of [`ROLES`].
    content_formats: [OnceLock<ContentFormat>; ROLES.len()],
    requires_string_arguments: OnceLock<bool>,
    /// The hashes of the chat structures of which the template omits nothing.
    validated_structures: Mutex<HashSet<u64>>,
}

impl ChatTemplate {
    /// Compiles `source`. `special_tokens` become variables such as `eos_token`, and `strftime_now` formats `date`.
    pub fn new<'a>(
        source: &str,
        special_tokens: impl IntoIterator<Item = (&'a str, &'a str)>,
        date: Date,
    ) -> Result<Self, minijinja::Error> {
        Ok(Self {
            template: JinjaTemplate::new(source, special_tokens, date)?,
            supports_developer_role: source.contains("'developer'") || source.contains("\"developer\""),
            supports_reasoning: source.contains("reasoning") || source.contains("think"),
            content_formats: Default::default(),
            requires_string_arguments: OnceLock::new(),
            validated_structures: Mutex::default(),
        })
    }

    /// Renders the normalized `messages`.
    pub fn render_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut messages = self.convert_developer_messages(messages);
        for message in &mut messages {
            let format = self.get_content_format(get_role(message));
            // Most messages have only a role and a content, and long chats are rendered many times.
            let has_other_fields = message.as_object().is_some_and(|fields| fields.len() > 2);
            if has_other_fields || matches!(format, ContentFormat::Parts | ContentFormat::FirstPart) {
                convert_message_fields(message, format);
                self.convert_call_arguments(message)?;
            }
        }
        self.template.render_messages(&messages, variables, add_generation_prompt).map_err(Error::Rendering)
    }

    /// Rejects a chat of which the template omits a message, a tool, a tool call or reasoning.
    pub fn validate_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<()> {
        let lock_cache = || self.validated_structures.lock().unwrap_or_else(PoisonError::into_inner);
        let structure_hash = hash_chat_structure(messages, variables, add_generation_prompt);
        if lock_cache().contains(&structure_hash) {
            return Ok(());
        }
        let probe = OmissionProbe::new(messages, variables, add_generation_prompt, self.supports_reasoning);
        // A template that rejects the probe inspects the replaced text, and reports on the real chat by itself.
        let Ok(text) = self.render_chat(&probe.messages, &probe.variables, add_generation_prompt) else {
            return Ok(());
        };
        probe.validate_rendering(&text)?;
        let mut cache = lock_cache();
        if cache.len() == MAX_CACHED_STRUCTURES {
            cache.clear();
        }
        cache.insert(structure_hash);
        Ok(())
    }

    /// Converts developer messages to system messages, unless the template supports them. Adjacent ones are merged,
    /// because most templates read only one.
    fn convert_developer_messages<'a>(&self, messages: &'a [Value]) -> Vec<Cow<'a, Value>> {
        let mut converted: Vec<Cow<Value>> = Vec::with_capacity(messages.len());
        let mut follows_developer = false;
        for message in messages {
            let is_developer = !self.supports_developer_role && get_role(message) == "developer";
            let is_merged = is_developer || follows_developer && get_role(message) == "system";
            match converted.last_mut().filter(|last| is_merged && get_role(last) == "system") {
                Some(last) => {
                    last.to_mut()["content"] = format!("{}\n\n{}", get_content(last), get_content(message)).into();
                }
                None if is_developer => converted.push_mut(Cow::Borrowed(message)).to_mut()["role"] = "system".into(),
                None => converted.push(Cow::Borrowed(message)),
            }
            follows_developer = is_merged;
        }
        converted
    }

    /// Serializes the arguments of tool calls if the template fails on an object, as DeepSeek-V3's does.
    fn convert_call_arguments(&self, message: &mut Cow<Value>) -> Result<()> {
        let is_accepted = |arguments: Value| {
            let messages = [create_message("user", "?"), create_call_message(arguments)];
            self.template.render_messages(&messages, &Map::new(), false).is_ok()
        };
        for index in 0..get_tool_calls(message).len() {
            if *self.requires_string_arguments.get_or_init(|| !is_accepted(json!({})) && is_accepted(json!("{}"))) {
                let arguments = &mut message.to_mut()["tool_calls"][index]["function"]["arguments"];
                *arguments = serialize_json(arguments).map_err(Error::Rendering)?.into();
            }
        }
        Ok(())
    }

    fn get_content_format(&self, role: &str) -> ContentFormat {
        let Some(index) = ROLES.iter().position(|&name| name == role) else { return ContentFormat::String };
        *self.content_formats[index].get_or_init(|| self.detect_content_format(role))
    }

    fn detect_content_format(&self, role: &str) -> ContentFormat {
        let is_rendered = |content: Value| {
            let question = create_message("user", "?");
            let message = json!({"role": role, "content": content});
            let messages = match role {
                "user" => vec![message],
                "assistant" => vec![question, message],
                "tool" => vec![
                    question,
                    create_call_message(json!({})),
                    json!({"role": role, "content": content, "name": "f", "tool_call_id": PROBE_CALL_ID}),
                ],
                _ => vec![message, question],
            };
            let text = self.template.render_messages(&messages, &Map::new(), false).unwrap_or_default();
            let is_printed_as_list = text.contains("'text':") || text.contains("\"text\":");
            text.contains(FIRST_PLACEHOLDER) && text.contains(SECOND_PLACEHOLDER) && !is_printed_as_list
        };
        let placeholders = [FIRST_PLACEHOLDER, SECOND_PLACEHOLDER];
        match (is_rendered(placeholders.concat().into()), is_rendered(create_text_parts(&placeholders))) {
            (true, true) => ContentFormat::StringOrParts,
            (false, true) => ContentFormat::Parts,
            (false, false) if is_rendered(create_text_parts(&[&placeholders.concat()])) => ContentFormat::FirstPart,
            (_, false) => ContentFormat::String,
        }
    }
}

/// Provides the reasoning under each of its names, and the content in `format`.
fn convert_message_fields(message: &mut Cow<Value>, format: ContentFormat) {
    let [reasoning_key, alias_keys @ ..] = REASONING_KEYS;
    if is_assistant_message(message)
        && let Some(reasoning) = message.get(reasoning_key).cloned()
    {
        alias_keys.into_iter().for_each(|key| message.to_mut()[key] = reasoning.clone());
    }
    let has_parts = message.get(TEXT_PARTS_KEY).is_some();
    if format == ContentFormat::Parts || format == ContentFormat::StringOrParts && has_parts {
        message.to_mut()["content"] = create_text_parts(&get_text_parts(message));
    } else if format == ContentFormat::FirstPart {
        message.to_mut()["content"] = create_text_parts(&[get_content(message)]);
    }
    if has_parts && let Some(fields) = message.to_mut().as_object_mut() {
        fields.shift_remove(TEXT_PARTS_KEY);
    }
}

fn create_call_message(arguments: Value) -> Value {
    let call = json!({"id": PROBE_CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": "", "tool_calls": [call]})
}

fn create_text_parts(texts: &[&str]) -> Value {
    texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
}
