//! Qwen3-MoE: Qwen3's attention, and softmax-routed experts in the layers that the config selects.

use serde_json::Value;

use super::shared::{DecoderKeys, GqaOptions, MoeKeys, Result, build_mlp};
use crate::config::{FeedForwardConfig, ModelConfig, MoeConfig, RouterLayerConfig, RouterScoring};

pub const MODEL_TYPE: &str = "qwen3_moe";

const ATTENTION: GqaOptions = GqaOptions { has_qk_norms: true, default_head_dim: None, softmax_scale: None };

pub fn parse_config(json: &Value) -> Result<ModelConfig> {
    let decoder = DecoderKeys::parse(json, &["full_attention", "attention"])?;
    let moe = MoeKeys::parse(json)?;
    decoder.build_model(MODEL_TYPE, |layer_index, prefix| {
        let attention = decoder.build_gqa(prefix, ATTENTION)?;
        let feed_forward = match moe.is_sparse_layer(layer_index) {
            true => build_moe(&decoder, &moe, prefix)?,
            false => decoder.build_dense_mlp(prefix)?,
        };
        decoder.build_layer(prefix, attention, feed_forward)
    })
}

fn build_moe(decoder: &DecoderKeys, moe: &MoeKeys, prefix: &str) -> Result<FeedForwardConfig> {
    let parent = format!("{prefix}.mlp");
    let routing = moe.build_router_config("num_experts", moe.norm_topk_prob.unwrap_or(false))?;
    let intermediate_size = moe.get_expert_intermediate_size()?;
    Ok(FeedForwardConfig::Moe(MoeConfig {
        router: RouterLayerConfig {
            routing,
            weight_name: format!("{parent}.gate.weight"),
            alternative_weight_name: None,
            scoring: RouterScoring::Softmax,
        },
        experts: build_mlp(&parent, decoder.hidden_size, intermediate_size, Some(routing.expert_count)),
        shared_expert: None,
    }))
}
