//! The constructors of [`LoraAdapter`], which create one rank's shard for a loaded model.

use std::collections::HashMap;
use std::path::Path;

use checkpoint::peft::AdapterReader;
use ops::Device;
use rayon::prelude::*;

use crate::config::LinearConfig;
use crate::decoder::Model;
use crate::error::Result;
use crate::lora::{AdapterMode, AdapterSource, LoraAdapter, LoraLayer, LoraSpec, LoraValues, sample_local_values};

/// The LoRA weights of one linear layer on the host.
struct HostLoraLayer {
    spec: LoraSpec,
    /// `None` stands for zeros.
    local_values: Option<LoraValues>,
}

impl<D: Device> LoraAdapter<D> {
    /// Returns an adapter without weights, which gives the base model.
    pub fn empty(model: &Model<D>) -> Self {
        Self::new(model.config().get_linear_configs().iter().map(|_| None).collect(), AdapterMode::Inference)
    }

    /// Loads this rank's shard of the adapter `source`.
    pub fn load(model: &Model<D>, source: &AdapterSource, mode: AdapterMode) -> Result<Self> {
        if !D::HAS_STORAGE {
            return Self::from_specs(model, &source.get_specs(model.config())?, mode);
        }
        let rank = model.rank();
        match *source {
            AdapterSource::Directory(ref directory) => Self::read_directory(model, directory, mode),
            AdapterSource::Random { targets, rank_config, key, b_bound } => {
                Self::build_layers(model, mode, rayon::current_num_threads(), |linear| {
                    Ok(LoraSpec::from_targets(&linear.spec, targets, rank_config).map(|spec| {
                        let tensors = spec.get_tensor_specs(linear.shard_dimension);
                        let key = key.fold_in_name(&linear.spec.qualified_name());
                        let a_bound = (linear.spec.input_size as f32).sqrt().recip();
                        let lora_a = sample_local_values(&tensors.lora_a, rank, key.fold_in_name("A"), a_bound);
                        let lora_b = sample_local_values(&tensors.lora_b, rank, key.fold_in_name("B"), b_bound);
                        HostLoraLayer { spec, local_values: Some(LoraValues { lora_a, lora_b }) }
                    }))
                })
            }
        }
    }

    /// Allocates an adapter of zeros with the dimensions of `specs`, which must describe linear layers of `model`.
    pub fn from_specs(model: &Model<D>, specs: &[LoraSpec], mode: AdapterMode) -> Result<Self> {
        let specs_by_linear: HashMap<_, _> = specs.iter().map(|spec| (&spec.linear, spec)).collect();
        let adapter = Self::build_layers(model, mode, 1, |linear| {
            Ok(specs_by_linear.get(&linear.spec).map(|&spec| HostLoraLayer { spec: spec.clone(), local_values: None }))
        })?;
        assert_eq!(adapter.get_specs().len(), specs.len(), "a spec belongs to another model");
        Ok(adapter)
    }

    fn read_directory(model: &Model<D>, directory: &Path, mode: AdapterMode) -> Result<Self> {
        /// Every rank reads the global weights of a layer, because only those show which matrices are shared. All ranks
        /// of a node do so at the same time, so this bounds their host memory.
        const MAX_CONCURRENCY_PER_RANK: usize = 4;
        let reader = AdapterReader::open(directory, &model.config().get_linear_specs())?;
        let rank = model.rank();
        let max_concurrency = match rank.config.world_size {
            1 => rayon::current_num_threads(),
            _ => rayon::current_num_threads().min(MAX_CONCURRENCY_PER_RANK),
        };
        let adapter = Self::build_layers(model, mode, max_concurrency, |linear| {
            Ok(reader.read_weights(&linear.spec)?.map(|weights| {
                let spec = LoraSpec {
                    linear: linear.spec.clone(),
                    rank_configs: weights.rank_configs,
                    shared_outer: weights.shared_outer,
                };
                let tensors = spec.get_tensor_specs(linear.shard_dimension);
                let lora_a = tensors.lora_a.extract_shard(weights.lora_a, rank);
                let lora_b = tensors.lora_b.extract_shard(weights.lora_b, rank);
                HostLoraLayer { spec, local_values: Some(LoraValues { lora_a, lora_b }) }
            }))
        })?;
        reader.validate_all_tensors_read()?;
        Ok(adapter)
    }

    /// Calls `build_host_layer` for every linear layer, on up to `max_concurrency` threads, and uploads the results.
    fn build_layers(
        model: &Model<D>,
        mode: AdapterMode,
        max_concurrency: usize,
        build_host_layer: impl Fn(&LinearConfig) -> Result<Option<HostLoraLayer>> + Sync,
    ) -> Result<Self> {
        let mut layers = Vec::new();
        for linears in model.config().get_linear_configs().chunks(max_concurrency) {
            let host_layers: Vec<_> = linears.par_iter().map(|linear| build_host_layer(linear)).collect();
            for (linear, host_layer) in linears.iter().zip(host_layers) {
                let upload_layer = |HostLoraLayer { spec, local_values }| {
                    LoraLayer::new(
                        model.device(),
                        model.rank(),
                        spec,
                        linear.shard_dimension,
                        local_values.as_ref(),
                        mode,
                    )
                };
                layers.push(host_layer?.map(upload_layer).transpose()?);
            }
        }
        Ok(Self::new(layers, mode))
    }
}
