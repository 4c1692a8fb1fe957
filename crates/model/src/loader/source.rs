//! The interface between the loader and the origin of the weights.

use distributed::{ParallelRank, ShardedTensorSpec};
use nvfp4::Recipe;
use ops::{Device, Matrix, MatrixShape, Tensor, WeightFormat};

use super::weight_spec::WeightSpec;
use crate::config::ModelConfig;
use crate::error::Result;

/// How stored values become a matrix on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatrixEncoding {
    /// The values are rounded to bf16.
    Bf16,
    /// The values are quantized to NVFP4, with one part per slice.
    Quantize(Recipe),
    /// Stored NVFP4 values are copied unchanged.
    StoredNvfp4 {
        /// The number of global scales per group: one per slice, or one for all slices.
        part_count: usize,
    },
}

impl MatrixEncoding {
    /// Returns the encoding of unquantized values, which are quantized if there is a `recipe`.
    pub fn from_recipe(recipe: Option<Recipe>) -> Self {
        recipe.map_or(Self::Bf16, Self::Quantize)
    }
}

/// One rank's shard of a matrix to load.
pub struct MatrixRequest<'a> {
    /// The global matrix.
    pub spec: &'a WeightSpec,
    /// The rank whose shard is requested.
    pub rank: ParallelRank,
    /// The shape of the shard, with its rows padded.
    pub shape: MatrixShape,
    /// The result of [`WeightSource::select_encoding`].
    pub encoding: MatrixEncoding,
}

impl MatrixRequest<'_> {
    /// Returns the format of the matrix on the device.
    pub fn format(&self) -> WeightFormat {
        match self.encoding {
            MatrixEncoding::Bf16 => WeightFormat::Bf16,
            MatrixEncoding::Quantize(_) | MatrixEncoding::StoredNvfp4 { .. } => WeightFormat::Nvfp4,
        }
    }

    /// Returns the name of the first stored tensor of the shard.
    pub fn get_first_local_tensor_name(&self) -> String {
        let tensor = &self.spec.tensor;
        tensor.get_group_slices(tensor.get_local_groups(self.rank).start).swap_remove(0).tensor_name
    }
}

/// The origin of a model's weights. The provided methods describe a source without stored tensors.
///
/// On a device without storage, the loader calls no method that returns or validates values.
pub trait WeightSource<D: Device> {
    /// Creates the matrix that `request` describes on `device`.
    fn load_matrix(&self, device: &D, request: &MatrixRequest) -> Result<Matrix<D>>;

    /// Creates the vector `tensor_name` as one row on `device`. `identity_value` is the value with which the vector has
    /// no effect: 1 for a norm weight and 0 for a bias.
    fn load_vector(&self, device: &D, tensor_name: &str, length: usize, identity_value: f32) -> Result<Tensor<D, f32>> {
        let _ = tensor_name;
        Ok(device.upload(&vec![identity_value; length], length)?)
    }

    /// Selects the encoding of a matrix. `recipe` is set if unquantized values of this matrix are to be quantized.
    fn select_encoding(&self, spec: &WeightSpec, recipe: Option<Recipe>) -> Result<MatrixEncoding> {
        let _ = spec;
        Ok(MatrixEncoding::from_recipe(recipe))
    }

    /// Returns whether the source stores the tensor, in any format.
    fn contains_tensor(&self, tensor_name: &str) -> bool {
        let _ = tensor_name;
        false
    }

    /// Returns the names of all stored tensors. `None` stands for those of an unquantized checkpoint of the model.
    fn list_tensor_names(&self) -> Option<Vec<String>> {
        None
    }

    /// Returns the unrounded values of the shard of `spec` that `rank` holds. With `None`, the master copy is decoded
    /// from the loaded weight.
    fn read_master_values(&self, spec: &ShardedTensorSpec, rank: ParallelRank) -> Result<Option<Vec<f32>>> {
        let _ = (spec, rank);
        Ok(None)
    }

    /// Checks, after loading, that the source stores no tensor that the model of `config` would ignore.
    fn validate_all_tensors_used(&self, config: &ModelConfig) -> Result<()> {
        let _ = config;
        Ok(())
    }
}
