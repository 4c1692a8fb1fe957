//! Full-weight training: master copies, snapshots, and access to the trained weights for writing them.

use distributed::{ShardedTensorSpec, TensorSlice};
use nvfp4::{BLOCK_SIZE, Packed};
use ops::{Device, HostMatrix, MatrixShape, WIDTH_ALIGNMENT};

use super::model::Model;
use crate::error::Result;
use crate::loader::WeightSource;
use crate::weights::{BackwardMode, ModelWeight, Parameter, ParameterPart, WeightSnapshot};

/// The description of one base weight that full-weight training updates.
#[derive(Clone)]
pub struct WeightInfo {
    /// The global names and shapes.
    pub spec: ShardedTensorSpec,
    /// Whether the weight is NVFP4, not bf16.
    pub is_nvfp4: bool,
    /// Whether this rank holds only a part of the weight.
    pub is_sharded: bool,
}

impl<D: Device> Model<D> {
    /// Makes the base weights trainable, with master copies from the `source` that they were loaded from. NVFP4 matrices
    /// are requantized from the master copies, now and after every update.
    pub fn unfreeze_weights(&mut self, source: &dyn WeightSource<D>, backward_mode: BackwardMode) -> Result<()> {
        let rank = self.rank;
        self.weights.create_masters(&self.device, rank, backward_mode, |spec| source.read_master_values(spec, rank))?;
        if self.weights.has_nvfp4() {
            self.metadata.recipe.get_or_insert_default();
        }
        Ok(self.copy_master_to_model_weights()?)
    }

    /// Returns the argument of [`Self::unfreeze_weights`], or `None` while the base weights are frozen.
    pub fn backward_mode(&self) -> Option<BackwardMode> {
        self.weights.backward_mode
    }

    /// Returns whether the base weights train.
    pub fn is_trainable(&self) -> bool {
        self.weights.is_trainable()
    }

    /// Returns the device and the master copies, of which a frozen model has none.
    pub fn get_parameters_mut(&mut self) -> (&D, &mut [Parameter<D>]) {
        (&self.device, self.weights.get_masters_mut())
    }

    /// Rounds or quantizes any master copies into the weights that kernels read.
    pub fn copy_master_to_model_weights(&mut self) -> ops::Result<()> {
        self.weights.copy_master_to_model_weights(&self.device, self.metadata.recipe.unwrap_or_default())
    }

    /// Copies the weights that kernels read, which takes about [`Self::weight_bytes`].
    pub fn create_snapshot(&self) -> ops::Result<WeightSnapshot<D>> {
        self.weights.create_snapshot(&self.device)
    }

    /// Exchanges the weights that kernels read with those of `snapshot`. The caller must swap back before training.
    pub fn swap_weights(&mut self, snapshot: &mut WeightSnapshot<D>) {
        self.weights.swap_weights(snapshot);
    }

    /// Returns the global spec of each of [`Self::get_parameters_mut`].
    pub fn get_parameter_specs(&self) -> Vec<ShardedTensorSpec> {
        self.weights.lock_masters().iter().map(|parameter| parameter.spec().clone()).collect()
    }

    /// Calls [`Parameter::gather`] on the parameter at `index`. All ranks must call this together.
    pub fn gather_parameter(&self, index: usize, part: ParameterPart) -> ops::Result<Vec<f32>> {
        self.weights.lock_masters()[index].gather(&self.device, part)
    }

    /// Describes each base weight that can train, in the order of [`Self::get_parameters_mut`].
    pub fn get_weight_infos(&self) -> Vec<WeightInfo> {
        let describe_weight = |(weight, spec): (&ModelWeight<D>, &ShardedTensorSpec)| WeightInfo {
            spec: spec.clone(),
            is_nvfp4: weight.is_nvfp4(),
            is_sharded: spec.is_sharded(self.rank),
        };
        self.weights.weights.iter().zip(&self.weights.specs).map(describe_weight).collect()
    }

    /// Returns the global group `group` of the weight at `index`, with the bytes that kernels read.
    ///
    /// A sharded weight is rebuilt from `gathered_values`, the result of [`Self::gather_parameter`]. A bf16 result is the
    /// concatenation of the group's slices followed by padding; an NVFP4 result has one part per slice.
    pub fn read_weight_group(
        &self,
        index: usize,
        group: usize,
        gathered_values: Option<&[f32]>,
    ) -> ops::Result<HostMatrix> {
        let spec = &self.weights.specs[index];
        let values = match &self.weights.weights[index] {
            ModelWeight::Matrix(local_matrix) if spec.is_sharded(self.rank) => {
                let global_shape = spec.get_global_shape();
                let group_size = global_shape.row_count * global_shape.column_count;
                let gathered_values = gathered_values.expect("a sharded weight requires gathered_values");
                let master_values = &gathered_values[group * group_size..][..group_size];
                let shape = MatrixShape {
                    group_count: 1,
                    row_count: global_shape.row_count.next_multiple_of(WIDTH_ALIGNMENT),
                    column_count: global_shape.column_count,
                    part_count: local_matrix.shape.part_count,
                };
                let mut weight = ModelWeight::Matrix(self.device.allocate_matrix(shape, local_matrix.format)?);
                let master_values = self.device.upload(master_values, global_shape.column_count)?;
                weight.copy_from_master(&self.device, &master_values, self.metadata.recipe.unwrap_or_default())?;
                weight.read_group(&self.device, 0)?
            }
            weight => weight.read_group(&self.device, group)?,
        };
        Ok(match values {
            HostMatrix::Nvfp4(parts) if parts.len() < spec.first_group().len() => {
                HostMatrix::Nvfp4(split_into_slices(&parts[0], spec.first_group()))
            }
            values => values,
        })
    }
}

/// Splits an NVFP4 matrix with one global scale into one part for each of `slices`.
fn split_into_slices(packed: &Packed, slices: &[TensorSlice]) -> Vec<Packed> {
    let mut end = 0;
    let extract_slice = |slice: &TensorSlice| {
        let start = end;
        end += slice.element_range().len();
        Packed {
            codes: packed.codes[start / 2..end / 2].to_vec(),
            scales: packed.scales[start / BLOCK_SIZE..end / BLOCK_SIZE].to_vec(),
            global_scale: packed.global_scale,
        }
    };
    slices.iter().map(extract_slice).collect()
}
