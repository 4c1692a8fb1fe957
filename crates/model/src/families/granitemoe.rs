//! Granite MoE: Llama's attention, softmax-routed experts stacked in two tensors, and four constant multipliers.

use common::parse_json;
use serde::Deserialize;
use serde_json::Value;

use super::shared::{DecoderKeys, GqaOptions, MoeKeys, Result, build_mlp, validate_positive};
use crate::config::{FeedForwardConfig, ModelConfig, MoeConfig, RouterLayerConfig, RouterScoring};

pub const MODEL_TYPE: &str = "granitemoe";

#[derive(Deserialize)]
struct MultiplierKeys {
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

pub fn parse_config(json: &Value) -> Result<ModelConfig> {
    let decoder = DecoderKeys::parse(json, &["full_attention", "attention"])?;
    let moe = MoeKeys::parse(json)?;
    let multipliers: MultiplierKeys = parse_json(json)?;
    let softmax_scale = validate_positive("attention_multiplier", multipliers.attention_multiplier.unwrap_or(1.0))?;
    let attention_options = GqaOptions { softmax_scale: Some(softmax_scale), ..GqaOptions::default() };
    let config = decoder.build_model(MODEL_TYPE, |layer_index, prefix| {
        let attention = decoder.build_gqa(prefix, attention_options)?;
        let feed_forward = match moe.is_sparse_layer(layer_index) {
            true => build_moe(&decoder, &moe, prefix)?,
            false => decoder.build_dense_mlp(prefix)?,
        };
        decoder.build_layer(prefix, attention, feed_forward)
    })?;
    Ok(ModelConfig {
        embedding_scale: multipliers.embedding_multiplier.unwrap_or(1.0),
        residual_scale: multipliers.residual_multiplier.unwrap_or(1.0),
        logit_scale: 1.0 / validate_positive("logits_scaling", multipliers.logits_scaling.unwrap_or(1.0))?,
        ..config
    })
}

fn build_moe(decoder: &DecoderKeys, moe: &MoeKeys, prefix: &str) -> Result<FeedForwardConfig> {
    let parent = format!("{prefix}.block_sparse_moe");
    // The softmax covers only the selected experts, regardless of `norm_topk_prob`.
    let routing = moe.build_router_config("num_experts", true)?;
    let weight_name = format!("{parent}.router.layer.weight");
    let alternative_weight_name = Some(format!("{parent}.router.weight"));
    let experts = build_mlp(&parent, decoder.hidden_size, decoder.get_intermediate_size()?, Some(routing.expert_count));
    Ok(FeedForwardConfig::Moe(MoeConfig {
        router: RouterLayerConfig { routing, weight_name, alternative_weight_name, scoring: RouterScoring::Softmax },
        experts,
        shared_expert: None,
    }))
}
