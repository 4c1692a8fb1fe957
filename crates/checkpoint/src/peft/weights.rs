//! The unsharded LoRA weights of one linear layer, in host memory.

use serde::{Deserialize, Serialize};

use super::linear_spec::LinearSpec;

/// A contiguous range of LoRA ranks with one scale, `alpha / rank`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoraRankConfig {
    /// PEFT's `r`. It is 0 for a module without LoRA weights.
    pub rank: usize,
    /// PEFT's `lora_alpha`.
    pub alpha: f64,
}

impl LoraRankConfig {
    /// The maximum supported `rank`.
    pub const MAX_RANK: usize = 256;

    /// Returns the coefficient of the update, `alpha / rank`.
    pub fn scale(self) -> f64 {
        self.alpha / self.rank as f64
    }
}

/// The update `B * diag(scales) * A` of a linear layer.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraWeights {
    /// One config if all modules share A. Otherwise there is one per module, and B is block-diagonal.
    pub rank_configs: Vec<LoraRankConfig>,
    /// Whether the matrix that faces the residual stream has one group, which all experts share.
    pub shared_outer: bool,
    /// A, of shape `[group_count, total_rank, input_size]`.
    pub lora_a: Vec<f32>,
    /// B, of shape `[group_count, output_size, total_rank]`.
    pub lora_b: Vec<f32>,
}

/// The LoRA weights of one module, of one expert or of several.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModuleLoraWeights {
    /// A, of shape `[rank, input_size]` per expert.
    pub lora_a: Vec<f32>,
    /// B, of shape `[output_size, rank]` per expert.
    pub lora_b: Vec<f32>,
}

impl LoraWeights {
    /// Creates all-zero weights for the layer `spec`.
    pub fn zeros(spec: &LinearSpec, rank_configs: Vec<LoraRankConfig>, shared_outer: bool) -> Self {
        let total_rank: usize = rank_configs.iter().map(|config| config.rank).sum();
        let group_counts = spec.get_lora_group_counts(shared_outer);
        Self {
            rank_configs,
            shared_outer,
            lora_a: vec![0.0; group_counts.lora_a * total_rank * spec.input_size],
            lora_b: vec![0.0; group_counts.lora_b * spec.output_size() * total_rank],
        }
    }

    /// Returns the sum of the ranks of all configs.
    pub fn total_rank(&self) -> usize {
        self.rank_configs.iter().map(|config| config.rank).sum()
    }

    /// Returns the rank and alpha of the module at `module_index`.
    pub fn get_module_rank_config(&self, module_index: usize) -> LoraRankConfig {
        self.rank_configs[self.get_config_index(module_index)]
    }

    /// Returns the offset, along the rank dimension, of the module at `module_index`.
    pub fn get_module_rank_offset(&self, module_index: usize) -> usize {
        self.rank_configs[..self.get_config_index(module_index)].iter().map(|config| config.rank).sum()
    }

    fn get_config_index(&self, module_index: usize) -> usize {
        module_index.min(self.rank_configs.len() - 1)
    }

    /// Copies A and B of the module at `module_index` of the expert at `group_index`.
    pub fn extract_module_weights(
        &self,
        spec: &LinearSpec,
        group_index: usize,
        module_index: usize,
    ) -> ModuleLoraWeights {
        let total_rank = self.total_rank();
        let rank = self.get_module_rank_config(module_index).rank;
        let rank_offset = self.get_module_rank_offset(module_index);
        let group_counts = spec.get_lora_group_counts(self.shared_outer);
        let a_offset = (group_index % group_counts.lora_a * total_rank + rank_offset) * spec.input_size;
        let b_offset = group_index % group_counts.lora_b * spec.output_size() * total_rank;
        let rows = spec.get_module_rows(module_index);
        let b_rows = self.lora_b[b_offset..].chunks(total_rank).take(rows.end).skip(rows.start);
        ModuleLoraWeights {
            lora_a: self.lora_a[a_offset..][..rank * spec.input_size].to_vec(),
            lora_b: Vec::from_iter(b_rows.map(|row| &row[rank_offset..][..rank])).concat(),
        }
    }

    /// Returns the matrix that faces the residual stream.
    pub(super) fn get_outer_matrix_mut(&mut self, spec: &LinearSpec) -> &mut Vec<f32> {
        if spec.reads_residual { &mut self.lora_a } else { &mut self.lora_b }
    }
}
