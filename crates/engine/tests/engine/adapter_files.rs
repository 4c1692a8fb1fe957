//! Reading, writing and exporting PEFT adapters.

use checkpoint::peft::{
    AdapterLayout, AdapterMetadata, AdapterReader, LinearSpec, LoraRankConfig, LoraWeights, SublayerKind,
    export_adapter, read_adapter_metadata, write_adapter,
};
use common::{RngKey, format_error_chain, read_json, write_json};
use cpu::Cpu;
use halfbyte_engine::{AdamWConfig, Datum};
use model::{AdapterMode, AdapterSource, LoraAdapter, LoraTargets, ModelConfig};
use nvfp4::Recipe;
use ops::Device;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{LoadOptions, add_indices, compute_mean_error, create_prompt};
use crate::policy::{NO_LORA, Policy};
use crate::support::{DeviceFactory, compute_relative_error, test_on_every_device};

test_on_every_device!(per_module_lora_stays_block_diagonal, shared_outer_gradient_is_sum_over_experts);

const PER_MODULE_RANKS: [LoraRankConfig; 3] = [
    LoraRankConfig { rank: 2, alpha: 4.0 },
    LoraRankConfig { rank: 17, alpha: 8.0 },
    LoraRankConfig { rank: 5, alpha: 1.0 },
];
const UNTARGETED: LoraRankConfig = LoraRankConfig { rank: 0, alpha: 0.0 };

/// Returns random weights for every linear layer. A fused layer gets one of `fused_rank_configs` per module, or shares
/// it among its modules if there is only one. Other layers get rank 3.
fn create_lora_weights(
    config: &ModelConfig,
    fused_rank_configs: &[LoraRankConfig],
    shared_outer: bool,
) -> Vec<(LinearSpec, LoraWeights)> {
    let create_weights = |spec: LinearSpec| {
        let rank_configs = match spec.modules.len() {
            1 => vec![LoraRankConfig { rank: 3, alpha: 1.5 }],
            module_count => fused_rank_configs.iter().copied().take(module_count).collect(),
        };
        let shared_outer = shared_outer && spec.expert_count.is_some();
        let mut weights = LoraWeights { rank_configs, shared_outer, lora_a: vec![], lora_b: vec![] };
        let key = RngKey::new(0).fold_in_name(&spec.qualified_name());
        let total_rank = weights.total_rank();
        let group_counts = spec.get_lora_group_counts(shared_outer);
        weights.lora_a = key.fold_in(0).sample_uniform(group_counts.lora_a * total_rank * spec.input_size, 0.1);
        for group_index in 0..group_counts.lora_b {
            for module_index in 0..spec.modules.len() {
                let rank_offset = weights.get_module_rank_offset(module_index);
                let rank = weights.get_module_rank_config(module_index).rank;
                for row in spec.get_module_rows(module_index) {
                    let row_key = key.fold_in(1 + group_index as u64).fold_in(row as u64);
                    let mut values = vec![0.0; total_rank];
                    values[rank_offset..][..rank].copy_from_slice(&row_key.sample_uniform(rank, 0.1));
                    weights.lora_b.extend(values);
                }
            }
        }
        (spec, weights)
    };
    config.get_linear_specs().into_iter().map(create_weights).collect()
}

fn write_temporary_adapter(modules: Vec<(LinearSpec, LoraWeights)>, layout: AdapterLayout) -> TempDir {
    let directory = TempDir::new().unwrap();
    let metadata =
        AdapterMetadata { base_model: "tiny".into(), recipe: Some(Recipe::Plain), ..AdapterMetadata::default() };
    write_adapter(directory.path(), &metadata, modules, layout).unwrap();
    directory
}

fn create_bf16_policy<D: Device>(device: D, family: &str) -> Policy<D> {
    Policy::from_directory(device, testkit::create_model(family).path(), &LoadOptions::default(), NO_LORA)
}

fn assert_round_trip(config: &ModelConfig, modules: Vec<(LinearSpec, LoraWeights)>, layout: AdapterLayout) {
    let directory = write_temporary_adapter(modules.clone(), layout);
    assert_eq!(read_adapter_metadata(directory.path()).unwrap().unwrap().recipe, Some(Recipe::Plain));
    if layout == AdapterLayout::Compact {
        // As with an adapter of another tool, only the shapes tell which matrices are shared.
        std::fs::remove_file(directory.path().join("halfbyte.json")).unwrap();
    }
    let reader = AdapterReader::open(directory.path(), &config.get_linear_specs()).unwrap();
    for (spec, weights) in modules {
        assert!(reader.read_weights(&spec).unwrap() == Some(weights), "{layout:?}: {}", spec.qualified_name());
    }
    reader.validate_all_tensors_read().unwrap();
}

#[test]
fn every_layout_round_trips() {
    let without_first_module = [UNTARGETED, PER_MODULE_RANKS[1], PER_MODULE_RANKS[2]];
    for family in testkit::FAMILIES {
        let config = ModelConfig::from_json(&testkit::create_config(family)).unwrap();
        for rank_configs in [&PER_MODULE_RANKS[..1], &PER_MODULE_RANKS, &without_first_module] {
            for shared_outer in [false, true] {
                for layout in [AdapterLayout::Peft, AdapterLayout::PerExpert, AdapterLayout::Compact] {
                    assert_round_trip(&config, create_lora_weights(&config, rank_configs, shared_outer), layout);
                }
            }
        }
    }
}

fn per_module_lora_stays_block_diagonal<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = create_bf16_policy(open_device(), "qwen3_moe");
    let modules = create_lora_weights(policy.engine.model().config(), &PER_MODULE_RANKS, false);
    policy.switch_adapter(write_temporary_adapter(modules, AdapterLayout::Peft).path());
    let data = add_indices([Datum::new(create_prompt(9, 50), 1)]);
    let initial_scores = policy.score_data(&data);
    policy.accumulate_gradients(&data);
    policy.apply_gradients(AdamWConfig { lr: 1e-2, ..AdamWConfig::default() });
    let trained_scores = policy.score_data(&data);
    assert_ne!(trained_scores, initial_scores);
    // The file stores only the diagonal blocks, so values outside them would be lost.
    let directory = policy.save_adapter();
    policy.switch_adapter(directory.path());
    assert_eq!(policy.score_data(&data), trained_scores);
}

fn shared_outer_gradient_is_sum_over_experts<D: Device>(open_device: DeviceFactory<D>) {
    const EXPERT_COUNT: usize = 5;
    let mut policy = Policy::from_family(open_device(), "granitemoe", NO_LORA);
    let source = AdapterSource::Random {
        targets: LoraTargets { shared_outer: true, ..LoraTargets::default() },
        rank_config: LoraRankConfig { rank: 19, alpha: 30.0 },
        key: RngKey::new(1),
        b_bound: 0.05,
    };
    policy.adapter = policy.engine.add_adapter(&source, AdapterMode::Training).unwrap();
    let data = add_indices([0, 1].map(|seed| Datum::new(create_prompt(seed, 300), 1)));
    let compute_scores_and_gradients = |policy: &mut Policy<D>| {
        policy.accumulate_gradients(&data);
        (policy.score_data(&data), policy.take_gradients())
    };
    let (shared_scores, shared_gradients) = compute_scores_and_gradients(&mut policy);
    // Without halfbyte.json, the PEFT layout is read as a separate copy for each expert.
    let directory = policy.save_adapter();
    std::fs::remove_file(directory.path().join("halfbyte.json")).unwrap();
    policy.switch_adapter(directory.path());
    let (copied_scores, copied_gradients) = compute_scores_and_gradients(&mut policy);
    assert_eq!(shared_scores, copied_scores);
    assert_eq!(shared_gradients[0].len() * EXPERT_COUNT, copied_gradients[0].len());
    for (shared, copied) in shared_gradients.iter().zip(&copied_gradients) {
        let sum_over_experts = |index| copied.iter().skip(index).step_by(shared.len()).sum();
        assert!(compute_relative_error(shared, &(0..shared.len()).map(sum_over_experts).collect::<Vec<_>>()) < 1e-4);
    }
}

#[test]
fn incompatible_adapter_is_rejected_by_name() {
    let model = LoadOptions::default().load_model(Cpu::new(), testkit::create_model("llama").path());
    let load_adapter = |layer_count: usize, key: &str, value: Value| {
        let mut model_config = testkit::create_config("llama");
        model_config["num_hidden_layers"] = layer_count.into();
        let mut modules =
            create_lora_weights(&ModelConfig::from_json(&model_config).unwrap(), &PER_MODULE_RANKS[..1], false);
        modules.retain(|(spec, _)| spec.sublayer == SublayerKind::Mlp);
        let directory = write_temporary_adapter(modules, AdapterLayout::Peft);
        let path = directory.path().join("adapter_config.json");
        let mut adapter_config: Value = read_json(&path).unwrap();
        adapter_config["target_modules"] = json!(["gate_proj", "up_proj", "down_proj"]);
        adapter_config[key] = value;
        write_json(&path, &adapter_config).unwrap();
        LoraAdapter::load(&model, &AdapterSource::Directory(directory.path().to_owned()), AdapterMode::Training)
            .map(drop)
    };
    load_adapter(2, "use_dora", json!(false)).unwrap();
    for (layer_count, key, value, expected) in [
        (2, "use_dora", json!(true), "use_dora = true is not supported"),
        (2, "init_lora_weights", json!("pissa"), "init_lora_weights"),
        (2, "target_modules", json!(["lm_head"]), "`lm_head` matches none"),
        (2, "r", json!(5), "has shape [2, 128], but the config implies [5, 128]"),
        (3, "revision", Value::Null, "layers.2.mlp.down_proj.lora_A.weight belongs to no"),
        (1, "revision", Value::Null, "model.layers.1.mlp.gate_up_proj is targeted but has no LoRA weights"),
    ] {
        let message = format_error_chain(&load_adapter(layer_count, key, value).unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn export_preserves_policy_in_requested_layout() {
    let mut policy = create_bf16_policy(Cpu::new(), "qwen3_moe");
    let model_config = policy.engine.model().config().clone();
    // Scales that differ by powers of two can be folded into B without rounding.
    let rank_configs = [UNTARGETED, LoraRankConfig { rank: 17, alpha: 34.0 }, LoraRankConfig { rank: 5, alpha: 5.0 }];
    let mut modules = create_lora_weights(&model_config, &rank_configs, false);
    modules.remove(3);
    let source = write_temporary_adapter(modules, AdapterLayout::Peft);
    let patterns = read_json::<Value>(&source.path().join("adapter_config.json")).unwrap()["rank_pattern"].take();
    let expert_patterns: Vec<_> = patterns.as_object().unwrap().keys().filter(|key| key.contains("experts")).collect();
    assert!(!expert_patterns.is_empty(), "{patterns}");
    assert!(expert_patterns.iter().all(|pattern| pattern.contains(r"experts\.\d+")), "{patterns}");

    let data = add_indices([Datum::new(create_prompt(9, 50), 1)]);
    policy.switch_adapter(source.path());
    let expected_logprobs = policy.compute_logprobs(&data);
    let output_directory = TempDir::new().unwrap();
    for layout in [AdapterLayout::Peft, AdapterLayout::PerExpert] {
        let destination = output_directory.path().join(format!("{layout:?}"));
        let run_export = || export_adapter(source.path(), &destination, None, &model_config.get_linear_specs(), layout);
        run_export().unwrap();
        assert!(format_error_chain(&run_export().unwrap_err()).contains("already exists"));
        policy.switch_adapter(&destination);
        assert!(compute_mean_error(&policy.compute_logprobs(&data), &expected_logprobs) < 1e-3);
        let config: Value = read_json(&destination.join("adapter_config.json")).unwrap();
        if layout == AdapterLayout::Peft {
            assert_eq!(config["target_parameters"].as_array().unwrap().len(), 3);
            continue;
        }
        assert_eq!(config["rank_pattern"], json!({}));
        assert_eq!(config["alpha_pattern"], json!({}));
        for projection in ["gate_proj", "up_proj", "down_proj"] {
            let module = json!(format!("model.layers.0.mlp.experts.{projection}"));
            assert!(config["target_modules"].as_array().unwrap().contains(&module), "{module}");
        }
    }
}
