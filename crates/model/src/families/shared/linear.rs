//! Builders of linear-layer configs.
//!
//! A layer's fused name seeds the RNG of its LoRA weights and names its optimizer state, so it must never change.

use checkpoint::peft::{LinearModule, LinearSpec, SublayerKind};
use distributed::ShardDimension;

use crate::config::{LinearConfig, MlpConfig};

/// Builds the attention projection that reads the hidden states. Tensor parallelism splits the outputs of `modules`.
pub fn build_attention_input(
    parent: &str,
    fused_name: &str,
    modules: Vec<LinearModule>,
    hidden_size: usize,
) -> LinearConfig {
    let spec = LinearSpec {
        parent: parent.to_owned(),
        fused_name: fused_name.to_owned(),
        modules,
        input_size: hidden_size,
        expert_count: None,
        sublayer: SublayerKind::Attention,
        reads_residual: true,
    };
    LinearConfig { spec, shard_dimension: ShardDimension::Outputs }
}

/// Builds `o_proj`, whose inputs tensor parallelism splits.
pub fn build_attention_output(parent: &str, input_size: usize, hidden_size: usize) -> LinearConfig {
    let spec = LinearSpec {
        parent: parent.to_owned(),
        fused_name: "o_proj".to_owned(),
        modules: vec![LinearModule::new("o_proj", hidden_size)],
        input_size,
        expert_count: None,
        sublayer: SublayerKind::Attention,
        reads_residual: false,
    };
    LinearConfig { spec, shard_dimension: ShardDimension::Inputs }
}

/// Builds an MLP with the modules `gate_proj`, `up_proj` and `down_proj`, or `expert_count` of them.
pub fn build_mlp(parent: &str, hidden_size: usize, intermediate_size: usize, expert_count: Option<usize>) -> MlpConfig {
    let gate_up = LinearSpec {
        parent: parent.to_owned(),
        fused_name: "gate_up_proj".to_owned(),
        modules: vec![
            LinearModule::new("gate_proj", intermediate_size),
            LinearModule::new("up_proj", intermediate_size),
        ],
        input_size: hidden_size,
        expert_count,
        sublayer: SublayerKind::Mlp,
        reads_residual: true,
    };
    let down = LinearSpec {
        parent: parent.to_owned(),
        fused_name: "down_proj".to_owned(),
        modules: vec![LinearModule::new("down_proj", hidden_size)],
        input_size: intermediate_size,
        expert_count,
        sublayer: SublayerKind::Mlp,
        reads_residual: false,
    };
    MlpConfig {
        intermediate_size,
        gate_up_proj: LinearConfig { spec: gate_up, shard_dimension: ShardDimension::Outputs },
        down_proj: LinearConfig { spec: down, shard_dimension: ShardDimension::Inputs },
    }
}
