//! Files of format version 1 load, resume and appear in reports. `fixtures/format_v1` has those that its release wrote.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::project::{Project, capture_stderr, run_successfully};

fn copy_fixtures() -> Project {
    let project = Project { directory: TempDir::new().unwrap(), device: "cpu", cpu_kernels: Some("portable") };
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format_v1/.");
    run_successfully(Command::new("cp").arg("-R").arg(fixtures).arg(project.directory.path()));
    project
}

/// Returns the metrics of a run without its timings.
fn read_deterministic_metrics(project: &Project, run_directory: &str) -> Vec<Value> {
    let mut steps = project.read_metrics(run_directory);
    steps.iter_mut().for_each(|step| step.as_object_mut().unwrap().retain(|name, _| !name.starts_with("perf/")));
    steps
}

fn assert_resumes_to_the_bytes_of_a_new_run(name: &str, result_file: &str) {
    let project = copy_fixtures();
    let stored_metrics = project.read_metrics(name);
    let log = capture_stderr(&mut project.create_command(&format!("train {name}.toml steps=4 eval_every=2")));
    assert!(!log.contains("step 1/4"), "the run started over: {log}");
    assert_eq!(project.read_metrics(name)[..stored_metrics.len()], stored_metrics);

    project.run_command(&format!("train {name}.toml steps=4 eval_every=2 out=new"));
    assert_eq!(read_deterministic_metrics(&project, name), read_deterministic_metrics(&project, "new"));
    for file in [result_file, "checkpoints/step-000004/second_moment.safetensors"] {
        assert!(project.read_bytes(&format!("{name}/{file}")) == project.read_bytes(&format!("new/{file}")), "{file}");
    }
}

#[test]
fn rl_run_resumes() {
    assert_resumes_to_the_bytes_of_a_new_run("rl", "adapter/adapter_model.safetensors");
}

#[test]
fn full_weight_run_resumes() {
    assert_resumes_to_the_bytes_of_a_new_run("full", "model/model.safetensors");
}

#[test]
fn adapters_and_models_score_like_newly_written_ones() {
    let project = copy_fixtures();
    project.write_file("tokens.jsonl", "{\"input_ids\": [2, 5, 3, 6, 7, 4, 16, 20]}\n");
    project.run_command("train rl.toml out=new-rl");
    project.run_command("train full.toml out=new-full");
    let score_tokens = |options: &str| project.run_command(&format!("score --input tokens.jsonl {options}"));
    let base_scores = score_tokens("--model model");
    assert_eq!(score_tokens("--model quantized"), base_scores);
    for options in
        ["--model quantized --adapter {}rl/adapter", "--model model --adapter {}rl/best", "--model {}full/model"]
    {
        let stored_scores = score_tokens(&options.replace("{}", ""));
        assert_eq!(stored_scores, score_tokens(&options.replace("{}", "new-")), "{options}");
        assert_ne!(stored_scores, base_scores, "{options}");
    }
}

#[test]
fn runs_appear_in_the_report() {
    let project = copy_fixtures();
    project.run_command("report rl full --out report.html");
    let page = project.read_text("report.html");
    for expected in ["train/loss", "eval/reward", "w6 w7"] {
        assert!(page.replace("&#x2f;", "/").contains(expected), "{expected}");
    }
}
