//! [`MatrixOps`]: weights in the layout of `common/weight_layout.cuh`.

use common::RngKey;
use nvfp4::{BLOCK_SIZE, Packed, Recipe};
use ops::{
    HostMatrix, LORA_RANK_ALIGNMENT, MatrixOps, MatrixShape, NVFP4_DEVIATION, RANDOM_SCALE, Result, TensorOps,
    WIDTH_ALIGNMENT, WeightFormat, bf16,
};

use crate::device::{Cuda, Matrix, Tensor};
use crate::runtime::{
    DECODE_DIVISOR, DevicePointer, DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct,
};

/// The storage of a matrix.
pub struct MatrixData {
    pub(crate) bytes: Tensor<u8>,
    /// The `[group_count, part_count]` global scales of NVFP4 weights, multiplied by [`DECODE_DIVISOR`].
    pub(crate) global_scales: Tensor<f32>,
}

kernel_struct! {
    #[kernel(copy_master_to_matrix)]
    struct CopyMasterArguments<'a> {
        matrix: &'a mut Tensor<u8>,
        master_weights: &'a Tensor<f32>,
        row_count: usize,
        column_count: usize,
        master_row_count: usize,
        master_column_count: usize,
    }
}

kernel_struct! {
    #[kernel(write_bf16_group)]
    struct WriteBf16Arguments<'a> {
        matrix: DevicePointerMut<'a>,
        values: &'a Tensor<bf16>,
        row_count: usize,
        column_count: usize,
    }
}

kernel_struct! {
    #[kernel(read_bf16_group)]
    struct ReadBf16Arguments<'a> {
        values: &'a mut Tensor<bf16>,
        matrix: DevicePointer<'a>,
        row_count: usize,
        column_count: usize,
    }
}

kernel_struct! {
    #[kernel(write_nvfp4_part)]
    struct WriteNvfp4Arguments<'a> {
        matrix: DevicePointerMut<'a>,
        codes: &'a Tensor<u8>,
        scales: &'a Tensor<u8>,
        column_count: usize,
    }
}

kernel_struct! {
    #[kernel(read_nvfp4_part)]
    struct ReadNvfp4Arguments<'a> {
        codes: &'a mut Tensor<u8>,
        scales: &'a mut Tensor<u8>,
        matrix: DevicePointer<'a>,
        column_count: usize,
    }
}

kernel_struct! {
    #[kernel(randomize_bf16)]
    struct RandomizeBf16Arguments<'a> {
        matrix: &'a mut Tensor<u8>,
        u32_count: u64,
        rng_key: u64,
        bound: f32,
    }
}

kernel_struct! {
    #[kernel(randomize_nvfp4)]
    struct RandomizeNvfp4Arguments<'a> {
        matrix: &'a mut Tensor<u8>,
        u32_count: u64,
        rng_key: u64,
        min_scale: u32,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MatrixProgram;

impl Program for MatrixProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("matrix.cu")
            .with_kernel::<CopyMasterArguments>()
            .with_kernel::<WriteBf16Arguments>()
            .with_kernel::<ReadBf16Arguments>()
            .with_kernel::<WriteNvfp4Arguments>()
            .with_kernel::<ReadNvfp4Arguments>()
            .with_kernel::<RandomizeBf16Arguments>()
            .with_kernel::<RandomizeNvfp4Arguments>()
    }
}

/// Returns the shape of one transfer between host and device: a group of bf16 weights, or a part of NVFP4 weights.
fn get_transfer_shape(shape: MatrixShape, format: WeightFormat) -> MatrixShape {
    let transfers_per_group = if format == WeightFormat::Nvfp4 { shape.part_count } else { 1 };
    MatrixShape { group_count: 1, row_count: shape.row_count / transfers_per_group, part_count: 1, ..shape }
}

/// Returns the size of the staging buffers of one transfer.
pub(crate) fn get_transfer_bytes(shape: MatrixShape, format: WeightFormat) -> usize {
    get_transfer_shape(shape, format).byte_count(format)
}

impl Cuda {
    fn write_bf16_group(&self, matrix: &mut Matrix, group_index: usize, values: &[bf16]) -> Result<()> {
        let MatrixShape { row_count, column_count, .. } = matrix.shape;
        assert_eq!(values.len(), row_count * column_count);
        let byte_offset = group_index * get_transfer_bytes(matrix.shape, matrix.format);
        let arguments = WriteBf16Arguments {
            matrix: DevicePointerMut::at_element(&matrix.data.bytes, byte_offset),
            values: &self.upload(values, column_count)?,
            row_count,
            column_count,
        };
        self.launch_kernel(MatrixProgram, LaunchConfig::per_element(values.len() / 8), arguments)
    }

    fn read_bf16_group(&self, matrix: &Matrix, group_index: usize) -> Result<Vec<bf16>> {
        let MatrixShape { row_count, column_count, .. } = matrix.shape;
        let byte_offset = group_index * get_transfer_bytes(matrix.shape, matrix.format);
        let mut values = self.allocate_uninitialized(row_count, column_count)?;
        let arguments = ReadBf16Arguments {
            values: &mut values,
            matrix: DevicePointer::at_element(&matrix.data.bytes, byte_offset),
            row_count,
            column_count,
        };
        self.launch_kernel(MatrixProgram, LaunchConfig::per_element(row_count * column_count / 8), arguments)?;
        self.download(&values)
    }

    /// Writes the part `part_index`, which counts across groups.
    fn write_nvfp4_part(&self, matrix: &mut Matrix, part_index: usize, packed: &Packed) -> Result<()> {
        let MatrixShape { row_count, column_count, .. } = get_transfer_shape(matrix.shape, matrix.format);
        assert_eq!(packed.codes.len(), row_count * column_count / 2);
        assert_eq!(packed.scales.len(), row_count * column_count / BLOCK_SIZE);
        let byte_offset = part_index * get_transfer_bytes(matrix.shape, matrix.format);
        let arguments = WriteNvfp4Arguments {
            matrix: DevicePointerMut::at_element(&matrix.data.bytes, byte_offset),
            codes: &self.upload(&packed.codes, 1)?,
            scales: &self.upload(&packed.scales, 1)?,
            column_count,
        };
        self.launch_kernel(MatrixProgram, LaunchConfig::per_element(packed.scales.len()), arguments)?;
        self.write_elements(&mut matrix.data.global_scales, part_index, &[packed.global_scale * DECODE_DIVISOR])
    }

    /// Reads the part `part_index`, which counts across groups and has the stored global scale `stored_scale`.
    fn read_nvfp4_part(&self, matrix: &Matrix, part_index: usize, stored_scale: f32) -> Result<Packed> {
        let MatrixShape { row_count, column_count, .. } = get_transfer_shape(matrix.shape, matrix.format);
        let byte_offset = part_index * get_transfer_bytes(matrix.shape, matrix.format);
        let mut codes = self.allocate_uninitialized(row_count, column_count / 2)?;
        let mut scales = self.allocate_uninitialized(row_count, column_count / BLOCK_SIZE)?;
        let config = LaunchConfig::per_element(scales.element_count());
        let arguments = ReadNvfp4Arguments {
            codes: &mut codes,
            scales: &mut scales,
            matrix: DevicePointer::at_element(&matrix.data.bytes, byte_offset),
            column_count,
        };
        self.launch_kernel(MatrixProgram, config, arguments)?;
        let global_scale = stored_scale / DECODE_DIVISOR;
        Ok(Packed { codes: self.download(&codes)?, scales: self.download(&scales)?, global_scale })
    }
}

impl MatrixOps for Cuda {
    type MatrixData = MatrixData;

    fn allocate_matrix(&self, shape: MatrixShape, format: WeightFormat) -> Result<Matrix> {
        let alignment = if format == WeightFormat::Nvfp4 { WIDTH_ALIGNMENT } else { LORA_RANK_ALIGNMENT };
        assert!((shape.row_count / shape.part_count).is_multiple_of(alignment));
        assert!(shape.column_count.is_multiple_of(alignment));
        assert!(shape.part_count <= 2);
        let data = MatrixData {
            bytes: self.allocate_zeros(1, shape.byte_count(format))?,
            global_scales: self.allocate_zeros(shape.group_count, shape.part_count)?,
        };
        Ok(Matrix { shape, format, data })
    }

    fn write_matrix_group(&self, matrix: &mut Matrix, group_index: usize, values: &HostMatrix) -> Result<()> {
        assert!(group_index < matrix.shape.group_count);
        match values {
            HostMatrix::Bf16(values) => {
                assert_eq!(matrix.format, WeightFormat::Bf16);
                self.write_bf16_group(matrix, group_index, values)
            }
            HostMatrix::Nvfp4(parts) => {
                assert_eq!(matrix.format, WeightFormat::Nvfp4);
                assert_eq!(parts.len(), matrix.shape.part_count);
                for (part_index, packed) in (group_index * parts.len()..).zip(parts) {
                    self.write_nvfp4_part(matrix, part_index, packed)?;
                }
                Ok(())
            }
        }
    }

    fn read_matrix_group(&self, matrix: &Matrix, group_index: usize) -> Result<HostMatrix> {
        assert!(group_index < matrix.shape.group_count);
        if matrix.format == WeightFormat::Bf16 {
            return self.read_bf16_group(matrix, group_index).map(HostMatrix::Bf16);
        }
        let stored_scales = self.download(&matrix.data.global_scales)?;
        let part_count = matrix.shape.part_count;
        let part_indices = group_index * part_count..(group_index + 1) * part_count;
        let parts = part_indices.map(|part_index| self.read_nvfp4_part(matrix, part_index, stored_scales[part_index]));
        parts.collect::<Result<_>>().map(HostMatrix::Nvfp4)
    }

    fn copy_master_to_matrix(&self, matrix: &mut Matrix, master_weights: &Tensor<f32>) -> Result<()> {
        let MatrixShape { group_count, row_count, column_count, .. } = matrix.shape;
        assert_eq!(matrix.format, WeightFormat::Bf16);
        assert!(master_weights.row_count() <= group_count * row_count);
        assert!(master_weights.column_count() <= column_count);
        let arguments = CopyMasterArguments {
            matrix: &mut matrix.data.bytes,
            master_weights,
            row_count,
            column_count,
            master_row_count: master_weights.row_count() / group_count,
            master_column_count: master_weights.column_count(),
        };
        let grid = [(row_count * column_count / 8).div_ceil(256), group_count, 1];
        self.launch_kernel(MatrixProgram, LaunchConfig::with_grid(grid, 256), arguments)
    }

    fn quantize_master_to_matrix(
        &self,
        matrix: &mut Matrix,
        master_weights: &Tensor<f32>,
        recipe: Recipe,
    ) -> Result<()> {
        assert_eq!(matrix.format, WeightFormat::Nvfp4);
        let MatrixData { bytes, global_scales } = &mut matrix.data;
        self.launch_quantize_groups(bytes, global_scales, matrix.shape, master_weights, recipe)
    }

    fn randomize_matrix(&self, matrix: &mut Matrix, key: RngKey, standard_deviation: f32) -> Result<()> {
        let MatrixData { bytes, global_scales } = &mut matrix.data;
        let config = LaunchConfig::per_element(bytes.element_count() / size_of::<u32>());
        let u32_count = (bytes.element_count() / size_of::<u32>()) as u64;
        let rng_key = key.random_bits();
        if matrix.format == WeightFormat::Bf16 {
            let bound = standard_deviation * 3f32.sqrt();
            let arguments = RandomizeBf16Arguments { matrix: bytes, u32_count, rng_key, bound };
            return self.launch_kernel(MatrixProgram, config, arguments);
        }
        let stored_scale = standard_deviation / NVFP4_DEVIATION * DECODE_DIVISOR;
        self.write_tensor(global_scales, &vec![stored_scale; global_scales.element_count()])?;
        let arguments = RandomizeNvfp4Arguments { matrix: bytes, u32_count, rng_key, min_scale: RANDOM_SCALE.into() };
        self.launch_kernel(MatrixProgram, config, arguments)
    }
}
