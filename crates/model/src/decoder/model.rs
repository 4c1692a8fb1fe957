//! One rank's model, and how it is loaded.

use checkpoint::WeightsFingerprint;
use checkpoint::peft::AdapterMetadata;
use common::ProgressSpan;
use distributed::{ParallelConfig, ParallelRank};
use ops::{AttentionLayout, Device, Shard, Tensor, bf16};

use crate::cache_spec::CacheSpec;
use crate::config::ModelConfig;
use crate::error::{Error, Result};
use crate::layers::{DecoderLayer, Norm};
use crate::loader::{LoadedWeights, RecordedWeights, WeightLoader, WeightRole, WeightSource, WeightSpec};
use crate::weights::{WeightId, WeightStore};

/// One rank's shard of a model on its device.
pub struct Model<D: Device> {
    pub(super) device: D,
    pub(super) rank: ParallelRank,
    pub(super) config: ModelConfig,
    pub(super) metadata: AdapterMetadata,
    pub(super) weights: WeightStore<D>,
    pub(super) encodings: RecordedWeights,
    pub(super) embedding: WeightId,
    pub(super) layers: Vec<DecoderLayer<D>>,
    pub(super) final_norm: Norm,
    /// Equal to `embedding` if the two are tied.
    pub(super) lm_head: WeightId,
    /// The distinct attention layouts of `layers`.
    pub(super) attention_layouts: Vec<AttentionLayout>,
    weight_bytes: usize,
}

impl<D: Device> Model<D> {
    /// Loads the shard of this device's rank from `source`. If `metadata` has a recipe, the experts that it does not
    /// exclude are quantized during loading.
    pub fn load(
        device: D,
        parallel_config: ParallelConfig,
        config: ModelConfig,
        source: &dyn WeightSource<D>,
        metadata: AdapterMetadata,
    ) -> Result<Self> {
        let global_rank = device.communicator().map_or(Shard::UNSHARDED, |communicator| communicator.rank());
        assert_eq!(global_rank.count, parallel_config.world_size, "the communicator has another world size");
        let rank = ParallelRank { config: parallel_config, index: global_rank.index };
        config.validate_parallel_config(parallel_config)?;

        let progress =
            (D::HAS_STORAGE && rank.is_driver()).then(|| ProgressSpan::new("loading", Some(config.layers.len())));
        let mut loader = WeightLoader::new(&device, &config, source, &metadata, rank);
        let is_tied = config.tie_word_embeddings && !loader.contains_tensor(&config.lm_head_name);
        let mut load_token_matrix = |role, tensor_name| {
            loader.load_matrix(WeightSpec::new_replicated(role, tensor_name, config.vocab_size, config.hidden_size))
        };
        let embedding_role = if is_tied { WeightRole::TiedEmbedding } else { WeightRole::Embedding };
        let embedding = load_token_matrix(embedding_role, &config.embedding_name)?;
        let lm_head = if is_tied { embedding } else { load_token_matrix(WeightRole::LmHead, &config.lm_head_name)? };

        let mut layers = Vec::with_capacity(config.layers.len());
        let mut attention_layouts = Vec::new();
        for layer_config in &config.layers {
            let layer = DecoderLayer::load(&mut loader, layer_config)?;
            let layout = layer.mixer.get_attention_layout();
            if !attention_layouts.contains(&layout) {
                attention_layouts.push(layout);
            }
            layers.push(layer);
            progress.iter().for_each(|progress| progress.advance_by(1));
        }
        let final_norm = Norm::load(&mut loader, &config.final_norm)?;

        let LoadedWeights { store: weights, encodings, matrix_bytes: weight_bytes } = loader.finish_loading()?;
        if metadata.activation_recipe.is_some() && !weights.has_nvfp4() {
            return Err(Error::NoNvfp4Weights);
        }
        Ok(Self {
            device,
            rank,
            config,
            metadata,
            weights,
            encodings,
            embedding,
            layers,
            final_norm,
            lm_head,
            attention_layouts,
            weight_bytes,
        })
    }

    /// Returns the device that holds the weights.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// Returns the global config.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Returns the model's name and quantization settings, as an adapter records them.
    pub fn metadata(&self) -> &AdapterMetadata {
        &self.metadata
    }

    /// Sets the fingerprint of the base weights, which saved adapters record.
    pub fn set_base_fingerprint(&mut self, fingerprint: WeightsFingerprint) {
        self.metadata.base_fingerprint = Some(fingerprint);
    }

    /// Returns the rank whose shard this is.
    pub fn rank(&self) -> ParallelRank {
        self.rank
    }

    /// Returns the size of this rank's matrices on the device.
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// Returns what each layer caches on this rank.
    pub fn get_cache_specs(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(|layer| layer.mixer.get_cache_spec()).collect()
    }

    /// Allocates an uninitialized KV cache of `slot_count` tokens for one layer.
    pub fn allocate_kv_cache(&self, layer_index: usize, slot_count: usize) -> ops::Result<Tensor<D, bf16>> {
        let CacheSpec::Paged { elements_per_token } = self.layers[layer_index].mixer.get_cache_spec();
        self.device.allocate_uninitialized(slot_count, elements_per_token)
    }
}
