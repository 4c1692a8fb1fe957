//! Runs that are killed, interrupted or out of disk space resume to the same bytes.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::assertions::{assert_contains, get_number};
use crate::project::{
    ADAPTER_WEIGHTS, Project, capture_failure_log, create_sft_run_file, format_jsonl, run_successfully,
};

/// A run with every kind of state: a variable data offset, a schedule, a reference policy and a best adapter.
const TRAINING: &str = "train run.toml adapter=start/adapter steps=8 eval_every=2 rl.algorithm=dapo rl.kl_coef=0.1 \
                        rl.minibatches=2 rl.max_rounds=3 optim.decay=cosine optim.warmup_steps=2";

/// Creates a project with the uninterrupted run of [`TRAINING`] in `expected`.
fn create_trained_project() -> Project {
    let project = Project::new("cpu");
    project.run_command("train run.toml out=start");
    project.run_command(&format!("{TRAINING} out=expected"));
    project
}

/// Returns the output files of a run, without timings and checkpoints.
fn read_results(project: &Project, run_directory: &str) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut metrics = project.read_metrics(run_directory);
    metrics.iter_mut().for_each(|step| step.as_object_mut().unwrap().retain(|name, _| !name.starts_with("perf/")));
    let mut results = BTreeMap::from([("metrics.jsonl".into(), format_jsonl(metrics).into_bytes())]);
    let is_full_model = project.get_path(run_directory).join("model").exists();
    for directory in [if is_full_model { "model" } else { "adapter" }, "best", "rollouts"] {
        let files = project.read_directory(&format!("{run_directory}/{directory}"));
        results.extend(files.into_iter().map(|(name, bytes)| (Path::new(directory).join(name), bytes)));
    }
    results
}

#[track_caller]
fn assert_same_results(project: &Project, actual_directory: &str, expected_directory: &str) {
    let actual = read_results(project, actual_directory);
    let expected = read_results(project, expected_directory);
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()), "{actual_directory}");
    for (path, bytes) in actual {
        assert!(bytes == expected[&path], "{path:?} of {actual_directory} differs");
    }
}

#[track_caller]
fn assert_resumes_to_expected_results(project: &Project, training: &str, run_directory: &str) {
    project.run_command(&format!("{training} out={run_directory}"));
    assert_same_results(project, run_directory, "expected");
}

/// Kills `training` at `kill_count` evenly spaced times, each in a new run, and resumes it.
fn assert_resumes_after_kills(project: &Project, training: &str, kill_count: u32) {
    let format_arguments = |run_directory: &str| format!("{training} out={run_directory} save_every=1");
    let start_time = Instant::now();
    project.run_command(&format_arguments("timed"));
    let run_duration = start_time.elapsed();
    for kill_index in 0..kill_count {
        let run_directory = format!("killed{kill_index}");
        // The second kill occurs while the run resumes.
        for interval_count in [kill_index, kill_index / 4] {
            let mut command = project.create_command(&format_arguments(&run_directory));
            let mut process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(run_duration * interval_count / kill_count + Duration::from_millis(1));
            process.kill().and_then(|()| process.wait()).unwrap();
        }
        assert_resumes_to_expected_results(project, training, &run_directory);
    }
}

#[test]
fn lora_run_resumes_after_a_kill_at_any_time() {
    assert_resumes_after_kills(&create_trained_project(), TRAINING, 24);
}

#[test]
fn full_weight_run_resumes_after_a_kill_at_any_time() {
    let training =
        TRAINING.replace("adapter=start/adapter steps=8", "lora.rank=0 activations=nvfp4 keep_first=1 steps=4");
    let project = Project::new("cpu");
    project.run_command(&format!("{training} out=expected"));
    assert_resumes_after_kills(&project, &training, 8);
}

#[test]
fn termination_signals_save_the_last_completed_step() {
    let project = Project::new("cpu");
    for signal in ["INT", "TERM", "QUIT", "USR1", "USR2", "XCPU"] {
        let training = format!("train run.toml out={signal} save_every=0");
        let mut command = project.create_command(&format!("{training} steps=100000"));
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        // The pipe is closed after this line, as `tee` closes it on Ctrl-C.
        assert!(BufReader::new(process.stderr.take().unwrap()).lines().any(|line| line.unwrap().contains(" 2/")));
        let script = format!("kill -{signal} {0}; kill -{signal} {0}", process.id());
        run_successfully(Command::new("sh").args(["-c", &script]));
        assert_eq!(process.wait().unwrap().code(), Some(130));

        let completed_step_count = project.read_metrics(signal).len() - 1;
        let step_count = completed_step_count + 1;
        let log = project.capture_log(&format!("{training} steps={step_count}"));
        assert_contains(&log, &format!("resuming after step {completed_step_count} "));
        project.run_command(&format!("train run.toml out=expected{signal} steps={step_count}"));
        assert_same_results(&project, signal, &format!("expected{signal}"));
    }
}

/// A file size limit makes writes fail as a full disk does.
fn assert_fails_with_file_size_limit(project: &Project, max_blocks: u32, arguments: &str) {
    let inner_command = project.create_command(arguments);
    let mut command = Command::new("sh");
    command.args(["-c", &format!("trap '' XFSZ; ulimit -f {max_blocks}; exec \"$@\""), "sh"]);
    command.arg(inner_command.get_program()).args(inner_command.get_args()).current_dir(project.directory.path());
    assert_contains(&capture_failure_log(&mut command), "File too large");
}

#[test]
fn run_resumes_after_a_full_disk() {
    let project = create_trained_project();
    for max_blocks in [0, 4, 64] {
        assert_fails_with_file_size_limit(&project, max_blocks, &format!("{TRAINING} out=full"));
    }
    assert_resumes_to_expected_results(&project, TRAINING, "full");

    // Without evaluation there is no best adapter, so a checkpoint is the first large file that the run writes.
    let short_training = "train run.toml out=short data.eval=[] save_every=1";
    assert_fails_with_file_size_limit(&project, 64, short_training);
    assert_eq!(fs::read_dir(project.get_path("short/checkpoints")).unwrap().count(), 0);
    project.run_command(&format!("{short_training} steps=2"));
    assert_fails_with_file_size_limit(&project, 64, short_training);
    assert_contains(&project.capture_log(short_training), "resuming after step 2");
    project.assert_same_file(["short", "start"], ADAPTER_WEIGHTS);
}

#[test]
fn reward_failure_saves_the_last_completed_step() {
    let project = Project::new("cpu");
    let reward = "import os
def compute_rewards(completions, trainer_state, **kwargs):
    assert str(trainer_state.global_step) != os.environ.get('FAIL')
    return [len(completion[0]['content']) for completion in completions]";
    project.write_file("reward.py", reward);
    let training = "train run.toml rl.reward=reward.py:compute_rewards";
    project.run_command(&format!("{training} out=expected"));
    // The reward fails in the second step, and then in the final evaluation.
    for completed_step_count in ["1", "3"] {
        let mut command = project.create_command(&format!("{training} out=failed"));
        let log = capture_failure_log(command.env("FAIL", completed_step_count));
        assert_contains(&log, "AssertionError");
        assert_contains(&log, &format!("saved step {completed_step_count}"));
    }
    assert_resumes_to_expected_results(&project, training, "failed");
}

#[test]
fn non_finite_gradient_saves_the_previous_step() {
    let project = Project::new("cpu");
    let reward = "def compute_rewards(completions, trainer_state, **kwargs):
    return [index % 2 * (3e38 if trainer_state.global_step else 1) for index in range(len(completions))]";
    project.write_file("reward.py", reward);
    let training =
        "train run.toml rl.reward=reward.py:compute_rewards rl.algorithm=dr-grpo lora.alpha=1e6 optim.lr=1e-8";
    let log = capture_failure_log(&mut project.create_command(training));
    assert!(log.ends_with("saved step 1\nerror: step 2: the gradient is not finite\n"), "{log}");
    project.run_command(&format!("{training} steps=1 out=expected"));
    for file in ["adapter/adapter_model", "first_moment", "second_moment"] {
        project.assert_same_file(["out", "expected"], &format!("checkpoints/step-000001/{file}.safetensors"));
    }
}

#[test]
fn adapter_with_the_lowest_eval_loss_is_kept() {
    let project = Project::new("cpu");
    project.write_file("sft.toml", &create_sft_run_file(""));
    // The two completions share only their first token, so the evaluation loss falls and then rises.
    project.write_jsonl("data.jsonl", [json!({"prompt": "w6", "completion": "w7 w8"})]);
    project.write_jsonl("eval.jsonl", [json!({"prompt": "w6", "completion": "w7 w9 w10"})]);
    let run_arguments = "sft.toml data.eval=eval.jsonl eval_every=1";
    for step_count in [30, 40] {
        project.run_command(&format!("train {run_arguments} steps={step_count}"));
    }
    let losses = Vec::from_iter(project.read_metrics("out").iter().map(|step| get_number(step, "eval/loss")));
    let best_step = (0..=40).min_by(|&left, &right| losses[left].total_cmp(&losses[right])).unwrap();
    assert!((1..30).contains(&best_step), "{losses:?}");
    assert_eq!(project.read_json("out/best/held_out.json")["step"], best_step);
    assert_eq!(project.evaluate_run(&format!("{run_arguments} --adapter out/best"))["eval/loss"], losses[best_step]);
}

#[test]
fn resuming_compares_the_model_and_the_initial_adapter_by_content() {
    let project = create_trained_project();
    let training = format!("{TRAINING} out=expected");
    project.assert_rejected(&format!("{training} adapter=expected/best"), "`adapter` is within `out`");
    project.run_command("train run.toml out=start steps=4");
    project.assert_rejected(&training, "not the adapter that it started from");
    fs::remove_dir_all(project.get_path("start")).unwrap();
    fs::rename(project.get_path("model"), project.get_path("moved")).unwrap();
    let training = format!("{training} model=moved");
    project.run_command(&training);

    let mut weights = project.read_bytes("moved/model.safetensors");
    let middle_index = weights.len() / 2;
    weights[middle_index] ^= 1;
    fs::write(project.get_path("moved/model.safetensors"), weights).unwrap();
    project.assert_rejected(&training, "the model's weights or config are not those");

    project.write_file("expected/checkpoints/step-000008/run.json", r#"{"format_version": 2}"#);
    project.assert_rejected(&training, "format version 2 requires a later release of halfbyte");
}
