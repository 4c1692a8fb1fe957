//! SFT, the RL algorithms, and `eval`.

use std::fs;

use serde_json::json;

use crate::assertions::{LOGPROB_ABS_DIFF, assert_contains, get_number};
use crate::project::{Project, parse_jsonl, test_on_both_devices};

test_on_both_devices!(sft_learns_and_rl_continues_from_its_adapter);

fn create_project(device: &'static str) -> Project {
    Project::with_learnable_labels(device, "granitemoe")
}

fn sft_learns_and_rl_continues_from_its_adapter(device: &'static str) {
    const SCHEDULE: &str = "optim.warmup_steps=4 optim.decay=linear";
    let project = create_project(device);
    let evaluate_loss = |arguments: &str| get_number(&project.evaluate_run(arguments), "eval/loss");
    project.run_command(&format!("train sft.toml out=sft epochs=45 {SCHEDULE}"));
    let sft_metrics = project.read_metrics("sft");
    assert_eq!(sft_metrics.len(), 61);
    assert_eq!(sft_metrics[60]["train/epoch"], json!(45.0));
    assert_eq!(sft_metrics[1]["train/loss_tokens"], json!(6.0));
    assert_eq!([1, 4, 33].map(|step| get_number(&sft_metrics[step], "train/lr-pg_0")), [0.75e-3, 3e-3, 1.5e-3]);
    let initial_loss = get_number(&sft_metrics[0], "eval/loss");
    let final_loss = get_number(&sft_metrics[60], "eval/loss");
    assert!(final_loss < initial_loss / 2.0, "from {initial_loss} to {final_loss}");
    assert_eq!(evaluate_loss("sft.toml out=sft"), final_loss);
    assert_eq!(evaluate_loss("sft.toml out=sft --base"), initial_loss);
    project.run_command("train sft.toml steps=1");
    assert_eq!(evaluate_loss("sft.toml adapter=sft/adapter"), final_loss);
    project.assert_rejected(&format!("train sft.toml out=sft epochs=46 {SCHEDULE}"), "`steps` cannot change");

    for (reference, equals_initial_policy) in [("start", true), ("base", false)] {
        project.run_command(&format!(
            "train run.toml out={reference} adapter=sft/adapter rl.kl_coef=0.1 rl.kl_reference={reference}"
        ));
        let rl_metrics = project.read_metrics(reference);
        assert_eq!(rl_metrics[0]["eval/reward"], json!(1.0));
        assert_eq!(rl_metrics[3][LOGPROB_ABS_DIFF], json!(0.0));
        assert_eq!(rl_metrics[1]["train/kl_loss"] == 0.0, equals_initial_policy);
        assert!(get_number(&rl_metrics[3], "train/kl_loss") > 0.0);
    }
    assert_eq!(project.evaluate_run("run.toml --adapter sft/best")["eval/reward"], 1.0);
}

#[test]
fn sft_loss_is_the_mean_over_target_tokens_for_any_packing() {
    let project = create_project("cpu");
    let examples = [(vec![5, 6, 7], vec![8, 0]), (vec![5, 6], vec![9, 10, 11, 12, 0]), (vec![7], vec![0])];
    project.write_jsonl(
        "data.jsonl",
        examples.iter().map(|(input, output)| json!({"input_ids": input, "output_ids": output})),
    );
    let scores = project.run_json_command("score --model model --input data.jsonl");
    let target_logprobs = scores
        .iter()
        .zip(&examples)
        .flat_map(|(score, (input, _))| &score["logprobs"].as_array().unwrap()[input.len() - 1..]);
    let expected_loss = -target_logprobs.map(|logprob| logprob.as_f64().unwrap()).sum::<f64>() / 8.0;
    let [unpacked_norm, packed_norm] = [(1, 11.0), (512, 9.0)].map(|(max_tokens, expected_token_count)| {
        project.run_command(&format!("train sft.toml steps=1 out=out{max_tokens} micro_batch_tokens={max_tokens}"));
        let step = &project.read_metrics(&format!("out{max_tokens}"))[1];
        assert!((get_number(step, "train/loss") - expected_loss).abs() < 1e-6, "{step}");
        assert_eq!(step["train/tokens"], expected_token_count);
        get_number(step, "train/grad_norm")
    });
    assert!((unpacked_norm / packed_norm - 1.0).abs() < 0.01);
}

#[test]
fn every_algorithm_learns_with_several_updates_per_step_and_no_mismatch() {
    let project = create_project("cpu");
    for algorithm in ["grpo", "dapo", "dr-grpo", "gspo", "cispo"] {
        let settings = "steps=30 rl.max_tokens=1 rl.samples=32 optim.lr=1e-3 rl.minibatches=2 rl.passes=2";
        project.run_command(&format!("train run.toml out={algorithm} rl.algorithm={algorithm} {settings}"));
        let metrics = project.read_metrics(algorithm);
        let initial_reward = get_number(&metrics[0], "eval/reward");
        let final_reward = get_number(&metrics[30], "eval/reward");
        assert!(initial_reward <= 0.25, "{algorithm}: {initial_reward}");
        assert!(final_reward >= 0.75, "{algorithm}: {final_reward}");
        assert_eq!(metrics[1]["train/updates"], 4.0, "{algorithm}");
        assert_ne!(metrics[1]["train/ppo_kl"], 0.0, "{algorithm}");
        assert!(metrics[1..].iter().all(|step| step[LOGPROB_ABS_DIFF] == 0.0 || step["train/updates"] == 0.0));
    }
}

#[test]
fn kl_term_lowers_the_divergence_and_entropy_bonus_raises_the_entropy() {
    let project = create_project("cpu");
    let measure_final_metric = |run_directory: &str, overrides: &str, metric: &str| {
        project.run_command(&format!(
            "train run.toml out={run_directory} steps=20 rl.max_tokens=1 rl.samples=32 optim.lr=1e-3 {overrides}"
        ));
        get_number(&project.read_metrics(run_directory)[20], metric)
    };
    for estimator in ["k1", "k2", "k3"] {
        let [unpenalized_kl, penalized_kl] = ["1e-9", "3"].map(|coefficient| {
            let overrides = format!("rl.kl_estimator={estimator} rl.kl_coef={coefficient}");
            measure_final_metric(&format!("{estimator}-{coefficient}"), &overrides, "train/kl_loss")
        });
        assert!(penalized_kl < unpenalized_kl / 2.0, "{estimator}: {penalized_kl} against {unpenalized_kl}");
    }
    let [base_entropy, bonus_entropy] = [0, 3].map(|coefficient| {
        let overrides = format!("rl.entropy_coef={coefficient}");
        measure_final_metric(&format!("entropy-{coefficient}"), &overrides, "rollout/entropy")
    });
    assert!(bonus_entropy > base_entropy + 0.1, "{bonus_entropy} against {base_entropy}");
}

#[test]
fn dynamic_sampling_fills_the_batch_or_stops_at_max_rounds() {
    let project = create_project("cpu");
    project.run_command("train run.toml rl.dynamic_sampling=true rl.max_tokens=1 rl.samples=6 rl.max_rounds=99");
    let metrics = project.read_metrics("out");
    assert!(metrics[1..].iter().all(|step| step["train/groups"] == 4.0));
    assert!(metrics[1..].iter().any(|step| get_number(step, "rollout/groups") > 4.0));

    project.write_jsonl("data.jsonl", [json!({"prompt": "w5", "label": "never"})]);
    let log = project.capture_log("train run.toml out=unsolvable steps=8 rl.algorithm=dapo rl.max_rounds=2");
    assert_eq!(log.matches(" WARN 100% of groups have equal rewards").count(), 1, "{log}");
    let last_step = &project.read_metrics("unsolvable")[8];
    assert_eq!(last_step["rollout/groups"], 8.0);
    assert_eq!(last_step["train/updates"], 0.0);
    assert_eq!(last_step["warning/equal_groups"], 1.0);
}

#[test]
fn overlong_completions_can_be_penalized_or_masked() {
    let project = create_project("cpu");
    project.write_jsonl("data.jsonl", [json!({"prompt": "w5", "label": "never"})]);
    let run_first_step = |run_directory: &str, overrides: &str| {
        project.run_command(&format!("train run.toml steps=1 out={run_directory} {overrides}"));
        project.read_metrics(run_directory).remove(1)
    };
    let default = run_first_step("default", "seed=0");
    let penalized = run_first_step("penalized", "rl.overlong_buffer=3");
    let masked = run_first_step("masked", "rl.mask_truncated=true");
    assert_eq!(default["train/grad_norm"], 0.0);
    assert!(get_number(&penalized, "train/grad_norm") > 0.0);
    assert_eq!(penalized["rollout/raw_reward"], 0.0);
    assert!(get_number(&masked, "train/tokens") < get_number(&default, "train/tokens") / 2.0);
}

#[test]
fn stored_samples_are_limited_and_include_the_highest_and_lowest_reward() {
    let project = create_project("cpu");
    project.run_command("train run.toml rl.max_tokens=1 rl.samples=32 rl.saved_samples=3");
    let read_samples = |name: &str| parse_jsonl(&project.read_text(&format!("out/rollouts/{name}.jsonl")));
    let train_samples = read_samples("000002");
    let eval_samples = read_samples("eval-000003");
    assert_eq!(train_samples.len(), 3);
    assert_eq!(eval_samples.len(), 3);
    assert_eq!(eval_samples[0]["step"], 3);
    for reward in [0.0, 1.0] {
        assert!(train_samples.iter().any(|sample| sample["reward"] == reward), "{reward}");
    }
    for sample in train_samples {
        assert_eq!(sample["reward"] == 1.0, sample["completion"] == sample["label"]);
        assert_eq!(sample["step"], 2);
        assert_eq!(sample["tokens"], 1);
        assert!(sample["prompt"].as_str().unwrap().ends_with("<assistant>"), "{sample}");
    }
}

#[test]
fn dry_run_counts_overlong_examples_and_writes_nothing() {
    let project = create_project("cpu");
    let create_example = |word_count| json!({"prompt": "w6 ".repeat(word_count), "completion": "w7"});
    project.write_jsonl("long.jsonl", [1, 600, 2, 9].map(create_example));
    fs::remove_file(project.get_path("model/model.safetensors")).unwrap();
    let arguments = "train sft.toml --dry-run data.train=[\"long.jsonl\",\"data.jsonl\"] data.max_length=10";
    let output = project.run_command(arguments);
    assert!(output.starts_with("6 training examples"), "{output}");
    assert_contains(&output, "<user> w6 w6 <assistant>⟦w7 <stop>⟧");
    let log = project.capture_log(arguments);
    assert_contains(&log, "data.train: 2 of 8 rows are skipped");
    assert_contains(&log, "long.jsonl, line 2");
    assert!(!project.get_path("out").exists());
}

#[test]
fn report_compares_several_runs() {
    let project = create_project("cpu");
    project.run_command("train sft.toml out=runs/supervised");
    project.run_command("train run.toml out=runs/reinforced");
    assert_eq!(fs::read_dir(project.get_path("runs/supervised/tensorboard")).unwrap().count(), 1);
    assert_eq!(project.run_command("report runs"), "runs/report.html\n");
    let page = project.read_text("runs/report.html");
    for expected in ["supervised", "reinforced", "raw_reward", "&lt;assistant&gt;"] {
        assert_contains(&page, expected);
    }
    project.assert_rejected("report missing", "missing");
}
