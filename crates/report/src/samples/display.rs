//! Formats a stored sample for display.

use serde::Serialize;
use serde_json::{Map, Value};

use super::ranking::RankedSample;
use crate::number_format::format_number;

/// A longer text is truncated in the middle.
const MAX_TEXT_CHARACTERS: usize = 6000;
/// The keys of a stored sample that are not listed among its details.
const STANDARD_KEYS: [&str; 9] =
    ["prompt", "completion", "turns", "tokens", "finish", "row", "step", "group", "reward"];

#[derive(Serialize)]
pub struct DisplayedSample {
    step: u64,
    /// The file name and line of the example.
    example_name: String,
    reward: String,
    token_count: Option<u64>,
    is_truncated: bool,
    prompt: Vec<PromptMessage>,
    completion: String,
    details: Vec<Detail>,
}

#[derive(Serialize)]
struct PromptMessage {
    /// The role is empty for a raw text prompt.
    role: String,
    content: String,
}

#[derive(Serialize)]
struct Detail {
    key: String,
    value: String,
}

impl DisplayedSample {
    pub fn new(sample: &RankedSample) -> Self {
        let fields: Map<String, Value> = serde_json::from_slice(&sample.json_line).unwrap_or_default();
        let get_field = |key: &str| fields.get(key).unwrap_or(&Value::Null);
        let completion = match get_field("turns") {
            Value::Array(turns) => &Vec::from_iter(turns.iter().map(format_turn)).join("\n").into(),
            _ => get_field("completion"),
        };
        let tokens = get_field("tokens");
        Self {
            step: sample.step,
            example_name: format_value(get_field("row")).rsplit('/').next().unwrap_or_default().to_owned(),
            reward: format_number(sample.reward, 4),
            token_count: tokens.as_u64().or(tokens.as_array().map(|token_ids| token_ids.len() as u64)),
            is_truncated: get_field("finish") == "length",
            prompt: format_prompt(get_field("prompt")),
            completion: format_value(completion),
            details: collect_details(&fields),
        }
    }
}

fn format_prompt(prompt: &Value) -> Vec<PromptMessage> {
    let format_message = |message: &Value| PromptMessage {
        role: format_value(&message["role"]),
        content: format_value(&message["content"]),
    };
    match prompt {
        Value::Array(messages) if messages.iter().all(|message| message["role"].is_string()) => {
            messages.iter().map(format_message).collect()
        }
        _ => vec![PromptMessage { role: String::new(), content: format_value(prompt) }],
    }
}

fn format_turn(turn: &Value) -> String {
    let observation = turn["observation"].as_str().unwrap_or_default();
    let action = turn["action"].as_str().unwrap_or_default();
    format!("{observation} → {action}{}", if turn["invalid"] == true { " (invalid)" } else { "" })
}

/// Lists the remaining fields. The entries of an object are listed individually, unless it is the label.
fn collect_details(fields: &Map<String, Value>) -> Vec<Detail> {
    let mut details = Vec::new();
    for (key, value) in fields.iter().filter(|(key, _)| !STANDARD_KEYS.contains(&key.as_str())) {
        match value {
            Value::Null => {}
            Value::Object(entries) if key != "label" => details.extend(entries.iter().map(|(key, value)| Detail {
                key: key.clone(),
                value: value.as_f64().map_or_else(|| format_value(value), |number| format_number(number, 4)),
            })),
            _ => details.push(Detail { key: key.clone(), value: format_value(value) }),
        }
    }
    details
}

/// Formats `value` as text of bounded length, with control characters and bidirectional overrides escaped.
fn format_value(value: &Value) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::String(text) => text,
        _ => &value.to_string(),
    };
    let escape_range = |start, length| text.chars().skip(start).take(length).map(escape_character).collect::<String>();
    let omitted_count = text.chars().count().saturating_sub(MAX_TEXT_CHARACTERS);
    if omitted_count == 0 {
        return escape_range(0, MAX_TEXT_CHARACTERS);
    }
    let half_length = MAX_TEXT_CHARACTERS / 2;
    let prefix = escape_range(0, half_length);
    let suffix = escape_range(half_length + omitted_count, half_length);
    format!("{prefix}\n[{omitted_count} characters omitted]\n{suffix}")
}

fn escape_character(character: char) -> String {
    match character {
        '\n' | '\t' => character.to_string(),
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => character.escape_unicode().to_string(),
        _ if character.is_control() => character.escape_debug().to_string(),
        _ => character.to_string(),
    }
}
