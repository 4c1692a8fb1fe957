//! The chat template that each command uses: the option's, the adapter's or the model's.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::project::Project;
use crate::server_process::ServerProcess;

const MODEL_PROMPT: [u32; 3] = [3, 5, 4];
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// Returns a template whose prompts start with the token `w{first_token}`.
fn create_template(first_token: u32) -> String {
    format!(
        "w{first_token} {{{{ tools[0].function.name if tools }}}} {{% for m in messages %}}{{{{ m.content }}}} {{% endfor %}}"
    )
}

/// Creates a project with the templates `first.jinja` and `second.jinja`, and `sft.toml`, which names the first.
fn create_project() -> Project {
    let project = Project::new("cpu");
    project.write_file("first.jinja", &create_template(10));
    project.write_file("second.jinja", &create_template(11));
    project.write_jsonl("sft.jsonl", [json!({"question": "w5", "answer": "w6"})]);
    project.write_file(
        "sft.toml",
        "model = 'model'\nout = 'out'\nsteps = 1\nchat_template = 'first.jinja'\ndata.train = 'sft.jsonl'\n[sft]",
    );
    project
}

fn create_chat() -> Value {
    json!({"messages": [{"role": "user", "content": "w5"}]})
}

fn encode_chat(project: &Project, chat: Value, arguments: &str) -> Value {
    project.write_jsonl("chat.jsonl", [chat]);
    project.run_json_command(&format!("generate --input chat.jsonl --max-tokens 1 {arguments}"))[0]["input_ids"].take()
}

#[test]
fn saved_and_exported_adapters_keep_the_template_of_their_run() {
    let project = create_project();
    project.run_command("train sft.toml");
    project.run_command("export out/adapter exported --format per-expert");
    project.run_command("export out/adapter merged --format merged-bf16 --force");
    project.write_file("next.toml", &project.read_text("sft.toml").replace("chat_template = 'first.jinja'\n", ""));
    project.run_command("train next.toml out=next adapter=out/adapter");
    for (arguments, expected) in [
        ("--model model", json!(MODEL_PROMPT)),
        ("--model model --adapter out/adapter", json!([10, 5])),
        ("--model model --adapter out/checkpoints/step-000001/adapter", json!([10, 5])),
        ("--model model --adapter exported", json!([10, 5])),
        ("--model model --adapter next/adapter", json!([10, 5])),
        ("--model merged", json!([10, 5])),
        ("--model model --adapter out/adapter --chat-template second.jinja", json!([11, 5])),
    ] {
        assert_eq!(encode_chat(&project, create_chat(), arguments), expected, "{arguments}");
    }
    project.assert_rejected("train sft.toml steps=2 chat_template=second.jinja", "examples");
    fs::remove_dir_all(project.get_path("out")).unwrap();
    project.run_command("train next.toml out=next adapter=out/adapter steps=2");
    project.write_file("second.jinja", "{% if %}");
    project.assert_rejected("train sft.toml chat_template=second.jinja", "second.jinja: the chat template is invalid");
}

#[test]
fn converted_model_keeps_its_tool_template() {
    let project = create_project();
    fs::create_dir(project.get_path("model/additional_chat_templates")).unwrap();
    project.write_file("model/chat_template.jinja", &create_template(12));
    project.write_file(&format!("model/{TOOL_TEMPLATE_FILE}"), &create_template(13));
    project.run_command("quantize model quantized");
    let mut tool_chat = create_chat();
    tool_chat["functions"] = json!([{"name": "w7"}]);
    assert_eq!(encode_chat(&project, create_chat(), "--model quantized"), json!([12, 5]));
    assert_eq!(encode_chat(&project, tool_chat, "--model quantized"), json!([13, 7, 5]));
}

#[test]
fn server_uses_the_template_of_the_requested_adapter() {
    let project = create_project();
    project.run_command("train sft.toml out=runs/first");
    project.run_command("train run.toml steps=1 out=runs/plain");
    let load_adapters = |options: &str| {
        let server = ServerProcess::start(&project, &format!("--model model --allowed-folder runs {options}"));
        for name in ["first", "plain"] {
            server.post_json("/load_lora_adapter", json!({"lora_name": name, "lora_path": format!("{name}/adapter")}));
        }
        server
    };
    let create_request = |model: &str| json!({"model": model, "messages": create_chat()["messages"], "max_tokens": 1, "return_token_ids": true});
    let encode_prompt = |server: &ServerProcess, model: &str| {
        server.post_json("/v1/chat/completions", create_request(model))["choices"][0]["prompt_token_ids"].take()
    };
    assert_eq!(encode_prompt(&load_adapters("--chat-template second.jinja"), "first"), json!([11, 5]));
    let server = load_adapters("--adapter runs/first/adapter");
    assert_eq!(encode_prompt(&server, "model"), json!([10, 5]));
    assert_eq!(encode_prompt(&server, "first"), json!([10, 5]));
    assert_eq!(encode_prompt(&server, "plain"), json!(MODEL_PROMPT));

    let mut tool_request = create_request("plain");
    tool_request["functions"] = json!([{"name": "w7"}]);
    server.assert_rejected("/v1/chat/completions", tool_request, 400, "omits the tool `w7`");
    fs::create_dir(project.get_path("runs/plain/adapter/additional_chat_templates")).unwrap();
    let link_path = project.get_path(&format!("runs/plain/adapter/{TOOL_TEMPLATE_FILE}"));
    symlink(project.get_path("second.jinja"), link_path).unwrap();
    let load_request = json!({"lora_name": "linked", "lora_path": "plain/adapter"});
    server.assert_rejected("/load_lora_adapter", load_request, 403, "--allowed-folder");
}
