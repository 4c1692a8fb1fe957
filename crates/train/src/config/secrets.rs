//! Finds the values of a run file that may be secrets: the `kwargs` of Python code, and the query strings of URLs.

use common::register_secret;
use toml::Value;

/// The endings of names such as `api_key`, `OPENAI_API_KEY` and `x-api-key`, without case and separators.
const CREDENTIAL_NAME_SUFFIXES: [&str; 14] = [
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "apitoken",
    "accesstoken",
    "authtoken",
    "bearertoken",
    "sessiontoken",
    "hftoken",
    "secret",
    "password",
    "authorization",
    "credentials",
];
/// A value whose name contains one of these is redacted, unless it is as short as a word, as in `answer_key = "answer"`.
const SENSITIVE_NAME_PARTS: [&str; 6] = ["key", "token", "secret", "pass", "auth", "credential"];
const MAX_WORD_BYTES: usize = 11;

/// Returns whether the keyword argument `name` holds a credential, which does not affect results.
pub fn is_credential_name(name: &str) -> bool {
    let name = name.to_lowercase().replace(['_', '-'], "");
    name == "token" || CREDENTIAL_NAME_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Calls `visit` with the dotted key and the text of each string within `value`.
fn visit_strings(key: &str, value: &Value, visit: &mut dyn FnMut(&str, &str)) {
    match value {
        Value::String(text) => visit(key, text),
        Value::Array(elements) => elements.iter().for_each(|element| visit_strings(key, element, visit)),
        Value::Table(table) => {
            table.iter().for_each(|(name, value)| visit_strings(&format!("{key}.{name}"), value, visit))
        }
        _ => {}
    }
}

fn get_query_string(text: &str) -> Option<&str> {
    text.split_once('?').filter(|(address, query)| address.contains('/') && query.contains('=')).map(|(_, query)| query)
}

/// Returns whether a file that stores the table `[rl]` must be private to its owner.
pub fn may_contain_secrets(rl: &Value) -> bool {
    let mut has_candidate = false;
    visit_strings("rl", rl, &mut |key, text| {
        has_candidate |= key.contains(".kwargs") || get_query_string(text).is_some()
    });
    has_candidate
}

fn register_if_secret(name: &str, value: &str) {
    let has_sensitive_name = SENSITIVE_NAME_PARTS.iter().any(|part| name.to_lowercase().contains(part));
    if is_credential_name(name) || has_sensitive_name && value.len() > MAX_WORD_BYTES {
        register_secret(value.trim_start_matches("Bearer "));
    }
}

/// Keeps the secrets in the table `[rl]`, which may be invalid, out of all messages.
pub(super) fn register_secrets(rl: &Value) {
    visit_strings("rl", rl, &mut |key, text| {
        // An override with an invalid inline table becomes a string.
        if key.ends_with(".kwargs") || text.contains("kwargs=") {
            register_secret(text);
        } else if key.contains(".kwargs.") {
            register_if_secret(key.rsplit('.').next().unwrap_or_default(), text);
        }
        if let Some(query) = get_query_string(text) {
            register_secret(query);
            query
                .split('&')
                .filter_map(|pair| pair.split_once('='))
                .for_each(|(name, value)| register_if_secret(name, value));
        }
    });
}
