//! An engine with one version of the weights, and the checks on what may be loaded onto it or replace it.

use std::path::Path;
use std::time::Instant;

use checkpoint::peft::{read_adapter_metadata, validate_adapter_directory};
use common::BoxError;
use distributed::RankContext;
use engine::{AdapterId, Engine, ModelFiles, PAGE_SIZE, Precision};
use model::{AdapterMode, AdapterSource, ModelConfig};
use ops::Device;
use protocol::checksum::compute_checksum;
use protocol::weight_update::ModelFingerprint;

use crate::engine_client::WeightFiles;
use crate::error::ServerError;
use crate::model_registry::{Policy, PolicyVersion};
use crate::options::ServedModel;

/// SGLang's name for the weights that a server starts with.
const INITIAL_WEIGHT_VERSION: &str = "default";
/// The default KV cache holds this many full batches, or one entire context if that is larger.
const DEFAULT_CACHED_BATCH_COUNT: usize = 128;

pub struct LoadedModel<D: Device> {
    pub engine: Engine<D>,
    /// The policy for requests that name no adapter.
    pub default_policy: Policy,
    pub fingerprint: ModelFingerprint,
    allows_other_base_model: bool,
    /// `None` for weights from an update, whose files may have been deleted.
    source: Option<ServedModel>,
}

impl<D: Device> LoadedModel<D> {
    pub fn load_initial(context: RankContext<D>, source: ServedModel) -> Result<Self, ServerError> {
        let adapter_directory = source.adapter_directory.as_deref();
        let checksum = adapter_directory.map(compute_checksum).transpose()?;
        let version = PolicyVersion { adapter_name: None, weight_version: INITIAL_WEIGHT_VERSION.into(), checksum };
        let model = Self::load_weights(context, &source.files, &source.precision, adapter_directory, version)?;
        Ok(Self { source: Some(source), ..model })
    }

    /// Loads `weight_files` on a second device context, so that this model can continue to serve if that fails.
    pub fn load_replacement(
        &self,
        open_device: impl Fn() -> Result<D, BoxError>,
        weight_version: String,
        weight_files: &WeightFiles,
    ) -> Result<Self, ServerError> {
        let files = ModelFiles::open(&weight_files.directory.to_string_lossy())?
            .with_other_base_model_allowed(self.allows_other_base_model);
        if !has_same_architecture(&files.config, self.engine.model().config()) {
            return Err(ServerError::ArchitectureMismatch);
        }
        let world_size = self.engine.model().rank().config.world_size;
        if world_size > 1 {
            return Err(ServerError::WeightUpdateWithSeveralRanks { world_size });
        }
        let context = RankContext::single(open_device().map_err(ServerError::OpenDevice)?);
        let version =
            PolicyVersion { adapter_name: None, weight_version, checksum: Some(weight_files.checksum.clone()) };
        Self::load_weights(context, &files, &files.get_stored_precision(Precision::default()), None, version)
    }

    /// Limits the KV cache to `token_count`, and returns the resulting maximum sequence length. The default uses at most
    /// half of the free memory, which leaves the rest for adapters.
    pub fn configure_kv_cache(&mut self, token_count: Option<usize>) -> Result<usize, ServerError> {
        let token_count = match token_count {
            Some(token_count) => token_count,
            None => {
                let context_length = self.engine.model().config().max_position_embeddings;
                let batch_token_count = DEFAULT_CACHED_BATCH_COUNT * self.engine.limits.max_batch_tokens;
                context_length
                    .next_multiple_of(PAGE_SIZE)
                    .max(batch_token_count)
                    .min(self.engine.get_kv_cache_capacity()? / 2)
            }
        };
        self.engine.limits.kv_cache_tokens = Some(token_count);
        Ok(self.engine.get_max_sequence_length()?)
    }

    /// Loads the adapter in `directory` for inference. The loaded number formats must be those that `generate` would
    /// use for it, given the server's options.
    pub fn load_adapter(&mut self, directory: &Path) -> Result<AdapterId, ServerError> {
        validate_adapter_directory(directory)?;
        let loaded = self.engine.model().metadata();
        let recorded = read_adapter_metadata(directory)?;
        if let Some(recorded) = recorded.as_ref().filter(|_| !self.allows_other_base_model) {
            recorded.validate_base_model(directory, loaded)?;
        }
        let is_compatible = match &self.source {
            Some(source) => source.files.is_adapter_compatible(&source.precision, directory, loaded)?,
            None => recorded.is_none_or(|recorded| {
                recorded.recipe == loaded.recipe && recorded.activation_recipe == loaded.activation_recipe
            }),
        };
        if !is_compatible {
            return Err(ServerError::AdapterPrecisionMismatch);
        }
        Ok(add_inference_adapter(&mut self.engine, directory)?)
    }

    fn load_weights(
        context: RankContext<D>,
        files: &ModelFiles,
        precision: &Precision,
        adapter_directory: Option<&Path>,
        version: PolicyVersion,
    ) -> Result<Self, ServerError> {
        let metadata = files.resolve_metadata(precision, adapter_directory)?;
        let config = files.create_engine_config(context.world_size(), metadata, None)?;
        let mut engine = Engine::new(context, &config)?;
        let adapter_id = match adapter_directory {
            Some(directory) => add_inference_adapter(&mut engine, directory)?,
            None => AdapterId::BASE,
        };
        let fingerprint = ModelFingerprint { is_nvfp4: files.is_nvfp4(), digest: files.compute_weights_digest()? };
        Ok(Self {
            engine,
            default_policy: Policy { adapter_id, version, last_use_time: Instant::now() },
            fingerprint,
            allows_other_base_model: files.allows_other_base_model,
            source: None,
        })
    }
}

fn add_inference_adapter<D: Device>(engine: &mut Engine<D>, directory: &Path) -> engine::Result<AdapterId> {
    engine.add_adapter(&AdapterSource::Directory(directory.to_owned()), AdapterMode::Inference)
}

fn has_same_architecture(first: &ModelConfig, second: &ModelConfig) -> bool {
    first.vocab_size == second.vocab_size
        && first.max_position_embeddings == second.max_position_embeddings
        && first.hidden_size == second.hidden_size
        && first.layers == second.layers
}
