//! Checkpoints that are already in NVFP4.

use std::fs;

use checkpoint::Dtype;
use serde_json::{Value, json};

use crate::checkpoint_fixtures::{Nvfp4Format, RawTensor, read_tensors, write_external_nvfp4_model, write_shards};
use crate::project::{ADAPTER_WEIGHTS, Project, test_on_both_devices};

test_on_both_devices!(quantized_checkpoint_trains_like_its_source);

fn quantized_checkpoint_trains_like_its_source(device: &'static str) {
    for family in ["granitemoe", "qwen3_moe"] {
        let project = Project::with_config(device, &testkit::create_config(family));
        project.run_command("quantize model nvfp4 --error mae");
        project.run_command("train run.toml error=mae");
        project.run_command("train run.toml model=nvfp4 out=quantized steps=2");
        project.run_command("train run.toml model=nvfp4 out=quantized");
        project.assert_same_file(["out", "quantized"], ADAPTER_WEIGHTS);
        let score_tokens = |arguments| project.score_fixed_sequence(arguments);
        // The adapter's metadata applies the checkpoint's recipe to the unquantized model.
        assert_eq!(score_tokens("model --adapter quantized/adapter"), score_tokens("nvfp4 --adapter out/adapter"));
        assert_eq!(score_tokens("nvfp4 --scaling four-over-six"), score_tokens("model --error mae"));
        for flags in ["--scaling plain", "--error mse", "--experts bf16"] {
            let arguments = format!("generate --model nvfp4 --prompt w5 {flags}");
            project.assert_rejected(&arguments, "already quantized, by four-over-six");
        }
    }
}

#[test]
fn excluded_layers_load_in_bf16() {
    let project = Project::from_family("granitemoe");
    let mut tensors = read_tensors(&project, "model");
    // If the experts of the first layer output zeros, only the format of the second layer affects the scores.
    tensors.get_mut("model.layers.0.block_sparse_moe.output_linear.weight").unwrap().bytes.fill(0);
    write_shards(&project, "model", &tensors, 2);
    project.run_command("quantize model nvfp4 --keep-last 1");
    assert_eq!(project.score_fixed_sequence("nvfp4"), project.score_fixed_sequence("model --experts bf16"));
    assert_ne!(project.score_fixed_sequence("nvfp4"), project.score_fixed_sequence("model"));
}

#[test]
fn external_checkpoints_match_their_dequantized_values() {
    for (family, format) in [
        ("qwen3_moe", Nvfp4Format::ModelOpt),
        ("qwen3_moe", Nvfp4Format::CompressedTensors),
        ("granitemoe", Nvfp4Format::ModelOpt),
        ("llama", Nvfp4Format::CompressedTensors),
        ("glm_moe_dsa", Nvfp4Format::ModelOpt),
        ("glm_moe_dsa", Nvfp4Format::CompressedTensors),
    ] {
        // Equal weights give equal bits only if one kernel multiplies both formats, which is not true for AVX2.
        let project = Project { cpu_kernels: Some("portable"), ..Project::from_family(family) };
        write_external_nvfp4_model(&project, format);
        let expected = project.score_fixed_sequence("model --experts bf16");
        assert_eq!(project.score_fixed_sequence("nvfp4"), expected, "{family}");
        let training = r#"train run.toml lora.targets=["mlp","attention"]"#;
        project.run_command(&format!("{training} experts=bf16"));
        project.run_command(&format!("{training} model=nvfp4 out={family} steps=2"));
        project.run_command(&format!("{training} model=nvfp4 out={family}"));
        project.assert_same_file(["out", family], ADAPTER_WEIGHTS);
        assert_eq!(project.read_json(&format!("{family}/adapter/halfbyte.json"))["recipe"], Value::Null);
        project.run_command(&format!("eval {family}/config.toml"));
    }
}

#[test]
fn corrupt_and_unsupported_checkpoints_are_rejected() {
    const GENERATE: &str = "generate --model nvfp4 --prompt w5";
    let project = Project::from_family("qwen3_moe");
    let valid_tensors = write_external_nvfp4_model(&project, Nvfp4Format::ModelOpt);
    project.assert_rejected(&format!("{GENERATE} --scaling plain"), "already quantized, by another tool");
    let create_scales = |byte, column_count| RawTensor {
        dtype: Dtype::F8_E4M3,
        shape: vec![64, column_count],
        bytes: vec![byte; 64 * column_count],
    };
    let create_scalar = |value| RawTensor::from_values(Dtype::F32, &[], &[value]);
    for (suffix, tensor, expected) in [
        ("weight_scale", create_scales(0x7F, 8), "weight_scale: contains NaN"),
        ("weight_scale", create_scales(1, 4), "has shape [64, 4]"),
        ("weight_scale_2", create_scalar(f32::NAN), "weight_scale_2: is NaN"),
        ("pre_quant_scale", create_scalar(1.0), "pre_quant_scale is not used by the model"),
    ] {
        let mut tensors = valid_tensors.clone();
        tensors.insert(format!("model.layers.0.mlp.experts.8.up_proj.{suffix}"), tensor);
        write_shards(&project, "nvfp4", &tensors, 1);
        project.assert_rejected(GENERATE, expected);
    }
    project.write_file("nvfp4/hf_quant_config.json", r#"{"quantization": {"quant_algo": "NVFP4_AWQ"}}"#);
    project.assert_rejected(GENERATE, "quant_algo = \"NVFP4_AWQ\" is not supported");
    fs::remove_file(project.get_path("nvfp4/hf_quant_config.json")).unwrap();
    project.assert_rejected(GENERATE, "neither config.json nor hf_quant_config.json declares NVFP4");
    project.edit_json("model/config.json", |config| config["quantization_config"] = json!({"quant_algo": "NVFP4"}));
    project.assert_rejected("generate --model model --prompt w5", "no tensor is stored in NVFP4");
}
