//! The dataset schemas that SFT and RL accept.

use serde_json::json;

use crate::fixtures::{TestProject, assert_contains, parse_chat};

#[test]
fn all_sft_schemas_are_parsed() {
    let project = TestProject::new();
    let one_turn = "<user> w6 w7 <assistant>⟦w8 <stop>⟧";
    for (row, overrides) in [
        (json!({"messages": parse_chat("user: w6 w7, assistant: w8")}), ""),
        (json!({"Messages": parse_chat("USER: w6 w7, Assistant: w8, user: w9").to_string()}), ""),
        (json!({"prompt": "w6 w7", "messages": parse_chat("user: w6 w7, assistant: w8")}), ""),
        (json!({"prompt": parse_chat("user: w6 w7"), "completion": parse_chat("assistant: w8")}), ""),
        (json!({"prompt": "w6 w7", "completion": "w8"}), "data.chat=true"),
        (json!({"conversations": [{"from": "human", "value": "w6 w7"}, {"from": "gpt", "value": "w8"}]}), ""),
        (json!({"instruction": "w6", "input": "w7", "output": "w8", "text": "w9"}), ""),
        (json!({"instruction": "w6 w7", "input": "", "output": "w8", "system": null}), ""),
        (json!({"question": "w6 w7", "answer": "w8"}), ""),
        (json!({"problem": "w6 w7", "solution": "w8", "answer": "w9"}), ""),
        (json!({"input": [{"role": "user", "content": [{"type": "text", "text": "w6 w7"}]}], "label": "w8"}), ""),
        (json!({"q": "w6 w7", "a": {"b": "w8"}}), "data.chat=true;data.columns.prompt=q;data.columns.completion=a.b"),
        (json!({"input_ids": [3, 6, 7, 4], "output_ids": [8, 0]}), ""),
        (json!({"input_ids": [3, 6, 7, 4, 8, 0], "labels": [-100, -100, -100, -100, 8, 0]}), ""),
        (json!({"input_ids": [3, 6, 7, 4, 8, 0], "completion_mask": [0, 0, 0, 0, 1, 1]}), ""),
    ] {
        assert_eq!(project.preview_sft_row(&row, overrides), one_turn, "{row}");
    }
    let mut masked = parse_chat("user: w5, assistant: w6, user: w7, assistant: w8");
    masked[1]["step_loss_mask"] = json!(0);
    let last_only = "<user> w5 <assistant> w6 <user> w7 <assistant>⟦w8 <stop>⟧";
    for (row, expected) in [
        (json!({"prompt": "w6 ", "completion": "w8"}), "w6⟦w8 <stop>⟧"),
        (json!({"text": "w6 w7 <stop>", "label": 1}), "w6⟦w7 <stop>⟧"),
        (json!({"messages": masked}), last_only),
        (json!({"prompt": parse_chat("user: w5, assistant: w6, user: w7"), "completion": "w8"}), last_only),
        (
            json!({"system": "w9", "history": [["w5", "w6"]], "instruction": "w7", "output": "w8"}),
            "<system> w9 <user> w5 <assistant> w6 <user> w7 <assistant>⟦w8 <stop>⟧",
        ),
    ] {
        assert_eq!(project.preview_sft_row(&row, ""), expected, "{row}");
    }
}

#[test]
fn all_rl_schemas_are_parsed() {
    let project = TestProject::new();
    for (row, overrides, label, columns) in [
        (json!({"prompt": parse_chat("user: w6"), "solution": "w7", "level": 3}), "", "w7", r#""solution", "level""#),
        (
            json!({"input": "w6", "label": "w7", "metadata": {}}),
            "data.chat=true",
            "w7",
            r#""input", "label", "metadata""#,
        ),
        (json!({"question": "w6", "answer": "So 1,200.\n#### 1,200"}), "", "1200", r#""question", "answer""#),
        (json!({"instruction": "w6", "output": "w7"}), "", "w7", r#""instruction", "output""#),
        (json!({"messages": parse_chat("user: w6, assistant: w7")}), "", "w7", r#""messages""#),
        (
            json!({"prompt": parse_chat("user: w6"), "completion": parse_chat("assistant: w7")}),
            "",
            "w7",
            r#""completion""#,
        ),
        (
            json!({"prompt": parse_chat("user: w6"), "label": "w8", "y": "w7"}),
            "data.columns.label=y",
            "w7",
            r#""label", "y""#,
        ),
    ] {
        let expected = format!("<user> w6 <assistant>⟦...⟧\nlabel: \"{label}\"\ncolumns for the reward: [{columns}]");
        assert_eq!(project.preview_rl_row(&row, overrides), expected, "{row}");
    }
}

#[test]
fn ambiguous_rows_and_rows_without_targets_are_rejected() {
    let project = TestProject::new();
    let call = json!([{"from": "human", "value": "w5"}, {"from": "function_call", "value": "{\"name\": \"w9\"}"}]);
    for (row, expected) in [
        (json!({"prompt": "w5", "reply": "w6"}), "there is no `completion`; the row has `prompt`, `reply`"),
        (json!({"messages": parse_chat("user: w5")}), "the chat has no assistant message"),
        (
            json!({"messages": parse_chat("user: w5"), "prompt": "w6", "completion": "w7"}),
            "both `messages` and `prompt`",
        ),
        (json!({"prompt": "w5", "completion": 1.50}), "write it as a string"),
        (json!({"input_ids": [5, 6], "labels": [-100, -100]}), "no token to train on"),
        (json!({"input_ids": [5, 6], "labels": [6, 7]}), "`labels` must repeat `input_ids`"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "only text is supported"),
        (json!({"conversations": call}), "the chat template omits the tool call of message 2"),
    ] {
        assert_contains(&project.preview_sft_row(&row, ""), expected);
    }
    assert_contains(
        &project.preview_rl_row(&json!({"prompt": parse_chat("user: w5, assistant: w6")}), ""),
        "cannot be continued",
    );
    assert_contains(
        &project.preview_rl_row(&json!({"prompt": "w5"}), "data.columns.label=y"),
        "data.columns names `y`",
    );
}

#[test]
fn preview_escapes_control_characters() {
    let actual = TestProject::new().preview_rl_row(&json!({"prompt": "w5", "label": "\u{9b}2J"}), "");
    assert_contains(&actual, r"\u{9b}2J");
}

#[test]
fn padding_is_removed_from_inputs_and_targets() {
    let project = TestProject::new();
    let mut padded = json!({"input_ids": [9, 5, 6, 7, 9], "attention_mask": [0, 1, 1, 1, 0]});
    assert_eq!(project.preview_sft_row(&padded, ""), "w5⟦w6 w7⟧");
    assert_contains(&project.preview_rl_row(&padded, "rl.reward=valid-json"), "w5 w6 w7⟦...⟧");
    padded["labels"] = json!([-100, -100, -100, 7, 9]);
    assert_eq!(project.preview_sft_row(&padded, ""), "w5 w6⟦w7⟧");
    padded["attention_mask"] = json!([1, 1]);
    assert_contains(
        &project.preview_sft_row(&padded, ""),
        "`attention_mask` must have a 0 or a 1 for each entry of `input_ids`",
    );
}
