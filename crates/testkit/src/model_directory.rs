//! Writing a tiny model and its tokenizer to a temporary directory.

use std::path::Path;

use checkpoint::{MODEL_CONFIG_FILE, WEIGHTS_FILE, write_tensors};
use common::write_json;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::config::{create_config, get_size};
use crate::weights::create_tensors;

/// The first tokens of every tiny model. The remaining tokens are `w5`, `w6` and so on.
const SPECIAL_TOKENS: [&str; 5] = ["<stop>", "<unknown>", "<system>", "<user>", "<assistant>"];

const CHAT_TEMPLATE: &str = "{% for m in messages %}<{{ m.role }}> {{ m.content.strip() }} {% endfor %}\
                             {% if add_generation_prompt %}<assistant>{% endif %}";

/// Creates a directory with the tiny model of `family` and a tokenizer.
pub fn create_model(family: &str) -> TempDir {
    create_model_from_config(&create_config(family))
}

/// Creates a directory with `config`, random weights and a tokenizer.
pub fn create_model_from_config(config: &Value) -> TempDir {
    let directory = TempDir::new().unwrap();
    write_json(&directory.path().join(MODEL_CONFIG_FILE), config).unwrap();
    write_tensors(&directory.path().join(WEIGHTS_FILE), &create_tensors(config)).unwrap();
    write_tokenizer(directory.path(), get_size(config, "vocab_size"));
    directory
}

fn write_tokenizer(directory: &Path, vocab_size: usize) {
    let get_token = |id: usize| SPECIAL_TOKENS.get(id).map_or(format!("w{id}"), |token| (*token).to_owned());
    let create_added_token = |id| {
        json!({
            "id": id, "content": get_token(id), "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let vocabulary = Value::from_iter((0..vocab_size).map(|id| (get_token(id), id)));
    let tokenizer = json!({
        "version": "1.0", "truncation": null, "padding": null,
        "normalizer": null, "post_processor": null, "decoder": null,
        "added_tokens": (0..SPECIAL_TOKENS.len()).map(create_added_token).collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "<unknown>", "vocab": vocabulary},
    });
    write_json(&directory.join("tokenizer.json"), &tokenizer).unwrap();
    let tokenizer_config = json!({"eos_token": "<stop>", "chat_template": CHAT_TEMPLATE});
    write_json(&directory.join("tokenizer_config.json"), &tokenizer_config).unwrap();
}
