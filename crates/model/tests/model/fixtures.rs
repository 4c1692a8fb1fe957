//! Configs that the tests share.

use halfbyte_model::{ConfigError, ModelConfig};
use serde_json::{Value, json};

/// Parses the tiny config of `family` with the top-level keys of `overrides` replaced.
pub fn parse_with_overrides(family: &str, overrides: Value) -> Result<ModelConfig, ConfigError> {
    let mut config = testkit::create_config(family);
    for (key, value) in overrides.as_object().unwrap() {
        config[key] = value.clone();
    }
    ModelConfig::from_json(&config)
}

/// Returns a config with the dimensions of GLM-5.2.
pub fn create_full_size_glm_config() -> ModelConfig {
    let overrides = json!({
        "hidden_size": 6144, "intermediate_size": 12288, "moe_intermediate_size": 2048, "num_hidden_layers": 78,
        "vocab_size": 154880, "num_attention_heads": 64, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "first_k_dense_replace": 3, "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "index_n_heads": 32, "index_topk": 2048, "indexer_types": null, "index_topk_freq": 4, "index_skip_topk_offset": 3,
    });
    parse_with_overrides("glm_moe_dsa", overrides).unwrap()
}
