//! Parsing `config.json`.

use checkpoint::ModelRepository;
use checkpoint::peft::LinearSpec;
use common::format_error_chain;
use halfbyte_model::{GqaLayerConfig, LayerConfig, MixerConfig, ModelConfig};
use serde_json::{Value, json};

use crate::fixtures::parse_with_overrides;

fn get_first_gqa(config: &ModelConfig) -> &GqaLayerConfig {
    let MixerConfig::Gqa(gqa) = &config.layers[0].mixer else { panic!("layer 0 is not GQA") };
    gqa
}

fn assert_rejected(family: &str, cases: Vec<(Value, &str)>) {
    for (overrides, expected) in cases {
        let message = format_error_chain(&parse_with_overrides(family, overrides).unwrap_err());
        assert!(message.contains(expected), "expected {expected:?} in {message:?}");
    }
}

/// These names seed the RNG of new adapters and name the stored optimizer state.
#[test]
fn linear_names_are_stable() {
    for (family, expected) in [
        ("llama", "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj"),
        ("qwen3", "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj"),
        ("qwen3_moe", "self_attn.qkv_proj self_attn.o_proj mlp.experts.gate_up_proj mlp.experts.down_proj"),
        (
            "granitemoe",
            "self_attn.qkv_proj self_attn.o_proj block_sparse_moe.experts.gate_up_proj block_sparse_moe.experts.down_proj",
        ),
        (
            "glm_moe_dsa",
            "self_attn.fused_qkv_a_proj self_attn.q_b_proj self_attn.o_proj mlp.experts.gate_up_proj \
             mlp.experts.down_proj mlp.shared_experts.gate_up_proj mlp.shared_experts.down_proj",
        ),
    ] {
        let config = parse_with_overrides(family, json!({"num_hidden_layers": 3})).unwrap();
        let actual = Vec::from_iter(config.layers[2].get_linear_specs().iter().map(LinearSpec::qualified_name));
        assert_eq!(actual, Vec::from_iter(expected.split(' ').map(|name| format!("model.layers.2.{name}"))));
    }
}

#[test]
fn missing_keys_take_family_defaults() {
    let overrides =
        json!({"head_dim": null, "num_attention_heads": 2, "num_key_value_heads": null, "rope_theta": null});
    for (family, head_dim, has_qk_norms) in [("llama", 64, false), ("qwen3", 128, true), ("qwen3_moe", 64, true)] {
        let config = parse_with_overrides(family, overrides.clone()).unwrap();
        let gqa = get_first_gqa(&config);
        assert_eq!(gqa.heads.head_dim, head_dim, "{family}");
        assert_eq!(gqa.heads.kv_head_count, 2, "{family}");
        assert_eq!(gqa.qk_norms.is_some(), has_qk_norms, "{family}");
        assert_eq!(gqa.rope.theta, 10_000.0, "{family}");
        assert_eq!(config.final_norm.epsilon, 1e-6, "{family}");
    }
    assert_eq!(parse_with_overrides("glm_moe_dsa", json!({})).unwrap().final_norm.epsilon, 1e-5);
}

#[test]
fn rope_parameters_override_rope_theta() {
    let config = parse_with_overrides("llama", json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}));
    assert_eq!(get_first_gqa(&config.unwrap()).rope.theta, 5e5);
}

#[test]
fn only_granite_applies_multipliers() {
    let multipliers = json!({"embedding_multiplier": 3, "residual_multiplier": 0.5, "attention_multiplier": 0.25, "logits_scaling": 4});
    for (family, expected) in [("granitemoe", [3.0, 0.5, 0.25, 0.25]), ("llama", [1.0, 1.0, 0.125, 1.0])] {
        let config = parse_with_overrides(family, multipliers.clone()).unwrap();
        let softmax_scale = get_first_gqa(&config).heads.softmax_scale;
        assert_eq!([config.embedding_scale, config.residual_scale, softmax_scale, config.logit_scale], expected);
    }
}

#[test]
fn router_renormalization_follows_family() {
    for (family, norm_topk_prob, expected) in [
        ("qwen3_moe", None, false),
        ("qwen3_moe", Some(true), true),
        ("granitemoe", Some(false), true),
        ("glm_moe_dsa", None, true),
        ("glm_moe_dsa", Some(false), false),
    ] {
        let config = parse_with_overrides(family, json!({"norm_topk_prob": norm_topk_prob})).unwrap();
        assert_eq!(config.get_moe_configs().next().unwrap().router.routing.renormalize, expected, "{family}");
    }
}

#[test]
fn qwen3_moe_selects_sparse_layers() {
    let overrides = json!({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]});
    let config = parse_with_overrides("qwen3_moe", overrides).unwrap();
    let is_sparse = Vec::from_iter(config.layers.iter().map(|layer| layer.get_moe_config().is_some()));
    assert_eq!(is_sparse, [false, true, false, false, false, true]);
}

#[test]
fn glm_indexer_types_take_precedence_over_pattern_and_frequency() {
    let has_indexer = |layer: &LayerConfig| matches!(&layer.mixer, MixerConfig::Mla(mla) if mla.indexer.is_some());
    for (overrides, expected) in [
        (json!({"index_topk_pattern": "FFF"}), [true, false, true]),
        (json!({"indexer_types": null, "index_topk_pattern": "FFS", "index_topk_freq": 1}), [true, true, false]),
        (json!({"indexer_types": null, "index_topk_freq": 4, "index_skip_topk_offset": 1}), [true, false, false]),
    ] {
        let config = parse_with_overrides("glm_moe_dsa", overrides).unwrap();
        assert_eq!(Vec::from_iter(config.layers.iter().map(has_indexer)), expected);
    }
}

#[test]
fn read_merges_eos_token_ids_of_generation_config() {
    let directory = testkit::create_model("llama");
    std::fs::write(directory.path().join("generation_config.json"), r#"{"eos_token_id": [7, 8]}"#).unwrap();
    let repository = ModelRepository::open(directory.path().to_str().unwrap()).unwrap();
    assert_eq!(ModelConfig::read(&repository).unwrap().eos_token_ids, [0, 7, 8]);
}

#[test]
fn invalid_shared_keys_are_rejected_by_name() {
    for family in testkit::FAMILIES {
        let cases = vec![
            (json!({"model_type": "mixtral"}), "model_type \"mixtral\" is not supported"),
            (json!({"hidden_act": "gelu"}), "hidden_act = \"gelu\" is not supported"),
            (json!({"attention_bias": true}), "attention_bias = true is not supported"),
            (json!({"mlp_bias": true}), "mlp_bias = true is not supported"),
            (json!({"use_sliding_window": true}), "use_sliding_window = true is not supported"),
            (json!({"rope_scaling": {"rope_type": "yarn"}}), "rope_scaling.rope_type = \"yarn\" is not supported"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor = 0.5 is not supported"),
            (json!({"layer_types": ["sliding_attention"]}), "layer_types.0 = \"sliding_attention\" is not supported"),
            (json!({"hidden_size": 100}), "hidden_size, 100, is not a multiple of 64"),
            (json!({"hidden_size": "wide"}), "hidden_size: invalid type"),
            (json!({"num_hidden_layers": 0}), "num_hidden_layers is 0, outside 1 to 1024"),
            (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
            (json!({"vocab_size": 0}), "vocab_size is 0"),
            (json!({"intermediate_size": null}), "intermediate_size is missing"),
            (json!({"rms_norm_eps": 0}), "rms_norm_eps is 0, not a positive number"),
            (json!({"rope_theta": -1}), "rope_theta is -1, not a positive number"),
            (json!({"eos_token_id": "x"}), "eos_token_id: invalid type"),
        ];
        assert_rejected(family, cases);
    }
}

#[test]
fn invalid_family_keys_are_rejected_by_name() {
    let granite_cases = vec![
        (json!({"num_key_value_heads": 0}), "num_key_value_heads, 0, does not divide num_attention_heads, 4"),
        (json!({"head_dim": 32}), "head_dim = 32 is not supported"),
        (json!({"num_local_experts": null}), "num_experts is missing"),
        (json!({"num_experts_per_tok": 6}), "num_experts_per_tok is 6, outside 1 to 5"),
        (json!({"attention_multiplier": 0}), "attention_multiplier is 0"),
        (json!({"logits_scaling": 0}), "logits_scaling is 0"),
    ];
    assert_rejected("granitemoe", granite_cases);
    let glm_cases = vec![
        (json!({"n_group": 8}), "n_group = 8 is not supported"),
        (json!({"kv_lora_rank": 256}), "kv_lora_rank = 256 is not supported"),
        (json!({"q_lora_rank": null}), "q_lora_rank is missing"),
        (json!({"num_attention_heads": 128}), "num_attention_heads is 128, outside 1 to 64"),
        (json!({"n_routed_experts": 513}), "n_routed_experts is 513, outside 1 to 512"),
        (json!({"n_shared_experts": 0}), "n_shared_experts is 0"),
        (json!({"routed_scaling_factor": 0}), "routed_scaling_factor is 0"),
        (json!({"indexer_types": ["shared", "full", "full"]}), "the first layer shares"),
        (json!({"indexer_types": ["full", "full"]}), "indexer_types has no entry for layer 2"),
        (json!({"mlp_layer_types": ["dense", "moe", "moe"]}), "mlp_layer_types has \"moe\" for layer 1"),
    ];
    assert_rejected("glm_moe_dsa", glm_cases);
}

#[test]
fn glm_latent_norms_follow_rms_norm_eps_under_both_layer_type_names() {
    let overrides = json!({"rms_norm_eps": 1e-3, "layer_types": ["indexed_attention", "deepseek_sparse_attention"]});
    let config = parse_with_overrides("glm_moe_dsa", overrides).unwrap();
    let MixerConfig::Mla(mla) = &config.layers[0].mixer else { panic!("layer 0 is not MLA") };
    let indexer_norm = &mla.indexer.as_ref().unwrap().key_norm;
    assert_eq!([mla.q_a_norm.epsilon, mla.kv_a_norm.epsilon, indexer_norm.epsilon], [1e-3, 1e-3, 1e-6]);
}
