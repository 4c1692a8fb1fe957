//! The origins of an adapter's values.

use std::path::PathBuf;

use checkpoint::peft::{AdapterReader, LinearSpec, LoraRankConfig};
use common::RngKey;
use distributed::{ParallelRank, ShardedTensorSpec};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::spec::{LoraSpec, LoraTargets};
use crate::config::ModelConfig;
use crate::error::Result;

/// What every rank creates its shard of an adapter from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdapterSource {
    /// Random values. Modules that read the same input share A, which is uniform within `1 / sqrt(input_size)` as in
    /// PEFT.
    Random {
        /// The layers to adapt.
        targets: LoraTargets,
        /// The rank and alpha of every layer.
        rank_config: LoraRankConfig,
        /// The key that determines the values.
        key: RngKey,
        /// The bound of the uniform values of B. With 0, the adapter starts as the base model.
        b_bound: f32,
    },
    /// A PEFT directory, which every rank must be able to read.
    Directory(PathBuf),
}

impl AdapterSource {
    /// Returns the spec of every adapted layer of the model `config`. For a directory, this reads all weights, because
    /// only their values show which matrices are shared.
    pub fn get_specs(&self, config: &ModelConfig) -> Result<Vec<LoraSpec>> {
        let linear_specs = config.get_linear_specs();
        match self {
            &Self::Random { targets, rank_config, .. } => Ok(linear_specs
                .iter()
                .filter_map(|linear| LoraSpec::from_targets(linear, targets, rank_config))
                .collect()),
            Self::Directory(directory) => {
                let reader = AdapterReader::open(directory, &linear_specs)?;
                let read_spec = |linear: &LinearSpec| {
                    Ok(reader.read_weights(linear)?.map(|weights| LoraSpec {
                        linear: linear.clone(),
                        rank_configs: weights.rank_configs,
                        shared_outer: weights.shared_outer,
                    }))
                };
                // The results are collected in order first, so that the same error is always the one reported.
                let results: Vec<Result<_>> = linear_specs.par_iter().map(read_spec).collect();
                results.into_iter().filter_map(Result::transpose).collect()
            }
        }
    }
}

/// Samples the shard of `spec` that `rank` holds, uniformly within `bound`. Each value is keyed by its global index, so
/// the global tensor does not depend on the parallel configuration.
pub(crate) fn sample_local_values(spec: &ShardedTensorSpec, rank: ParallelRank, key: RngKey, bound: f32) -> Vec<f32> {
    let element_count = spec.get_local_shape(rank).element_count();
    if bound == 0.0 {
        return vec![0.0; element_count];
    }
    let mut values = Vec::with_capacity(element_count);
    for range in spec.get_local_element_ranges(rank) {
        values.extend(range.map(|index| key.fold_in(index as u64).sample_symmetric() * bound));
    }
    values
}
