use halfbyte_tokenizer::{Chat, mask_chat, parse_messages};
use serde_json::{Value, json};

use crate::fixtures::{EOS_ID, create_tokenizer};

const PRINTS_CONTENT: &str = "{{ m.content }}";

/// Returns the text or the error of a chat under a template that renders each message `m` with `body`. A chat that ends
/// with an assistant message is encoded for SFT, and any other as a prompt.
fn encode_messages(body: &str, messages: Value, tools: Value) -> String {
    let tokenizer = create_tokenizer(&format!(
        "{{% for m in messages %}}[{{{{ m.role }}}}]{body}</s>{{% endfor %}}{{{{ '[assistant]' if add_generation_prompt }}}}"
    ));
    let mut chat = Chat { messages: parse_messages(messages.as_array().unwrap()).unwrap(), ..Chat::default() };
    chat.set_tools("tools", &tools).unwrap();
    let last_index = chat.messages.len() - 1;
    let tokens = match chat.messages[last_index]["role"] == "assistant" {
        true => mask_chat(&tokenizer, &chat, &[last_index], &[EOS_ID], usize::MAX)
            .map(|sequences| sequences.unwrap().remove(0).tokens),
        false => tokenizer.encode_chat(&chat.messages, &chat.variables, true),
    };
    tokens.map_or_else(|error| error.to_string(), |tokens| tokenizer.decode_tokens(&tokens, true).unwrap())
}

#[test]
fn developer_role_becomes_system_unless_the_template_names_it() {
    let messages = json!([
        {"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, {"role": "user", "content": "c"},
    ]);
    assert_eq!(encode_messages(PRINTS_CONTENT, messages.clone(), json!([])), "[system]a\n\nb[user]c[assistant]");
    let actual = encode_messages("{{ m.content }}{{ '!' if m.role == 'developer' }}", messages, json!([]));
    assert_eq!(actual, "[system]a[developer]b![user]c[assistant]");
}

#[test]
fn text_parts_are_joined_with_a_newline_unless_the_template_reads_them() {
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]);
    assert_eq!(encode_messages(PRINTS_CONTENT, messages.clone(), json!([])), "[user]a\nb[assistant]");
    let reads_parts = "{{ m.content if m.content is string else m.content | map(attribute='text') | join('+') }}";
    assert_eq!(encode_messages(reads_parts, messages, json!([])), "[user]a+b[assistant]");
}

#[test]
fn omissions_are_rejected_in_prompts_and_in_sft() {
    // Each text also occurs elsewhere in the rendering.
    let question = json!({"role": "user", "content": "a"});
    let call = json!({"role": "assistant", "content": "a", "tool_calls": [{"name": "a"}]});
    let reasoned_answer = json!({"role": "assistant", "content": "a", "reasoning": "a"});
    let skips_role = "{{ m.content if m.role in ['user', 'assistant'] }}";
    for (body, messages, tools, expected) in [
        (skips_role, vec![json!({"role": "system", "content": "a"})], json!([]), "the content of message 2 (system)"),
        (skips_role, vec![json!({"role": "tool", "content": "a"})], json!([]), "the content of message 2 (tool)"),
        (PRINTS_CONTENT, vec![], json!([{"function": {"name": "a"}}]), "the tool `a` of `tools`"),
        (PRINTS_CONTENT, vec![call.clone()], json!([]), "the tool call of message 2"),
        (PRINTS_CONTENT, vec![call, question.clone()], json!([]), "the tool call of message 2"),
        (PRINTS_CONTENT, vec![reasoned_answer, question.clone()], json!([]), "the reasoning of message 2"),
    ] {
        let mut messages = [vec![question.clone()], messages].concat();
        for _ in 0..2 {
            let actual = encode_messages(body, messages.clone().into(), tools.clone());
            assert!(actual.contains(expected) && actual.contains("`--chat-template`"), "{actual}");
            messages.push(json!({"role": "assistant", "content": "a"}));
        }
    }
}

#[test]
fn reasoning_may_be_omitted_from_earlier_turns_only() {
    let question = json!({"role": "user", "content": "q"});
    let answer = json!({"role": "assistant", "content": "a", "reasoning_content": "r"});
    let messages = json!([question, answer, question, answer]);
    for key in ["reasoning_content", "thinking", "reasoning"] {
        let body = format!("{{{{ m.{key} if loop.last }}}}{PRINTS_CONTENT}");
        assert_eq!(encode_messages(&body, messages.clone(), json!([])), "[user]q[assistant]a[user]q[assistant]ra");
    }
    let strips_all = "{{ m.content.split('</think>')[-1] }}";
    assert!(encode_messages(strips_all, messages, json!([])).contains("omits the reasoning of message 4"));
    let actual = encode_messages(strips_all, json!([question, answer, question]), json!([]));
    assert_eq!(actual, "[user]q[assistant]a[user]q[assistant]");
}
