//! The config, the tensors and the key selection of `glm_moe_dsa`.

use checkpoint::{HostTensor, write_tensors};
use common::format_error_chain;
use cpu::Cpu;
use halfbyte_engine::Datum;
use model::{LayerConfig, MixerConfig, ModelConfig};
use ops::{Device, bf16};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{
    LoadOptions, add_indices, convert_to_data, create_group_requests, create_prompt, get_sampled_logprobs,
};
use crate::policy::Policy;
use crate::support::{DeviceFactory, convert_to_f32, test_on_every_device};

test_on_every_device!(sampler_and_trainer_select_same_keys, router_bias_keeps_f32_precision);

const FAMILY: &str = "glm_moe_dsa";

pub fn create_glm_config(overrides: Value) -> Value {
    let mut config = testkit::create_config(FAMILY);
    overrides.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    config
}

/// Returns a letter per layer: `f` if it has an indexer and `s` if it shares one, in upper case if it has experts.
fn parse_layer_pattern(mut overrides: Value) -> String {
    overrides["num_hidden_layers"] = 8.into();
    // If `overrides` lacks the key, this sets it to null, which removes the list of the base config.
    overrides["indexer_types"] = overrides["indexer_types"].clone();
    let format_layer = |layer: &LayerConfig| {
        let MixerConfig::Mla(attention) = &layer.mixer else { panic!("the layer does not use MLA") };
        let letter = if attention.indexer.is_some() { 'f' } else { 's' };
        if layer.get_moe_config().is_some() { letter.to_ascii_uppercase() } else { letter }
    };
    ModelConfig::from_json(&create_glm_config(overrides)).unwrap().layers.iter().map(format_layer).collect()
}

#[test]
fn all_layer_type_keys_are_parsed() {
    assert_eq!(parse_layer_pattern(json!({})), "fFFFFFFF");
    let overrides = json!({"index_topk_freq": 4, "index_skip_topk_offset": 3, "first_k_dense_replace": 3});
    assert_eq!(parse_layer_pattern(overrides), "fffSSSFS");
    assert_eq!(parse_layer_pattern(json!({"index_topk_freq": 4, "index_topk_pattern": "FSFSSSSFSS"})), "fSFSSSSF");
    let indexer_types = ["full", "shared"].repeat(4);
    let mlp_types = ["sparse", "dense"].repeat(5);
    let overrides =
        json!({"index_topk_pattern": "FFFFFFFF", "indexer_types": indexer_types, "mlp_layer_types": mlp_types});
    assert_eq!(parse_layer_pattern(overrides), "FsFsFsFs");
}

#[test]
fn unsupported_settings_are_rejected_by_name() {
    for (overrides, expected) in [
        (json!({"n_group": 8}), "n_group = 8 is not supported"),
        (json!({"scoring_func": "softmax"}), "scoring_func"),
        (json!({"indexer_rope_interleave": false}), "indexer_rope_interleave = false"),
        (json!({"qk_rope_head_dim": 32}), "qk_rope_head_dim = 32"),
        (json!({"kv_lora_rank": 256}), "kv_lora_rank = 256"),
        (json!({"q_lora_rank": null}), "q_lora_rank is missing"),
        (json!({"num_attention_heads": 128}), "num_attention_heads is 128, outside 1 to 64"),
        (json!({"index_topk": 0}), "index_topk is 0"),
        (json!({"indexer_types": ["shared", "full", "full"]}), "the first layer shares"),
        (json!({"indexer_types": ["full", "full"]}), "indexer_types has no entry for layer 2"),
        (json!({"mlp_layer_types": ["dense", "moe", "moe"]}), "mlp_layer_types has \"moe\" for layer 1"),
        (json!({"layer_types": ["sliding_attention"]}), "layer_types.0"),
    ] {
        let message = format_error_chain(&ModelConfig::from_json(&create_glm_config(overrides)).unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn tensors_beyond_last_layer_are_skipped() {
    let config = create_glm_config(json!({"num_hidden_layers": 2}));
    let exact = testkit::create_model_from_config(&config);
    let with_extra_layer = testkit::create_model_from_config(&config);
    let tensors = testkit::create_tensors(&testkit::create_config(FAMILY));
    write_tensors(&with_extra_layer.path().join("model.safetensors"), &tensors).unwrap();
    let data = add_indices([Datum::new(create_prompt(0, 30), 1)]);
    let score_model = |directory: &TempDir| {
        Policy::from_directory(Cpu::new(), directory.path(), &LoadOptions::default(), 4).score_data(&data)
    };
    assert_eq!(score_model(&with_extra_layer), score_model(&exact));
}

fn router_bias_keeps_f32_precision<D: Device>(open_device: DeviceFactory<D>) {
    // All sigmoids are 0.5, and all biases round to the same bf16 value.
    let convert_tensor = |HostTensor { name, shape, values }: HostTensor<bf16>| {
        let values = match &name {
            name if name.ends_with("correction_bias") => vec![7.001, 7.002, 7.003, 7.006, 7.004, 7.005],
            name if name.ends_with("mlp.gate.weight") => vec![0.0; values.len()],
            _ => convert_to_f32(&values),
        };
        HostTensor { name, shape, values }
    };
    let directory = testkit::create_model(FAMILY);
    let tensors: Vec<_> =
        testkit::create_tensors(&testkit::create_config(FAMILY)).into_iter().map(convert_tensor).collect();
    write_tensors(&directory.path().join("model.safetensors"), &tensors).unwrap();
    let policy = Policy::from_directory(open_device(), directory.path(), &LoadOptions::default(), 4);
    let device = policy.engine.model().device();
    let activations = policy.compute_activations(&[5]);
    let topk_ids: Vec<_> = activations.get_topk_ids().into_iter().map(|ids| device.download(ids).unwrap()).collect();
    assert_eq!(topk_ids, [[3, 5], [3, 5]]);
}

/// The sequences grow from below `index_topk` to far beyond it. The KV latent has the size of GLM-5.2's.
fn sampler_and_trainer_select_same_keys<D: Device>(open_device: DeviceFactory<D>) {
    const INDEX_TOPK: usize = 66;
    const FIRST_PROMPT_LENGTH: usize = 50;
    let create_policy = |index_topk: usize| {
        let config = create_glm_config(json!({"kv_lora_rank": 512, "index_topk": index_topk}));
        Policy::from_directory(
            open_device(),
            testkit::create_model_from_config(&config).path(),
            &LoadOptions::new_w4a16(),
            5,
        )
    };
    let mut policy = create_policy(INDEX_TOPK);
    let prompts = [create_prompt(2, FIRST_PROMPT_LENGTH), create_prompt(3, 130)];
    let requests = create_group_requests(policy.adapter, &prompts, 3, |index| 30 + 5 * index);
    let completions = policy.generate_batch(&requests);
    let data = convert_to_data(&requests, &completions);
    assert_eq!(policy.compute_training_logprobs(&data).0, get_sampled_logprobs(&completions));

    policy.engine.limits.max_batch_tokens = 37;
    policy.engine.limits.kv_cache_tokens = Some(240);
    assert_eq!(policy.generate_batch(&requests), completions);
    assert!(policy.engine.get_generation_stats().preemption_count > 0);

    // Attention is dense for exactly the first `index_topk` positions.
    let dense_logprobs = create_policy(512).compute_logprobs(&data[..1]);
    let first_difference =
        dense_logprobs.iter().zip(&completions[0].logprobs).position(|(dense, sparse)| dense != sparse);
    assert_eq!(first_difference, Some(INDEX_TOPK - FIRST_PROMPT_LENGTH + 1));
}
