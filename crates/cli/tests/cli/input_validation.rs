//! Invalid input causes one error message and a nonzero exit status.

use std::fs;

use serde_json::json;

use crate::project::{Project, RUN_FILE, assert_rejected, run_successfully};

const GENERATE: &str = "generate --model model --prompt w5";

#[test]
fn corrupt_checkpoint_is_rejected() {
    let project = Project::new("cpu");
    let weights_path = project.get_path("model/model.safetensors");
    let mut bytes = fs::read(&weights_path).unwrap();
    let byte_count = bytes.len();
    for length in [0, 5, 100, byte_count / 2, byte_count - 1] {
        fs::write(&weights_path, &bytes[..length]).unwrap();
        project.assert_rejected(GENERATE, "model.safetensors: the file is truncated");
    }
    bytes[byte_count - 2..].fill(0xFF);
    fs::write(&weights_path, bytes).unwrap();
    project.assert_rejected(GENERATE, "contains NaN or infinity");

    fs::remove_file(&weights_path).unwrap();
    project.assert_rejected(GENERATE, "neither model.safetensors nor an index");
    project.write_file("model/model.safetensors.index.json", r#"{"weight_map": {"a": "../run.toml"}}"#);
    project.assert_rejected(GENERATE, "points outside this directory");
    project.assert_rejected("generate --model ./missing --prompt w5", "is not a directory");
}

#[test]
fn unsupported_or_mismatched_model_config_is_rejected() {
    let project = Project::new("cpu");
    for (key, value, expected) in [
        ("model_type", json!("mixtral"), "model_type \"mixtral\" is not supported"),
        ("rope_scaling", json!({"rope_type": "yarn"}), "rope_scaling.rope_type = \"yarn\" is not supported"),
        ("use_sliding_window", json!(true), "use_sliding_window = true"),
        ("quantization_config", json!({}), "quantization_config"),
        ("hidden_size", json!(192), "has shape [99, 128], but the config implies [99, 192]"),
        ("hidden_size", json!(100), "hidden_size, 100, is not a multiple of 64"),
        ("hidden_size", json!("wide"), "hidden_size: invalid type"),
        ("num_hidden_layers", json!(3), "model.layers.2."),
        ("num_hidden_layers", json!(1), "is not used by the model"),
        ("num_local_experts", json!(4), "but the config implies [4, 128]"),
        ("num_experts_per_tok", json!(6), "num_experts_per_tok is 6, outside 1 to 5"),
        ("num_key_value_heads", json!(0), "num_key_value_heads"),
        ("tie_word_embeddings", json!(false), "lm_head.weight: is missing"),
    ] {
        let mut config = testkit::create_config("granitemoe");
        config[key] = value;
        project.write_file("model/config.json", &config.to_string());
        project.assert_rejected(GENERATE, expected);
    }
}

#[test]
fn invalid_run_file_is_rejected() {
    let project = Project::new("cpu");
    for (overrides, expected) in [
        ("rl.sampels=8", "unknown field `sampels`"),
        ("step=8", "unknown field `step`"),
        ("rl.samples=many", "rl.samples: invalid type"),
        ("rl.samples=1", "at least 2"),
        ("optim.lr=nan", "lr is NaN; it must be from 0 to 1"),
        ("rl.top_p=0", "top_p is 0"),
        ("lora.rank=129", "lora.rank"),
        ("sft.batch_size=4", "a run has [sft] or [rl]"),
        ("rl.algorithm=ppo", "unknown variant `ppo`"),
        ("rl.minibatches=5", "rl.minibatches must be from 1 to rl.prompts"),
        ("rl.kl_coef=-1", "rl.kl_coef must be"),
        ("rl.overlong_buffer=7", "at most rl.max_tokens"),
        ("optim.min_lr=1e-5", "min_lr needs a decay"),
        ("epochs=nan", "epochs must be"),
        ("steps", "not of the form key=value"),
        ("data.train=missing.jsonl", "missing.jsonl"),
        ("adapter=missing", "missing/adapter_config.json"),
        ("scaling=plain error=mae", "apply only to four-over-six"),
    ] {
        project.assert_rejected(&format!("train run.toml {overrides}"), expected);
    }
    project.write_file("run.toml", &RUN_FILE.replace("rank", "rnak"));
    project.assert_rejected("train run.toml", "unknown field `rnak`");
    project.write_file("run.toml", &RUN_FILE.replace("steps = 3", "steps = "));
    project.assert_rejected("train run.toml", "run.toml, line 4");
}

#[test]
fn invalid_examples_are_rejected() {
    let project = Project::new("cpu");
    for (example, expected) in [
        (json!({"input_ids": vec![5; 512], "label": ""}), "this one for having more than 511 tokens"),
        (json!({"input_ids": [99], "label": ""}), "token id 99 is outside"),
        (json!({"input_ids": [], "label": ""}), "there are no tokens"),
        (json!({"query": "w5", "label": ""}), "the row has `query`, `label`"),
        (json!({"prompt": "w5"}), "there is no `label`"),
        (json!({"prompt": [{"role": "me", "content": "w5"}], "label": ""}), "the role \"me\""),
        (json!([1]), "one JSON object per line"),
    ] {
        project.write_file("data.jsonl", &format!("\n{example}\n"));
        project.assert_rejected("train run.toml", "data.jsonl, line 2: ");
        project.assert_rejected("train run.toml", expected);
    }
    project.write_jsonl("long.jsonl", [json!({"input_ids": vec![5; 513]})]);
    project.assert_rejected(
        "score --model model --input long.jsonl",
        "sequence length (513) exceeds the model's context length (512)",
    );
    assert_rejected(
        project.create_command("generate --model model").args(["--prompt", &"w5 ".repeat(600)]),
        "prompt length (600) leaves no tokens to generate",
    );
}

#[test]
fn cuda_without_a_gpu_is_rejected_and_auto_selects_the_cpu() {
    let project = Project::new("cuda");
    assert_rejected(project.create_command(GENERATE).env("CUDA_VISIBLE_DEVICES", ""), "there is no usable NVIDIA GPU");
    run_successfully(project.create_command(&format!("{GENERATE} --device auto")).env("CUDA_VISIBLE_DEVICES", ""));
}

#[test]
fn output_directory_with_other_content_is_rejected() {
    let project = Project::new("cpu");
    project.run_command("train run.toml");
    let expected_metrics = project.read_text("out/metrics.jsonl");
    project.assert_rejected("train run.toml seed=1", "seed is 1, but was 0");
    project.assert_rejected("train run.toml lora.rank=8", "lora.rank is 8, but was 4");
    project.assert_rejected("train run.toml steps=2", "already at step 3");
    fs::rename(project.get_path("data.jsonl"), project.get_path("moved.jsonl")).unwrap();
    project.write_file("data.jsonl", r#"{"prompt": "w5", "label": "w6"}"#);
    project.assert_rejected("train run.toml", "the examples of data.train or their tokens have changed");
    project.run_command("train run.toml data.train=moved.jsonl");
    project.write_file("config.toml", "user content");
    project.assert_rejected("train run.toml out=.", "would overwrite its config.toml");
    let lock_file = fs::File::open(project.get_path("out/halfbyte.lock")).unwrap();
    lock_file.lock().unwrap();
    project.assert_rejected("train run.toml", "another run is using");
    lock_file.unlock().unwrap();
    fs::remove_dir_all(project.get_path("out/checkpoints")).unwrap();
    project.assert_rejected("train run.toml", "has an adapter but no checkpoint");
    assert_eq!(project.read_text("out/metrics.jsonl"), expected_metrics);
}
