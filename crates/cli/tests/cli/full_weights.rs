//! Runs that train all weights, quantize activations, or exclude some experts from quantization.

use std::fs;

use checkpoint::Dtype;
use half::bf16;
use serde_json::json;

use crate::assertions::{LOGPROB_ABS_DIFF, assert_contains, assert_trained_without_mismatch, get_number};
use crate::checkpoint_fixtures::{Nvfp4Format, TensorMap, read_tensors, write_external_nvfp4_model};
use crate::project::{Project, create_sft_run_file, run_successfully, test_on_both_devices};

test_on_both_devices!(
    sft_and_rl_learn_and_saved_models_reproduce_their_metrics,
    miles_qwen_recipe_runs_on_a_tiny_model,
    miles_glm_recipe_runs_on_a_tiny_model
);

const FULL_WEIGHTS: &str = "lora.rank=0 activations=nvfp4";

fn score_tokens(project: &Project, model_arguments: &str) -> String {
    project.write_jsonl("tokens.jsonl", [json!({"input_ids": Vec::from_iter(5..16)})]);
    project.run_command(&format!("score --input tokens.jsonl --model {model_arguments}"))
}

/// Replaces the weights of `model` by the master weights of checkpoint `step` of `out`, and returns them.
fn install_master_weights(project: &Project, step: usize) -> TensorMap {
    let source = project.get_path(&format!("out/checkpoints/step-{step:06}/master_weights.safetensors"));
    fs::rename(source, project.get_path("model/model.safetensors")).unwrap();
    read_tensors(project, "model")
}

fn sft_and_rl_learn_and_saved_models_reproduce_their_metrics(device: &'static str) {
    let project = Project::with_learnable_labels(device, "granitemoe");
    let evaluate_loss = |arguments: &str| get_number(&project.evaluate_run(arguments), "eval/loss");
    let output = project.run_command(&format!("train sft.toml out=sft steps=12 keep_last=1 {FULL_WEIGHTS}"));
    assert!(output.ends_with("sft/model\n"), "{output}");
    let sft_metrics = project.read_metrics("sft");
    let initial_loss = get_number(&sft_metrics[0], "eval/loss");
    let final_loss = get_number(&sft_metrics[12], "eval/loss");
    assert!(final_loss < initial_loss / 4.0, "{sft_metrics:?}");
    assert_eq!(evaluate_loss("sft.toml out=sft lora.rank=0"), final_loss);
    assert_eq!(evaluate_loss("sft/config.toml --trained sft/best"), final_loss);
    assert_eq!(evaluate_loss("sft.toml out=sft lora.rank=0 --base"), initial_loss);
    // The saved model records its number formats, so a run needs none of the original settings.
    assert_eq!(evaluate_loss("sft.toml model=sft/model"), final_loss);
    assert_ne!(score_tokens(&project, "sft/model"), score_tokens(&project, "sft/model --activations bf16"));

    let rl_settings = "steps=30 optim.lr=1e-3 rl.max_tokens=1 rl.kl_coef=0.01";
    project.run_command(&format!("train run.toml out=rl {FULL_WEIGHTS} {rl_settings}"));
    let rl_metrics = project.read_metrics("rl");
    assert!(rl_metrics[1..].iter().all(|step| step[LOGPROB_ABS_DIFF] == 0.0), "{rl_metrics:?}");
    assert!(get_number(&rl_metrics[1], "rollout/raw_reward") < 0.2, "{rl_metrics:?}");
    assert!(get_number(&rl_metrics[30], "rollout/raw_reward") > 0.7, "{rl_metrics:?}");
    assert_eq!(rl_metrics[1]["train/kl_loss"], 0.0);
    assert!(get_number(&rl_metrics[30], "train/kl_loss") > 0.1);

    let log = project.capture_log("train run.toml out=next model=sft/model lora.rank=0");
    assert_contains(&log, "master weights start from the NVFP4 values");
    assert_contains(&project.read_text("next/config.toml"), "activations = \"nvfp4\"");
}

/// Runs a file of `examples/` with only its model, data, reward and `overrides` replaced. Returns the modules that the
/// saved model excludes from quantization.
fn run_example(project: &Project, example: &str, overrides: &[&str]) -> Vec<String> {
    let run_file = format!("{}/../../examples/{example}.toml", env!("CARGO_MANIFEST_DIR"));
    fs::copy(run_file, project.get_path("miles.toml")).unwrap();
    let reward = "rl.reward.use=regex rl.reward.pattern=^w[0-4]";
    let arguments = format!("train miles.toml model=model out=out data.train=data.jsonl {reward}");
    run_successfully(project.create_command(&arguments).args(overrides));
    let metrics = project.read_metrics("out");
    assert_eq!(metrics.len(), 2);
    assert_trained_without_mismatch(&metrics);
    assert_ne!(score_tokens(project, "out/model"), score_tokens(project, "out/model --activations bf16"));
    serde_json::from_value(project.read_json("out/model/config.json")["quantization_config"]["ignore"].take()).unwrap()
}

fn miles_qwen_recipe_runs_on_a_tiny_model(device: &'static str) {
    let project = Project::with_config(device, &testkit::create_config("qwen3_moe"));
    let excluded_modules = run_example(&project, "miles-qwen3-30b-a3b-nvfp4", &["steps=2", "rl.max_tokens=4"]);
    assert!(!excluded_modules.iter().any(|name| name.ends_with(".experts")), "{excluded_modules:?}");
    let metadata = &project.read_json("out/model/config.json")["quantization_config"]["halfbyte"];
    assert_eq!(metadata["recipe"], json!({"scaling": "plain"}));
    assert_eq!(metadata["activations"], json!({"scaling": "plain"}));
}

fn miles_glm_recipe_runs_on_a_tiny_model(device: &'static str) {
    let mut config = testkit::create_config("glm_moe_dsa");
    config["num_hidden_layers"] = json!(5);
    config["first_k_dense_replace"] = json!(3);
    config["indexer_types"] = json!(["full", "full", "full", "shared", "shared"]);
    let project = Project::with_config(device, &config);
    let mut excluded_experts = run_example(&project, "miles-glm-5.2-5-layers-nvfp4", &[]);
    excluded_experts.retain(|name| name.ends_with("experts") || name.ends_with("experts.*"));
    assert_eq!(excluded_experts, ["model.layers.3.mlp.shared_experts.*", "model.layers.4.mlp.experts"]);

    let initial_tensors = read_tensors(&project, "model");
    let saved_tensors = read_tensors(&project, "out/model");
    let global_scales = Vec::from_iter(saved_tensors.keys().filter(|name| name.ends_with("weight_scale_2")));
    assert_eq!(global_scales.len(), 6 * 3);
    assert!(global_scales.iter().all(|name| name.starts_with("model.layers.3.mlp.experts.")));
    // The indexer and the router biases get no gradient. Every other tensor has master weights, which have changed.
    let master_weights = install_master_weights(&project, 2);
    for (name, initial) in initial_tensors {
        if name.contains("indexer") || name.ends_with("correction_bias") {
            assert!(saved_tensors[&name] == initial, "{name}");
            assert!(!master_weights.contains_key(&name), "{name}");
        } else {
            assert!(master_weights[&name].to_values() != initial.to_values(), "{name}");
        }
    }
}

/// The master weights form an f32 model, from which `quantize` must produce the saved experts.
#[test]
fn saved_model_equals_the_quantized_master_weights() {
    for (family, run_override, quantize_option) in [
        ("granitemoe", "keep_first=1", "--keep-first 1"),
        ("qwen3_moe", "keep=2.mlp.experts.3", "--keep 2.mlp.experts.3"),
    ] {
        let project = Project::from_family(family);
        project.run_command(&format!("train run.toml lora.rank=0 rl.entropy_coef=0.1 {run_override}"));
        let initial_tensors = read_tensors(&project, "model");
        let master_weights = install_master_weights(&project, 3);
        assert!(master_weights.keys().eq(initial_tensors.keys()));
        for (name, initial) in &initial_tensors {
            assert!(master_weights[name].to_values() != initial.to_values(), "{name}");
        }
        project.run_command(&format!("quantize model {family} {quantize_option}"));
        for file in ["config.json", "hf_quant_config.json", "tokenizer.json"] {
            project.assert_same_file(["out/model", family], file);
        }
        let actual_tensors = read_tensors(&project, "out/model");
        let expected_tensors = read_tensors(&project, family);
        assert!(actual_tensors.keys().eq(expected_tensors.keys()));
        for (name, expected) in expected_tensors {
            let actual = &actual_tensors[&name];
            if actual.dtype == Dtype::BF16 {
                let rounded = expected.to_values().into_iter().map(|value| bf16::from_f32(value).to_f32());
                assert!(rounded.eq(actual.to_values()), "{name}");
            } else {
                assert!(*actual == expected, "{name}");
            }
        }
    }
}

/// Runs one SFT step on `model`, and asserts that the saved model has the final loss of the run.
fn assert_saved_model_has_final_loss(project: &Project, model: &str, overrides: &str) {
    project.write_file("sft.toml", &create_sft_run_file(""));
    project.write_jsonl("data.jsonl", [json!({"prompt": "w6", "completion": "w7 w8"})]);
    let run_arguments = format!("sft.toml lora.rank=0 steps=1 model={model} {overrides}");
    project.run_command(&format!("train {run_arguments}"));
    let losses = Vec::from_iter(project.read_metrics("out").iter().map(|step| get_number(step, "eval/loss")));
    assert!(losses[1] < losses[0], "{losses:?}");
    assert_eq!(project.evaluate_run(&run_arguments)["eval/loss"], losses[1]);
}

#[test]
fn nvfp4_modules_other_than_routed_experts_train_and_are_saved_in_nvfp4() {
    let is_saved_in_nvfp4 = |project: &Project, module: &str| {
        read_tensors(project, "out/model").contains_key(&format!("model.layers.{module}.weight_scale_2"))
    };
    for format in [Nvfp4Format::ModelOpt, Nvfp4Format::CompressedTensors] {
        let project = Project::from_family("qwen3_moe");
        write_external_nvfp4_model(&project, format);
        assert_saved_model_has_final_loss(&project, "nvfp4", "activations=nvfp4");
        assert!(is_saved_in_nvfp4(&project, "1.self_attn.v_proj"));
        assert!(is_saved_in_nvfp4(&project, "1.mlp.up_proj"));
    }
    let project = Project::from_family("glm_moe_dsa");
    assert_saved_model_has_final_loss(&project, "model", "activations=nvfp4 shared_experts=true");
    assert!(is_saved_in_nvfp4(&project, "1.mlp.shared_experts.up_proj"));
}

#[test]
fn tied_lm_head_with_a_stored_tensor_is_saved_untied() {
    let project = Project::from_family("qwen3_moe");
    project.edit_json("model/config.json", |config| config["tie_word_embeddings"] = json!(true));
    assert_saved_model_has_final_loss(&project, "model", "experts=bf16");
    assert_eq!(project.read_json("out/model/config.json")["tie_word_embeddings"], false);
}

#[test]
fn unquantized_models_train() {
    for (family, experts) in [("llama", "nvfp4"), ("granitemoe", "bf16")] {
        let project = Project::from_family(family);
        assert_saved_model_has_final_loss(&project, "model", &format!("experts={experts}"));
        let mut config = project.read_json("out/model/config.json");
        assert_eq!(config.as_object_mut().unwrap().remove("halfbyte").is_some(), experts == "bf16");
        assert_eq!(config, project.read_json("model/config.json"));
    }
}

#[test]
fn adapter_records_its_activation_format_and_exclusions() {
    const FORMATS: &str = "--activations nvfp4 --activation-scaling plain --keep-last 1";
    let project = Project::new("cpu");
    project.run_command(&format!("train run.toml rl.entropy_coef=0.1 {FORMATS}"));
    let expected = score_tokens(&project, "model --adapter out/adapter");
    assert_eq!(score_tokens(&project, &format!("model --adapter out/adapter {FORMATS}")), expected);
    for flags in ["--activations bf16", "--activation-scaling four-over-six", "--keep-last 0", "--experts bf16"] {
        assert_ne!(score_tokens(&project, &format!("model --adapter out/adapter {flags}")), expected, "{flags}");
    }
    project.run_command("quantize model nvfp4 --keep-last 1");
    assert_eq!(score_tokens(&project, "nvfp4 --adapter out/adapter"), expected);
    project.run_command("export out/adapter exported --format peft");
    assert_eq!(score_tokens(&project, "model --adapter exported"), expected);
    project.run_command("train out/config.toml steps=4");
    project.assert_rejected("train run.toml rl.entropy_coef=0.1 activations=bf16", "but was");

    // A merge adds the update to the expert weights that were used in training.
    for format in ["merged-bf16", "merged-nvfp4"] {
        let [from_source, from_quantized] = ["model", "nvfp4"].map(|model| {
            let output = format!("{model}-{format}");
            project.run_command(&format!("export out/adapter {output} --format {format} --model {model} --force"));
            read_tensors(&project, &output)
        });
        assert!(from_source == from_quantized, "{format}");
    }
    assert_eq!(
        score_tokens(&project, "model-merged-nvfp4"),
        score_tokens(&project, "model-merged-nvfp4 --activations nvfp4 --activation-scaling plain")
    );
}

#[test]
fn conflicting_settings_are_rejected() {
    let project = Project::new("cpu");
    project.run_command("train run.toml out=lora steps=1");
    project.run_command("train run.toml out=full steps=1 lora.rank=0");
    for (overrides, expected) in [
        ("lora.rank=0 adapter=lora/adapter", "there can be no `adapter`"),
        ("backward=high-precision", "needs lora.rank = 0"),
        ("lora.rank=0 backward=fp4", "backward: unknown variant"),
        ("activations=nvfp4 experts=bf16", "need nvfp4 experts"),
        ("activation_scaling=plain", "applies only to nvfp4 activations"),
        ("keep_first=1 experts=bf16", "do not apply to bf16 experts"),
        ("keep=", "empty text"),
        ("model=full/model keep_first=1", "already quantized"),
        ("lora.rank=0 out=.", "`model` is within `out`"),
        ("lora.rank=0 out=full model=full/model", "`model` is within `out`"),
        ("lora.rank=0 out=lora", "holds a different run"),
        ("out=full", "holds a different run"),
        ("lora.rank=0 out=full backward=high_precision", "backward is \"high-precision\", but was \"dequantized\""),
    ] {
        project.assert_rejected(&format!("train run.toml {overrides}"), expected);
    }
    project.assert_rejected("eval run.toml --trained full/model", "--trained is for runs with lora.rank = 0");
    project
        .assert_rejected("generate --model model --prompt w5 --activations nvfp4 --keep-first 2", "no NVFP4 weights");
    project.assert_rejected("generate --model model --prompt w5 --keep nothing", "no tensor name contains `nothing`");
}

#[test]
fn bench_measures_full_weight_training() {
    let options = "--rank 0 --activations nvfp4 --high-precision --rows grpo --grpo 1x2x4x4 --runs 1";
    let table = Project::new("cpu").run_command(&format!("bench --model model {options}"));
    for expected in ["all weights", "NVFP4, four-over-six", "GRPO step"] {
        assert_contains(&table, expected);
    }
}
