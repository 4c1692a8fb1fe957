//! [`TensorOps`]: allocation, transfers and row indexing.

use std::ops::Range;

use ops::{Element, Result, TensorOps, bf16};

use crate::device::{Cuda, Tensor};
use crate::runtime::{
    Buffer, DevicePointer, DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct,
};

kernel_struct! {
    #[kernel(gather_rows)]
    struct GatherRowsArguments<'a> {
        output: DevicePointerMut<'a>,
        source: DevicePointer<'a>,
        row_indices: &'a Tensor<u32>,
        chunks_per_row: usize,
    }
}

kernel_struct! {
    #[kernel(scatter_add_rows)]
    struct ScatterAddRowsArguments<'a> {
        destination: &'a mut Tensor<bf16>,
        source: &'a Tensor<bf16>,
        row_indices: &'a Tensor<u32>,
        column_count: usize,
    }
}

kernel_struct! {
    #[kernel(convert_columns_to_f32)]
    struct ConvertColumnsArguments<'a> {
        output: &'a mut Tensor<f32>,
        source: DevicePointer<'a>,
        source_stride: usize,
        column_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TensorProgram;

impl Program for TensorProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("tensor.cu")
            .with_kernel::<GatherRowsArguments>()
            .with_kernel::<ScatterAddRowsArguments>()
            .with_kernel::<ConvertColumnsArguments>()
    }
}

impl TensorOps for Cuda {
    type Buffer<T: Element> = Buffer;

    fn device_name(&self) -> String {
        format!("{} ({})", self.launcher.stream.gpu.name, self.target().get_architecture_name())
    }

    fn available_bytes(&self) -> Result<usize> {
        self.launcher.stream.get_available_bytes()
    }

    fn allocate_zeros<T: Element>(&self, row_count: usize, column_count: usize) -> Result<Tensor<T>> {
        let tensor = self.allocate_uninitialized(row_count, column_count)?;
        self.launcher.stream.fill_with_zeros(&tensor.buffer)?;
        Ok(tensor)
    }

    fn allocate_uninitialized<T: Element>(&self, row_count: usize, column_count: usize) -> Result<Tensor<T>> {
        let byte_count = row_count.saturating_mul(column_count).saturating_mul(size_of::<T>());
        Ok(Tensor::new(row_count, column_count, self.launcher.stream.allocate_buffer(byte_count)?))
    }

    fn write_tensor<T: Element>(&self, tensor: &mut Tensor<T>, values: &[T]) -> Result<()> {
        assert_eq!(tensor.element_count(), values.len());
        self.write_elements(tensor, 0, values)
    }

    fn download<T: Element>(&self, tensor: &Tensor<T>) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(tensor.element_count());
        self.mark_host_time()?;
        self.launcher.stream.copy_to_host(&tensor.buffer, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn copy_elements<T: Element>(
        &self,
        destination: &mut Tensor<T>,
        destination_offset: usize,
        source: &Tensor<T>,
        source_range: Range<usize>,
    ) -> Result<()> {
        let element_bytes = size_of::<T>();
        self.disable_next_launch_overlap();
        self.launcher.stream.copy_on_device(
            &destination.buffer,
            destination_offset * element_bytes,
            &source.buffer,
            source_range.start * element_bytes,
            source_range.len() * element_bytes,
        )
    }

    fn gather_rows<T: Element>(&self, source: &Tensor<T>, row_indices: &Tensor<u32>) -> Result<Tensor<T>> {
        let row_bytes = source.column_count() * size_of::<T>();
        assert!(row_bytes.is_multiple_of(16));
        let output = self.allocate_uninitialized(row_indices.element_count(), source.column_count())?;
        let arguments = GatherRowsArguments {
            output: DevicePointerMut::new(&output),
            source: DevicePointer::new(source),
            row_indices,
            chunks_per_row: row_bytes / 16,
        };
        let config = LaunchConfig::per_row(output.row_count(), row_bytes / size_of::<bf16>());
        self.launch_kernel(TensorProgram, config, arguments)?;
        Ok(output)
    }

    fn scatter_add_rows(
        &self,
        destination: &mut Tensor<bf16>,
        source: &Tensor<bf16>,
        row_indices: &Tensor<u32>,
    ) -> Result<()> {
        let column_count = source.column_count();
        let config = LaunchConfig::per_row(row_indices.element_count(), column_count);
        self.launch_kernel(
            TensorProgram,
            config,
            ScatterAddRowsArguments { destination, source, row_indices, column_count },
        )
    }

    fn convert_columns_to_f32(&self, source: &Tensor<bf16>, columns: Range<usize>) -> Result<Tensor<f32>> {
        let mut output = self.allocate_uninitialized(source.row_count(), columns.len())?;
        let arguments = ConvertColumnsArguments {
            output: &mut output,
            source: DevicePointer::at_element(source, columns.start),
            source_stride: source.column_count(),
            column_count: columns.len(),
        };
        self.launch_kernel(TensorProgram, LaunchConfig::per_row(source.row_count(), columns.len()), arguments)?;
        Ok(output)
    }
}
