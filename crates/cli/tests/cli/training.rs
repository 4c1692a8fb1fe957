//! `train` and `bench`.

use std::fs;

use serde_json::{Value, json};

use crate::assertions::{LOGPROB_ABS_DIFF, assert_contains, get_number};
use crate::project::{ADAPTER_WEIGHTS, Project, RUN_FILE, format_jsonl, run_successfully, test_on_both_devices};

test_on_both_devices!(reward_rises_with_no_mismatch, seed_determines_the_adapter, bench_prints_every_measurement);

/// Asserts that no step has a train-inference mismatch, and that several steps have a nonzero gradient.
fn assert_no_mismatch(metrics: &[Value]) {
    assert!(metrics[1..].iter().all(|step| step[LOGPROB_ABS_DIFF] == 0.0));
    assert!(metrics[1..].iter().filter(|step| step["train/grad_norm"].as_f64() > Some(0.0)).count() > 1);
}

/// Each prompt has a different label, so the model must condition on the prompt.
fn reward_rises_with_no_mismatch(device: &'static str) {
    let project = Project::with_learnable_labels(device, "qwen3_moe");
    let output = project.run_command("train run.toml steps=60 rl.max_tokens=1 rl.samples=32 optim.lr=1e-3");
    assert_eq!(output.trim(), project.get_path("out/adapter").canonicalize().unwrap().to_str().unwrap());
    let metrics = project.read_metrics("out");
    assert!(metrics.iter().map(|step| step["step"].as_u64().unwrap()).eq(0..=60));
    assert!(get_number(&metrics[0], "eval/reward") <= 0.25, "{}", metrics[0]);
    assert!(get_number(&metrics[60], "eval/reward") >= 0.75, "{}", metrics[60]);
    assert_no_mismatch(&metrics);
}

fn seed_determines_the_adapter(device: &'static str) {
    let project = Project::new(device);
    let run_training = |overrides: &str, thread_count: &str| {
        let arguments = format!(
            "train run.toml steps=5 rl.temperature=0.6 rl.top_p=0.8 rl.samples=64 micro_batch_tokens=90 {overrides}"
        );
        run_successfully(project.create_command(&arguments).env("RAYON_NUM_THREADS", thread_count));
    };
    run_training("out=first", "1");
    run_training("out=second", "3");
    run_training("out=reseeded seed=1", "2");
    run_training("out=resumed steps=2", "2");
    // This is the state after a kill while the run logs a step that no checkpoint covers.
    let interrupted_metrics = format_jsonl(project.read_metrics("resumed")) + "{\"step\":3}\n{\"step\":4,\"roll";
    project.write_file("resumed/metrics.jsonl", &interrupted_metrics);
    run_training("out=resumed save_every=1", "2");

    project.assert_same_file(["first", "second"], ADAPTER_WEIGHTS);
    project.assert_same_file(["first", "resumed"], ADAPTER_WEIGHTS);
    let read_adapter = |run_directory: &str| project.read_bytes(&format!("{run_directory}/{ADAPTER_WEIGHTS}"));
    assert!(read_adapter("first") != read_adapter("reseeded"));
    assert_no_mismatch(&project.read_metrics("first"));
    let read_gradient_norms = |run_directory| {
        Vec::from_iter(project.read_metrics(run_directory).iter().map(|step| step["train/grad_norm"].clone()))
    };
    assert_eq!(read_gradient_norms("first"), read_gradient_norms("resumed"));
    assert_eq!(fs::read_dir(project.get_path("resumed/checkpoints")).unwrap().count(), 2);
}

#[test]
fn resolved_config_reproduces_the_run_and_its_adapter_continues_it() {
    let project = Project::new("cpu");
    project.run_command("train run.toml --scaling plain");
    project.run_command("train out/config.toml out=repeated");
    project.assert_same_file(["out", "repeated"], ADAPTER_WEIGHTS);

    project.run_command("train run.toml out=next adapter=out/adapter steps=1");
    assert_contains(&project.read_text("next/config.toml"), "scaling = \"plain\"");
    assert_eq!(project.read_metrics("next")[0]["eval/reward"], project.read_metrics("out")[3]["eval/reward"]);
}

#[test]
fn byte_order_marks_crlf_and_blank_lines_do_not_change_the_run() {
    let project = Project::new("cpu");
    project.run_command("train run.toml");
    for name in ["run.toml", "data.jsonl"] {
        project.write_file(name, &format!("\u{feff}{}", project.read_text(name).replace('\n', " \r\n\r\n")));
    }
    project.run_command("train run.toml out=windows");
    project.assert_same_file(["out", "windows"], ADAPTER_WEIGHTS);
}

fn bench_prints_every_measurement(device: &'static str) {
    let sizes = "--runs 1 --batches 3 --context 40 --prefill 2x9 --train 2x9 --grpo 2x4x20x10";
    let arguments = format!("bench --model model --rows decode,prefill,train,grpo,experts {sizes}");
    let table = Project::new(device).run_command(&arguments);
    for expected in [
        "decode, batch 3",
        "expert GEMM, down, 512 tokens",
        "80 tokens sampled",
        "tokens trained",
        "0 over 2 steps",
        "active experts per layer",
    ] {
        assert_contains(&table, expected);
    }
}

#[test]
fn run_keeps_the_targets_and_layout_of_its_adapter() {
    let project = Project::new("cpu");
    let lora = r#"lora.targets=["attention","mlp"] lora.layout=shared-outer"#;
    project.run_command(&format!("train run.toml {lora}"));
    project.run_command(&format!("train run.toml out=resumed steps=1 {lora}"));
    project.run_command(&format!("train run.toml out=resumed {lora}"));
    project.assert_same_file(["out", "resumed"], ADAPTER_WEIGHTS);
    assert_contains(&project.read_text("out/adapter/adapter_config.json"), "self_attn.q_proj");
    project.assert_rejected("train run.toml", "lora.");

    let warm_start = "train run.toml out=warm adapter=out/adapter";
    for (setting, expected) in
        [("lora.layout=per-expert", "layout shared-outer"), ("lora.targets=mlp", "mlp and attention")]
    {
        assert_contains(&project.capture_error_line(&format!("{warm_start} {setting}")), expected);
    }
    project.assert_rejected(r#"train run.toml out=other lora.targets=["q_proj"]"#, "expected `mlp` or `attention`");
    project.run_command(warm_start);
}

#[test]
fn completion_within_an_unclosed_reasoning_block_gets_no_reward() {
    let project = Project::new("cpu");
    project.write_file("model/tokenizer.json", &project.read_text("model/tokenizer.json").replace("w97", "<think>"));
    project.write_file("run.toml", &RUN_FILE.replace("system = \"w5\"", ""));
    let evaluate_reward = |prompt: &str| {
        let labels = Vec::from_iter((5..99).map(|id| format!("w{id}")));
        project.write_jsonl("data.jsonl", [json!({"prompt": prompt, "label": labels})]);
        get_number(&project.evaluate_run("run.toml --base rl.max_tokens=1"), "eval/reward")
    };
    assert_eq!(evaluate_reward("<think> w6"), 1.0);
    assert_eq!(evaluate_reward("w6 <think>"), 0.0);
}
