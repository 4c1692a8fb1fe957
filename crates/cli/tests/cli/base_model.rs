//! An adapter runs only on the weights on which it was trained, in any format and layout.

use std::fs;

use checkpoint::Dtype;
use serde_json::json;

use crate::assertions::assert_contains;
use crate::checkpoint_fixtures::{
    Nvfp4Format, RawTensor, TensorMap, read_tensors, write_external_nvfp4_model, write_shards,
};
use crate::project::{Project, capture_failure_log};
use crate::server_process::{ServerProcess, assert_api_error, send_successfully};

const MISMATCH: &str = "has other weights";
const SCORE: &str = "score --input data.jsonl --adapter out/adapter --model";

fn create_trained_project(family: &str) -> Project {
    let project = Project::from_family(family);
    project.run_command("train run.toml steps=1");
    project
}

/// Copies `model` to `directory`, with `tensors` as its weights.
fn write_model_copy(project: &Project, directory: &str, tensors: &TensorMap) {
    fs::create_dir(project.get_path(directory)).unwrap();
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(project.get_path("model").join(file), project.get_path(directory).join(file)).unwrap();
    }
    write_shards(project, directory, tensors, 2);
}

/// Copies `model` to `directory`, and multiplies the tensors whose names contain `pattern` by `scale`.
fn write_scaled_model(project: &Project, directory: &str, pattern: &str, scale: f32) {
    let mut tensors = read_tensors(project, "model");
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(pattern)) {
        let values = Vec::from_iter(tensor.to_values().into_iter().map(|value| value * scale));
        *tensor = RawTensor::from_values(tensor.dtype, &tensor.shape, &values);
    }
    write_model_copy(project, directory, &tensors);
}

#[test]
fn every_command_rejects_other_weights_unless_overridden() {
    let project = create_trained_project("granitemoe");
    write_scaled_model(&project, "other", "layers.1.block_sparse_moe.output_linear", 1.01);
    for (arguments, option) in [
        (&*format!("{SCORE} other"), "--allow-other-base-model"),
        ("generate --model other --adapter out/adapter --prompt w5 --max-tokens 1", "--allow-other-base-model"),
        ("export out/adapter merged --format merged-bf16 --force --model other", "--allow-other-base-model"),
        ("export out/adapter peft --format peft --model other", "--allow-other-base-model"),
        ("train run.toml steps=1 model=other adapter=out/adapter out=second", "allow_other_base_model=true"),
        ("eval run.toml model=other", "allow_other_base_model=true"),
    ] {
        project.assert_rejected(arguments, MISMATCH);
        project.run_command(&format!("{arguments} {option}"));
    }
    project.assert_rejected("serve --model other --adapter out/adapter --port 0", MISMATCH);
    project.run_command("score --input data.jsonl --adapter second/adapter --model other");

    project.edit_json("out/adapter/halfbyte.json", |metadata| {
        metadata.as_object_mut().unwrap().retain(|key, _| !["base_fingerprint", "base_revision"].contains(&&**key));
    });
    project.run_command(&format!("{SCORE} other"));
}

#[test]
fn fingerprint_survives_quantization_and_dtype_conversion() {
    for family in ["granitemoe", "qwen3_moe", "glm_moe_dsa"] {
        let project = create_trained_project(family);
        project.run_command("quantize model plain --scaling plain --shared-experts");
        for (directory, dtype) in [("f32", Dtype::F32), ("f16", Dtype::F16)] {
            let mut tensors = read_tensors(&project, "model");
            tensors
                .values_mut()
                .for_each(|tensor| *tensor = RawTensor::from_values(dtype, &tensor.shape, &tensor.to_values()));
            write_model_copy(&project, directory, &tensors);
        }
        write_external_nvfp4_model(&project, Nvfp4Format::CompressedTensors);
        for directory in ["plain", "f32", "f16", "nvfp4"] {
            project.run_command(&format!("{SCORE} {directory}"));
        }
    }
}

#[test]
fn adapter_is_rejected_on_its_own_merge() {
    let project = create_trained_project("qwen3_moe");
    for format in ["merged-bf16", "merged-nvfp4"] {
        project.run_command(&format!("export out/adapter {format} --format {format} --force"));
        project.assert_rejected(&format!("{SCORE} {format}"), MISMATCH);
    }
}

#[test]
fn server_with_a_quantized_copy_of_other_experts_rejects_the_adapter() {
    let project = create_trained_project("qwen3_moe");
    write_scaled_model(&project, "other", "mlp.experts.", -1.0);
    project.run_command("quantize other nvfp4");
    let create_upload = |server: &ServerProcess| {
        server.create_upload("/upload_lora_adapter?lora_name=a", project.get_path("out/adapter"))
    };
    let server = ServerProcess::start(&project, "--model nvfp4");
    assert_api_error(create_upload(&server), 400, MISMATCH);
    let training = format!("train run.toml out=remote rl.servers={}", server.url);
    assert_contains(&capture_failure_log(&mut project.create_command(&training)), MISMATCH);
    send_successfully(create_upload(&ServerProcess::start(&project, "--model nvfp4 --allow-other-base-model")));
}

/// Converts to the layout that transformers saves with `save_original_format=False`.
fn fuse_experts(tensors: TensorMap) -> TensorMap {
    let rename_tensor = |name: &str| {
        name.replace("input_linear.weight", "experts.gate_up_proj")
            .replace("output_linear.weight", "experts.down_proj")
            .replace("router.layer.", "router.")
    };
    let mut fused = TensorMap::from_iter(tensors.into_iter().map(|(name, tensor)| (rename_tensor(&name), tensor)));
    let parents = fused.keys().filter_map(|name| name.strip_suffix(".0.down_proj.weight")).map(str::to_owned);
    for parent in Vec::from_iter(parents) {
        for (fused_name, modules) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
            let names = (0..).flat_map(|index| modules.iter().map(move |module| format!("{index}.{module}.weight")));
            let parts = Vec::from_iter(names.map_while(|name| fused.remove(&format!("{parent}.{name}"))));
            let shape = vec![parts.len() / modules.len(), modules.len() * parts[0].shape[0], parts[0].shape[1]];
            let bytes = parts.into_iter().flat_map(|part| part.bytes).collect();
            fused.insert(format!("{parent}.{fused_name}"), RawTensor { dtype: Dtype::BF16, shape, bytes });
        }
    }
    fused
}

#[test]
fn fused_expert_layout_is_the_same_model() {
    for family in ["granitemoe", "qwen3_moe", "glm_moe_dsa"] {
        let project = create_trained_project(family);
        write_model_copy(&project, "fused", &fuse_experts(read_tensors(&project, "model")));
        project.run_command("quantize fused nvfp4");
        let expected = project.score_fixed_sequence("model --adapter out/adapter");
        for directory in ["fused", "nvfp4"] {
            assert_eq!(
                project.score_fixed_sequence(&format!("{directory} --adapter out/adapter")),
                expected,
                "{family}"
            );
        }
        let [original, fused] = ["model", "fused"].map(|model| {
            project.run_command(&format!("train run.toml steps=1 lora.rank=0 model={model} out=full-{model}"));
            project.run_command(&format!(
                "export out/adapter merged-{model} --format merged-bf16 --force --model {model}"
            ));
            [format!("full-{model}/model"), format!("merged-{model}")].map(|name| project.score_fixed_sequence(&name))
        });
        assert_eq!(fused, original, "{family}");
    }
}

#[test]
fn peft_settings_that_do_not_change_the_update_are_accepted() {
    let project = create_trained_project("llama");
    let expected = project.score_fixed_sequence("model --adapter out/adapter");
    for initialization in ["nora", "mica"] {
        project.edit_json("out/adapter/adapter_config.json", |config| {
            config["init_lora_weights"] = json!(initialization);
            config["runtime_config"] = json!({"ephemeral_gpu_offload": false});
        });
        assert_eq!(project.score_fixed_sequence("model --adapter out/adapter"), expected);
    }
    project.edit_json("out/adapter/adapter_config.json", |config| config["init_lora_weights"] = json!("pissa"));
    project.assert_rejected(&format!("{SCORE} model"), "init_lora_weights");
}

#[test]
fn model_trained_with_bf16_experts_loads_in_bf16_and_can_be_quantized() {
    let project = Project::new("cpu");
    project.run_command("train run.toml steps=1 lora.rank=0 experts=bf16");
    assert_eq!(project.score_fixed_sequence("out/model"), project.score_fixed_sequence("out/model --experts bf16"));
    project.run_command("quantize out/model nvfp4");
    assert_eq!(project.score_fixed_sequence("nvfp4"), project.score_fixed_sequence("out/model --experts nvfp4"));
}
