//! The built-in model shapes for random weights.

use clap::ValueEnum;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ModelShape {
    /// The default on a GPU
    #[value(name = "qwen3-30b-a3b")]
    Qwen,
    /// The default on the CPU
    #[value(name = "granite-1b-a400m")]
    Granite,
    /// Only its first layers fit on one GPU, such as with --layers 5
    #[value(name = "glm-5.2")]
    Glm,
}

impl ModelShape {
    /// Returns the `config.json` of the shape.
    pub fn create_config(self) -> Value {
        match self {
            Self::Qwen => json!({
                "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936,
                "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
                "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true, "rope_theta": 1e6,
                "max_position_embeddings": 40960,
            }),
            Self::Granite => json!({
                "model_type": "granitemoe", "num_hidden_layers": 24, "hidden_size": 1024, "vocab_size": 49155,
                "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
                "intermediate_size": 512, "embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6,
                "attention_multiplier": 0.015625, "rope_theta": 1.5e6, "tie_word_embeddings": true,
                "max_position_embeddings": 131072,
            }),
            Self::Glm => json!({
                "model_type": "glm_moe_dsa", "num_hidden_layers": 78, "hidden_size": 6144, "vocab_size": 154880,
                "num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
                "v_head_dim": 256, "index_n_heads": 32, "index_topk": 2048, "index_topk_freq": 4,
                "index_skip_topk_offset": 3, "first_k_dense_replace": 3, "intermediate_size": 12288,
                "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "rope_theta": 8e6,
                "max_position_embeddings": 1048576,
            }),
        }
    }
}
