//! The copy of a weight that kernels read.

use distributed::GroupedShape;
use half::slice::HalfFloatSliceExt;
use nvfp4::Recipe;
use ops::{Device, HostMatrix, Matrix, Result, RmsNorm, Tensor, WeightFormat, bf16};

/// A weight in the format of the kernels, as opposed to its f32 master copy.
pub(crate) enum ModelWeight<D: Device> {
    Matrix(Matrix<D>),
    Norm(RmsNorm<D>),
}

impl<D: Device> ModelWeight<D> {
    pub fn is_nvfp4(&self) -> bool {
        matches!(self, Self::Matrix(matrix) if matrix.format == WeightFormat::Nvfp4)
    }

    /// Overwrites the weight with `master_values`, rounded to bf16 or quantized with `recipe`.
    pub fn copy_from_master(&mut self, device: &D, master_values: &Tensor<D, f32>, recipe: Recipe) -> Result<()> {
        match self {
            Self::Matrix(matrix) => match matrix.format {
                WeightFormat::Bf16 => device.copy_master_to_matrix(matrix, master_values),
                WeightFormat::Nvfp4 => device.quantize_master_to_matrix(matrix, master_values, recipe),
            },
            Self::Norm(_) if !D::HAS_STORAGE => Ok(()),
            // Inference servers hold norm weights in bf16, so the trainer rounds them too.
            Self::Norm(norm) => {
                device.write_tensor(&mut norm.weight, &round_to_bf16(&device.download(master_values)?).to_f32_vec())
            }
        }
    }

    /// Copies the local group `group_index` to the host. A norm has one group.
    pub fn read_group(&self, device: &D, group_index: usize) -> Result<HostMatrix> {
        match self {
            Self::Matrix(matrix) => device.read_matrix_group(matrix, group_index),
            Self::Norm(norm) => Ok(HostMatrix::Bf16(round_to_bf16(&device.download(&norm.weight)?))),
        }
    }

    /// Returns the values of the unpadded `shape` in f32.
    pub fn decode_values(&self, device: &D, shape: GroupedShape) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(shape.element_count());
        for group_index in 0..shape.group_count {
            match self.read_group(device, group_index)? {
                HostMatrix::Bf16(group) => values.extend(group[..shape.row_count * shape.column_count].to_f32_vec()),
                HostMatrix::Nvfp4(parts) => parts.iter().for_each(|part| values.extend(part.decode())),
            }
        }
        Ok(values)
    }

    /// Allocates a copy on the same device.
    pub fn try_clone(&self, device: &D) -> Result<Self> {
        match self {
            Self::Matrix(matrix) => {
                let mut copy = device.allocate_matrix(matrix.shape, matrix.format)?;
                if D::HAS_STORAGE {
                    for group_index in 0..matrix.shape.group_count {
                        device.write_matrix_group(&mut copy, group_index, &self.read_group(device, group_index)?)?;
                    }
                }
                Ok(Self::Matrix(copy))
            }
            Self::Norm(RmsNorm { weight, epsilon }) => {
                let weight = device.upload(&device.download(weight)?, weight.column_count())?;
                Ok(Self::Norm(RmsNorm { weight, epsilon: *epsilon }))
            }
        }
    }
}

fn round_to_bf16(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}
