use common::format_error_chain;
use halfbyte_tokenizer::{Chat, is_trained_message, parse_messages};
use serde_json::{Value, json};

fn normalize_messages(messages: Value) -> Value {
    match parse_messages(messages.as_array().unwrap()) {
        Ok(messages) => messages.into(),
        Err(error) => format_error_chain(&error).into(),
    }
}

fn create_call(arguments: Value) -> Value {
    json!({"type": "function", "function": {"name": "f", "arguments": arguments}})
}

#[test]
fn every_form_of_a_tool_call_is_normalized() {
    let arguments = json!({"x": 1, "y": null});
    let call = create_call(arguments.clone());
    let flat_call = json!({"name": "f", "arguments": arguments.to_string()});
    let expected = json!([{"role": "assistant", "content": "", "tool_calls": [call]}]);
    for message in [
        json!({"role": "assistant", "content": null, "tool_calls": [create_call(arguments.to_string().into())]}),
        json!({"role": "assistant", "tool_calls": [create_call(json!(arguments.to_string()).to_string().into())]}),
        json!({"role": "assistant", "tool_calls": json!([call]).to_string()}),
        json!({"role": "assistant", "tool_calls": [call.to_string()], "function_call": null}),
        json!({"role": "assistant", "tool_calls": [{"id": null, "function": flat_call.to_string()}]}),
        json!({"role": "assistant", "tool_calls": [flat_call]}),
        json!({"role": "assistant", "tool_calls": [], "function_call": flat_call}),
        json!({"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": arguments}]}),
        json!({"role": "tool_call", "content": flat_call.to_string()}),
        json!({"from": "function_call", "value": flat_call.to_string()}),
        expected[0].to_string().into(),
    ] {
        assert_eq!(normalize_messages(json!([message])), expected, "{message}");
    }
}

#[test]
fn ms_swift_and_anthropic_turns_become_the_same_chat() {
    let call_text = r#"{"name": "f", "arguments": {}}"#;
    let tool_use = json!({"type": "tool_use", "name": "f", "input": {}});
    let expected = json!([
        {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": vec![create_call(json!({})); 2]},
        {"role": "tool", "content": "b"},
        {"role": "tool", "content": "{\"c\": 1e-05}"},
        {"role": "user", "content": "d"},
    ]);
    let ms_swift = json!([
        {"role": "assistant", "content": "a", "reasoning": "r"},
        {"role": "tool_call", "content": call_text},
        {"role": "tool_call", "content": call_text},
        {"role": "tool_response", "content": "b"},
        {"role": "function", "content": {"c": 1e-5}},
        {"role": "user", "content": "d"},
    ]);
    let anthropic = json!([
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}, tool_use, tool_use,
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "content": [{"type": "text", "text": "b"}]},
            {"type": "tool_result", "content": "{\"c\": 1e-05}"},
            {"type": "text", "text": "d"},
        ]},
    ]);
    assert_eq!(normalize_messages(ms_swift), expected);
    assert_eq!(normalize_messages(anthropic), expected);
}

#[test]
fn reasoning_is_separated_from_the_content() {
    for message in [
        json!({"role": "assistant", "content": "a", "thinking": "r"}),
        json!({"role": "assistant", "content": "a", "reasoning_content": "", "reasoning": "r"}),
        json!({"role": "assistant", "content": [{"type": "reasoning", "text": "r"}, {"type": "text", "text": "a"}]}),
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": [{"text": "r"}]}, "a"]}),
    ] {
        let expected = json!([{"role": "assistant", "content": "a", "reasoning_content": "r"}]);
        assert_eq!(normalize_messages(json!([message])), expected, "{message}");
    }
}

#[test]
fn input_that_cannot_be_represented_is_rejected() {
    for (message, expected) in [
        (json!({"role": "assistant", "tool_calls": "[{"}), "`tool_calls` must be a list of tool calls"),
        (json!({"role": "assistant", "tool_calls": [create_call("x=1".into())]}), "`arguments` must be an object"),
        (json!({"role": "assistant", "tool_calls": [{"arguments": {}}]}), "must have a function `name`"),
        (json!({"role": "assistant", "content": "a", "thinking": "r", "reasoning": "s"}), "`reasoning` differs"),
        (json!({"role": "assistant", "content": [{"type": "redacted_thinking"}]}), "only text is supported"),
        (json!({"role": "assistant", "content": [{"text": "a", "train": false}]}), "`train` masks a part"),
        (json!({"role": "user", "content": "a", "tool_calls": [create_call(json!({}))]}), "a user message has tool"),
        (json!({"role": "tool_call", "content": {"name": "f"}, "loss": false}), "the same loss flag"),
    ] {
        let actual = normalize_messages(json!([{"role": "assistant", "content": "a"}, message])).to_string();
        assert!(actual.contains("message 2") && actual.contains(expected), "{actual}");
    }
}

#[test]
fn loss_flags_exclude_a_message() {
    let is_trained = |key: &str, value: Value| is_trained_message(&json!({"role": "assistant", key: value}));
    for key in ["step_loss_mask", "weight", "loss", "loss_scale", "train"] {
        assert!(!is_trained(key, json!(false)).unwrap() && !is_trained(key, json!(0)).unwrap());
        assert!(is_trained(key, json!(true)).unwrap() && is_trained(key, json!(1.0)).unwrap());
        assert!(is_trained(key, json!(0.5)).is_err());
    }
    assert!(!is_trained("masked", json!(true)).unwrap() && is_trained("masked", json!(false)).unwrap());
    assert!(is_trained("train_detail", json!([{"train": false}])).is_err());
}

#[test]
fn every_form_of_a_tool_definition_is_normalized() {
    let schema = json!({"type": "object", "properties": {"default": {"type": "string", "default": null}}});
    let null_filled_schema = json!({
        "type": "object", "required": null,
        "properties": {"other": null, "default": {"type": "string", "enum": null, "default": null}},
    });
    let wrap_function = |function: Value| json!({"type": "function", "function": function});
    let function = json!({"name": "f", "parameters": schema});
    let expected = json!([wrap_function(function.clone())]).to_string();
    for tools in [
        json!(expected),
        json!([wrap_function(function.clone()).to_string()]),
        json!([wrap_function(function.to_string().into())]),
        json!([wrap_function(json!({"name": "f", "parameters": schema.to_string()}))]),
        json!([wrap_function(json!({"name": "f", "strict": null, "parameters": null_filled_schema}))]),
        json!([{"name": "f", "input_schema": schema}]),
    ] {
        let mut chat = Chat::default();
        chat.set_tools("tools", &tools).unwrap();
        assert_eq!(chat.variables["tools"].to_string(), expected, "{tools}");
    }
    let mut chat = Chat::default();
    chat.add_functions("functions", &json!([function])).unwrap();
    assert_eq!(chat.variables["tools"].to_string(), expected);
}
