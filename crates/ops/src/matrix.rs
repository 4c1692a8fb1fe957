//! Weight matrices in a device-specific layout.

use common::RngKey;
use half::bf16;
use nvfp4::Recipe;

use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// The dimensions of base weights are multiples of this value.
pub const WIDTH_ALIGNMENT: usize = 64;
/// The rank of a LoRA matrix is padded with zeros to a multiple of this value.
pub const LORA_RANK_ALIGNMENT: usize = 16;
/// The block scales of a random NVFP4 matrix are this E4M3 byte with a random mantissa: 128 to 240.
pub const RANDOM_SCALE: u8 = 0x70;
/// The standard deviation of uniform E2M1 codes multiplied by the scales that [`RANDOM_SCALE`] describes.
pub const NVFP4_DEVIATION: f32 = 549.0;

/// The shape of a stack of `group_count` matrices, each `[row_count, column_count]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    /// The number of experts or heads; 1 for a dense layer.
    pub group_count: usize,
    /// The number of output features.
    pub row_count: usize,
    /// The number of input features.
    pub column_count: usize,
    /// The number of equal row blocks with separate global scales: 2 for the fused gate and up projections, else 1.
    pub part_count: usize,
}

/// The number format of a [`Matrix`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// bfloat16: 16 bits per weight.
    Bf16,
    /// NVFP4: 4.5 bits per weight.
    Nvfp4,
}

impl MatrixShape {
    /// Returns the size in bytes of a matrix of this shape in `format`, without its global scales.
    pub fn byte_count(self, format: WeightFormat) -> usize {
        let weight_count = self.group_count * self.row_count * self.column_count;
        match format {
            WeightFormat::Bf16 => weight_count * 2,
            WeightFormat::Nvfp4 => weight_count / 2 + weight_count / nvfp4::BLOCK_SIZE,
        }
    }
}

/// The single copy of a weight. Both the forward and the backward GEMM read it.
pub struct Matrix<D: MatrixOps> {
    /// The dimensions.
    pub shape: MatrixShape,
    /// The number format.
    pub format: WeightFormat,
    /// The back end's storage.
    pub data: D::MatrixData,
}

/// One group of a [`Matrix`], row-major on the host.
#[derive(PartialEq)]
pub enum HostMatrix {
    /// All rows of the group.
    Bf16(Vec<bf16>),
    /// One quantized matrix per part.
    Nvfp4(Vec<nvfp4::Packed>),
}

/// Allocation and transfers of weight matrices.
pub trait MatrixOps: TensorOps {
    /// The storage of a [`Matrix`].
    type MatrixData: Send + Sync;

    /// Allocates a matrix of zeros.
    fn allocate_matrix(&self, shape: MatrixShape, format: WeightFormat) -> Result<Matrix<Self>>;

    /// Overwrites the group `group_index` of `matrix` in place.
    fn write_matrix_group(&self, matrix: &mut Matrix<Self>, group_index: usize, values: &HostMatrix) -> Result<()>;

    /// Copies the group `group_index` of `matrix` to the host. The codes of a block with scale 0 may be read as 0.
    fn read_matrix_group(&self, matrix: &Matrix<Self>, group_index: usize) -> Result<HostMatrix>;

    /// Rounds `master_weights` into a bf16 `matrix` in place, and pads each group with zeros.
    ///
    /// `master_weights` stacks the unpadded groups along its rows.
    fn copy_master_to_matrix(&self, matrix: &mut Matrix<Self>, master_weights: &Tensor<Self, f32>) -> Result<()>;

    /// Quantizes finite `[group_count * row_count, column_count]` `master_weights` into an NVFP4 `matrix` in place.
    ///
    /// Each group gets the bytes of the reference quantizer in [`nvfp4`], so its parts share one global scale.
    fn quantize_master_to_matrix(
        &self,
        matrix: &mut Matrix<Self>,
        master_weights: &Tensor<Self, f32>,
        recipe: Recipe,
    ) -> Result<()>;

    /// Fills `matrix` with random values of approximately `standard_deviation`.
    fn randomize_matrix(&self, matrix: &mut Matrix<Self>, key: RngKey, standard_deviation: f32) -> Result<()>;
}
