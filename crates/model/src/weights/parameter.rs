//! What the optimizer updates: LoRA matrices, or the master copies of the base model's weights.

use checkpoint::TensorReader;
use distributed::{ParallelRank, ShardedTensorSpec, all_reduce_ordered, gather_to_driver};
use ops::{Device, OptimizerState, Tensor};
use serde::{Deserialize, Serialize};

use super::shard_reader::{mark_remote_groups_as_read, read_local_values};
use crate::error::Result;

/// One rank's shard of a trainable tensor, in f32.
///
/// Kernels read a rounded or quantized copy, which `copy_master_to_model_weights` refreshes after a change.
pub struct Parameter<D: Device> {
    /// The master values, with shape `[group_count * row_count, column_count]`.
    pub values: Tensor<D, f32>,
    /// The gradient and the moments, which are allocated on first use.
    pub state: Option<OptimizerState<D>>,
    spec: ShardedTensorSpec,
    rank: ParallelRank,
}

/// One of the tensors that a checkpoint stores for each parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ParameterPart {
    /// The master values.
    Values,
    /// AdamW's first moment.
    FirstMoment,
    /// AdamW's second moment.
    SecondMoment,
}

impl<D: Device> Parameter<D> {
    /// Uploads `local_values`, the shard of `spec` that `rank` holds. `None` gives zeros.
    pub(crate) fn new(
        device: &D,
        local_values: Option<&[f32]>,
        spec: ShardedTensorSpec,
        rank: ParallelRank,
    ) -> ops::Result<Self> {
        let shape = spec.get_local_shape(rank);
        let values = match local_values {
            Some(local_values) => device.upload(local_values, shape.column_count)?,
            None => device.allocate_zeros(shape.group_count * shape.row_count, shape.column_count)?,
        };
        Ok(Self { values, state: None, spec, rank })
    }

    /// Returns the global names and shapes.
    pub fn spec(&self) -> &ShardedTensorSpec {
        &self.spec
    }

    /// Returns whether the parameter is the weight of a norm, not a matrix.
    pub fn is_norm_weight(&self) -> bool {
        self.spec.first_slice().tensor_shape.len() == 1
    }

    /// Returns whether this rank is the lowest of those that hold these values, and so counts them in global sums.
    pub fn is_first_replica(&self) -> bool {
        self.spec.is_first_replica(self.rank)
    }

    /// Returns the master values and the optimizer state, which starts as zeros.
    pub fn get_or_allocate_state(&mut self, device: &D) -> ops::Result<(&mut Tensor<D, f32>, &mut OptimizerState<D>)> {
        let allocate_zeros = || device.allocate_resident_zeros(self.values.row_count(), self.values.column_count());
        let state = match self.state.take() {
            Some(state) => state,
            None => OptimizerState {
                gradient: allocate_zeros()?,
                first_moment: allocate_zeros()?,
                second_moment: allocate_zeros()?,
            },
        };
        Ok((&mut self.values, self.state.insert(state)))
    }

    pub(crate) fn get_or_allocate_gradient(&mut self, device: &D) -> ops::Result<&mut Tensor<D, f32>> {
        let (_, state) = self.get_or_allocate_state(device)?;
        Ok(&mut state.gradient)
    }

    /// Sums the gradient over the ranks that hold the same values. Each has the contribution of its local tokens, heads
    /// or experts.
    pub fn all_reduce_gradient(&mut self, device: &D) -> ops::Result<()> {
        let rank = self.rank;
        let replicas = Vec::from_iter(self.spec.iter_replicas(rank));
        if replicas.len() > 1 {
            let gradient = self.get_or_allocate_gradient(device)?;
            *gradient = all_reduce_ordered(device, rank, &replicas, gradient)?;
        }
        Ok(())
    }

    /// Reads this rank's shard from a file with the global tensors of [`Self::spec`]. The groups of other ranks are
    /// marked as read, because those ranks validate them.
    pub fn read_shard(&self, reader: &TensorReader) -> Result<Vec<f32>> {
        mark_remote_groups_as_read(reader, &self.spec, self.rank);
        read_local_values(reader, &self.spec, self.rank)
    }

    /// Overwrites `part` with `local_values`, and allocates the optimizer state if there is none.
    pub fn write_part(&mut self, device: &D, part: ParameterPart, local_values: &[f32]) -> ops::Result<()> {
        let (values, state) = self.get_or_allocate_state(device)?;
        let destination = match part {
            ParameterPart::Values => values,
            ParameterPart::FirstMoment => &mut state.first_moment,
            ParameterPart::SecondMoment => &mut state.second_moment,
        };
        device.write_tensor(destination, local_values)
    }

    /// Assembles the global tensor of `part`. All ranks must call this; rank 0 gets the values, and the others an empty
    /// vector.
    pub fn gather(&self, device: &D, part: ParameterPart) -> ops::Result<Vec<f32>> {
        let get_state = || self.state.as_ref().expect("the optimizer state is allocated before moments are gathered");
        let local_shard = match part {
            ParameterPart::Values => &self.values,
            ParameterPart::FirstMoment => &get_state().first_moment,
            ParameterPart::SecondMoment => &get_state().second_moment,
        };
        gather_to_driver(device, self.rank, &self.spec, local_shard)
    }
}
