//! The added and special tokens that a model declares outside `tokenizer.json`, with transformers' precedence.

use std::collections::{BTreeMap, HashMap};

use checkpoint::{LEGACY_TOKEN_FILES, TokenizerFiles};
use serde_json::{Map, Value, json};

use crate::error::Result;

/// The standard names of special tokens, in the order in which transformers adds them to the vocabulary.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA_TOKEN_KEYS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
const FLAG_KEYS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

type Object = Map<String, Value>;

/// Tokens, each either a string or an object with `content` and flags.
#[derive(Clone)]
pub struct DeclaredTokens {
    /// The special tokens that are variables of chat templates.
    named_tokens: Object,
    extra_tokens: Vec<Value>,
    added_tokens: BTreeMap<u64, Value>,
    /// Whether `added_tokens` override the flags in `tokenizer.json`.
    overrides_flags: bool,
}

impl DeclaredTokens {
    /// Reads `tokenizer_config.json`, and unless that lists the added tokens, the legacy files.
    pub fn from_files(files: TokenizerFiles) -> Result<Self> {
        let config = files.read_config()?;
        let [special_tokens_map, legacy_added_tokens] =
            LEGACY_TOKEN_FILES.map(|file_name| match config.contains_key("added_tokens_decoder") {
                true => Ok(Object::new()),
                false => files.read_config_file(file_name),
            });
        Ok(Self::new(&config, &special_tokens_map?, &legacy_added_tokens?))
    }

    fn new(config: &Object, special_tokens_map: &Object, legacy_added_tokens: &Object) -> Self {
        let mut named_tokens = Object::from_iter(STANDARD_NAMES.map(|name| (name.to_owned(), Value::Null)));
        let mut extra_tokens = Vec::new();
        for (key, value) in config.iter().chain(special_tokens_map) {
            match value {
                Value::Array(tokens) if EXTRA_TOKEN_KEYS.contains(&key.as_str()) => extra_tokens.extend(tokens.clone()),
                Value::Object(tokens) if key == EXTRA_TOKEN_KEYS[0] => named_tokens.extend(tokens.clone()),
                _ if key.ends_with("_token") => drop(named_tokens.insert(key.clone(), value.clone())),
                _ => {}
            }
        }
        named_tokens.retain(|_, token| get_token_text(token).is_some());

        let decoder = config.get("added_tokens_decoder").and_then(Value::as_object);
        let decoder_entries = decoder.into_iter().flatten();
        let mut added_tokens: BTreeMap<u64, Value> =
            decoder_entries.filter_map(|(id, token)| Some((id.parse().ok()?, token.clone()))).collect();
        for (text, id) in legacy_added_tokens {
            let is_special =
                named_tokens.values().chain(&extra_tokens).any(|token| get_token_text(token) == Some(text));
            added_tokens.extend(id.as_u64().map(|id| (id, json!({"content": text, "special": is_special}))));
        }
        Self { named_tokens, extra_tokens, added_tokens, overrides_flags: decoder.is_some() }
    }

    /// Returns the name and the text of each named special token, such as `eos_token`.
    pub fn iter_named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.named_tokens.iter().filter_map(|(name, token)| Some((name.as_str(), get_token_text(token)?)))
    }

    /// Merges the tokens into `entries`, the `added_tokens` of `tokenizer.json`. The order of the entries determines
    /// the ids of those that the vocabulary lacks; their `id` fields do not.
    pub fn merge_into(&self, entries: &mut Vec<Value>) {
        let get_indexed_text = |(index, entry)| Some((get_token_text(entry)?.to_owned(), index));
        let mut indices: HashMap<String, usize> = entries.iter().enumerate().filter_map(get_indexed_text).collect();
        let added_tokens = self.added_tokens.values().map(|token| (token, false));
        let special_tokens = self.named_tokens.values().chain(&self.extra_tokens).map(|token| (token, true));
        for (token, is_declared_special) in added_tokens.chain(special_tokens) {
            let Some(text) = get_token_text(token) else { continue };
            let is_special = is_declared_special || token["special"] == true;
            let mut entry = json!({"id": 0, "content": text});
            for key in FLAG_KEYS {
                entry[key] = token[key].as_bool().unwrap_or(key == "normalized" && !is_special).into();
            }
            let is_named = || self.iter_named_tokens().any(|(_, named_text)| named_text == text);
            entry["special"] = (is_special || is_named()).into();
            match indices.get(text) {
                Some(&index) if self.overrides_flags && !is_declared_special => entries[index] = entry,
                Some(_) => {}
                None => {
                    indices.insert(text.to_owned(), entries.len());
                    entries.push(entry);
                }
            }
        }
    }
}

fn get_token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())
}
