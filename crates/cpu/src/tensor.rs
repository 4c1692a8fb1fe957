//! Tensors in host memory.

use std::ops::Range;

use half::bf16;
use ops::{Element, Error, Result, TensorOps};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::{accumulate_bf16, convert_slice_to_f32, store_bf16};
use crate::memory::get_available_bytes;

pub type Tensor<T> = ops::Tensor<Cpu, T>;

pub fn allocate_vec<T: Element>(element_count: usize) -> Result<Vec<T>> {
    let requested_bytes = element_count.saturating_mul(size_of::<T>());
    bytemuck::try_zeroed_vec(element_count).map_err(|()| Error::OutOfMemory { requested_bytes })
}

pub fn allocate_zeros<T: Element>(row_count: usize, column_count: usize) -> Result<Tensor<T>> {
    Ok(Tensor::new(row_count, column_count, allocate_vec(row_count.saturating_mul(column_count))?))
}

/// Wraps `values` as a tensor with one column.
pub fn create_column<T: Element>(values: Vec<T>) -> Tensor<T> {
    Tensor::new(values.len(), 1, values)
}

pub fn get_row<T: Element>(tensor: &Tensor<T>, index: usize) -> &[T] {
    &tensor.buffer[index * tensor.column_count()..][..tensor.column_count()]
}

/// Iterates over the rows of `tensor` and their indices in parallel. A task gets several rows if they are short.
pub fn par_rows_mut<T: Element>(tensor: &mut Tensor<T>) -> impl IndexedParallelIterator<Item = (usize, &mut [T])> {
    const MIN_ELEMENTS_PER_TASK: usize = 8192;
    let column_count = tensor.column_count();
    tensor.buffer.par_chunks_mut(column_count).with_min_len(MIN_ELEMENTS_PER_TASK.div_ceil(column_count)).enumerate()
}

/// Returns `row_count` rows, of which row `r` is the `f32` sum of the rows `get_source_rows(r)` of `source`.
pub fn sum_rows<I: Iterator<Item = usize>>(
    source: &Tensor<bf16>,
    row_count: usize,
    get_source_rows: impl Fn(usize) -> I + Sync,
) -> Result<Tensor<bf16>> {
    let mut output = allocate_zeros(row_count, source.column_count())?;
    par_rows_mut(&mut output).for_each(|(index, output)| {
        let mut accumulators = vec![0.0; output.len()];
        get_source_rows(index).for_each(|source_row| accumulate_bf16(&mut accumulators, get_row(source, source_row)));
        store_bf16(output, &accumulators);
    });
    Ok(output)
}

impl TensorOps for Cpu {
    type Buffer<T: Element> = Vec<T>;

    fn device_name(&self) -> String {
        format!("cpu ({})", self.isa)
    }

    fn available_bytes(&self) -> Result<usize> {
        get_available_bytes().map_err(ops::Error::from_backend)
    }

    fn allocate_zeros<T: Element>(&self, row_count: usize, column_count: usize) -> Result<Tensor<T>> {
        allocate_zeros(row_count, column_count)
    }

    fn allocate_resident_zeros(&self, row_count: usize, column_count: usize) -> Result<Tensor<f32>> {
        let mut tensor = allocate_zeros(row_count, column_count)?;
        par_rows_mut(&mut tensor).for_each(|(_, row)| row.fill(0.0));
        Ok(tensor)
    }

    fn write_tensor<T: Element>(&self, tensor: &mut Tensor<T>, values: &[T]) -> Result<()> {
        tensor.buffer.copy_from_slice(values);
        Ok(())
    }

    fn download<T: Element>(&self, tensor: &Tensor<T>) -> Result<Vec<T>> {
        Ok(tensor.buffer.clone())
    }

    fn copy_elements<T: Element>(
        &self,
        destination: &mut Tensor<T>,
        destination_offset: usize,
        source: &Tensor<T>,
        source_range: Range<usize>,
    ) -> Result<()> {
        destination.buffer[destination_offset..][..source_range.len()].copy_from_slice(&source.buffer[source_range]);
        Ok(())
    }

    fn gather_rows<T: Element>(&self, source: &Tensor<T>, row_indices: &Tensor<u32>) -> Result<Tensor<T>> {
        let rows: Vec<_> = row_indices.buffer.iter().map(|&index| get_row(source, index as usize)).collect();
        Ok(Tensor::new(rows.len(), source.column_count(), rows.concat()))
    }

    fn scatter_add_rows(
        &self,
        destination: &mut Tensor<bf16>,
        source: &Tensor<bf16>,
        row_indices: &Tensor<u32>,
    ) -> Result<()> {
        let column_count = source.column_count();
        let mut source_rows = source.buffer.chunks(column_count);
        for equal_indices in row_indices.buffer.chunk_by(|left, right| left == right) {
            let destination_row = &mut destination.buffer[equal_indices[0] as usize * column_count..][..column_count];
            let mut accumulators = convert_slice_to_f32(destination_row);
            source_rows.by_ref().take(equal_indices.len()).for_each(|row| accumulate_bf16(&mut accumulators, row));
            store_bf16(destination_row, &accumulators);
        }
        Ok(())
    }

    fn convert_columns_to_f32(&self, source: &Tensor<bf16>, columns: Range<usize>) -> Result<Tensor<f32>> {
        let rows = source.buffer.chunks(source.column_count());
        let values = rows.flat_map(|row| convert_slice_to_f32(&row[columns.clone()])).collect();
        Ok(Tensor::new(source.row_count(), columns.len(), values))
    }
}
