//! RL that samples on servers. `tests/test_rollout_servers.py` tests Ray and SGLang's protocol.

use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::assertions::{
    LOGPROB_ABS_DIFF, assert_contains, assert_omits, assert_trained_without_mismatch, get_number, wait_until,
};
use crate::environment_fixtures::create_episode_project;
use crate::project::{
    ADAPTER_WEIGHTS, Project, RUN_FILE, capture_failure_log, parse_jsonl, run_successfully, send_signal,
    test_on_both_devices,
};
use crate::server_process::ServerProcess;

test_on_both_devices!(remote_rollouts_match_local_rollouts);

/// Returns two servers, and the override of `rl.servers` that names them.
fn start_two_servers(project: &Project, arguments: &str) -> ([ServerProcess; 2], String) {
    let servers = [(); 2].map(|()| ServerProcess::start(project, arguments));
    let server_override = format!("rl.servers={},{}/v1/", servers[0].url, servers[1].url);
    (servers, server_override)
}

fn remote_rollouts_match_local_rollouts(device: &'static str) {
    let project = Project::with_learnable_labels(device, "granitemoe");
    project.write_file("run.toml", &RUN_FILE.replace("max_tokens = 6", "max_tokens = 1"));
    let (servers, server_override) = start_two_servers(&project, "--run run.toml");
    for (local, overrides, result_file) in [
        ("lora", "rl.temperature=0.7 rl.top_k=9", ADAPTER_WEIGHTS),
        (
            "minibatches",
            "rl.minibatches=2 rl.passes=2 rl.kl_coef=0.1 rl.dynamic_sampling=true lora.layout=shared-outer",
            ADAPTER_WEIGHTS,
        ),
        ("full", "lora.rank=0 activations=nvfp4", "model/model.safetensors"),
    ] {
        let remote = format!("{local}-remote");
        project.run_command(&format!("train run.toml out={local} {overrides}"));
        let remote_training = format!("train run.toml out={remote} {overrides} {server_override}");
        project.run_command(&format!("{remote_training} steps=1"));
        project.run_command(&format!("{remote_training} rl.server_concurrency=5"));
        project.assert_same_file([local, &remote], result_file);
        let metrics = project.read_metrics(&remote);
        assert_trained_without_mismatch(&metrics[1..]);
        assert!(metrics[1..].iter().all(|step| step["train/tis"] == 1.0));
        let sample = &parse_jsonl(&project.read_text(&format!("{remote}/rollouts/000003.jsonl")))[0];
        assert_eq!(sample["version"], 2);
        assert_eq!(sample["checksum"].as_str().unwrap().len(), 64);
        assert!(!project.get_path(&format!("{remote}/published")).exists());
    }
    for model_info in servers.iter().map(ServerProcess::get_model_info) {
        assert!(get_number(&model_info, "tokens") > 0.0);
        assert_eq!(model_info["loaded_adapters"], json!({}));
    }
}

#[test]
fn remote_episodes_match_local_episodes() {
    let project = create_episode_project("cpu");
    let (_servers, server_override) = start_two_servers(&project, "--model model");
    project.run_command("train run.toml out=local");
    project.run_command(&format!("train run.toml out=remote {server_override}"));
    project.assert_same_file(["local", "remote"], ADAPTER_WEIGHTS);
    let mut command = project.create_command(&format!("train run.toml out=failed {server_override}"));
    assert_contains(&capture_failure_log(command.env("FAIL", "1")), "the Python code raised ValueError");
}

#[test]
fn requests_are_retried_when_a_server_dies_restarts_or_hangs() {
    let project = Project::new("cpu");
    let training = "train run.toml rl.max_tokens=40 rl.entropy_coef=0.1 rl.samples=8";
    let ([first_server, second_server], server_override) = start_two_servers(&project, "--model model");
    let mut command =
        project.create_command(&format!("{training} out=remote {server_override} rl.server_timeout=5 steps=5000"));
    let trainer = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let is_busy = |server: &ServerProcess| {
        project.get_path("remote/rollouts/000001.jsonl").exists() && server.get_model_info()["samples"] != 0
    };

    wait_until(|| is_busy(&first_server));
    let port = first_server.get_port();
    drop(first_server);
    let restarted_server = ServerProcess::start(&project, &format!("--model model --port {port}"));
    wait_until(|| is_busy(&restarted_server) && is_busy(&second_server));
    send_signal("STOP", &second_server.process);
    let count_steps = || project.read_text("remote/metrics.jsonl").lines().count() - 1;
    let initial_step_count = count_steps();
    wait_until(|| count_steps() > initial_step_count + 2);
    send_signal("TERM", &trainer);

    let output = trainer.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(130), "{log}");
    assert!(log.matches("it gets no requests").count() >= 2, "{log}");
    project.run_command(&format!("{training} out=local steps={}", count_steps()));
    project.assert_same_file(["local", "remote"], ADAPTER_WEIGHTS);
    assert!(project.read_metrics("remote")[1..].iter().any(|step| get_number(step, "rollout/retries") > 0.0));
}

#[test]
fn sigterm_cancels_an_evaluation_that_waits_for_a_prefetched_rollout() {
    let project = Project::new("cpu");
    let reward = "import time
def compute_rewards(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 1:
        open('blocked', 'w').close()
        time.sleep(999)
    return [len(str(completion)) for completion in completions]";
    project.write_file("reward.py", reward);
    let server = ServerProcess::start(&project, "--model model");
    let overrides = "rl.max_staleness=1 eval_every=1 rl.reward=reward.py:compute_rewards";
    let arguments = format!("train run.toml rl.servers={} {overrides}", server.url);
    let mut trainer = project.create_command(&arguments).spawn().unwrap();
    wait_until(|| project.get_path("blocked").exists());
    // The delay lets the update of the first step finish.
    std::thread::sleep(Duration::from_secs(1));
    send_signal("TERM", &trainer);
    wait_until(|| trainer.try_wait().unwrap().is_some());
    assert_eq!(trainer.wait().unwrap().code(), Some(130));
}

#[test]
fn asynchronous_rollouts_have_bounded_staleness_and_importance_weights_and_learn() {
    let project = Project::with_learnable_labels("cpu", "granitemoe");
    let (_servers, server_override) = start_two_servers(&project, "--model model");
    for (max_staleness, overrides) in [(1, "rl.passes=2"), (3, "eval_every=7"), (2, "lora.rank=0")] {
        let training = format!(
            "train run.toml out=out{max_staleness} optim.lr=1e-3 rl.max_tokens=1 rl.max_staleness={max_staleness} \
             {server_override} {overrides}"
        );
        project.run_command(&format!("{training} steps=4"));
        project.run_command(&format!("{training} steps=40"));
        let metrics = project.read_metrics(&format!("out{max_staleness}"));
        for (step_number, step) in metrics.iter().enumerate().skip(1) {
            let staleness = get_number(step, "rollout/staleness");
            assert!(staleness <= max_staleness.into(), "{step}");
            assert_eq!(get_number(step, "rollout/version") + staleness, (step_number - 1) as f64);
            assert!(staleness > 0.0 || step[LOGPROB_ABS_DIFF] == 0.0, "{step}");
            assert_eq!(step["train/epoch"], step_number as f64);
        }
        assert!(metrics[1..].iter().any(|step| get_number(step, "train/tis_abs") > 0.01));
        assert!(get_number(&metrics[40], "rollout/raw_reward") > 0.7, "{}", metrics[40]);
    }
}

#[test]
fn unusable_servers_are_reported() {
    let project = Project::new("cpu");
    let capture_failure = |url: &str, overrides: &str| {
        capture_failure_log(&mut project.create_command(&format!("train run.toml rl.servers={url}{overrides}")))
    };
    let other_project = Project::with_learnable_labels("cpu", "granitemoe");
    let other_model_server = ServerProcess::start(&other_project, "--model model");
    assert_contains(&capture_failure(&other_model_server.url, ""), "it runs other weights");
    let small_cache_server = ServerProcess::start(&project, "--model model --cache-tokens 64");
    assert_contains(&capture_failure(&small_cache_server.url, " rl.max_tokens=99"), "context of 64 tokens");

    let mut command = project.create_command("serve --model model --port 0");
    let protected_server = ServerProcess::from_command(command.env("HALFBYTE_TOKEN", "secret"));
    let url = &protected_server.url;
    assert_contains(&capture_failure(url, ""), "HALFBYTE_TOKEN is not its token");
    assert_omits(&capture_failure(&url.replace("//", "//user:secret@"), " --dry-run"), "secret");
    let mut command = project.create_command(&format!("train run.toml out=authorized rl.servers={url}"));
    run_successfully(command.env("HALFBYTE_TOKEN", "secret"));
    send_signal("STOP", &protected_server.process);
    assert_contains(&capture_failure(url, " rl.server_timeout=1"), "no server was ready");
}
