//! The model under test: a checkpoint, or a built-in shape with random weights.

use anyhow::Result;
use checkpoint::peft::AdapterMetadata;
use clap::ValueEnum;
use common::RngKey;
use distributed::{ParallelConfig, RankContext};
use engine::{AdapterId, Engine, MemoryPlan, ModelFiles, Workload};
use model::{AdapterMode, AdapterSource, Model, ModelConfig};
use ops::Device;
use train::memory_plan::MemoryPlanSettings;

use super::arguments::BenchArgs;
use super::random_weights::RandomWeights;
use super::shapes::ModelShape;

const WEIGHT_SEED: u64 = 0;
/// The bound of the uniform values of LoRA's B. It is nonzero, as in a trained adapter.
const LORA_B_BOUND: f32 = 0.01;

pub struct ModelSource<'a> {
    arguments: &'a BenchArgs,
    /// The checkpoint, or `None` for random weights.
    files: Option<ModelFiles>,
    config: ModelConfig,
    metadata: AdapterMetadata,
    parallel_config: ParallelConfig,
}

impl<'a> ModelSource<'a> {
    pub fn open(arguments: &'a BenchArgs, default_shape: ModelShape) -> Result<Self> {
        arguments.adapter_options.validate_flags()?;
        let files = arguments.model.as_deref().map(ModelFiles::open).transpose()?;
        let files = files.map(|files| files.with_parallel_options(arguments.parallel));
        let shape = arguments.shape.unwrap_or(default_shape);
        let config = match &files {
            Some(files) => files.config.clone(),
            None => create_model_config(shape, arguments.layers)?,
        };
        let precision = &arguments.precision;
        let metadata = match &files {
            Some(files) => files.resolve_metadata(precision, None)?,
            None => {
                let shape_value = shape.to_possible_value().expect("no shape is hidden");
                let base_model = format!("{} with random weights", shape_value.get_name());
                let metadata = AdapterMetadata { base_model, ..AdapterMetadata::default() };
                precision.apply_to_metadata(metadata, precision.weights.resolve_recipe(None)?)?
            }
        };
        let parallel_config =
            arguments.parallel.select_parallel_config(&config, arguments.parallel.get_world_size()?)?;
        Ok(Self { arguments, files, config, metadata, parallel_config })
    }

    pub fn create_engine<D: Device>(&self, context: RankContext<D>) -> Result<Engine<D>> {
        let backward_mode = self.arguments.adapter_options.get_backward_mode();
        let metadata = self.metadata.clone();
        if let Some(files) = &self.files {
            let engine_config = files.create_engine_config(context.world_size(), metadata, backward_mode)?;
            return Ok(Engine::new(context, &engine_config)?);
        }
        let weights = RandomWeights { rng_key: RngKey::new(WEIGHT_SEED), has_skewed_routing: self.arguments.skewed };
        let mut model = Model::load(context.device, self.parallel_config, self.config.clone(), &weights, metadata)?;
        if let Some(backward_mode) = backward_mode {
            model.unfreeze_weights(&weights, backward_mode)?;
        }
        Ok(Engine::from_model(model, context.rpc))
    }

    /// Adds a random trainable adapter to `engine`. In full-weight training, the policy is [`AdapterId::BASE`].
    pub fn add_policy<D: Device>(&self, engine: &mut Engine<D>) -> Result<AdapterId> {
        let lora = self.arguments.adapter_options.to_lora_config();
        if lora.is_disabled() {
            return Ok(AdapterId::BASE);
        }
        let source = AdapterSource::Random {
            targets: lora.get_targets(),
            rank_config: lora.get_rank_config(),
            key: RngKey::new(WEIGHT_SEED),
            b_bound: LORA_B_BOUND,
        };
        Ok(engine.add_adapter(&source, AdapterMode::Training)?)
    }

    /// Computes what `halfbyte plan` predicts for `workload`, with `free_bytes` before loading. It does not inspect the
    /// loaded model.
    pub fn compute_memory_plan<D: Device>(&self, workload: Workload, free_bytes: usize) -> Result<MemoryPlan> {
        let lora = self.arguments.adapter_options.to_lora_config();
        let backward_mode = self.arguments.adapter_options.get_backward_mode();
        let mut settings =
            MemoryPlanSettings::new::<D>(&self.config, &self.metadata, &lora, backward_mode, workload, free_bytes)?;
        if let Some(files) = &self.files {
            settings = settings.with_files(files, None)?;
        }
        settings.request.parallel_config = self.parallel_config;
        Ok(settings.request.compute_plan()?)
    }
}

fn create_model_config(shape: ModelShape, layer_count: Option<usize>) -> Result<ModelConfig> {
    let mut config = shape.create_config();
    if let Some(layer_count) = layer_count {
        config["num_hidden_layers"] = layer_count.into();
    }
    Ok(ModelConfig::from_json(&config)?)
}
