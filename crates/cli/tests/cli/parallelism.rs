//! Runs on several ranks. On the CPU the ranks are threads; on a GPU they are processes that share it and use NCCL.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Child;

use serde_json::{Value, json};

use crate::assertions::{assert_contains, assert_omits, assert_trained_without_mismatch, get_number};
use crate::project::{
    ADAPTER_WEIGHTS, Project, assert_rejected, create_sft_run_file, parse_jsonl, run_successfully, send_signal,
    test_on_both_devices,
};
use crate::server_process::ServerProcess;

test_on_both_devices!(
    rl_has_no_mismatch_with_tp2,
    rl_has_no_mismatch_with_ep2,
    rl_has_no_mismatch_with_tp2_ep2_etp2,
    rl_has_no_mismatch_with_tp4,
    full_weight_rl_has_no_mismatch,
    sft_resumes_with_another_parallel_config
);

/// The entropy term makes every step change the policy, whatever the rewards are.
fn assert_rl_has_no_mismatch(project: &Project, world_size: usize, overrides: &str) {
    let settings = "steps=2 rl.samples=3 rl.prompts=3 rl.entropy_coef=0.1 micro_batch_tokens=24";
    let arguments = format!("train run.toml {settings} {overrides}");
    let output = project.run_on_ranks(world_size, &arguments);
    assert!(Path::new(output.trim_end()).is_dir(), "only rank 0 must print the result: {output}");
    let single_rank_arguments = arguments.split(" parallel").next().unwrap();
    project.run_command(&format!("{single_rank_arguments} out=single steps=1"));
    let metrics = project.read_metrics("out");
    assert_eq!(metrics.len(), 3);
    assert_trained_without_mismatch(&metrics[1..]);
    // A few sampled tokens differ from those of a single rank, because rounding differs.
    let expected_entropy = get_number(&project.read_metrics("single")[1], "rollout/entropy");
    assert!((get_number(&metrics[1], "rollout/entropy") / expected_entropy - 1.0).abs() < 0.02);
}

fn rl_has_no_mismatch_with_tp2(device: &'static str) {
    assert_rl_has_no_mismatch(&Project::with_divisible_model(device, "granitemoe"), 2, "parallel.tp=2 parallel.etp=2");
}

fn rl_has_no_mismatch_with_ep2(device: &'static str) {
    let project = Project::with_divisible_model(device, "qwen3_moe");
    assert_rl_has_no_mismatch(&project, 2, "activations=nvfp4 parallel.tp=1 parallel.ep=2");
}

fn rl_has_no_mismatch_with_tp2_ep2_etp2(device: &'static str) {
    let project = Project::with_divisible_model(device, "glm_moe_dsa");
    let lora = r#"lora.layout=shared-outer lora.targets=["mlp","attention"]"#;
    assert_rl_has_no_mismatch(&project, 4, &format!("{lora} parallel.tp=2 parallel.ep=2 parallel.etp=2"));
}

fn rl_has_no_mismatch_with_tp4(device: &'static str) {
    let project = Project::with_divisible_model(device, "glm_moe_dsa");
    assert_rl_has_no_mismatch(&project, 4, "rl.kl_coef=0.1 parallel.tp=4 parallel.ep=4");
}

fn full_weight_rl_has_no_mismatch(device: &'static str) {
    let project = Project::with_divisible_model(device, "qwen3_moe");
    assert_rl_has_no_mismatch(&project, 4, "lora.rank=0 rl.kl_coef=0.1 parallel.tp=2 parallel.ep=4");
}

fn sft_resumes_with_another_parallel_config(device: &'static str) {
    let project = Project::with_config(device, &testkit::create_divisible_config("glm_moe_dsa", true));
    project.write_file("run.toml", &create_sft_run_file("batch_size = 4"));
    project
        .write_jsonl("data.jsonl", (6..10).map(|id| json!({"prompt": format!("w{id}"), "completion": "w20 w21 w22"})));
    let arguments = "train run.toml lora.layout=shared-outer";
    project.run_command(&format!("{arguments} out=single"));
    project.run_on_ranks(4, &format!("{arguments} steps=1 parallel.tp=2 parallel.ep=4"));
    project.run_on_ranks(2, &format!("{arguments} parallel.tp=1 parallel.etp=2"));
    let metrics = project.read_metrics("out");
    let single_rank_metrics = project.read_metrics("single");
    for step in 1..=3 {
        for name in ["train/loss", "train/grad_norm"] {
            let actual = get_number(&metrics[step], name);
            let expected = get_number(&single_rank_metrics[step], name);
            assert!((actual / expected - 1.0).abs() < 0.02, "{name} of step {step} is {actual}, expected {expected}");
        }
    }
    assert!(get_number(&metrics[3], "train/loss") < 0.9 * get_number(&metrics[1], "train/loss"));
}

#[test]
fn generate_score_and_eval_accept_a_parallel_config() {
    let project = Project::with_divisible_model("cpu", "qwen3_moe");
    let options = "--model model --tp 2 --ep 4";
    let samples = project.run_json_command(&format!("generate --prompt w7 --samples 3 --max-tokens 5 {options}"));
    let concatenate_tokens = |sample: &Value| {
        let tokens = ["input_ids", "output_ids"].into_iter().flat_map(|key| sample[key].as_array().unwrap());
        json!({"input_ids": Vec::from_iter(tokens)})
    };
    project.write_jsonl("samples.jsonl", samples.iter().map(concatenate_tokens));
    let scores = parse_jsonl(&project.run_on_ranks(4, &format!("score --input samples.jsonl {options}")));
    assert!(scores.iter().map(|score| &score["logprobs"]).eq(samples.iter().map(|sample| &sample["logprobs"])));
    assert!(project.evaluate_run("run.toml parallel.gpus=2")["eval/reward"].is_number());
}

#[test]
fn sharding_a_quantized_checkpoint_matches_quantizing_on_load() {
    for family in ["granitemoe", "glm_moe_dsa"] {
        let project = Project::with_divisible_model("cpu", family);
        project.run_command("quantize model nvfp4 --shared-experts");
        project.write_jsonl("tokens.jsonl", [json!({"input_ids": [5, 9, 13, 7, 21]})]);
        let score_tokens = |model: &str| {
            project.run_command(&format!("score --input tokens.jsonl --tp 4 --ep 4 --etp 2 --model {model}"))
        };
        assert_eq!(score_tokens("nvfp4"), score_tokens("model --shared-experts"));
    }
}

#[test]
fn rollout_server_accepts_a_parallel_config() {
    let project = Project::with_divisible_model("cpu", "granitemoe");
    let run_arguments = "run.toml steps=2 rl.entropy_coef=0.1 parallel.tp=2 parallel.ep=4";
    let server = ServerProcess::start(&project, &format!("--run {run_arguments}"));
    project.run_command(&format!("train {run_arguments}"));
    project.run_command(&format!("train {run_arguments} out=remote rl.servers=[\"{}\"]", server.url));
    project.assert_same_file(["out", "remote"], ADAPTER_WEIGHTS);
}

#[test]
fn invalid_parallel_configs_and_launches_are_rejected() {
    let project = Project::with_divisible_model("cpu", "granitemoe");
    for (overrides, expected) in [
        (
            "parallel.tp=8",
            "does not divide the 4 KV heads; valid parallel configurations include --gpus 8 --tp 4 --ep 8 --etp 1",
        ),
        ("parallel.tp=2 parallel.ep=1 parallel.etp=1", "tp = 2 does not divide the 1 GPUs (ep x etp)"),
        ("--dry-run parallel.ep=3", "ep = 3 does not divide the 8 experts"),
        ("parallel.ep=0", "ep must be from 1 to 4096"),
        ("parallel.dp=2", "unknown field `dp`"),
        ("parallel.gpus=2 --device cuda", "torchrun --nproc-per-node 2 --no-python"),
        ("lora.rank=0 parallel.etp=2", "but etp = 2 splits"),
    ] {
        project.assert_rejected(&format!("train run.toml {overrides}"), expected);
    }
    let launcher_variables = [("RANK", "1"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")];
    assert_rejected(project.create_command("train run.toml").envs(launcher_variables), "launched as rank 1 of 2");
    run_successfully(project.create_command("train run.toml steps=1 parallel.gpus=1").envs(launcher_variables));
}

#[test]
fn bench_measures_one_rank_and_labels_its_projection() {
    let project = Project::with_divisible_model("cpu", "glm_moe_dsa");
    let table = project.run_command("bench --model model --tp 4 --ep 4 --etp 2 --rows grpo --grpo 2x2x9x8 --runs 1");
    assert_contains(&table, "GRPO step, 4 prompts");
    assert_contains(&table, "projected");
    assert_omits(&table, "mismatch");
}

/// Waits until `driver` has logged a training step, and returns the rest of its log.
fn wait_for_first_step(driver: &mut Child) -> impl Iterator<Item = String> + use<> {
    let mut log_lines = BufReader::new(driver.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log_lines.any(|line| line.contains("mismatch 0")));
    log_lines
}

fn wait_for_exit_codes(ranks: &mut [Child]) -> Vec<Option<i32>> {
    ranks.iter_mut().map(|rank| rank.wait().unwrap().code()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ranks_exit_with_an_error_when_one_is_killed() {
    let project = Project::with_divisible_model("cuda", "granitemoe");
    let mut ranks = project.spawn_ranks(3, "train run.toml steps=100000 parallel.tp=1 parallel.ep=1");
    let log_lines = wait_for_first_step(&mut ranks[0]);
    ranks[2].kill().unwrap();
    // The heartbeat thread or the training loop reports the failure, whichever detects it first.
    let log = Vec::from_iter(log_lines);
    let reports_failure = |line: &String| line.to_lowercase().contains("error") && line.contains("rank 2 has ended");
    assert!(log.iter().any(reports_failure), "{log:?}");
    assert_eq!(wait_for_exit_codes(&mut ranks), [Some(1), Some(1), None]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ranks_save_a_checkpoint_when_all_receive_sigterm() {
    let project = Project::with_divisible_model("cuda", "granitemoe");
    let mut ranks = project.spawn_ranks(2, "train run.toml steps=100000");
    let log_lines = wait_for_first_step(&mut ranks[0]);
    send_signal("TERM", &ranks[1]);
    send_signal("TERM", &ranks[0]);
    assert_contains(&Vec::from_iter(log_lines).join("\n"), " INFO [rank 0] saved step");
    assert_eq!(wait_for_exit_codes(&mut ranks), [Some(130), Some(0)]);
}
