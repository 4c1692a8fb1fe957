//! The object through which layers load their weights.

use std::collections::HashMap;

use checkpoint::ExcludedExperts;
use checkpoint::peft::AdapterMetadata;
use distributed::{ParallelRank, ShardedTensorSpec, TensorSlice};
use nvfp4::Recipe;
use ops::{Device, Matrix, MatrixShape, RmsNorm, Tensor, WIDTH_ALIGNMENT};
use tracing::warn;

use super::shape_only::RecordedWeights;
use super::source::{MatrixEncoding, MatrixRequest, WeightSource};
use super::weight_spec::{WeightSpec, select_stacked_name};
use crate::config::{LinearConfig, ModelConfig, NormConfig, RopeConfig};
use crate::error::Result;
use crate::lora::LinearId;
use crate::weights::{ModelWeight, WeightId, WeightStore};

/// Loads one rank's shards from a [`WeightSource`], and collects the trainable ones in a [`WeightStore`].
pub(crate) struct WeightLoader<'a, D: Device> {
    pub config: &'a ModelConfig,
    pub rank: ParallelRank,
    device: &'a D,
    source: &'a dyn WeightSource<D>,
    recipe: Option<Recipe>,
    excluded_experts: ExcludedExperts,
    /// The id of each linear layer, by its qualified name.
    linear_ids: HashMap<String, LinearId>,
    loaded: LoadedWeights<D>,
}

/// The result of [`WeightLoader::finish_loading`].
pub(crate) struct LoadedWeights<D: Device> {
    pub store: WeightStore<D>,
    pub encodings: RecordedWeights,
    /// The size of all matrices, including those that never train.
    pub matrix_bytes: usize,
}

impl<'a, D: Device> WeightLoader<'a, D> {
    pub fn new(
        device: &'a D,
        config: &'a ModelConfig,
        source: &'a dyn WeightSource<D>,
        metadata: &AdapterMetadata,
        rank: ParallelRank,
    ) -> Self {
        let stored_names = source.list_tensor_names();
        let logs_warnings = stored_names.is_some() && rank.is_driver();
        let tensor_names = stored_names.unwrap_or_else(|| list_expert_tensor_names(config, metadata));
        let tensor_names = Vec::from_iter(tensor_names.iter().map(String::as_str));
        let excluded_experts = ExcludedExperts::resolve(&tensor_names, config.layers.len(), &metadata.exclusions);
        if logs_warnings {
            excluded_experts.warnings.iter().for_each(|warning| warn!("{warning}"));
        }
        let linear_configs = config.get_linear_configs().into_iter().enumerate();
        let linear_ids =
            linear_configs.map(|(index, linear)| (linear.spec.qualified_name(), LinearId(index))).collect();
        let store = WeightStore::new(metadata.activation_recipe);
        let loaded = LoadedWeights { store, encodings: RecordedWeights::default(), matrix_bytes: 0 };
        Self { config, rank, device, source, recipe: metadata.recipe, excluded_experts, linear_ids, loaded }
    }

    pub fn contains_tensor(&self, tensor_name: &str) -> bool {
        self.source.contains_tensor(tensor_name)
    }

    /// Returns the id under which adapters hold the LoRA weights of `linear`.
    pub fn get_linear_id(&self, linear: &LinearConfig) -> LinearId {
        self.linear_ids[&linear.spec.qualified_name()]
    }

    /// Loads the base weights of `linear`.
    pub fn load_linear(&mut self, linear: &LinearConfig) -> Result<WeightId> {
        let stacked_tensor_name = select_stacked_name(linear, |name| self.contains_tensor(name));
        self.load_matrix(WeightSpec::from_linear(linear, stacked_tensor_name))
    }

    /// Loads a matrix that full-weight training updates.
    pub fn load_matrix(&mut self, spec: WeightSpec) -> Result<WeightId> {
        let matrix = self.load_frozen_matrix(&spec)?;
        Ok(self.loaded.store.add_weight(ModelWeight::Matrix(matrix), spec.tensor))
    }

    /// Loads a matrix that never trains.
    pub fn load_frozen_matrix(&mut self, spec: &WeightSpec) -> Result<Matrix<D>> {
        let recipe = self.recipe.filter(|_| self.excluded_experts.is_quantized(&spec.tensor.first_slice().tensor_name));
        let encoding = self.source.select_encoding(spec, recipe)?;
        let local_shape = spec.tensor.get_local_shape(self.rank);
        let shape = MatrixShape {
            group_count: local_shape.group_count,
            row_count: local_shape.row_count.next_multiple_of(WIDTH_ALIGNMENT),
            column_count: local_shape.column_count,
            part_count: match encoding {
                MatrixEncoding::Bf16 => 1,
                MatrixEncoding::Quantize(_) => spec.tensor.first_group().len(),
                MatrixEncoding::StoredNvfp4 { part_count } => part_count,
            },
        };
        let request = MatrixRequest { spec, rank: self.rank, shape, encoding };
        self.loaded.encodings.record_encoding(spec, encoding);
        self.loaded.matrix_bytes += shape.byte_count(request.format());
        if !D::HAS_STORAGE {
            return Ok(self.device.allocate_matrix(shape, request.format())?);
        }
        self.source.load_matrix(self.device, &request)
    }

    /// Loads a norm that full-weight training updates.
    pub fn load_norm(&mut self, config: &NormConfig) -> Result<WeightId> {
        let norm = self.load_frozen_norm(config)?;
        let slice = TensorSlice::from_vector(format!("{}.weight", config.name), config.size);
        Ok(self.loaded.store.add_weight(ModelWeight::Norm(norm), ShardedTensorSpec::new_replicated(vec![slice])))
    }

    /// Loads a norm that never trains.
    pub fn load_frozen_norm(&self, config: &NormConfig) -> Result<RmsNorm<D>> {
        let weight = self.load_vector(&format!("{}.weight", config.name), config.size, 1.0)?;
        Ok(RmsNorm { weight, epsilon: config.epsilon })
    }

    /// Loads a bias that never trains.
    pub fn load_frozen_bias(&self, tensor_name: &str, length: usize) -> Result<Tensor<D, f32>> {
        self.load_vector(tensor_name, length, 0.0)
    }

    fn load_vector(&self, tensor_name: &str, length: usize, identity_value: f32) -> Result<Tensor<D, f32>> {
        if !D::HAS_STORAGE {
            return Ok(self.device.allocate_zeros(1, length)?);
        }
        self.source.load_vector(self.device, tensor_name, length, identity_value)
    }

    pub fn upload_inverse_frequencies(&self, rope: RopeConfig) -> Result<Tensor<D, f32>> {
        let inverse_frequencies = rope.compute_inverse_frequencies();
        Ok(self.device.upload(&inverse_frequencies, inverse_frequencies.len())?)
    }

    /// Checks that the source has no unused tensor, and returns what was loaded.
    pub fn finish_loading(self) -> Result<LoadedWeights<D>> {
        if D::HAS_STORAGE {
            self.source.validate_all_tensors_used(self.config)?;
        }
        Ok(self.loaded)
    }
}

/// Lists the names that the exclusions of `metadata` are matched against, for a source without stored tensors.
fn list_expert_tensor_names(config: &ModelConfig, metadata: &AdapterMetadata) -> Vec<String> {
    if metadata.recipe.is_none() {
        return Vec::new();
    }
    let mut tensor_names = Vec::new();
    for linear in config.layers.iter().flat_map(|layer| layer.feed_forward.get_linear_configs()) {
        let tensor = WeightSpec::from_linear(linear, select_stacked_name(linear, |_| false)).tensor;
        // Only a name pattern can distinguish the experts of a layer, so without one the first expert stands for all.
        let group_count = if metadata.exclusions.name_patterns.is_empty() { 1 } else { tensor.group_count() };
        let slices = (0..group_count).flat_map(|group| tensor.get_group_slices(group));
        tensor_names.extend(slices.map(|slice| slice.tensor_name));
    }
    tensor_names
}
