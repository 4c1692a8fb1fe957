//! What a resumed run accepts, rejects and recovers from, and which checkpoints and results a run retains.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::assertions::{assert_contains, assert_omits, get_number};
use crate::project::{ADAPTER_WEIGHTS, Project, parse_jsonl, send_signal};

const TRAINING: &str = "train run.toml rl.samples=4 rl.entropy_coef=0.1 save_every=1";
const PYTHON_REWARD: &str = "run.toml rl.samples=4 rl.reward=reward.py:score rl.reward.workers=1";

fn flip_last_bit(project: &Project, name: &str) {
    let mut content = project.read_bytes(name);
    *content.last_mut().unwrap() ^= 1;
    fs::write(project.get_path(name), content).unwrap();
}

#[test]
fn damaged_checkpoint_falls_back_to_the_last_intact_one() {
    let project = Project::new("cpu");
    project.run_command(&format!("{TRAINING} out=expected"));
    let damages: [fn(&Project, &str); 4] = [
        |project, checkpoint| flip_last_bit(project, &format!("{checkpoint}/{ADAPTER_WEIGHTS}")),
        |project, checkpoint| project.edit_json(&format!("{checkpoint}/run.json"), |run| run["rows_drawn"] = 1.into()),
        |project, checkpoint| fs::remove_file(project.get_path(&format!("{checkpoint}/optimizer.json"))).unwrap(),
        |project, checkpoint| {
            fs::remove_file(project.get_path(&format!("{checkpoint}/checksums.json"))).unwrap();
            let name = format!("{checkpoint}/first_moment.safetensors");
            fs::write(project.get_path(&name), project.read_bytes(&name).split_last().unwrap().1).unwrap();
        },
    ];
    project.run_command(TRAINING);
    for damage in damages {
        damage(&project, "out/checkpoints/step-000003");
        fs::remove_file(project.get_path("out/halfbyte.lock")).unwrap();
        assert_contains(&project.capture_log(TRAINING), "falling back to step 2");
        project.assert_same_file(["out", "expected"], ADAPTER_WEIGHTS);
    }
    assert!(project.get_path("out/checkpoints/damaged-step-000003").exists());

    for step in [2, 3] {
        flip_last_bit(&project, &format!("out/checkpoints/step-00000{step}/second_moment.safetensors"));
    }
    project.assert_rejected(TRAINING, "has no intact checkpoint");
    project.assert_same_file(["out", "expected"], ADAPTER_WEIGHTS);
}

#[test]
fn new_learning_rate_and_micro_batch_size_are_recorded() {
    let project = Project::new("cpu");
    project.run_command(TRAINING);
    let record = project.read_text("out/config.toml");
    project.write_file("out/config.toml", &record.replace("lr = 0.003", "lr = 0.03"));
    project.assert_rejected("train out/config.toml steps=4", "undo the edit");
    project.write_file("out/config.toml", &record.replace("seed = 0", "seed = 1"));
    project.assert_rejected("train out/config.toml steps=4", "seed is 1, but was 0");

    for step_count in [4, 5] {
        project.run_command(&format!("{TRAINING} steps={step_count} optim.lr=1e-3 micro_batch_tokens=32"));
    }
    let expected = [
        json!({"step": 3, "key": "optim.lr", "previous": 3e-3, "value": 1e-3}),
        json!({"step": 3, "key": "micro_batch_tokens", "previous": 512, "value": 32}),
    ];
    assert_eq!(parse_jsonl(&project.read_text("out/changes.jsonl")), expected);
    assert_eq!(project.read_metrics("out")[4]["train/lr-pg_0"], 1e-3);
}

#[test]
fn changed_stop_tokens_tokenizer_and_reference_are_rejected() {
    let project = Project::new("cpu");
    project.run_command(&format!("{TRAINING} out=start"));
    let training = format!("{TRAINING} adapter=start/adapter rl.kl_coef=0.1");
    project.run_command(&training);
    flip_last_bit(&project, "out/reference/adapter_model.safetensors");
    project.assert_rejected(&training, "reference/ is not the adapter");
    project.edit_json("model/tokenizer_config.json", |config| config["clean_up_tokenization_spaces"] = true.into());
    project.assert_rejected(&training, "tokenizer files or the chat template have changed");
    project.write_file("model/generation_config.json", r#"{"eos_token_id": [20, 21]}"#);
    project.assert_rejected(&training, "stop tokens");
}

#[test]
fn different_run_keeps_the_results_of_one_without_a_checkpoint() {
    let project = Project::new("cpu");
    project.run_command(TRAINING);
    for name in ["out/checkpoints", "out/adapter"] {
        fs::remove_dir_all(project.get_path(name)).unwrap();
    }
    for change in ["seed=1", "optim.lr=1e-3"] {
        project.assert_rejected(&format!("{TRAINING} {change}"), "holds a different run");
    }
    assert_eq!(project.read_metrics("out").len(), 4);
    project.run_command(TRAINING);
}

#[test]
fn secrets_can_be_rotated_and_appear_in_no_message_or_public_file() {
    let project = Project::new("cpu");
    let reward = "def score(completions, api_key, judge, trainer_state):\n    \
                  assert trainer_state.global_step < 3, api_key\n    \
                  return list(range(len(completions)))\n";
    project.write_file("reward.py", reward);
    let format_training = |api_key: &str, judge: &str, step_count: usize| {
        format!(
            "train {PYTHON_REWARD} steps={step_count} rl.reward.kwargs.api_key={api_key} rl.reward.kwargs.judge={judge}"
        )
    };
    project.run_command(&format_training("sk-OLD", "sk-first", 1));
    project.run_command(&format_training("sk-NEW", "sk-first", 2));
    for (arguments, expected) in [
        (format_training("sk-NEW", "sk-second", 2), "the `kwargs` of rl.reward have changed"),
        (format_training("sk-NEW", "sk-first", 2) + " rl.reward.weight=2", "rl.reward is"),
        (format_training("sk-NEW", "sk-first", 3), "(redacted)"),
        (format!("train {PYTHON_REWARD} rl.reward.kwargs={{api_key=sk-NEW}}"), "(redacted)"),
    ] {
        let error = project.capture_error_line(&arguments);
        assert_contains(&error, expected);
        assert_omits(&error, "sk-");
    }
    for name in ["out/config.toml", "out/checkpoints/step-000002/config.toml"] {
        assert_eq!(project.get_path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
    }
}

/// Trains with a reward that accepts everything, and resumes after a module that it imports was fixed.
fn resume_with_fixed_reward(overrides: &str, policy_option: &str) -> Project {
    let project = Project::new("cpu");
    let arguments = format!("{PYTHON_REWARD} eval_every=1 {overrides}");
    let reward = "import grader\ndef score(completions):\n    return [grader.grade(str(c)) for c in completions]\n";
    project.write_file("reward.py", reward);
    project.write_file("grader.py", "def grade(text): return 1.0\n");
    project.run_command(&format!("train {arguments} steps=1"));
    assert_omits(&project.capture_log(&format!("train {arguments} steps=2")), "the reward has changed:");
    assert!(!project.get_path("out/changes.jsonl").exists());

    project.write_file("grader.py", "def grade(text): return len(text) / 1000\n");
    project.run_command(&format!("train {arguments} steps=4"));
    let actual = project.evaluate_run(&format!("{arguments} {policy_option} out/best"));
    assert_eq!(project.read_json("out/best/held_out.json")["value"], actual["eval/reward"]);
    project.run_command(&format!("train {arguments} steps=5"));
    assert_eq!(parse_jsonl(&project.read_text("out/changes.jsonl")).len(), 1);
    project
}

#[test]
fn best_policy_is_ranked_by_the_present_reward() {
    resume_with_fixed_reward("seed=0", "--adapter");
    let project = resume_with_fixed_reward("lora.rank=0", "--trained");
    assert_eq!(project.read_json("out/best-step-000000/held_out.json")["value"], 1.0);
}

#[test]
fn collapse_retains_the_last_good_checkpoint() {
    let project = Project::new("cpu");
    let reward = "def score(completions, trainer_state):\n    \
                  return [float(trainer_state.global_step < 6)] * len(completions)\n";
    project.write_file("reward.py", reward);
    project.run_command(&format!("train {PYTHON_REWARD} data.eval=[] steps=20 save_every=5"));
    let is_retained = |step: usize| project.get_path(&format!("out/checkpoints/step-{step:06}")).exists();
    assert_eq!([5, 10, 15, 20].map(is_retained), [true, false, true, true]);
}

#[test]
fn non_finite_reward_metric_is_counted_instead_of_averaged() {
    let project = Project::new("cpu");
    let reward = "def score(completions):\n    \
                  return [{'score': 1, 'extra': [1, float('nan')][i % 2]} for i in range(len(completions))]\n";
    project.write_file("reward.py", reward);
    project.run_command(&format!("train {PYTHON_REWARD} data.eval=[] steps=1"));
    let step = project.read_metrics("out").remove(0);
    assert_eq!(get_number(&step, "rollout/reward/score/extra/non_finite_ratio"), 0.5);
    assert_eq!(step.get("rollout/reward/score/extra"), None);
}

#[test]
#[cfg(target_os = "linux")]
fn hangup_saves_unless_it_is_ignored() {
    let project = Project::new("cpu");
    for (disposition, last_step) in [("default", 0), ("ignore", 20)] {
        let training = project.create_command(&format!("{TRAINING} save_every=0 steps=100000 out={disposition}"));
        let mut command = Command::new("env");
        command.arg(format!("--{disposition}-signal=HUP")).arg(training.get_program()).args(training.get_args());
        let mut process = command.current_dir(project.directory.path()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains(" 1/")));
        send_signal("HUP", &process);
        if last_step > 0 {
            assert!(lines.any(|line| line.contains(&format!(" {last_step}/"))));
            send_signal("TERM", &process);
        }
        assert!(lines.any(|line| line.contains("saved step")));
        assert_eq!(process.wait().unwrap().code(), Some(130));
    }
}
