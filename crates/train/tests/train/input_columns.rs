//! No column that affects an example is dropped unseen.

use serde_json::json;

use crate::fixtures::{TestProject, assert_contains, parse_chat};

const ONE_TURN: &str = "<user> w5 <assistant>⟦w6 <stop>⟧";

#[test]
fn omitted_input_column_is_rejected_until_it_is_mapped_or_ignored() {
    let project = TestProject::new();
    for (name, value) in [
        ("context", json!("w7 w8")),
        ("Passage", json!("w7 w8")),
        ("choices", json!(["w7", "w8"])),
        ("history", json!([["w7", "w8"]])),
    ] {
        let row = json!({"question": "w5", "answer": "w6", name: value});
        let suggestion = format!("data.columns.context = \"{name}\"");
        assert_contains(&project.preview_sft_row(&row, ""), &suggestion);
        assert_contains(&project.preview_rl_row(&row, ""), &suggestion);
        let mapped = project.preview_sft_row(&row, &format!("data.columns.context={name}"));
        assert_eq!(mapped, "<user> w5 w7 w8 <assistant>⟦w6 <stop>⟧");
        assert_eq!(project.preview_sft_row(&row, &format!("data.columns.ignore=['{name}']")), ONE_TURN);
        let reward_only = project.preview_rl_row(&row, &format!("data.columns.reward_only={name}"));
        assert!(reward_only.starts_with("<user> w5 <assistant>") && reward_only.contains(name), "{reward_only}");
        assert!(!project.preview_rl_row(&row, &format!("data.columns.ignore={name}")).contains(name));
    }
    let chat = parse_chat("system: w9, user: w5, assistant: w6");
    for (row, expected) in [
        (json!({"prompt": "w5", "input": "w7", "completion": "w6"}), "would not see `input`"),
        (json!({"text": "w5 w6", "context": "w7"}), "would not see `context`"),
        (json!({"messages": chat, "system": "w7"}), "would not see the system prompt in `system`"),
        (json!({"messages": chat, "images": ["a.png"]}), "would not see `images`"),
        (json!({"prompt": "w5", "completion": "w6", "tools": [{"name": "w7"}]}), "set data.chat = true"),
    ] {
        assert_contains(&project.preview_sft_row(&row, ""), expected);
    }
}

#[test]
fn input_column_that_is_empty_or_already_in_the_prompt_is_accepted() {
    let project = TestProject::new();
    let chat = parse_chat("user: w5, assistant: w6");
    let row = json!({"messages": chat, "problem": "w5", "choices": "[\"w5\"]", "context": " ", "images": []});
    assert_eq!(project.preview_sft_row(&row, ""), ONE_TURN);
    let row = json!({"system": "", "system_prompt": "w9", "question": "w5", "response": "w6"});
    assert_eq!(project.preview_sft_row(&row, ""), format!("<system> w9 {ONE_TURN}"));
}

#[test]
fn undesirable_completions_are_not_trained() {
    let project = TestProject::new();
    let expected = ["w5⟦w6 <stop>⟧"];
    let rows = [false, true]
        .map(|label| json!({"prompt": "w5", "completion": if label { "w6" } else { "w7" }, "label": label}));
    project.write_file("data.json", json!(rows).to_string());
    assert_eq!(project.preview_file("data.json", "sft.batch_size=1").unwrap(), expected);
    assert_eq!(project.preview_file("data.json", "sft.batch_size=1;data.columns.ignore=label").unwrap().len(), 2);
    project.write_file("data.csv", "prompt,completion,label\nw5,w7,FALSE\nw5,w6,TRUE\n");
    assert_eq!(project.preview_file("data.csv", "sft.batch_size=1").unwrap(), expected);

    let chat = parse_chat("user: w5, assistant: w6");
    for (row, expected) in [
        (json!({"messages": chat, "label": false}), "no example remains"),
        (json!({"prompt": chat, "label": "False"}), "no example remains"),
        (json!({"prompt": parse_chat("user: w5"), "label": "false"}), "<user> w5 <assistant>⟦"),
        (json!({"messages": chat, "kto_tag": false}), "no example remains"),
        (json!({"prompt": "w5", "completion": "w6", "label": 0}), "`label` is 0"),
        (json!({"text": "w5 w6", "label": false}), "w5⟦w6 <stop>⟧"),
    ] {
        assert_contains(&project.preview_sft_row(&row, ""), expected);
    }
    assert_contains(
        &project.preview_rl_row(&json!({"prompt": "w5", "label": false}), "rl.reward=valid-json"),
        "label: false",
    );
}

#[test]
fn chosen_is_trained_with_its_prompt_once() {
    let project = TestProject::new();
    let chat = parse_chat("user: w5, assistant: w6");
    for row in [
        json!({"prompt": "w5", "chosen": chat, "rejected": parse_chat("user: w5, assistant: w7")}),
        json!({"prompt": parse_chat("user: w5"), "chosen": chat}),
        json!({"prompt": parse_chat("user: w5"), "chosen": parse_chat("assistant: w6")}),
        json!({"messages": parse_chat("user: w5"), "chosen": chat[1]}),
        json!({"question": "w5", "chosen": "w6"}),
        json!({"chosen": chat}),
    ] {
        for overrides in ["", "data.columns.completion=chosen"] {
            assert_eq!(project.preview_sft_row(&row, overrides), ONE_TURN, "{row} {overrides}");
        }
    }
    let row = json!({"prompt": "w5", "chosen": parse_chat("system: w9, user: w5, assistant: w6")});
    assert_eq!(project.preview_sft_row(&row, ""), format!("<system> w9 {ONE_TURN}"));
    assert_contains(&project.preview_sft_row(&json!({"prompt": "w7", "chosen": chat}), ""), "another prompt");
    assert_contains(&project.preview_sft_row(&json!({"chosen": "w5 w6"}), ""), "there is no `prompt`");
}
