//! The `config.json` of each tiny model.

use serde_json::{Value, json};

/// The `model_type` of each supported family.
pub const FAMILIES: [&str; 5] = ["granitemoe", "qwen3_moe", "llama", "qwen3", "glm_moe_dsa"];

/// The keys under which the families store the number of routed experts.
const EXPERT_COUNT_KEYS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

/// Creates a config whose dimensions are not multiples of the kernels' tile sizes. The families differ in `head_dim`
/// and in the number of query heads per KV head.
pub fn create_config(family: &str) -> Value {
    let mut config = json!({
        "model_type": family, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 99,
        "max_position_embeddings": 512, "rope_theta": 10000, "eos_token_id": 0, "head_dim": 64,
        "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": true,
    });
    let overrides = match family {
        "granitemoe" => json!({
            "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 128, "num_attention_heads": 4,
            "num_key_value_heads": 2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5,
            "attention_multiplier": 0.1, "logits_scaling": 2.0,
        }),
        "qwen3_moe" => json!({
            "num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "num_hidden_layers": 3,
            "mlp_only_layers": [1], "head_dim": 128, "num_attention_heads": 8, "tie_word_embeddings": false,
        }),
        "glm_moe_dsa" => json!({
            "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 1,
            "num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 3, "q_lora_rank": 128,
            "kv_lora_rank": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 64, "index_n_heads": 5,
            "index_head_dim": 128, "index_topk": 12, "indexer_types": ["full", "shared", "full"],
            "routed_scaling_factor": 1.5, "tie_word_embeddings": false,
        }),
        _ => json!({}),
    };
    overrides.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    config
}

/// Creates a config in which every token uses every expert and every key, so that the loss is smooth.
pub fn create_smooth_config(family: &str) -> Value {
    let mut config = create_config(family);
    let expert_count = EXPERT_COUNT_KEYS.iter().find_map(|key| config.get(key));
    config["num_experts_per_tok"] = expert_count.cloned().into();
    config["index_topk"] = config["max_position_embeddings"].clone();
    config
}

/// Creates a config that supports `tp_size` up to 4, `ep_size` up to 8 and `etp_size` up to 2. With `is_smooth`, it is
/// derived from [`create_smooth_config`].
pub fn create_divisible_config(family: &str, is_smooth: bool) -> Value {
    let mut config = if is_smooth { create_smooth_config(family) } else { create_config(family) };
    let dimensions = [
        ("num_attention_heads", 4),
        ("num_key_value_heads", 4),
        ("intermediate_size", 256),
        ("moe_intermediate_size", 256),
    ];
    let expert_keys = EXPERT_COUNT_KEYS.into_iter().chain(is_smooth.then_some("num_experts_per_tok"));
    for (key, size) in dimensions.into_iter().chain(expert_keys.map(|key| (key, 8))) {
        if let Some(value) = config.get_mut(key) {
            *value = size.into();
        }
    }
    config
}

/// Returns the integer at `key`, which must exist.
pub(crate) fn get_size(config: &Value, key: &str) -> usize {
    config[key].as_u64().unwrap_or_else(|| panic!("the config has no integer `{key}`")) as usize
}
