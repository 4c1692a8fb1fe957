//! The keys of `config.json` and the module names that transformers' Llama established.

use checkpoint::peft::LinearModule;
use common::parse_json;
use ops::GqaConfig;
use serde::Deserialize;
use serde_json::Value;

use super::linear::{build_attention_input, build_attention_output, build_mlp};
use super::validation::{
    Result, validate_count, validate_positive, validate_setting, validate_supported, validate_width,
};
use crate::config::{
    ConfigError, FeedForwardConfig, GqaLayerConfig, LayerConfig, MixerConfig, ModelConfig, NormConfig, QkNormConfig,
    RopeConfig,
};

/// The prefix of a layer's tensor names, which the layer index follows.
pub const LAYER_PREFIX: &str = "model.layers.";

const MAX_LAYER_COUNT: usize = 1024;
const MAX_HEAD_COUNT: usize = 1024;
const MAX_VOCAB_SIZE: usize = 1 << 21;

/// The keys that all families have.
#[derive(Deserialize)]
pub struct DecoderKeys {
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub rms_norm_eps: Option<f32>,
    vocab_size: usize,
    max_position_embeddings: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    intermediate_size: Option<usize>,
    rope_theta: Option<f32>,
    rope_parameters: Option<RopeKeys>,
    tie_word_embeddings: Option<bool>,
    #[serde(default)]
    eos_token_id: Value,
}

#[derive(Deserialize)]
struct RopeKeys {
    rope_theta: Option<f32>,
}

/// How a family's grouped-query attention differs from Llama's.
#[derive(Clone, Copy, Default)]
pub struct GqaOptions {
    /// Whether each query head and each key head has an RMSNorm.
    pub has_qk_norms: bool,
    /// The `head_dim` of a config without that key. `None` means `hidden_size / num_attention_heads`.
    pub default_head_dim: Option<usize>,
    /// The multiplier of attention scores. `None` means `1 / sqrt(head_dim)`.
    pub softmax_scale: Option<f32>,
}

impl DecoderKeys {
    /// Parses `json`, and rejects every setting that would change the arithmetic. `layer_types` may contain only
    /// `layer_type_names`, which are the present and the former names of one type.
    pub fn parse(json: &Value, layer_type_names: &[&str]) -> Result<Self> {
        validate_setting(json, "hidden_act", "silu")?;
        for key in ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"] {
            validate_setting(json, key, false)?;
        }
        for key in ["rope_scaling.type", "rope_scaling.rope_type", "rope_parameters.type", "rope_parameters.rope_type"]
        {
            validate_setting(json, key, "default")?;
        }
        for key in ["rope_parameters.partial_rotary_factor", "partial_rotary_factor"] {
            validate_setting(json, key, 1)?;
        }
        for (layer_index, layer_type) in json["layer_types"].as_array().into_iter().flatten().enumerate() {
            let name = layer_type_names.iter().find(|name| layer_type == *name).unwrap_or(&layer_type_names[0]);
            validate_setting(json, &format!("layer_types.{layer_index}"), *name)?;
        }
        let keys: Self = parse_json(json)?;
        validate_width("hidden_size", Some(keys.hidden_size))?;
        validate_count("num_attention_heads", Some(keys.num_attention_heads), MAX_HEAD_COUNT)?;
        validate_count("num_hidden_layers", Some(keys.num_hidden_layers), MAX_LAYER_COUNT)?;
        validate_count("vocab_size", Some(keys.vocab_size), MAX_VOCAB_SIZE)?;
        Ok(keys)
    }

    /// Builds a model whose layer `index` is `build_layer(index, "model.layers.{index}")`. All its multipliers are 1.
    pub fn build_model(
        &self,
        model_type: &'static str,
        build_layer: impl Fn(usize, &str) -> Result<LayerConfig>,
    ) -> Result<ModelConfig> {
        let layers = (0..self.num_hidden_layers).map(|index| build_layer(index, &format!("{LAYER_PREFIX}{index}")));
        Ok(ModelConfig {
            model_type,
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            max_position_embeddings: self.max_position_embeddings,
            layers: layers.collect::<Result<_>>()?,
            eos_token_ids: parse_eos_token_ids(&self.eos_token_id)?,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            tie_word_embeddings: self.tie_word_embeddings.unwrap_or(false),
            embedding_name: "model.embed_tokens.weight".to_owned(),
            lm_head_name: "lm_head.weight".to_owned(),
            final_norm: self.build_norm("model.norm".to_owned(), self.hidden_size)?,
            draft_layer_prefix: None,
        })
    }

    /// Builds a layer with the norms `input_layernorm` and `post_attention_layernorm`.
    pub fn build_layer(
        &self,
        prefix: &str,
        mixer: MixerConfig,
        feed_forward: FeedForwardConfig,
    ) -> Result<LayerConfig> {
        Ok(LayerConfig {
            mixer_norm: self.build_norm(format!("{prefix}.input_layernorm"), self.hidden_size)?,
            mixer,
            feed_forward_norm: self.build_norm(format!("{prefix}.post_attention_layernorm"), self.hidden_size)?,
            feed_forward,
        })
    }

    /// Builds the grouped-query attention `self_attn` of the layer `prefix`.
    pub fn build_gqa(&self, prefix: &str, options: GqaOptions) -> Result<MixerConfig> {
        let query_head_count = self.num_attention_heads;
        let kv_head_count = self.num_key_value_heads.unwrap_or(query_head_count);
        if !query_head_count.is_multiple_of(kv_head_count) {
            return Err(ConfigError::UnevenHeadGroups { kv_head_count, query_head_count });
        }
        let head_dim = self.head_dim.or(options.default_head_dim).unwrap_or(self.hidden_size / query_head_count);
        let head_dim = validate_supported("head_dim", head_dim, &GqaConfig::SUPPORTED_HEAD_DIMS)?;
        let softmax_scale = options.softmax_scale.unwrap_or((head_dim as f32).powf(-0.5));

        let parent = format!("{prefix}.self_attn");
        let build_qk_norms = || -> Result<_> {
            Ok(QkNormConfig {
                query: self.build_norm(format!("{parent}.q_norm"), head_dim)?,
                key: self.build_norm(format!("{parent}.k_norm"), head_dim)?,
            })
        };
        let qkv_modules = vec![
            LinearModule::new("q_proj", query_head_count * head_dim),
            LinearModule::new("k_proj", kv_head_count * head_dim),
            LinearModule::new("v_proj", kv_head_count * head_dim),
        ];
        Ok(MixerConfig::Gqa(GqaLayerConfig {
            heads: GqaConfig { query_head_count, kv_head_count, head_dim, softmax_scale },
            rope: self.build_rope(head_dim)?,
            qk_norms: options.has_qk_norms.then(build_qk_norms).transpose()?,
            qkv_proj: build_attention_input(&parent, "qkv_proj", qkv_modules, self.hidden_size),
            o_proj: build_attention_output(&parent, query_head_count * head_dim, self.hidden_size),
        }))
    }

    /// Builds the dense `mlp` of the layer `prefix`.
    pub fn build_dense_mlp(&self, prefix: &str) -> Result<FeedForwardConfig> {
        let mlp = build_mlp(&format!("{prefix}.mlp"), self.hidden_size, self.get_intermediate_size()?, None);
        Ok(FeedForwardConfig::Dense(mlp))
    }

    /// Returns the validated `intermediate_size`.
    pub fn get_intermediate_size(&self) -> Result<usize> {
        validate_width("intermediate_size", self.intermediate_size)
    }

    /// Builds unscaled RoPE over `rotary_dim` elements.
    pub fn build_rope(&self, rotary_dim: usize) -> Result<RopeConfig> {
        let theta = self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta);
        Ok(RopeConfig { theta: validate_positive("rope_theta", theta.unwrap_or(10_000.0))?, rotary_dim })
    }

    /// Builds an RMSNorm whose epsilon is `rms_norm_eps`.
    pub fn build_norm(&self, name: String, size: usize) -> Result<NormConfig> {
        Ok(NormConfig { name, size, epsilon: validate_positive("rms_norm_eps", self.rms_norm_eps.unwrap_or(1e-6))? })
    }
}

/// Parses the value of `eos_token_id`: null, one token id or a list.
pub fn parse_eos_token_ids(value: &Value) -> Result<Vec<u32>> {
    let token_ids = match value {
        Value::Null => &[],
        Value::Array(token_ids) => token_ids.as_slice(),
        token_id => std::slice::from_ref(token_id),
    };
    token_ids.iter().map(|token_id| u32::deserialize(token_id).map_err(ConfigError::InvalidEosTokenId)).collect()
}
