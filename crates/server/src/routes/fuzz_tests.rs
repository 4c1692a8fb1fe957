//! Checks that no request body makes a parser panic, or yields a request that the engine would reject.

use std::path::Path;
use std::sync::LazyLock;

use common::format_error_chain;
use engine::ModelFiles;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use protocol::checksum::is_weight_file_name;
use serde_json::{Value, json};
use tokenizer::ChatTokenizer;

use super::api_protocol::ApiProtocol;
use super::openai::{ChatCompletions, TextCompletions};
use super::sglang::SglangGenerate;
use super::weight_update::{UpdateKind, UpdateRequest};
use crate::api_error::Result;
use crate::request_fields::RequestFields;
use crate::request_parser::RequestParser;

const MAX_SEQUENCE_LENGTH: usize = 64;
const QUEUE_CAPACITY: usize = 12;
const KEYS: &str = "model prompt messages role content tools tool_calls function arguments chat_template_kwargs n stop \
    temperature top_p top_k seed max_tokens max_completion_tokens logprobs top_logprobs stream stream_options text \
    include_usage echo input_ids sampling_params max_new_tokens sampling_key sampling_seed stop_token_ids ignore_eos \
    return_logprob top_logprobs_num logprob_start_len lora_path rid lora_name checksum weight_version min_p";

static PARSER: LazyLock<RequestParser> = LazyLock::new(|| {
    let model_directory = testkit::create_model("llama");
    let files = ModelFiles::open(model_directory.path().to_str().unwrap()).unwrap();
    let tokenizer = ChatTokenizer::open(&files.repository, None).unwrap();
    RequestParser {
        model_name: "tiny".into(),
        model_config: files.config,
        tokenizer,
        adapter_tokenizers: Default::default(),
        generation_config: Default::default(),
        max_sample_count: QUEUE_CAPACITY,
    }
});

/// Returns a valid request for each endpoint, in the order of [`parse_with_all_endpoints`].
fn create_valid_requests() -> [Value; 3] {
    let params = json!({"n": 2, "max_new_tokens": 4.0, "stop": ["w7"], "top_k": -1, "sampling_seed": 1});
    [
        json!({"prompt": ["w5", [6, 7]], "n": 2, "logprobs": 2, "stream_options": {"include_usage": true}}),
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "w5"}]}], "tools": [], "top_p": 0.5}),
        json!({"input_ids": [[5], [6]], "sampling_params": [params, {"sampling_key": 1}], "return_logprob": true}),
    ]
}

/// Parses `body` with `P`, and asserts that an accepted request is valid for the engine.
fn parse_and_validate<P: ApiProtocol>(body: &[u8]) -> Result<()> {
    let (request, _) = P::parse_request(&PARSER, MAX_SEQUENCE_LENGTH, RequestFields::from_bytes(body)?)?;
    assert!((1..=QUEUE_CAPACITY).contains(&request.samples.len()));
    for request in request.samples.into_iter().map(|sample| sample.generation) {
        assert!(!request.prompt.is_empty());
        assert!(request.prompt.iter().all(|&token| token < 99));
        assert!(request.max_tokens > 0);
        assert!(request.prompt.len() + request.max_tokens <= MAX_SEQUENCE_LENGTH);
        request.sampling_params.validate_values().unwrap();
        assert!(request.sampling_params.top_logprob_count <= 20);
    }
    Ok(())
}

/// Parses `body` as a request of every endpoint, and returns the error messages of the three generation endpoints.
fn parse_with_all_endpoints(body: &[u8]) -> [Option<String>; 3] {
    for kind in [UpdateKind::Adapter, UpdateKind::Weights] {
        _ = RequestFields::from_bytes(body).and_then(|fields| UpdateRequest::from_fields(kind, fields));
    }
    let results = [
        parse_and_validate::<TextCompletions>(body),
        parse_and_validate::<ChatCompletions>(body),
        parse_and_validate::<SglangGenerate>(body),
    ];
    results.map(|result| result.err().map(|error| format_error_chain(&error)))
}

fn generate_key() -> impl Strategy<Value = String> {
    select(Vec::from_iter(KEYS.split_whitespace().map(str::to_owned)))
}

fn generate_value() -> impl Strategy<Value = Value> {
    let edge_cases =
        json!([null, true, false, 0.5, -0.0, 1e39, 1e-46, 99, u32::MAX, u64::MAX, i64::MIN, "", "w5", "user", "{}"]);
    let leaf = prop_oneof![
        3 => select(edge_cases.as_array().unwrap().clone()),
        3 => (-2..70).prop_map(Value::from),
        1 => any::<String>().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 24, 4, |child| {
        prop_oneof![
            vec(child.clone(), 0..5).prop_map(Value::from),
            vec((generate_key(), child), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// Descends into `target` along `path`. Inserts `key` if it arrives at an object, and otherwise replaces the value.
fn mutate_value(target: &mut Value, path: &[usize], key: String, value: Value) {
    match (target, path.split_first()) {
        (Value::Object(fields), None) => _ = fields.insert(key, value),
        (Value::Object(fields), Some((index, remaining_path))) if !fields.is_empty() => {
            let index = index % fields.len();
            mutate_value(fields.values_mut().nth(index).unwrap(), remaining_path, key, value);
        }
        (Value::Array(items), Some((index, remaining_path))) if !items.is_empty() => {
            let index = index % items.len();
            mutate_value(&mut items[index], remaining_path, key, value);
        }
        (target, _) => *target = value,
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn mutated_values_are_rejected_or_valid(
        endpoint_index in 0..3_usize,
        mutations in vec((vec(0..60_usize, 0..5), generate_key(), generate_value()), 1..3),
    ) {
        let mut request = create_valid_requests()[endpoint_index].clone();
        for (path, key, value) in mutations {
            mutate_value(&mut request, &path, key, value);
        }
        parse_with_all_endpoints(request.to_string().as_bytes());
    }

    #[test]
    fn mutated_bytes_are_rejected_or_valid(
        endpoint_index in 0..3_usize,
        offset in 0..200_usize,
        removed_count in 0..4_usize,
        inserted_bytes in vec(any::<u8>(), 0..3),
    ) {
        let mut body = create_valid_requests()[endpoint_index].to_string().into_bytes();
        let start = offset % body.len();
        body.splice(start..body.len().min(start + removed_count), inserted_bytes);
        parse_with_all_endpoints(&body);
    }

    #[test]
    fn accepted_file_name_cannot_escape_its_directory(name in r"[a./\\\x00 ~]{0,6}\.(json|safetensors|bin)") {
        if is_weight_file_name(&name) {
            prop_assert_eq!(Path::new(&name).file_name(), Some(name.as_ref()));
            prop_assert!(!name.ends_with(".bin"));
        }
    }
}

#[test]
fn byte_order_mark_and_trailing_whitespace_are_accepted() {
    for (endpoint_index, request) in create_valid_requests().iter().enumerate() {
        assert_eq!(parse_with_all_endpoints(format!("\u{feff}{request}\r\n").as_bytes())[endpoint_index], None);
    }
}

#[test]
fn json_nesting_is_limited_to_127_levels() {
    let parse_nested_chat = |depth: usize| {
        let value = "[".repeat(depth - 2) + &"]".repeat(depth - 2);
        let messages = &create_valid_requests()[1]["messages"];
        parse_and_validate::<ChatCompletions>(
            format!(r#"{{"messages": {messages}, "chat_template_kwargs": {{"value": {value}}}}}"#).as_bytes(),
        )
    };
    parse_nested_chat(127).unwrap();
    for depth in [128, 1 << 20] {
        assert!(format_error_chain(&parse_nested_chat(depth).unwrap_err()).contains("recursion limit"));
    }
}
