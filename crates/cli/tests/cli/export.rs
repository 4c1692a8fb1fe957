//! `export`, mainly to merged formats: its output, its measurement of the retained update, and its validation.

use std::fs;
use std::path::PathBuf;

use checkpoint::peft::{AdapterLayout, AdapterMetadata, LinearModule, LinearSpec, SublayerKind, write_adapter};
use checkpoint::{Dtype, TensorReader};
use convert::{MergeJob, MergeSettings, MergedFormat, Rounding};
use nvfp4::Recipe;
use serde_json::{Value, json};

use crate::adapter_fixtures::{FUSED, RandomAdapter, SEPARATE, SHARED_OUTER};
use crate::assertions::{assert_contains, get_number};
use crate::checkpoint_fixtures::{
    Fp8Projects, Nvfp4Format, RawTensor, create_fp8_projects, create_unknown_family_project, open_repository,
    read_tensors, write_external_nvfp4_model, write_shards,
};
use crate::project::{Project, run_successfully};

/// Creates a project whose model has no top-k selection that a rounding difference could change.
fn create_smooth_project(family: &str) -> Project {
    Project::with_config("cpu", &testkit::create_smooth_config(family))
}

fn compute_dot_product(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn compute_norm(values: &[f64]) -> f64 {
    compute_dot_product(values, values).sqrt()
}

fn compute_distance(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| (left - right).powi(2)).sum::<f64>().sqrt()
}

/// Merges `adapter` into a new directory `merged`, and returns the recorded statistics of the routed experts.
fn merge_adapter(project: &Project, options: &str) -> Value {
    let _ = fs::remove_dir_all(project.get_path("merged"));
    assert_eq!(project.run_command(&format!("export adapter merged --format {options}")), "merged\n");
    project.read_json("merged/halfbyte_merge.json")["summary"]["parts"]["routed experts"].take()
}

/// A bf16 merge must give the adapted model's scores. In an NVFP4 merge, each weight must be within the quantization
/// error of the bf16 merge.
fn assert_merges_match_adapted_model(project: &Project, base: &str, has_nvfp4_weights: bool) {
    let base_scores = project.score_fixed_sequence(base);
    let adapted_scores = project.score_fixed_sequence(&format!("{base} --adapter adapter"));
    merge_adapter(project, "merged-bf16");
    let bf16_error = compute_distance(&project.score_fixed_sequence("merged"), &adapted_scores);
    let relative_error = bf16_error / compute_distance(&base_scores, &adapted_scores);
    assert!(relative_error < 0.04, "{base}: {relative_error}");
    if !has_nvfp4_weights {
        return;
    }
    let bf16_tensors = read_tensors(project, "merged");
    merge_adapter(project, "merged-nvfp4");
    let scores = project.score_fixed_sequence("merged");
    assert!(compute_distance(&scores, &adapted_scores) < compute_distance(&scores, &base_scores), "{base}");
    // Merging an update of zero dequantizes the model and keeps its tensor names.
    RandomAdapter { update_scale: 0.0, ..FUSED }.write_files(project, "merged");
    let _ = fs::remove_dir_all(project.get_path("dequantized"));
    project.run_command("export adapter dequantized --format merged-bf16");
    let convert_to_f64 = |tensor: &RawTensor| Vec::from_iter(tensor.to_values().into_iter().map(f64::from));
    for (name, tensor) in read_tensors(project, "dequantized") {
        let expected = convert_to_f64(&bf16_tensors[&name]);
        let actual = convert_to_f64(&tensor);
        assert!(compute_distance(&expected, &actual) < 0.11 * compute_norm(&expected), "{base}: {name}");
    }
}

#[test]
fn every_adapter_layout_merges_to_the_adapted_model() {
    for family in testkit::FAMILIES {
        let project = create_smooth_project(family);
        write_shards(&project, "model", &read_tensors(&project, "model"), 3);
        for adapter in [FUSED, SEPARATE, SHARED_OUTER] {
            adapter.write_files(&project, "model");
            assert_merges_match_adapted_model(&project, "model --scaling plain", family.contains("moe"));
        }
    }
}

#[test]
fn every_weight_format_merges_to_the_adapted_model() {
    for (family, format) in [
        ("qwen3_moe", Nvfp4Format::ModelOpt),
        ("granitemoe", Nvfp4Format::CompressedTensors),
        ("llama", Nvfp4Format::CompressedTensors),
    ] {
        let project = create_smooth_project(family);
        write_external_nvfp4_model(&project, format);
        RandomAdapter { recipe: None, ..SEPARATE }.write_files(&project, "nvfp4");
        assert_merges_match_adapted_model(&project, "nvfp4", true);
        assert_eq!(project.read_json("merged/config.json"), project.read_json("nvfp4/config.json"));
    }
    let Fp8Projects { fp8, bf16 } = create_fp8_projects();
    for format in ["merged-bf16", "merged-nvfp4"] {
        for project in [&fp8, &bf16] {
            FUSED.write_files(project, "model");
            merge_adapter(project, format);
        }
        assert!(read_tensors(&fp8, "merged") == read_tensors(&bf16, "merged"));
        assert_eq!(fp8.read_text("merged/config.json"), bf16.read_text("merged/config.json"));
    }
}

#[test]
fn quantized_checkpoint_merges_like_its_source() {
    for family in ["granitemoe", "qwen3_moe"] {
        let project = create_smooth_project(family);
        project.run_command("quantize model quantized --scaling plain");
        write_shards(&project, "quantized", &read_tensors(&project, "quantized"), 2);
        FUSED.write_files(&project, "model");
        for options in ["merged-bf16", "merged-nvfp4", "merged-nvfp4 --rounding stochastic"] {
            merge_adapter(&project, options);
            let expected_tensors = read_tensors(&project, "merged");
            let expected_config = project.read_text("merged/config.json");
            merge_adapter(&project, &format!("{options} --model quantized"));
            assert!(read_tensors(&project, "merged") == expected_tensors, "{family} as {options}");
            assert_eq!(project.read_text("merged/config.json"), expected_config);
        }
        project.run_command("quantize model partial --scaling plain --keep-first 1");
        FUSED.write_files(&project, "partial");
        assert_merges_match_adapted_model(&project, "partial", true);
        let read_dtypes = |directory| {
            Vec::from_iter(read_tensors(&project, directory).into_iter().map(|(name, tensor)| (name, tensor.dtype)))
        };
        assert_eq!(read_dtypes("merged"), read_dtypes("partial"));
    }
}

#[test]
fn nvfp4_merge_keeps_unadapted_bytes_and_the_global_scales_of_fused_matrices() {
    for format in [Nvfp4Format::ModelOpt, Nvfp4Format::CompressedTensors] {
        let project = create_smooth_project("qwen3_moe");
        let base = write_external_nvfp4_model(&project, format);
        // The key and up projections have no LoRA weights, and the update exceeds the range of the global scales.
        RandomAdapter { recipe: None, module_ranks: Some([3, 0, 2]), update_scale: 8.0, ..SEPARATE }
            .write_files(&project, "nvfp4");
        merge_adapter(&project, "merged-nvfp4 --force");
        let merged = read_tensors(&project, "merged");
        assert!(merged.keys().eq(base.keys()));
        let mut changed_scale_count = 0;
        for (name, tensor) in &base {
            let is_global_scale = name.ends_with("scale_2") || name.ends_with("global_scale");
            let adapted_modules = ["q_proj", "v_proj", "o_proj", "gate_proj", "down_proj"];
            if !adapted_modules.iter().any(|module| name.contains(module)) || name.contains("experts.1.") {
                assert!(merged[name] == *tensor, "{name}");
            } else if !is_global_scale {
                assert!(merged[name] != *tensor, "{name}");
            } else if merged[name] != *tensor {
                let ratio = merged[name].to_values()[0] / tensor.to_values()[0];
                assert_eq!(ratio.log2().fract(), 0.0, "{name}");
                assert!(name.contains("o_proj") || name.contains("down"), "{name}");
                changed_scale_count += 1;
            }
        }
        assert!(changed_scale_count > 0);
    }
}

#[test]
fn shared_experts_merge_by_name_and_a_draft_layer_is_copied() {
    let project = create_unknown_family_project();
    project.run_command("quantize model routed");
    project.run_command("quantize model shared --shared-experts");
    let parent = "model.layers.4.mlp.shared_experts";
    let spec = LinearSpec {
        parent: parent.into(),
        fused_name: "gate_up_proj".into(),
        modules: vec![LinearModule::new("gate_proj", 3), LinearModule::new("up_proj", 3)],
        input_size: 32,
        expert_count: None,
        sublayer: SublayerKind::Mlp,
        reads_residual: true,
    };
    let layers = vec![(spec.clone(), RandomAdapter { update_scale: 100.0, ..FUSED }.create_weights(&spec))];
    let metadata = AdapterMetadata { recipe: Some(Recipe::default()), ..AdapterMetadata::default() };
    let adapter_path = project.get_path("adapter");
    write_adapter(&adapter_path, &metadata, layers, AdapterLayout::Peft).unwrap();
    let specs = [spec];
    for (base, reference) in [("model", "routed"), ("routed", "routed"), ("shared", "shared")] {
        let output = format!("{base}-merged");
        let settings =
            MergeSettings { format: MergedFormat::Nvfp4, recipe: metadata.recipe, rounding: Rounding::Nearest };
        let repository = open_repository(&project, base);
        let job = MergeJob::open(repository, &specs, &adapter_path, &project.get_path(&output), settings).unwrap();
        let report = job.run(false).unwrap();
        let [("dense MLPs", retention)] = report.components[..] else { panic!("{report:?}") };
        assert!((retention.retained_fraction() - 1.0).abs() < 0.05, "{report:?}");
        let merged = read_tensors(&project, &output);
        let expected = read_tensors(&project, reference);
        assert!(merged.keys().eq(expected.keys()));
        for (name, tensor) in
            expected.iter().filter(|(name, _)| !name.contains("4.mlp.shared_experts") || name.ends_with("weight"))
        {
            let is_adapted = name.starts_with(parent) && !name.contains("down_proj");
            assert_eq!(merged[name] != *tensor, is_adapted, "{name}");
            assert_eq!(merged[name].dtype, tensor.dtype, "{name}");
        }
        project.assert_same_file([&output, reference], "config.json");
    }
}

/// Returns the dequantized weights of all routed experts.
fn read_expert_values(project: &Project, directory: &str) -> Vec<f64> {
    let reader = TensorReader::from_repository(&open_repository(project, directory)).unwrap();
    let specs = reader.iter_dequantized_tensors().map(|tensor| tensor.spec);
    let expert_specs = specs.filter(|spec| spec.name.contains(".experts."));
    expert_specs.flat_map(|spec| reader.read_tensor(&spec.name, &spec.shape).unwrap()).map(f64::from).collect()
}

#[test]
fn recorded_retention_matches_the_written_weights() {
    let project = create_smooth_project("qwen3_moe");
    project.run_command("quantize model quantized --scaling plain");
    let base = read_expert_values(&project, "quantized");
    let base_norm = compute_norm(&base);
    let read_weight_delta =
        || Vec::from_iter(read_expert_values(&project, "merged").iter().zip(&base).map(|(merged, base)| merged - base));
    let scale_values = |values: &[f64], scale: f64| Vec::from_iter(values.iter().map(|value| value * scale));
    // In bf16 a large update is nearly exact, and the smaller updates are multiples of it.
    RandomAdapter { update_scale: 1.0, ..FUSED }.write_files(&project, "model");
    merge_adapter(&project, "merged-bf16");
    let unit_update = read_weight_delta();
    for (scale, options, expected_retention) in [
        (1.0 / 4.0, "merged-nvfp4", 0.9..1.05),
        (1.0 / 16.0, "merged-nvfp4", 0.1..0.7),
        (1.0 / 128.0, "merged-nvfp4", 0.0..0.02),
        (1.0 / 128.0, "merged-nvfp4 --rounding stochastic", 0.8..1.05),
        (1.0 / 128.0, "merged-bf16", 0.98..1.02),
    ] {
        RandomAdapter { update_scale: scale as f32, ..FUSED }.write_files(&project, "model");
        let recorded = merge_adapter(&project, &format!("{options} --force"));
        let delta = read_weight_delta();
        let update = scale_values(&unit_update, scale);
        let retention = compute_dot_product(&delta, &update) / compute_dot_product(&update, &update);
        assert!(expected_retention.contains(&retention), "{scale} as {options}: {retention}");
        let relative_noise = compute_distance(&delta, &scale_values(&update, retention)) / base_norm;
        let relative_update = compute_norm(&update) / base_norm;
        for (key, expected) in [("kept", retention), ("noise", relative_noise), ("update", relative_update)] {
            let tolerance = 0.01 * if key == "kept" { 1.0 } else { expected };
            assert!((get_number(&recorded, key) - expected).abs() <= tolerance, "{scale} as {options}: {key}");
        }
    }
}

#[test]
fn merge_that_loses_the_update_writes_nothing_unless_forced() {
    let project = create_smooth_project("granitemoe");
    for (adapter, format) in [
        (RandomAdapter { update_scale: 0.01, ..FUSED }, "merged-nvfp4"),
        (RandomAdapter { update_scale: 1e-5, recipe: None, ..FUSED }, "merged-bf16"),
    ] {
        adapter.write_files(&project, "model");
        let arguments = format!("export adapter merged --format {format}");
        let message = project.capture_error_line(&arguments);
        assert_contains(&message, "keeps only");
        assert_contains(&message, "routed experts");
        assert!(!project.get_path("merged").exists());

        assert_contains(&project.capture_log(&format!("{arguments} --force")), "keeps only");
        assert_eq!(project.read_json("merged/halfbyte_merge.json")["summary"]["forced"], true);
        let files = project.read_directory("merged");
        assert_eq!(project.capture_error_line(&arguments), message);
        assert!(project.read_directory("merged") == files);

        let retention = get_number(&merge_adapter(&project, &format!("{format} --rounding stochastic")), "kept");
        assert!((0.8..1.2).contains(&retention), "{format}: {retention}");
        assert_eq!(project.read_json("merged/halfbyte_merge.json")["summary"]["forced"], false);
        fs::remove_dir_all(project.get_path("merged")).unwrap();
    }
    // A large update to the experts does not mask the loss of the update to attention.
    FUSED.write_files(&project, "model");
    project.edit_json("adapter/adapter_config.json", |config| config["alpha_pattern"] = json!({"[qkvo]_proj": 1e-4}));
    assert_contains(&project.capture_error_line("export adapter merged --format merged-bf16"), "update to attention");
}

#[test]
fn untrained_adapter_merges_to_the_base_model() {
    let project = create_smooth_project("granitemoe");
    project.run_command("quantize model quantized");
    for recipe in [Some(Recipe::default()), None] {
        RandomAdapter { update_scale: 0.0, recipe, ..FUSED }.write_files(&project, "model");
        assert_eq!(merge_adapter(&project, "merged-nvfp4"), Value::Null);
        assert!(read_tensors(&project, "merged") == read_tensors(&project, "quantized"));
        project.assert_same_file(["merged", "quantized"], "config.json");
    }
    merge_adapter(&project, "merged-bf16");
    assert!(read_tensors(&project, "merged") == read_tensors(&project, "model"));
}

#[test]
fn bf16_merge_is_quantized_only_on_request() {
    let project = create_smooth_project("granitemoe");
    FUSED.write_files(&project, "model");
    merge_adapter(&project, "merged-bf16");
    assert_eq!(project.score_fixed_sequence("merged"), project.score_fixed_sequence("merged --experts bf16"));
    project.assert_rejected("quantize merged out", "quantizing may erase");
    project.run_command("quantize merged out --force");
    assert_eq!(project.score_fixed_sequence("out"), project.score_fixed_sequence("merged --experts nvfp4"));

    project.run_command("train run.toml model=merged out=continued steps=1");
    assert_eq!(project.read_json("continued/adapter/halfbyte.json")["recipe"], Value::Null);
    project.assert_rejected("export continued/adapter remerged --format merged-nvfp4", "quantizing may erase");
}

#[test]
fn external_adapter_is_added_to_the_stored_experts() {
    let project = create_smooth_project("qwen3_moe");
    RandomAdapter { recipe: None, ..FUSED }.write_files(&project, "model");
    merge_adapter(&project, "merged-bf16");
    let expected = read_tensors(&project, "merged");
    fs::remove_file(project.get_path("adapter/halfbyte.json")).unwrap();
    project.assert_rejected("export adapter out --format merged-bf16", "give --model");
    merge_adapter(&project, "merged-bf16 --model model");
    assert!(read_tensors(&project, "merged") == expected);
    merge_adapter(&project, "merged-bf16 --model model --experts nvfp4");
    assert!(read_tensors(&project, "merged") != expected);
}

#[test]
fn merge_resumes_to_the_same_bytes_and_rejects_invalid_input() {
    const EXPORT: &str = "export adapter out --format merged-nvfp4 --rounding stochastic";
    let project = create_smooth_project("qwen3_moe");
    let mut tensors = read_tensors(&project, "model");
    write_shards(&project, "model", &tensors, 3);
    SEPARATE.write_files(&project, "model");
    run_successfully(project.create_command(&EXPORT.replace("out", "expected")).env("RAYON_NUM_THREADS", "1"));
    project.run_command(EXPORT);
    // A directory at the path of the second shard's temporary file makes writing that shard fail.
    fs::remove_file(project.get_path("out/1.safetensors")).unwrap();
    fs::create_dir(project.get_path("out/1.safetensors.draft")).unwrap();
    assert_contains(&project.capture_error_line(EXPORT), "1.safetensors");
    assert!(!project.get_path("out/config.json").exists());
    fs::remove_dir(project.get_path("out/1.safetensors.draft")).unwrap();
    project.assert_rejected("export adapter out --format merged-nvfp4", "other settings");
    project.assert_rejected("quantize model out", "other settings");
    assert_contains(&project.capture_log(EXPORT), "2 of 3 shards are done");
    assert!(project.read_directory("out") == project.read_directory("expected"));
    FUSED.write_files(&project, "model");
    project.assert_rejected(EXPORT, "of other weights");

    project.assert_rejected("export adapter model --format merged-bf16", "the directory is not empty");
    project.assert_rejected("export adapter new --format peft --force", "only to merged formats");
    project.edit_json("adapter/adapter_config.json", |config| config["lora_alpha"] = json!(1e300));
    assert_contains(&project.capture_error_line("export adapter huge --format merged-nvfp4 --force"), "overflows");
    let misshapen_tensor = RawTensor::from_values(Dtype::BF16, &[1, 16], &[0.0; 16]);
    tensors.insert("model.layers.0.mlp.experts.2.up_proj.weight".into(), misshapen_tensor);
    write_shards(&project, "model", &tensors, 1);
    project.assert_rejected("export adapter new --format merged-bf16", "up_proj.weight: has shape [1, 16]");
    assert!(!project.get_path("new").exists());

    let dense_project = create_smooth_project("llama");
    FUSED.write_files(&dense_project, "model");
    dense_project.assert_rejected("export adapter out --format merged-nvfp4", "nothing to quantize");
}

#[test]
fn every_format_writes_to_an_empty_working_directory_with_default_permissions() {
    let project = create_smooth_project("granitemoe");
    FUSED.write_files(&project, "model");
    let get_permissions = |path: PathBuf| path.metadata().unwrap().permissions();
    let default_permissions = get_permissions(project.get_path("run.toml"));
    for (format, file_count) in [("peft", 3), ("per-expert", 3), ("merged-bf16", 5), ("merged-nvfp4", 6)] {
        let directory = project.get_path(format);
        fs::create_dir(&directory).unwrap();
        let arguments = format!("export ../adapter . --format {format}");
        run_successfully(project.create_command(&arguments).current_dir(&directory));
        let files = project.read_directory(format);
        assert_eq!(files.len(), file_count);
        for name in files.keys() {
            assert_eq!(get_permissions(directory.join(name)), default_permissions, "{name:?}");
        }
    }
    project.assert_rejected("export . out --format peft", "not a directory with an adapter_config.json; ./adapter is");
}
