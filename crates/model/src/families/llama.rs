//! Llama: grouped-query attention and a dense MLP in every layer.

use serde_json::Value;

use super::shared::{DecoderKeys, GqaOptions, Result};
use crate::config::ModelConfig;

pub const MODEL_TYPE: &str = "llama";

pub fn parse_config(json: &Value) -> Result<ModelConfig> {
    let decoder = DecoderKeys::parse(json, &["full_attention", "attention"])?;
    decoder.build_model(MODEL_TYPE, |_, prefix| {
        decoder.build_layer(prefix, decoder.build_gqa(prefix, GqaOptions::default())?, decoder.build_dense_mlp(prefix)?)
    })
}
