//! The loss masks of SFT, under templates that reproduce the behaviors of real ones. `w90` and `w91` represent literal
//! text in a template.

use std::fs;

use serde_json::json;

use crate::fixtures::{TestProject, assert_contains, parse_chat};

const GENERATION_PROMPT: &str = "{% if add_generation_prompt %}<assistant> {% endif %}";
const TWO_TURNS: &str = "user: w5, assistant: w6, user: w7, assistant: w8";
const TWO_TURNS_WITH_REASONING: &str =
    "user: w5, assistant: <think> w20 </think> w6, user: w7, assistant: <think> w21 </think> w8";

/// Creates a project whose template renders each message `m` with `body`, and whose vocabulary has `<think>` and
/// `</think>`.
fn create_project(body: &str, generation_prompt: &str, stop_token_ids: &[u32]) -> TestProject {
    let project = TestProject::new();
    let mut config = testkit::create_config("llama");
    config["eos_token_id"] = json!(stop_token_ids);
    project.write_file("config.json", config.to_string());
    project.write_file(
        "chat_template.jinja",
        format!("{{% for m in messages %}}{body} {{% endfor %}}{generation_prompt}"),
    );
    let tokenizer = fs::read_to_string(project.get_path("tokenizer.json")).unwrap();
    project.write_file("tokenizer.json", tokenizer.replace("w97", "<think>").replace("w98", "</think>"));
    project
}

fn preview_mask(body: &str, generation_prompt: &str, stop_token_ids: &[u32], messages: &str) -> String {
    create_project(body, generation_prompt, stop_token_ids)
        .preview_sft_row(&json!({"messages": parse_chat(messages)}), "")
}

#[test]
fn tokens_after_the_stop_token_are_masked_with_or_without_generation_tags() {
    let expected = "<user> w5 <stop> w90 <assistant>⟦w6 <stop>⟧w90 <user> w7 <stop> w90 <assistant>⟦w8 <stop>⟧";
    assert_eq!(preview_mask("<{{ m.role }}> {{ m.content }} <stop> w90", GENERATION_PROMPT, &[0], TWO_TURNS), expected);
    let body_with_tags = "<{{ m.role }}> {% generation %}{{ m.content }} <stop> w90 {%- endgeneration -%} {{ ' ' }}";
    assert_eq!(preview_mask(body_with_tags, GENERATION_PROMPT, &[0], TWO_TURNS), expected);
}

#[test]
fn stop_token_inside_a_message_does_not_truncate_it() {
    let actual = preview_mask(
        "<{{ m.role }}> {{ m.content }} <stop>",
        GENERATION_PROMPT,
        &[0],
        "user: w5, assistant: w6 <stop> w7",
    );
    assert_eq!(actual, "<user> w5 <stop> <assistant>⟦w6 <stop> w7 <stop>⟧");
}

#[test]
fn next_role_tag_ends_a_turn_if_it_is_a_stop_token() {
    let body = "{{ '<system>' if m.role == 'tool' else '<' + m.role + '>' }} {{ m.content }}";
    let actual = preview_mask(body, GENERATION_PROMPT, &[0, 2, 3], "user: w5, assistant: w6, tool: w7, assistant: w8");
    assert_eq!(actual, "<user> w5 <assistant>⟦w6 <system>⟧w7 <assistant>⟦w8 <user>⟧");
    let expected_without_role_stops =
        "<user> w5 <assistant>⟦w6 <stop>⟧ | <user> w5 <assistant> w6 <user> w7 <assistant>⟦w8 <stop>⟧";
    assert_eq!(preview_mask(body, GENERATION_PROMPT, &[0], TWO_TURNS), expected_without_role_stops);
}

#[test]
fn reasoning_is_trained_in_its_turn_and_omitted_from_later_prompts() {
    let format_expected = |prompt_suffix: &str, completion_prefix: &str| {
        let first_prompt = "<user> w5 <stop> <assistant>";
        format!(
            "{first_prompt}{prompt_suffix}⟦{completion_prefix}w20 </think> w6 <stop>⟧ | \
             {first_prompt} w6 <stop> <user> w7 <stop> <assistant>{prompt_suffix}⟦{completion_prefix}w21 </think> w8 <stop>⟧"
        )
    };
    let strips_earlier = "<{{ m.role }}> {{ m.content if loop.last else m.content.split('</think>')[-1] }} <stop>";
    assert_eq!(
        preview_mask(strips_earlier, GENERATION_PROMPT, &[0], TWO_TURNS_WITH_REASONING),
        format_expected("", "<think> ")
    );
    let strips_all = "<{{ m.role }}> {{ m.content.split('</think>')[-1] }} <stop>";
    let opens_reasoning = GENERATION_PROMPT.replace("<assistant> ", "<assistant> <think> ");
    assert_eq!(
        preview_mask(strips_all, &opens_reasoning, &[0], TWO_TURNS_WITH_REASONING),
        format_expected(" <think>", "")
    );
    // The content `o` must not be confused with the text of a template tag.
    let single_letter = preview_mask(strips_all, &opens_reasoning, &[0], "user: w5, assistant: <think> w20 </think> o");
    assert_eq!(
        single_letter,
        preview_mask(strips_all, &opens_reasoning, &[0], "user: w5, assistant: <think> w20 </think> x")
    );
    let without_reasoning = preview_mask(strips_all, &opens_reasoning, &[0], "user: w5, assistant: w6");
    assert_eq!(without_reasoning, "<user> w5 <stop> <assistant>⟦w6 <stop>⟧");
}

#[test]
fn training_prompt_equals_the_sampling_prompt() {
    let marks_last_question = "<{{ m.role }}> {{ 'w91' if loop.last and m.role == 'user' }} {{ m.content }} <stop>";
    assert_eq!(
        preview_mask(marks_last_question, GENERATION_PROMPT, &[0], TWO_TURNS),
        "<user> w91 w5 <stop> <assistant>⟦w6 <stop>⟧ | \
         <user> w5 <stop> <assistant> w6 <stop> <user> w91 w7 <stop> <assistant>⟦w8 <stop>⟧"
    );
}

#[test]
fn template_receives_tools_tool_calls_and_variables() {
    let body = "{{ tools[0].name + ' ' + mood if loop.first }} <{{ m.role }}> {{ m.content }} \
                {% for call in m.tool_calls %}{{ call.function.name }} {{ call.function.arguments.x }} {% endfor %}<stop>";
    let calls = json!([{"function": {"name": "w30", "arguments": "{\"x\": \"w31\"}"}}]);
    let messages =
        json!([{"role": "user", "content": "w5"}, {"role": "assistant", "content": null, "tool_calls": calls}]);
    let row = json!({"messages": messages, "tools": "[{\"name\": \"w30\"}]"});
    let actual =
        create_project(body, GENERATION_PROMPT, &[0]).preview_sft_row(&row, "data.chat_template_kwargs.mood=w40");
    assert_eq!(actual, "w30 w40 <user> w5 <stop> <assistant>⟦w30 w31 <stop>⟧");
}

#[test]
fn template_that_omits_the_content_is_rejected() {
    assert_contains(&preview_mask("<{{ m.role }}> <stop>", GENERATION_PROMPT, &[0], TWO_TURNS), "omits the content");
}

#[test]
fn invalid_template_is_not_treated_as_absent() {
    let actual = create_project("{% if %}", GENERATION_PROMPT, &[0])
        .preview_sft_row(&json!({"question": "w5", "answer": "w6"}), "");
    assert_contains(&actual, "chat template is invalid");
}
