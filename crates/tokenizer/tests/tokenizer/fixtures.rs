use std::fs;

use checkpoint::ModelRepository;
use halfbyte_tokenizer::ChatTokenizer;
use serde_json::{Value, json};

pub const BOS_ID: u32 = 0;
pub const EOS_ID: u32 = 1;

/// Creates a SentencePiece-style tokenizer with one token per character, which adds BOS and EOS to a raw text.
pub fn create_tokenizer(template: &str) -> ChatTokenizer {
    let characters = ('!'..='~').chain(['▁', '\n']).map(String::from);
    let vocabulary = Value::from_iter(["<s>".into(), "</s>".into()].into_iter().chain(characters).zip(0..));
    let [bos, eos] = ["<s>", "</s>"].map(|id| json!({"SpecialToken": {"id": id, "type_id": 0}}));
    let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
    let definition = json!({
        "version": "1.0",
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": false},
        "post_processor": {
            "type": "TemplateProcessing", "single": [bos, first, eos], "pair": [first, second],
            "special_tokens": {
                "<s>": {"id": "<s>", "ids": [BOS_ID], "tokens": ["<s>"]},
                "</s>": {"id": "</s>", "ids": [EOS_ID], "tokens": ["</s>"]},
            },
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    });
    let config = json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template});
    let directory = testkit::create_model("llama");
    fs::write(directory.path().join("tokenizer.json"), definition.to_string()).unwrap();
    fs::write(directory.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    ChatTokenizer::open(&ModelRepository::open(directory.path().to_str().unwrap()).unwrap(), None).unwrap().unwrap()
}
