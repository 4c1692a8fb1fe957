//! Which parallel configurations are valid for a model.

use distributed::{ParallelConfig, ParallelConfigError, ParallelSizes, validate_divisibility};
use ops::WIDTH_ALIGNMENT;

use super::feed_forward::{FeedForwardConfig, MlpConfig};
use super::layer::LayerConfig;
use super::mixer::MixerConfig;
use super::model::ModelConfig;
use crate::error::{Error, Result};

impl ModelConfig {
    /// Checks that `parallel_config` divides every layer and the number of ranks.
    pub fn validate_parallel_config(&self, parallel_config: ParallelConfig) -> Result<(), ParallelConfigError> {
        self.layers.iter().try_for_each(|layer| validate_layer(layer, parallel_config))?;
        parallel_config.validate_groups(self.has_experts())
    }

    /// Lists the valid configurations of `world_size` ranks, in the order of [`ParallelConfig::list_candidates`].
    pub fn list_parallel_configs(&self, world_size: usize) -> Vec<ParallelConfig> {
        let mut candidates = ParallelConfig::list_candidates(world_size);
        candidates.retain(|&candidate| self.validate_parallel_config(candidate).is_ok());
        candidates
    }

    /// Returns the first of [`Self::list_parallel_configs`] that has the requested `sizes`. The error names valid
    /// alternatives.
    pub fn select_parallel_config(&self, world_size: usize, sizes: ParallelSizes) -> Result<ParallelConfig> {
        let valid_configs = self.list_parallel_configs(world_size);
        if let Some(&selected) = valid_configs.iter().find(|&&config| sizes.is_satisfied_by(config)) {
            return Ok(selected);
        }
        let requested = ParallelConfig {
            world_size,
            tp_size: sizes.tp.unwrap_or(1),
            ep_size: sizes.ep.unwrap_or(1),
            etp_size: sizes.etp.unwrap_or(1),
        };
        let reason = self.validate_parallel_config(requested).expect_err("a valid configuration would be selected");
        let mut alternatives = Vec::new();
        if !world_size.is_power_of_two() {
            for nearby_world_size in [world_size.next_power_of_two() / 2, world_size.next_power_of_two()] {
                alternatives.extend(self.list_parallel_configs(nearby_world_size).first());
            }
        }
        alternatives.extend(valid_configs.into_iter().take(2));
        Err(Error::NoParallelConfig { reason, alternatives })
    }
}

fn validate_layer(layer: &LayerConfig, parallel_config: ParallelConfig) -> Result<(), ParallelConfigError> {
    let ParallelConfig { tp_size, ep_size, etp_size, .. } = parallel_config;
    match &layer.mixer {
        MixerConfig::Gqa(gqa) => validate_divisibility("tp", tp_size, gqa.heads.kv_head_count, "KV heads")?,
        MixerConfig::Mla(mla) => validate_divisibility("tp", tp_size, mla.heads.head_count, "attention heads")?,
    }
    match &layer.feed_forward {
        FeedForwardConfig::Dense(mlp) => validate_mlp_shards("tp", tp_size, mlp),
        FeedForwardConfig::Moe(moe) => {
            validate_divisibility("ep", ep_size, moe.router.routing.expert_count, "experts")?;
            validate_mlp_shards("etp", etp_size, &moe.experts)?;
            moe.shared_expert.iter().try_for_each(|mlp| validate_mlp_shards("tp", tp_size, mlp))
        }
    }
}

fn validate_mlp_shards(name: &'static str, size: usize, mlp: &MlpConfig) -> Result<(), ParallelConfigError> {
    let intermediate_size = mlp.intermediate_size;
    if intermediate_size.is_multiple_of(size * WIDTH_ALIGNMENT) {
        return Ok(());
    }
    Err(ParallelConfigError::MisalignedShard { name, size, intermediate_size, alignment: WIDTH_ALIGNMENT })
}
