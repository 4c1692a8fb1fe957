//! Parsing helpers for the keys and module names that several families share.

mod decoder_keys;
mod linear;
mod moe_keys;
mod validation;

pub use decoder_keys::{DecoderKeys, GqaOptions, LAYER_PREFIX, parse_eos_token_ids};
pub use linear::{build_attention_input, build_attention_output, build_mlp};
pub use moe_keys::MoeKeys;
pub use validation::{
    MAX_WIDTH, Result, parse_layer_flags, validate_count, validate_positive, validate_setting, validate_supported,
    validate_width,
};
