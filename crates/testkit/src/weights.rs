//! Random weights under the tensor names of Hub checkpoints.
//!
//! The names and shapes are written here independently of the `model` crate, so that tests check its loader.

use checkpoint::HostTensor;
use common::RngKey;
use half::bf16;
use serde_json::{Value, json};

use crate::config::get_size;

/// The name of a module, or of a bias, and the shape of its tensor.
struct ParameterShape {
    name: String,
    shape: Vec<usize>,
}

impl ParameterShape {
    fn new(name: &str, shape: &[usize]) -> Self {
        Self { name: name.to_owned(), shape: shape.to_vec() }
    }

    fn with_prefix(self, prefix: &str) -> Self {
        Self { name: format!("{prefix}.{}", self.name), ..self }
    }
}

/// Creates random weights for `config`. The values of a tensor depend only on its name and shape.
pub fn create_tensors(config: &Value) -> Vec<HostTensor<bf16>> {
    let hidden_size = get_size(config, "hidden_size");
    let embedding_shape = [get_size(config, "vocab_size"), hidden_size];
    let mut parameters = vec![
        ParameterShape::new("model.embed_tokens", &embedding_shape),
        ParameterShape::new("model.norm", &[hidden_size]),
    ];
    if config["tie_word_embeddings"] == false {
        parameters.push(ParameterShape::new("lm_head", &embedding_shape));
    }
    for layer_index in 0..get_size(config, "num_hidden_layers") {
        let norms =
            ["input_layernorm", "post_attention_layernorm"].map(|name| ParameterShape::new(name, &[hidden_size]));
        let attention = match config["model_type"] == "glm_moe_dsa" {
            true => list_mla_parameters(config, layer_index),
            false => list_gqa_parameters(config),
        };
        let attention = attention.into_iter().map(|parameter| parameter.with_prefix("self_attn"));
        let layer = norms.into_iter().chain(attention).chain(list_feed_forward_parameters(config, layer_index));
        parameters.extend(layer.map(|parameter| parameter.with_prefix(&format!("model.layers.{layer_index}"))));
    }
    parameters.into_iter().map(create_random_tensor).collect()
}

fn create_random_tensor(ParameterShape { name, shape }: ParameterShape) -> HostTensor<bf16> {
    let is_vector = shape.len() == 1;
    let mean = if is_vector { 1.0 } else { 0.0 };
    let bound = if is_vector { 0.3 } else { (3.0 / shape[shape.len() - 1] as f32).sqrt() };
    let offsets = RngKey::new(0).fold_in_name(&name).sample_uniform(shape.iter().product(), bound);
    HostTensor {
        name: if name.ends_with("bias") { name } else { name + ".weight" },
        shape,
        values: offsets.into_iter().map(|offset| bf16::from_f32(mean + offset)).collect(),
    }
}

fn list_feed_forward_parameters(config: &Value, layer_index: usize) -> Vec<ParameterShape> {
    let hidden_size = get_size(config, "hidden_size");
    let list_mlp_parameters = |module: &str, size_key: &str| {
        let intermediate_size = get_size(config, size_key);
        let projections = [
            ParameterShape::new("gate_proj", &[intermediate_size, hidden_size]),
            ParameterShape::new("up_proj", &[intermediate_size, hidden_size]),
            ParameterShape::new("down_proj", &[hidden_size, intermediate_size]),
        ];
        projections.map(|projection| projection.with_prefix(module))
    };
    let list_expert_parameters = |index| list_mlp_parameters(&format!("mlp.experts.{index}"), "moe_intermediate_size");
    let is_mlp_only = config["mlp_only_layers"].as_array().is_some_and(|layers| layers.contains(&json!(layer_index)));
    match config["model_type"].as_str().unwrap() {
        "granitemoe" => {
            let expert_count = get_size(config, "num_local_experts");
            let intermediate_size = get_size(config, "intermediate_size");
            vec![
                ParameterShape::new("block_sparse_moe.router.layer", &[expert_count, hidden_size]),
                ParameterShape::new(
                    "block_sparse_moe.input_linear",
                    &[expert_count, 2 * intermediate_size, hidden_size],
                ),
                ParameterShape::new("block_sparse_moe.output_linear", &[expert_count, hidden_size, intermediate_size]),
            ]
        }
        "qwen3_moe" if !is_mlp_only => {
            let expert_count = get_size(config, "num_experts");
            let mut parameters = vec![ParameterShape::new("mlp.gate", &[expert_count, hidden_size])];
            parameters.extend((0..expert_count).flat_map(list_expert_parameters));
            parameters
        }
        "glm_moe_dsa" if layer_index >= get_size(config, "first_k_dense_replace") => {
            let expert_count = get_size(config, "n_routed_experts");
            let mut parameters = vec![
                ParameterShape::new("mlp.gate", &[expert_count, hidden_size]),
                ParameterShape::new("mlp.gate.e_score_correction_bias", &[expert_count]),
            ];
            parameters.extend((0..expert_count).flat_map(list_expert_parameters));
            parameters.extend(list_mlp_parameters("mlp.shared_experts", "moe_intermediate_size"));
            parameters
        }
        _ => list_mlp_parameters("mlp", "intermediate_size").into(),
    }
}

fn list_gqa_parameters(config: &Value) -> Vec<ParameterShape> {
    let hidden_size = get_size(config, "hidden_size");
    let head_dim = get_size(config, "head_dim");
    let query_size = get_size(config, "num_attention_heads") * head_dim;
    let kv_size = get_size(config, "num_key_value_heads") * head_dim;
    let mut parameters = vec![
        ParameterShape::new("q_proj", &[query_size, hidden_size]),
        ParameterShape::new("k_proj", &[kv_size, hidden_size]),
        ParameterShape::new("v_proj", &[kv_size, hidden_size]),
        ParameterShape::new("o_proj", &[hidden_size, query_size]),
    ];
    if config["model_type"].as_str().unwrap().starts_with("qwen3") {
        parameters.extend(["q_norm", "k_norm"].map(|name| ParameterShape::new(name, &[head_dim])));
    }
    parameters
}

fn list_mla_parameters(config: &Value, layer_index: usize) -> Vec<ParameterShape> {
    let hidden_size = get_size(config, "hidden_size");
    let head_count = get_size(config, "num_attention_heads");
    let q_lora_rank = get_size(config, "q_lora_rank");
    let kv_lora_rank = get_size(config, "kv_lora_rank");
    let qk_nope_head_dim = get_size(config, "qk_nope_head_dim");
    let qk_rope_head_dim = get_size(config, "qk_rope_head_dim");
    let v_head_dim = get_size(config, "v_head_dim");
    let mut parameters = vec![
        ParameterShape::new("q_a_proj", &[q_lora_rank, hidden_size]),
        ParameterShape::new("q_a_layernorm", &[q_lora_rank]),
        ParameterShape::new("q_b_proj", &[head_count * (qk_nope_head_dim + qk_rope_head_dim), q_lora_rank]),
        ParameterShape::new("kv_a_proj_with_mqa", &[kv_lora_rank + qk_rope_head_dim, hidden_size]),
        ParameterShape::new("kv_a_layernorm", &[kv_lora_rank]),
        ParameterShape::new("kv_b_proj", &[head_count * (qk_nope_head_dim + v_head_dim), kv_lora_rank]),
        ParameterShape::new("o_proj", &[hidden_size, head_count * v_head_dim]),
    ];
    if config["indexer_types"][layer_index] == "full" {
        let index_head_count = get_size(config, "index_n_heads");
        let index_head_dim = get_size(config, "index_head_dim");
        parameters.extend([
            ParameterShape::new("indexer.wq_b", &[index_head_count * index_head_dim, q_lora_rank]),
            ParameterShape::new("indexer.wk", &[index_head_dim, hidden_size]),
            ParameterShape::new("indexer.k_norm", &[index_head_dim]),
            ParameterShape::new("indexer.k_norm.bias", &[index_head_dim]),
            ParameterShape::new("indexer.weights_proj", &[index_head_count, hidden_size]),
        ]);
    }
    parameters
}
