//! `quantize`: its output, its validation, and resuming.

use std::fs::{self, File};

use checkpoint::{Dtype, WeightFormat};
use nvfp4::{Packed, Recipe};

use crate::assertions::assert_contains;
use crate::checkpoint_fixtures::{
    Fp8Projects, RawTensor, TensorMap, create_fp8_projects, create_random_tensor, create_unknown_family_project,
    open_repository, read_tensors, write_shards,
};
use crate::project::{Project, assert_rejected, capture_stderr, capture_stdout};

/// Asserts that matrix `matrix_index` of `module` has the bytes of `expected`.
fn assert_packed_matrix(tensors: &TensorMap, module: &str, matrix_index: usize, expected: &Packed) {
    let get_bytes = |suffix: &str, byte_count: usize| {
        &tensors[&format!("{module}.{suffix}")].bytes[matrix_index * byte_count..][..byte_count]
    };
    assert!(get_bytes("weight", expected.codes.len()) == expected.codes, "{module}");
    assert!(get_bytes("weight_scale", expected.scales.len()) == expected.scales, "{module}");
    assert_eq!(get_bytes("weight_scale_2", 4), expected.global_scale.to_le_bytes(), "{module}");
    assert_eq!(get_bytes("input_scale", 4), 1f32.to_le_bytes(), "{module}");
}

#[test]
fn every_naming_scheme_and_dtype_gives_the_quantizers_bytes() {
    let project = create_unknown_family_project();
    let source = TensorMap::from([
        // The row count exceeds the converter's chunk size, and is not a multiple of it.
        create_random_tensor("layers.0.experts.0.w1.weight", Dtype::F32, &[1500, 48]),
        create_random_tensor("layers.0.experts.0.w3.weight", Dtype::F16, &[1500, 48]),
        create_random_tensor("layers.0.experts.0.w2.weight", Dtype::BF16, &[48, 16]),
        create_random_tensor("layers.1.experts.gate_up_proj.weight", Dtype::BF16, &[2, 6, 16]),
        create_random_tensor("layers.2.experts.gate_up_proj", Dtype::BF16, &[2, 32, 48]),
        create_random_tensor("layers.2.experts.down_proj", Dtype::BF16, &[2, 48, 16]),
        create_random_tensor("layers.2.bias", Dtype::F32, &[70_001]),
        ("steps".into(), RawTensor { dtype: Dtype::I64, shape: vec![], bytes: vec![255; 8] }),
    ]);
    write_shards(&project, "model", &source, 4);
    let report = project.run_command("quantize model out");
    let written = read_tensors(&project, "out");
    let recipe = Recipe::default();
    let get_values = |name: &str| source[name].to_values();

    let originals = ["w1", "w3", "w2"].map(|name| get_values(&format!("layers.0.experts.0.{name}.weight")));
    let [gate, up] = nvfp4::quantize_pair(&originals[0], &originals[1], recipe).unwrap();
    let matrices = [gate, up, nvfp4::quantize(&originals[2], recipe).unwrap()];
    for (name, matrix) in ["w1", "w3", "w2"].iter().zip(&matrices) {
        assert_packed_matrix(&written, &format!("layers.0.experts.0.{name}"), 0, matrix);
    }
    let second_expert = nvfp4::quantize(&get_values("layers.1.experts.gate_up_proj.weight")[96..], recipe).unwrap();
    assert_packed_matrix(&written, "layers.1.experts.gate_up_proj", 1, &second_expert);
    let fused = get_values("layers.2.experts.gate_up_proj");
    let [gate, up] = nvfp4::quantize_pair(&fused[1536..2304], &fused[2304..], recipe).unwrap();
    assert_packed_matrix(&written, "layers.2.experts.1.gate_proj", 0, &gate);
    assert_packed_matrix(&written, "layers.2.experts.1.up_proj", 0, &up);
    for name in ["layers.2.bias", "steps"] {
        assert!(written[name] == source[name], "{name}");
    }
    assert_eq!(written.len(), 2 + 4 * (3 + 1 + 6));

    let originals = originals.concat();
    let decoded = matrices.map(|matrix| matrix.decode()).concat();
    let squared_error: f64 =
        originals.iter().zip(decoded).map(|(value, decoded)| f64::from(value - decoded).powi(2)).sum();
    let squared_norm: f64 = originals.iter().map(|&value| f64::from(value).powi(2)).sum();
    let relative_error = (squared_error / squared_norm).sqrt();
    let report_row = Vec::from_iter(report.lines().nth(1).unwrap().split_whitespace());
    assert_eq!(report_row, ["layers.0", &originals.len().to_string(), &format!("{relative_error:.5}")]);
    project.assert_same_file(["out", "model"], "tokenizer.json");
}

#[test]
fn fp8_source_matches_its_bf16_copy() {
    let Fp8Projects { fp8, bf16 } = create_fp8_projects();
    for arguments in ["quantize model out", "generate --model model --prompt w5 --max-tokens 5"] {
        assert_eq!(fp8.run_command(arguments), bf16.run_command(arguments));
    }
    assert!(read_tensors(&fp8, "out") == read_tensors(&bf16, "out"));
    assert_eq!(fp8.read_text("out/config.json"), bf16.read_text("out/config.json"));
}

#[test]
fn exclusions_match_under_the_rules_of_sglang_and_vllm() {
    let project = create_unknown_family_project();
    let miles_options = "--model-dir model --save-dir miles --num-layers-at-start-in-bf16 2 \
                         --num-layers-at-end-in-bf16 1 --device cuda \
                         --extra-high-precision-layers-hf layers.5.mlp.experts.1.up_proj self_attn";
    let log = project.capture_log(&format!("quantize {miles_options}"));
    assert_contains(&log, "all of model.layers.5.mlp.experts is kept");
    project.assert_rejected("quantize model typo --keep layers.1.,absent", "no tensor name contains `absent`");
    project.run_command("quantize model shared --shared-experts --keep layers.1.,layers.3.");
    for (directory, excluded_layers, quantizes_shared_experts) in
        [("miles", &[0, 1, 5, 11, 12][..], false), ("shared", &[1, 3, 12], true)]
    {
        let patterns =
            project.read_json(&format!("{directory}/hf_quant_config.json"))["quantization"]["exclude_modules"].take();
        assert_eq!(patterns, project.read_json(&format!("{directory}/config.json"))["quantization_config"]["ignore"]);
        let patterns: Vec<String> = serde_json::from_value(patterns).unwrap();
        let written = read_tensors(&project, directory);
        let assert_module_format = |module: &str, is_nvfp4: bool| {
            let matches_glob = |pattern: &String| {
                pattern.strip_suffix('*').map_or(module == pattern, |prefix| module.starts_with(prefix))
            };
            let sglang_excludes = patterns.iter().any(matches_glob);
            let vllm_excludes = patterns.iter().any(|pattern| matches_glob(pattern) || module.contains(pattern));
            assert_eq!(sglang_excludes, !is_nvfp4, "{directory}: {module}");
            assert_eq!(vllm_excludes, !is_nvfp4, "{directory}: {module}");
        };
        assert_module_format("lm_head", false);
        for layer_index in 0..13 {
            let layer = format!("model.layers.{layer_index}");
            let is_quantized = !excluded_layers.contains(&layer_index);
            for (mlp, is_nvfp4) in
                [("experts.0", is_quantized), ("shared_experts", is_quantized && quantizes_shared_experts)]
            {
                assert_eq!(written[&format!("{layer}.mlp.{mlp}.down_proj.weight")].dtype == Dtype::U8, is_nvfp4);
                assert_module_format(&format!("{layer}.mlp.{mlp}.gate_up_proj"), is_nvfp4);
            }
            assert_module_format(&format!("{layer}.mlp.experts"), is_quantized);
            assert_module_format(&format!("{layer}.mlp.gate"), false);
            assert_module_format(&format!("{layer}.self_attn.fused_qkv_a_proj_with_mqa"), false);
        }
    }
}

#[test]
fn config_declares_the_format_of_activations() {
    let project = Project::new("cpu");
    for (format, algorithm) in [("bf16", "W4A16_NVFP4"), ("nvfp4", "NVFP4")] {
        project.run_command(&format!("quantize model {format} --activations {format}"));
        let config = project.read_json(&format!("{format}/config.json"))["quantization_config"].take();
        assert_eq!(config["quant_algo"], algorithm);
        assert_eq!(config["config_groups"]["group_0"]["input_activations"].is_null(), format == "bf16");
        assert_eq!(
            project.read_json(&format!("{format}/hf_quant_config.json"))["quantization"]["quant_algo"],
            algorithm
        );
        let expected = project.score_fixed_sequence(&format!("model --activations {format}"));
        assert_eq!(project.score_fixed_sequence(format), expected);
    }
}

#[test]
fn transformer_engine_variables_select_the_recipe_and_flags_override_them() {
    let project = create_unknown_family_project();
    let cases = [
        ("", "", "four-over-six (exact mse, scale-max 256)"),
        ("=none _ERR_MODE=MSE", "", "plain"),
        ("=activations", "", "plain"),
        ("=all", "", "four-over-six (exact mae, scale-max 256)"),
        ("=weights _ERR_MODE=mse _E4M3_USE_256=activations", "", "four-over-six (exact mse, scale-max 448)"),
        ("=all _ERR_USE_FAST_MATH=1", " --error mse", "four-over-six (fast mse, scale-max 256)"),
        ("=all _ERR_MODE=MAE", " --scaling plain", "plain"),
        ("=none _ERR_MODE=MAE", " --scaling four-over-six", "four-over-six (exact mae, scale-max 256)"),
        ("=none", " --scale-max 448", "four-over-six (exact mse, scale-max 448)"),
    ];
    for (index, (variables, flags, expected)) in cases.into_iter().enumerate() {
        let variables = variables.split(' ').filter_map(|variable| variable.split_once('='));
        let mut command = project.create_command(&format!("quantize model {index}{flags}"));
        command.envs(variables.map(|(suffix, value)| (format!("NVTE_NVFP4_4OVER6{suffix}"), value)));
        let log = capture_stderr(&mut command);
        assert_eq!(log.lines().count(), 1, "{log}");
        assert!(log.ends_with(&format!(" INFO recipe: {expected}\n")), "{log}");
        let format = WeightFormat::read(&open_repository(&project, &index.to_string()));
        assert!(matches!(format, Ok(WeightFormat::Nvfp4(Some(recipe))) if recipe.to_string() == expected));
    }
    assert_rejected(project.create_command("quantize model out").env("NVTE_NVFP4_4OVER6", "1"), "must be one of none");
}

#[test]
fn interrupted_conversion_is_marked_unfinished_and_resumes_to_the_same_bytes() {
    let project = create_unknown_family_project();
    let report = capture_stdout(project.create_command("quantize model expected").env("RAYON_NUM_THREADS", "1"));
    project.run_command("quantize model out");
    // A directory at the path of the second shard's temporary file makes writing that shard fail.
    fs::remove_file(project.get_path("out/1.safetensors")).unwrap();
    project.write_file("out/2.safetensors", "truncated");
    fs::create_dir(project.get_path("out/1.safetensors.draft")).unwrap();
    assert_contains(&project.capture_error_line("quantize model out"), "1.safetensors");
    assert!(!project.get_path("out/config.json").exists());
    project.assert_rejected("generate --model out --prompt w5", "the directory is unfinished");
    project.assert_rejected("quantize model out --scaling plain", "other settings");

    fs::remove_dir(project.get_path("out/1.safetensors.draft")).unwrap();
    project.write_file("out/1.safetensors.draft", "left by a crash");
    let get_modification_time = || project.get_path("out/0.safetensors").metadata().unwrap().modified().unwrap();
    let modification_time = get_modification_time();
    assert_contains(&project.capture_log("quantize model out"), "1 of 3 shards are done");
    assert_eq!(project.run_command("quantize model out"), report);
    assert_eq!(get_modification_time(), modification_time);
    assert!(project.read_directory("out") == project.read_directory("expected"));

    // This is the state after Ctrl-C during the first shard.
    fs::create_dir(project.get_path("early")).unwrap();
    project.write_file("early/UNFINISHED.json", &project.read_text("out/halfbyte_quantize.json"));
    project.write_file("early/0.safetensors.draft", "truncated");
    project.run_command("quantize model early --scaling plain");

    File::open(project.get_path("model/2.safetensors")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    project.assert_rejected("quantize model out", "of other weights");
}

#[test]
fn invalid_sources_and_destinations_are_rejected() {
    let project = create_unknown_family_project();
    let valid_tensors = read_tensors(&project, "model");
    let files = project.read_directory("model");
    project.assert_rejected("quantize model model", "the directory is not empty");
    assert!(project.read_directory("model") == files);
    project.assert_rejected("quantize model out --keep-first 12 --keep layers.12", "the options keep every expert");
    project.assert_rejected("quantize model out --experts bf16", "writes NVFP4");
    Project::from_family("llama").assert_rejected("quantize model out", "no tensor is named as a routed expert's");

    let gate = "model.layers.0.mlp.experts.0.gate_proj.weight";
    for (name, dtype, shape, expected) in [
        (gate, Dtype::BF16, &[3, 24][..], "whole blocks of 16"),
        (gate, Dtype::BF16, &[4, 32], "differs in shape"),
        (gate, Dtype::I32, &[3, 32], "has type I32"),
        (
            "model.layers.0.mlp.experts.2.gate_proj.weight",
            Dtype::BF16,
            &[3, 32],
            "its up projection model.layers.0.mlp.experts.2.up_proj.weight is missing",
        ),
        ("model.layers.0.mlp.experts.gate_up_proj", Dtype::BF16, &[2, 32, 32], "is not one of a fused pair"),
    ] {
        let mut tensors = valid_tensors.clone();
        tensors.extend([create_random_tensor(name, dtype, shape)]);
        write_shards(&project, "model", &tensors, 1);
        project.assert_rejected("quantize model out", expected);
    }
    assert!(!project.get_path("out").exists());
    for (name, dtype, value) in [
        (gate, Dtype::BF16, f32::INFINITY),
        ("model.embed_tokens.weight", Dtype::BF16, f32::NEG_INFINITY),
        ("model.embed_tokens.weight", Dtype::F16, f32::NAN),
        ("model.embed_tokens.weight", Dtype::F32, f32::INFINITY),
    ] {
        let mut tensors = valid_tensors.clone();
        let mut values = valid_tensors[name].to_values();
        values[37] = value;
        tensors.insert(name.into(), RawTensor::from_values(dtype, &valid_tensors[name].shape, &values));
        write_shards(&project, "model", &tensors, 1);
        assert_contains(
            &project.capture_error_line("quantize model out"),
            &format!("{name}: contains NaN or infinity"),
        );
    }

    write_shards(&project, "model", &valid_tensors, 1);
    let lock_file = File::open(project.get_path("out")).unwrap();
    lock_file.lock().unwrap();
    project.assert_rejected("quantize model out", "another process");
    lock_file.unlock().unwrap();
    project.run_command("quantize model out");
    project.assert_rejected("quantize out requantized", "already NVFP4");
}
