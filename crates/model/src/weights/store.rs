//! The base model's trainable weights in one list, with their master copies. Layers hold indices into the list.

use std::sync::{Mutex, MutexGuard};

use distributed::{ParallelRank, ShardedTensorSpec};
use nvfp4::Recipe;
use ops::{Device, Matrix, RmsNorm, Tensor};
use serde::{Deserialize, Serialize};

use super::model_weight::ModelWeight;
use super::parameter::Parameter;
use crate::error::{Error, Result};

/// The master value, the gradient and two moments, all in f32.
const TRAINING_BYTES_PER_PARAMETER: usize = 4 * size_of::<f32>();

/// The operands of the backward pass of a trained NVFP4 matrix. Both modes use the straight-through estimator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BackwardMode {
    /// The quantized weights and inputs of the forward pass.
    #[default]
    Dequantized,
    /// The weights and inputs before quantization, in bf16.
    #[serde(alias = "high_precision")]
    HighPrecision,
}

/// An index into a [`WeightStore`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WeightId(pub usize);

/// A frozen copy of a model's weights, which serves as the reference policy of full-weight training.
pub struct WeightSnapshot<D: Device> {
    weights: Vec<ModelWeight<D>>,
}

/// One rank's shard of every weight that full-weight training updates. The order determines the bits of the gradient
/// norm.
pub(crate) struct WeightStore<D: Device> {
    pub weights: Vec<ModelWeight<D>>,
    /// The global spec of each weight.
    pub specs: Vec<ShardedTensorSpec>,
    /// One entry per weight, or none while frozen. The backward pass adds gradients through a shared reference.
    masters: Mutex<Vec<Parameter<D>>>,
    /// `None` while the weights are frozen.
    pub backward_mode: Option<BackwardMode>,
    /// The recipe with which the inputs of NVFP4 matrices are quantized.
    pub activation_recipe: Option<Recipe>,
}

impl<D: Device> WeightStore<D> {
    pub fn new(activation_recipe: Option<Recipe>) -> Self {
        Self {
            weights: Vec::new(),
            specs: Vec::new(),
            masters: Mutex::default(),
            backward_mode: None,
            activation_recipe,
        }
    }

    pub fn add_weight(&mut self, weight: ModelWeight<D>, spec: ShardedTensorSpec) -> WeightId {
        self.weights.push(weight);
        self.specs.push(spec);
        WeightId(self.weights.len() - 1)
    }

    pub fn get_matrix(&self, id: WeightId) -> &Matrix<D> {
        let ModelWeight::Matrix(matrix) = &self.weights[id.0] else { panic!("weight {} is not a matrix", id.0) };
        matrix
    }

    pub fn get_norm(&self, id: WeightId) -> &RmsNorm<D> {
        let ModelWeight::Norm(norm) = &self.weights[id.0] else { panic!("weight {} is not a norm", id.0) };
        norm
    }

    pub fn has_nvfp4(&self) -> bool {
        self.weights.iter().any(ModelWeight::is_nvfp4)
    }

    pub fn is_trainable(&self) -> bool {
        self.backward_mode.is_some()
    }

    pub fn lock_masters(&self) -> MutexGuard<'_, Vec<Parameter<D>>> {
        self.masters.lock().expect("no backward pass has panicked")
    }

    pub fn get_masters_mut(&mut self) -> &mut [Parameter<D>] {
        self.masters.get_mut().expect("no backward pass has panicked")
    }

    /// Calls `accumulate` with the gradients of the weights `ids`, unless the weights are frozen.
    pub fn accumulate_gradients<const COUNT: usize>(
        &self,
        device: &D,
        ids: [WeightId; COUNT],
        accumulate: impl FnOnce([&mut Tensor<D, f32>; COUNT]) -> ops::Result<()>,
    ) -> ops::Result<()> {
        if !self.is_trainable() {
            return Ok(());
        }
        let mut masters = self.lock_masters();
        let mut masters = masters.get_disjoint_mut(ids.map(|id| id.0)).expect("the weight ids are distinct");
        masters.iter_mut().try_for_each(|master| master.get_or_allocate_state(device).map(drop))?;
        accumulate(masters.map(|master| &mut master.state.as_mut().expect("the state is allocated").gradient))
    }

    /// Gives every weight a master copy with the values that `read_master_values` returns for its spec. If that returns
    /// `None`, the loaded weight is decoded instead.
    pub fn create_masters(
        &mut self,
        device: &D,
        rank: ParallelRank,
        backward_mode: BackwardMode,
        read_master_values: impl Fn(&ShardedTensorSpec) -> Result<Option<Vec<f32>>>,
    ) -> Result<()> {
        self.validate_trainable(device, rank)?;
        let mut masters = Vec::with_capacity(self.weights.len());
        for (weight, spec) in self.weights.iter().zip(&self.specs) {
            let read_values = || match read_master_values(spec)? {
                Some(values) => Ok::<_, Error>(values),
                None => Ok(weight.decode_values(device, spec.get_local_shape(rank))?),
            };
            let values = D::HAS_STORAGE.then(read_values).transpose()?;
            masters.push(Parameter::new(device, values.as_deref(), spec.clone(), rank)?);
        }
        self.masters = Mutex::new(masters);
        self.backward_mode = Some(backward_mode);
        Ok(())
    }

    /// Checks that no NVFP4 matrix is split within a group, and that the training state fits in memory.
    fn validate_trainable(&self, device: &D, rank: ParallelRank) -> Result<()> {
        for (weight, spec) in self.weights.iter().zip(&self.specs) {
            let size = spec.get_dimension_shard(rank).count;
            if weight.is_nvfp4() && size > 1 {
                let size_name = if spec.is_routed() { "etp" } else { "tp" };
                let module_name = spec.first_slice().module_name.clone();
                return Err(Error::ShardedNvfp4Training { size_name, size, module_name });
            }
        }
        let parameter_count = self.specs.iter().map(|spec| spec.get_local_shape(rank).element_count()).sum();
        let required_bytes = parameter_count * TRAINING_BYTES_PER_PARAMETER;
        let free_bytes = device.available_bytes()?;
        if required_bytes > free_bytes {
            return Err(Error::MasterWeightsOutOfMemory { parameter_count, required_bytes, free_bytes });
        }
        Ok(())
    }

    /// Overwrites every weight with its master values. NVFP4 matrices are quantized with `recipe`.
    pub fn copy_master_to_model_weights(&mut self, device: &D, recipe: Recipe) -> ops::Result<()> {
        let masters = self.masters.get_mut().expect("no backward pass has panicked");
        for (weight, master) in self.weights.iter_mut().zip(masters) {
            weight.copy_from_master(device, &master.values, recipe)?;
        }
        Ok(())
    }

    pub fn create_snapshot(&self, device: &D) -> ops::Result<WeightSnapshot<D>> {
        let weights = self.weights.iter().map(|weight| weight.try_clone(device)).collect::<ops::Result<_>>()?;
        Ok(WeightSnapshot { weights })
    }

    pub fn swap_weights(&mut self, snapshot: &mut WeightSnapshot<D>) {
        assert_eq!(self.weights.len(), snapshot.weights.len(), "the snapshot belongs to another model");
        std::mem::swap(&mut self.weights, &mut snapshot.weights);
    }
}
