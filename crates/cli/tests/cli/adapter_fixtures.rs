//! Random adapters, written without training.

use checkpoint::peft::{AdapterLayout, AdapterMetadata, LinearSpec, LoraRankConfig, LoraWeights, write_adapter};
use common::RngKey;
use engine::ModelFiles;
use nvfp4::Recipe;

use crate::project::Project;

#[derive(Clone, Copy)]
pub struct RandomAdapter {
    pub layout: AdapterLayout,
    /// The rank of each module of a fused layer, if the modules have separate A matrices.
    pub module_ranks: Option<[usize; 3]>,
    pub recipe: Option<Recipe>,
    /// The approximate norm of the update, relative to that of the weights.
    pub update_scale: f32,
}

pub const FUSED: RandomAdapter =
    RandomAdapter { layout: AdapterLayout::Peft, module_ranks: None, recipe: Some(Recipe::Plain), update_scale: 0.3 };
pub const SEPARATE: RandomAdapter =
    RandomAdapter { layout: AdapterLayout::PerExpert, module_ranks: Some([3, 5, 2]), ..FUSED };
pub const SHARED_OUTER: RandomAdapter = RandomAdapter { layout: AdapterLayout::Compact, ..FUSED };

impl RandomAdapter {
    /// Writes the directory `adapter`, with weights for every linear layer of the model in `base_directory`.
    pub fn write_files(self, project: &Project, base_directory: &str) {
        let base_model = project.get_path(base_directory).to_str().unwrap().to_owned();
        let specs = ModelFiles::open(&base_model).unwrap().config.get_linear_specs();
        let layers = specs.iter().map(|spec| (spec.clone(), self.create_weights(spec))).collect();
        let metadata = AdapterMetadata { base_model, recipe: self.recipe, ..AdapterMetadata::default() };
        write_adapter(&project.get_path("adapter"), &metadata, layers, self.layout).unwrap();
    }

    /// Returns random weights, with an update of zero for expert 1.
    pub fn create_weights(self, spec: &LinearSpec) -> LoraWeights {
        let ranks = self.module_ranks.map_or(vec![4], |ranks| ranks[..spec.modules.len()].to_vec());
        let rank_configs = ranks.iter().map(|&rank| LoraRankConfig { rank, alpha: 7.0 }).collect();
        let total_rank: usize = ranks.iter().sum();
        let key = RngKey::new(1).fold_in_name(&spec.qualified_name());
        let shared_outer = self.layout == AdapterLayout::Compact && spec.expert_count.is_some();
        let group_counts = spec.get_lora_group_counts(shared_outer);
        let a_bound = (3.0 / spec.input_size as f32).sqrt();
        let b_bound = self.update_scale / 2.0;
        let mut lora_a = key.fold_in(0).sample_uniform(group_counts.lora_a * total_rank * spec.input_size, a_bound);
        let mut lora_b = key.fold_in(1).sample_uniform(group_counts.lora_b * total_rank * spec.output_size(), b_bound);
        if spec.expert_count.is_some() {
            let per_expert_matrices = if spec.reads_residual { &mut lora_b } else { &mut lora_a };
            let matrix_size = per_expert_matrices.len() / spec.group_count();
            per_expert_matrices[matrix_size..2 * matrix_size].fill(0.0);
        }
        LoraWeights { rank_configs, shared_outer, lora_a, lora_b }
    }
}
