//! Qwen3: Llama with an RMSNorm on each query head and each key head.

use serde_json::Value;

use super::shared::{DecoderKeys, GqaOptions, Result};
use crate::config::ModelConfig;

pub const MODEL_TYPE: &str = "qwen3";

const ATTENTION: GqaOptions = GqaOptions { has_qk_norms: true, default_head_dim: Some(128), softmax_scale: None };

pub fn parse_config(json: &Value) -> Result<ModelConfig> {
    let decoder = DecoderKeys::parse(json, &["full_attention", "attention"])?;
    decoder.build_model(MODEL_TYPE, |_, prefix| {
        decoder.build_layer(prefix, decoder.build_gqa(prefix, ATTENTION)?, decoder.build_dense_mlp(prefix)?)
    })
}
