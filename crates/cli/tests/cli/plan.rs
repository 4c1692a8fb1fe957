//! `plan`, and the rejection of runs that will not fit in memory.

use std::fs;

use cpu::Cpu;
use distributed::RankContext;
use engine::{Engine, ExpertFormat, ModelFiles, Precision, WeightQuantization};
use model::BackwardMode;
use ops::Tensor;
use serde_json::{Value, json};
use train::add_initial_policy;
use train::config::{LoraConfig, LoraSharing, LoraTarget};

use crate::assertions::assert_contains;
use crate::project::Project;

/// The settings of the published GLM-5.2 run.
const GLM_RUN_OPTIONS: &str = "--tp 4 --ep 4 --etp 2 --rank 64 --lora-layout shared-outer";

fn compute_plan(project: &Project, model_arguments: &str) -> Value {
    project.run_json_command(&format!("plan --json --device cuda --model {model_arguments}")).remove(0)
}

fn get_bytes(plan: &Value, component: &str) -> usize {
    plan[format!("{component}_bytes")].as_u64().unwrap() as usize
}

/// Loads a model, and compares its resident tensors with the plan for the equivalent `options`.
fn assert_allocations_match_plan(
    project: &Project,
    model: &str,
    options: &str,
    precision: Precision,
    lora: LoraConfig,
) {
    let files = ModelFiles::open(project.get_path(model).to_str().unwrap()).unwrap();
    let metadata = files.resolve_metadata(&precision, None).unwrap();
    let engine_config =
        files.create_engine_config(1, metadata, lora.is_disabled().then(BackwardMode::default)).unwrap();
    let mut engine = Engine::new(RankContext::single(Cpu::new()), &engine_config).unwrap();
    let policy = add_initial_policy(&mut engine, &lora, None, 0).unwrap();
    engine.validate_training_memory(policy, 1, 1).unwrap();
    let get_tensor_bytes = |tensor: &Tensor<Cpu, f32>| size_of_val(&tensor.buffer[..]);
    let mut gradient_bytes = 0;
    let mut optimizer_bytes = 0;
    for parameter in engine.get_parameters_mut(policy).unwrap().1 {
        let state = parameter.state.as_ref().unwrap();
        gradient_bytes += get_tensor_bytes(&state.gradient);
        for tensor in [&parameter.values, &state.first_moment, &state.second_moment] {
            optimizer_bytes += get_tensor_bytes(tensor);
        }
    }
    let plan = compute_plan(project, format!("{model} --gpu-memory 80 {options}").trim_end());
    let model_config = project.read_text("model/config.json");
    for (component, allocated_bytes) in [
        ("weights", engine.model().weight_bytes()),
        ("adapter", engine.get_adapter(policy).unwrap().weight_bytes()),
        ("gradients", gradient_bytes),
        ("optimizer", optimizer_bytes),
    ] {
        assert_eq!(get_bytes(&plan, component), allocated_bytes, "{component} with `{options}` for {model_config}");
    }
}

#[test]
fn planned_weights_and_optimizer_state_match_the_allocations() {
    let create_lora = |rank| LoraConfig { rank: Some(rank), ..LoraConfig::default() };
    for family in testkit::FAMILIES {
        let project = Project::from_family(family);
        let shared_outer_lora = LoraConfig {
            targets: Some(vec![LoraTarget::Mlp, LoraTarget::Attention]),
            sharing: Some(LoraSharing::SharedOuter),
            ..create_lora(5)
        };
        let weights = WeightQuantization { experts: Some(ExpertFormat::Bf16), ..WeightQuantization::default() };
        let bf16_experts = Precision { weights, ..Precision::default() };
        let exclusions = Precision { keep_last: Some(1), shared_experts: Some(true), ..Precision::default() };
        for (options, precision, lora) in [
            ("", Precision::default(), LoraConfig::default()),
            ("--rank 0", Precision::default(), create_lora(0)),
            ("--rank 5 --targets mlp,attention --lora-layout shared-outer", Precision::default(), shared_outer_lora),
            ("--experts bf16 --rank 24", bf16_experts, create_lora(24)),
            ("--keep-last 1 --shared-experts", exclusions, LoraConfig::default()),
        ] {
            assert_allocations_match_plan(&project, "model", options, precision, lora);
        }
    }
}

#[test]
fn tied_lm_head_with_a_stored_tensor_is_planned() {
    let project = Project::from_family("qwen3_moe");
    project.edit_json("model/config.json", |config| config["tie_word_embeddings"] = json!(true));
    assert_allocations_match_plan(&project, "model", "", Precision::default(), LoraConfig::default());
}

#[test]
fn quantized_checkpoint_is_planned_from_its_exclusions() {
    for (family, options) in [
        ("granitemoe", "--keep-first 1"),
        ("qwen3_moe", "--keep-last 1"),
        ("glm_moe_dsa", "--keep-last 1"),
        ("glm_moe_dsa", "--shared-experts"),
    ] {
        let project = Project::from_family(family);
        project.run_command(&format!("quantize model nvfp4 {options}"));
        assert_allocations_match_plan(&project, "nvfp4", "", Precision::default(), LoraConfig::default());
    }
}

#[test]
fn existing_adapter_is_planned_from_its_stored_shape() {
    let project = Project::from_family("glm_moe_dsa");
    project.run_command("train run.toml steps=1 lora.rank=3 lora.layout=shared-outer keep_last=1");
    let plan = compute_plan(&project, "model --gpu-memory 80 --adapter out/adapter");
    assert_eq!(plan, compute_plan(&project, "model --gpu-memory 80 --rank 3 --lora-layout shared-outer --keep-last 1"));
    // A reference adapter has only its bf16 weights.
    let plan_with_reference = compute_plan(&project, "model --gpu-memory 80 --adapter out/adapter --kl");
    assert_eq!(get_bytes(&plan_with_reference, "reference"), get_bytes(&plan, "adapter"));
}

/// Creates a project whose model has the dimensions of GLM-5.2, and no weights.
fn create_glm_project() -> Project {
    let dimensions = json!({
        "num_hidden_layers": 78, "hidden_size": 6144, "vocab_size": 154880, "num_attention_heads": 64,
        "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32,
        "index_topk": 2048, "indexer_types": null, "index_topk_freq": 4, "index_skip_topk_offset": 3,
        "first_k_dense_replace": 3, "intermediate_size": 12288, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "max_position_embeddings": 1048576,
    });
    let project = Project::from_family("glm_moe_dsa");
    project.edit_json("model/config.json", |config| {
        dimensions.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    });
    fs::remove_file(project.get_path("model/model.safetensors")).unwrap();
    project
}

#[test]
fn glm_requires_eight_gpus() {
    let project = create_glm_project();
    let get_weight_gigabytes = |plan: &Value| (get_bytes(plan, "weights") as f64 / 1e8).round() / 10.0;
    let unsharded = compute_plan(&project, "model --gpu-memory 141 --rank 64 --lora-layout shared-outer");
    assert_eq!(get_weight_gigabytes(&unsharded), 444.9);
    assert_eq!(unsharded["trained_parameters"], 7_706_640_384u64);
    assert_eq!(unsharded["fits"], false);
    assert_eq!(unsharded["would_fit"][0]["gpus"], 8);

    let sharded = compute_plan(&project, &format!("model --gpu-memory 141GB {GLM_RUN_OPTIONS}"));
    assert_eq!(get_weight_gigabytes(&sharded), 65.5);
    assert_eq!(sharded["gpus"], 8);
    assert_eq!(sharded["fits"], true);
    let table = project.run_command(&format!("plan --model model --device cuda --gpu-memory 141 {GLM_RUN_OPTIONS}"));
    assert_contains(&table, "65.5 GB");
    assert_contains(&table, "each of 8 GPUs (TP4, EP4, ETP2)");
}

#[test]
#[ignore = "needs the oracles"]
fn oracle_configs_of_glm_in_bf16_and_nvfp4_give_the_same_plan() {
    let project = create_glm_project();
    let oracle_directory = std::env::var("HALFBYTE_ORACLES").unwrap();
    let plan_model = |model: &str| compute_plan(&project, &format!("{model} --gpu-memory 141 {GLM_RUN_OPTIONS}"));
    for name in ["glm-5.2", "glm-5.2-nvfp4"] {
        assert_eq!(plan_model(&format!("{oracle_directory}/configs/{name}")), plan_model("model"));
    }
}

#[test]
fn minimum_memory_and_every_suggestion_fit() {
    let project = create_glm_project();
    let options = "model --sft 10x1024 --tp 4 --ep 4 --etp 2 --rank 64 --gpu-memory";
    let rejected = compute_plan(&project, &format!("{options} 170"));
    assert_eq!(rejected["fits"], false);
    assert!(get_bytes(&rejected, "total") > get_bytes(&rejected, "free"), "{rejected}");
    let min_gigabytes = get_bytes(&rejected, "least") as f64 / 1e9;
    let minimal = compute_plan(&project, &format!("{options} {min_gigabytes}"));
    assert_eq!(minimal["fits"], true);
    assert_eq!(minimal["kept_layers"], 0);
    assert!(get_bytes(&minimal, "total") < get_bytes(&minimal, "free"), "{minimal}");
    let table = project.run_command(&format!("plan --device cuda --model {options} {min_gigabytes}"));
    assert_contains(&table, &format!("It needs {min_gigabytes:.1} GB free, because the engine reserves headroom"));
    assert_eq!(compute_plan(&project, &format!("{options} {}", min_gigabytes - 0.001))["fits"], false);

    let changes = [
        ("micro_batch_tokens = 5120", format!("{options} 170 --micro-batch-tokens 5120")),
        ("the shared-outer layout", format!("{options} 170 --lora-layout shared-outer")),
        ("a LoRA of rank 32", format!("{} 170", options.replace("64", "32"))),
        ("--gpus 8 --tp 8 --ep 8 --etp 1", "model --sft 10x1024 --rank 64 --gpu-memory 170 --gpus 8".into()),
    ];
    let expected_suggestions = changes.map(|(change, changed_options)| {
        let plan = compute_plan(&project, &changed_options);
        assert_eq!(plan["fits"], true, "{changed_options}: {rejected}");
        json!({"change": change, "gpus": plan["gpus"], "total_bytes": plan["total_bytes"]})
    });
    assert_eq!(rejected["would_fit"], json!(expected_suggestions));
}

#[test]
fn shortest_plans_for_varying_completion_lengths() {
    let project = Project::from_family("granitemoe");
    let options = "model --gpu-memory 80 --rl 2x4x64x400";
    let full_length = compute_plan(&project, options);
    let varying = compute_plan(&project, &format!("{options} --shortest 50"));
    assert_eq!(full_length["workload"].get("shortest"), None);
    assert_eq!(varying["workload"]["shortest"], 50);
    // Two prompts, and 8 completions of mean length 400 or 225 whose last tokens are not inputs.
    assert_eq!(full_length["pass_tokens"], 2 * 64 + 8 * 399);
    assert_eq!(varying["pass_tokens"], 2 * 64 + 8 * 224);
    for component in ["kv_cache", "activations", "total"] {
        assert!(get_bytes(&varying, component) < get_bytes(&full_length, component), "{component}: {varying}");
    }
    let constant = compute_plan(&project, &format!("{options} --shortest 400"));
    assert_eq!(constant["total_bytes"], full_length["total_bytes"]);
    let table = project.run_command(&format!("plan --device cuda --model {options} --shortest 50"));
    assert_contains(&table, "4 samples of 50 to 400");

    let output = project.create_command("plan --model model --sft 1x8 --shortest 4").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_contains(&String::from_utf8_lossy(&output.stderr), "cannot be used with");
}

#[test]
fn invalid_parallel_configs_are_rejected_with_valid_alternatives() {
    let project = create_glm_project();
    for (options, expected) in [
        (
            "--tp 3",
            "tp = 3 does not divide the 64 attention heads; valid parallel configurations include --gpus 2 --tp 2",
        ),
        ("--gpus 6 --ep 6", "ep = 6 does not divide the 256 experts"),
        ("--etp 64", "etp = 64 does not split the intermediate size 2048"),
        ("--gpus 4 --ep 4 --etp 2", "ep x etp = 8 does not divide the 4 GPUs"),
        ("--gpus 4 --tp 8", "tp = 8 does not divide the 4 GPUs"),
        ("--ep 4096 --etp 4096", "more than 4096 GPUs"),
        ("--gpus 2 --device cpu", "--device cpu is one device"),
    ] {
        let device = if options.contains("--device") { "" } else { " --device cuda" };
        project.assert_rejected(&format!("plan --model model --gpu-memory 141 {options}{device}"), expected);
    }
    let dense_project = Project::from_family("llama");
    dense_project.assert_rejected("plan --model model --ep 2", "this model has none");
    dense_project.assert_rejected("plan --model model --sft 1x513", "(513) exceeds the model's context length (512)");
}

#[test]
fn run_that_cannot_fit_is_rejected_before_its_weights_are_opened() {
    let project = create_glm_project();
    project.assert_rejected("train run.toml", "444.9 GB for weights");
    project.assert_rejected("train run.toml lora.rank=0", "11.9 TB for trainable parameters");
    let plan = compute_plan(&project, "model --gpu-memory 141 --rank 0");
    let trainable_bytes = get_bytes(&plan, "gradients") + get_bytes(&plan, "optimizer");
    assert_eq!(format!("{:.1}", trainable_bytes as f64 / 1e9), "11890.9");
}
