//! The config of a whole model.

use checkpoint::peft::LinearSpec;

use super::feed_forward::MoeConfig;
use super::layer::LayerConfig;
use super::module::{LinearConfig, NormConfig};

/// The validated dimensions, constants and tensor names of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The `model_type` of `config.json`, for messages only.
    pub model_type: &'static str,
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the residual.
    pub hidden_size: usize,
    /// The maximum sequence length.
    pub max_position_embeddings: usize,
    /// The token ids that end a completion.
    pub eos_token_ids: Vec<u32>,
    /// The multiplier of the embeddings.
    pub embedding_scale: f32,
    /// The multiplier of each sublayer's output when it is added to the residual.
    pub residual_scale: f32,
    /// The multiplier of the logits.
    pub logit_scale: f32,
    /// Whether the embedding is also the LM head. A stored LM head overrides this.
    pub tie_word_embeddings: bool,
    /// The name of the embedding tensor.
    pub embedding_name: String,
    /// The name of the LM head tensor.
    pub lm_head_name: String,
    /// The decoder layers.
    pub layers: Vec<LayerConfig>,
    /// The norm after the last layer.
    pub final_norm: NormConfig,
    /// If set, a tensor whose name is this prefix followed by an index past the last layer belongs to a draft model
    /// for speculative decoding, and is not loaded.
    pub draft_layer_prefix: Option<&'static str>,
}

impl ModelConfig {
    /// Returns every linear layer that can take LoRA, in layer order.
    pub fn get_linear_configs(&self) -> Vec<&LinearConfig> {
        self.layers.iter().flat_map(LayerConfig::get_linear_configs).collect()
    }

    /// Returns the specs of [`Self::get_linear_configs`].
    pub fn get_linear_specs(&self) -> Vec<LinearSpec> {
        self.layers.iter().flat_map(LayerConfig::get_linear_specs).collect()
    }

    /// Iterates over the mixture-of-experts blocks, in layer order.
    pub fn get_moe_configs(&self) -> impl Iterator<Item = &MoeConfig> {
        self.layers.iter().filter_map(LayerConfig::get_moe_config)
    }

    /// Returns whether any layer has routed experts.
    pub fn has_experts(&self) -> bool {
        self.get_moe_configs().next().is_some()
    }

    /// Returns whether `tensor_name` belongs to a layer of [`Self::draft_layer_prefix`].
    pub(crate) fn is_draft_tensor(&self, tensor_name: &str) -> bool {
        let parse_layer_index = |prefix| tensor_name.strip_prefix(prefix)?.split('.').next()?.parse::<usize>().ok();
        self.draft_layer_prefix.and_then(parse_layer_index).is_some_and(|index| index >= self.layers.len())
    }
}
