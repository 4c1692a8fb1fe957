//! GLM-5.2: multi-head latent attention over the top-k keys of a DSA indexer, and sigmoid-routed experts with a shared
//! expert after the first dense layers.

use checkpoint::peft::LinearModule;
use common::parse_json;
use distributed::ShardDimension;
use ops::{IndexerConfig, MlaConfig, QK_ROPE_HEAD_DIM};
use serde::Deserialize;
use serde_json::Value;

use super::shared::{
    DecoderKeys, LAYER_PREFIX, MAX_WIDTH, MoeKeys, Result, build_attention_input, build_attention_output, build_mlp,
    parse_layer_flags, validate_count, validate_positive, validate_setting, validate_supported, validate_width,
};
use crate::config::{
    ConfigError, FeedForwardConfig, IndexerLayerConfig, MixerConfig, MlaLayerConfig, ModelConfig, MoeConfig,
    NormConfig, RouterLayerConfig, RouterScoring,
};

pub const MODEL_TYPE: &str = "glm_moe_dsa";

/// The epsilon of the indexer's LayerNorm, which does not follow `rms_norm_eps`.
const INDEXER_NORM_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct GlmKeys {
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    v_head_dim: usize,
    index_n_heads: usize,
    index_topk: usize,
    index_topk_freq: Option<usize>,
    index_skip_topk_offset: Option<usize>,
    index_topk_pattern: Option<Value>,
    indexer_types: Option<Value>,
    first_k_dense_replace: Option<usize>,
    mlp_layer_types: Option<Value>,
    n_shared_experts: Option<usize>,
    routed_scaling_factor: Option<f32>,
}

pub fn parse_config(json: &Value) -> Result<ModelConfig> {
    validate_settings(json)?;
    let mut decoder = DecoderKeys::parse(json, &["indexed_attention", "deepseek_sparse_attention"])?;
    decoder.rms_norm_eps.get_or_insert(1e-5);
    let moe = MoeKeys::parse(json)?;
    let keys: GlmKeys = parse_json(json)?;
    let heads = keys.build_heads(decoder.num_attention_heads)?;
    let selection = IndexerConfig {
        head_count: validate_count("index_n_heads", Some(keys.index_n_heads), IndexerConfig::MAX_HEAD_COUNT)?,
        top_k: validate_count("index_topk", Some(keys.index_topk), IndexerConfig::MAX_TOP_K)?,
    };
    let has_indexer = keys.find_indexer_layers(decoder.num_hidden_layers)?;
    if !has_indexer[0] {
        return Err(ConfigError::FirstLayerWithoutIndexer);
    }
    let has_experts = keys.find_sparse_layers(decoder.num_hidden_layers)?;
    let routed_scaling_factor = validate_positive("routed_scaling_factor", keys.routed_scaling_factor.unwrap_or(2.5))?;

    let config = decoder.build_model(MODEL_TYPE, |layer_index, prefix| {
        let attention = build_mla(&decoder, prefix, heads, has_indexer[layer_index].then_some(selection))?;
        let feed_forward = match has_experts[layer_index] {
            true => build_moe(&decoder, &moe, prefix, keys.n_shared_experts.unwrap_or(1), routed_scaling_factor)?,
            false => decoder.build_dense_mlp(prefix)?,
        };
        decoder.build_layer(prefix, attention, feed_forward)
    })?;
    Ok(ModelConfig { draft_layer_prefix: Some(LAYER_PREFIX), ..config })
}

/// Rejects the variants of DeepSeek's architecture that are not implemented.
fn validate_settings(json: &Value) -> Result<()> {
    validate_setting(json, "qk_rope_head_dim", QK_ROPE_HEAD_DIM)?;
    validate_setting(json, "index_head_dim", IndexerConfig::HEAD_DIM)?;
    validate_setting(json, "rope_interleave", true)?;
    validate_setting(json, "indexer_rope_interleave", true)?;
    validate_setting(json, "scoring_func", "sigmoid")?;
    validate_setting(json, "topk_method", "noaux_tc")?;
    validate_setting(json, "n_group", 1)?;
    validate_setting(json, "topk_group", 1)?;
    validate_setting(json, "moe_layer_freq", 1)
}

impl GlmKeys {
    fn build_heads(&self, head_count: usize) -> Result<MlaConfig> {
        let qk_nope_head_dim = validate_width("qk_nope_head_dim", Some(self.qk_nope_head_dim))?;
        Ok(MlaConfig {
            kv_lora_rank: validate_supported("kv_lora_rank", self.kv_lora_rank, &MlaConfig::SUPPORTED_KV_LORA_RANKS)?,
            head_count: validate_count("num_attention_heads", Some(head_count), MlaConfig::MAX_HEAD_COUNT)?,
            q_lora_rank: validate_width("q_lora_rank", self.q_lora_rank)?,
            qk_nope_head_dim,
            v_head_dim: validate_width("v_head_dim", Some(self.v_head_dim))?,
            softmax_scale: ((qk_nope_head_dim + QK_ROPE_HEAD_DIM) as f32).powf(-0.5),
        })
    }

    /// Returns for each layer whether it has an indexer.
    fn find_indexer_layers(&self, layer_count: usize) -> Result<Vec<bool>> {
        match (&self.indexer_types, &self.index_topk_pattern) {
            (Some(types), _) => parse_layer_flags("indexer_types", types, "full", "shared", layer_count),
            (None, Some(Value::String(letters))) => {
                let types = letters.chars().map(String::from).collect();
                parse_layer_flags("index_topk_pattern", &types, "F", "S", layer_count)
            }
            (None, Some(types)) => parse_layer_flags("index_topk_pattern", types, "full", "shared", layer_count),
            (None, None) => {
                let offset = self.index_skip_topk_offset.unwrap_or(2);
                let period = self.index_topk_freq.unwrap_or(1).max(1);
                Ok((1..=layer_count).map(|ordinal| ordinal.saturating_sub(offset).is_multiple_of(period)).collect())
            }
        }
    }

    /// Returns for each layer whether it has routed experts.
    fn find_sparse_layers(&self, layer_count: usize) -> Result<Vec<bool>> {
        match &self.mlp_layer_types {
            Some(types) => parse_layer_flags("mlp_layer_types", types, "sparse", "dense", layer_count),
            None => Ok((0..layer_count).map(|index| index >= self.first_k_dense_replace.unwrap_or(3)).collect()),
        }
    }
}

fn build_mla(
    decoder: &DecoderKeys,
    prefix: &str,
    heads: MlaConfig,
    selection: Option<IndexerConfig>,
) -> Result<MixerConfig> {
    let parent = format!("{prefix}.self_attn");
    // As in vLLM, SGLang and Megatron-LM, the latent norms follow `rms_norm_eps`. transformers always uses 1e-6.
    let build_norm = |name: &str, size| decoder.build_norm(format!("{parent}.{name}"), size);

    let latent_modules = vec![
        LinearModule::new("q_a_proj", heads.q_lora_rank),
        LinearModule::new("kv_a_proj_with_mqa", heads.key_width()),
    ];
    let mut qkv_a_proj = build_attention_input(&parent, "fused_qkv_a_proj", latent_modules, decoder.hidden_size);
    // All heads read both latents.
    qkv_a_proj.shard_dimension = ShardDimension::Replicated;

    let query_module = LinearModule::new("q_b_proj", heads.head_count * (heads.qk_nope_head_dim + QK_ROPE_HEAD_DIM));
    let mut q_b_proj = build_attention_input(&parent, "q_b_proj", vec![query_module], heads.q_lora_rank);
    q_b_proj.spec.reads_residual = false;

    Ok(MixerConfig::Mla(MlaLayerConfig {
        heads,
        rope: decoder.build_rope(QK_ROPE_HEAD_DIM)?,
        qkv_a_proj,
        q_a_norm: build_norm("q_a_layernorm", heads.q_lora_rank)?,
        kv_a_norm: build_norm("kv_a_layernorm", heads.kv_lora_rank)?,
        q_b_proj,
        kv_b_proj_name: format!("{parent}.kv_b_proj.weight"),
        o_proj: build_attention_output(&parent, heads.head_count * heads.v_head_dim, decoder.hidden_size),
        indexer: selection.map(|selection| IndexerLayerConfig {
            selection,
            query_weight_name: format!("{parent}.indexer.wq_b.weight"),
            key_weight_name: format!("{parent}.indexer.wk.weight"),
            head_weight_name: format!("{parent}.indexer.weights_proj.weight"),
            key_norm: NormConfig {
                name: format!("{parent}.indexer.k_norm"),
                size: IndexerConfig::HEAD_DIM,
                epsilon: INDEXER_NORM_EPSILON,
            },
        }),
    }))
}

fn build_moe(
    decoder: &DecoderKeys,
    moe: &MoeKeys,
    prefix: &str,
    shared_expert_count: usize,
    routed_scaling_factor: f32,
) -> Result<FeedForwardConfig> {
    let parent = format!("{prefix}.mlp");
    let routing = moe.build_router_config("n_routed_experts", moe.norm_topk_prob.unwrap_or(true))?;
    let correction_bias_name = format!("{parent}.gate.e_score_correction_bias");
    let scoring = RouterScoring::Sigmoid { correction_bias_name, routed_scaling_factor };
    let expert_size = moe.get_expert_intermediate_size()?;
    let shared_size =
        expert_size * validate_count("n_shared_experts", Some(shared_expert_count), MAX_WIDTH / expert_size)?;
    Ok(FeedForwardConfig::Moe(MoeConfig {
        router: RouterLayerConfig {
            routing,
            weight_name: format!("{parent}.gate.weight"),
            alternative_weight_name: None,
            scoring,
        },
        experts: build_mlp(&parent, decoder.hidden_size, expert_size, Some(routing.expert_count)),
        shared_expert: Some(build_mlp(&format!("{parent}.shared_experts"), decoder.hidden_size, shared_size, None)),
    }))
}
