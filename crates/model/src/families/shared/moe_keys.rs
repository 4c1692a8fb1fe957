//! The keys of `config.json` that describe routed experts.

use common::parse_json;
use ops::RouterConfig;
use serde::Deserialize;
use serde_json::Value;

use super::validation::{Result, validate_count, validate_width};

/// The mixture-of-experts keys. Versions of transformers differ in which key holds the expert count.
#[derive(Deserialize)]
pub struct MoeKeys {
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    n_routed_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
    pub norm_topk_prob: Option<bool>,
}

impl MoeKeys {
    pub fn parse(json: &Value) -> Result<Self> {
        Ok(parse_json(json)?)
    }

    /// Returns whether `decoder_sparse_step` and `mlp_only_layers` give the layer routed experts.
    pub fn is_sparse_layer(&self, layer_index: usize) -> bool {
        (layer_index + 1).is_multiple_of(self.decoder_sparse_step.unwrap_or(1))
            && !self.mlp_only_layers.as_ref().is_some_and(|dense_layers| dense_layers.contains(&layer_index))
    }

    /// Validates the expert count, which errors call `expert_count_key`, and the number of experts per token.
    pub fn build_router_config(&self, expert_count_key: &'static str, renormalize: bool) -> Result<RouterConfig> {
        let expert_count = self.num_experts.or(self.num_local_experts).or(self.n_routed_experts);
        let expert_count = validate_count(expert_count_key, expert_count, RouterConfig::MAX_EXPERT_COUNT)?;
        let max_top_k = expert_count.min(RouterConfig::MAX_TOP_K);
        let top_k = validate_count("num_experts_per_tok", self.num_experts_per_tok, max_top_k)?;
        Ok(RouterConfig { expert_count, top_k, renormalize })
    }

    /// Returns the validated `moe_intermediate_size`.
    pub fn get_expert_intermediate_size(&self) -> Result<usize> {
        validate_width("moe_intermediate_size", self.moe_intermediate_size)
    }
}
