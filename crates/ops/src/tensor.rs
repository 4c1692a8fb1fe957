//! Row-major arrays on a device: allocation, transfers and indexing.

use std::ops::Range;

use half::bf16;

use crate::error::Result;

/// An element type of a [`Tensor`].
pub trait Element: bytemuck::Pod + Send + Sync {}
impl<T: bytemuck::Pod + Send + Sync> Element for T {}

/// A two-dimensional row-major array on a device.
pub struct Tensor<D: TensorOps, T: Element> {
    row_count: usize,
    column_count: usize,
    /// The back end's storage.
    pub buffer: D::Buffer<T>,
}

impl<D: TensorOps, T: Element> Tensor<D, T> {
    /// Wraps a `buffer` of `row_count * column_count` elements. Only back ends call this.
    pub fn new(row_count: usize, column_count: usize, buffer: D::Buffer<T>) -> Self {
        Self { row_count, column_count, buffer }
    }

    /// Reshapes the tensor to `row_count` rows without copying.
    pub fn with_row_count(self, row_count: usize) -> Self {
        assert!(self.element_count().is_multiple_of(row_count));
        Self { row_count, column_count: self.element_count() / row_count, buffer: self.buffer }
    }

    /// Returns the number of rows.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// Returns the number of elements in a row.
    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Returns the total number of elements.
    pub fn element_count(&self) -> usize {
        self.row_count * self.column_count
    }
}

/// Device memory; the base of all other operation traits.
///
/// Operations execute in call order and may be asynchronous; [`TensorOps::download`] waits for them.
pub trait TensorOps: Sized + Send + Sync + 'static {
    /// The storage of a [`Tensor`].
    type Buffer<T: Element>: Send + Sync;

    /// Whether tensors hold values. If false, the device tracks only shapes, and callers need not prepare host data.
    const HAS_STORAGE: bool = true;

    /// Returns the name of the device for logs and messages.
    fn device_name(&self) -> String;

    /// Returns the number of bytes that can still be allocated.
    fn available_bytes(&self) -> Result<usize>;

    /// Allocates a tensor of zeros.
    fn allocate_zeros<T: Element>(&self, row_count: usize, column_count: usize) -> Result<Tensor<Self, T>>;

    /// Allocates zeros that reduce [`TensorOps::available_bytes`] immediately instead of on the first write.
    fn allocate_resident_zeros(&self, row_count: usize, column_count: usize) -> Result<Tensor<Self, f32>> {
        self.allocate_zeros(row_count, column_count)
    }

    /// Allocates a tensor whose elements the caller writes before it reads them.
    fn allocate_uninitialized<T: Element>(&self, row_count: usize, column_count: usize) -> Result<Tensor<Self, T>> {
        self.allocate_zeros(row_count, column_count)
    }

    /// Overwrites all elements of `tensor` with `values`.
    fn write_tensor<T: Element>(&self, tensor: &mut Tensor<Self, T>, values: &[T]) -> Result<()>;

    /// Copies `values` to a new tensor with `column_count` columns.
    fn upload<T: Element>(&self, values: &[T], column_count: usize) -> Result<Tensor<Self, T>> {
        let mut tensor = self.allocate_zeros(values.len() / column_count, column_count)?;
        self.write_tensor(&mut tensor, values)?;
        Ok(tensor)
    }

    /// Copies `tensor` to the host.
    fn download<T: Element>(&self, tensor: &Tensor<Self, T>) -> Result<Vec<T>>;

    /// Copies the elements `source_range` of `source` to `destination`, starting at element `destination_offset`.
    fn copy_elements<T: Element>(
        &self,
        destination: &mut Tensor<Self, T>,
        destination_offset: usize,
        source: &Tensor<Self, T>,
        source_range: Range<usize>,
    ) -> Result<()>;

    /// Returns the rows `row_indices` of `source`.
    fn gather_rows<T: Element>(
        &self,
        source: &Tensor<Self, T>,
        row_indices: &Tensor<Self, u32>,
    ) -> Result<Tensor<Self, T>>;

    /// Adds row `i` of `source` to row `row_indices[i]` of `destination`. `row_indices` is sorted and may repeat.
    fn scatter_add_rows(
        &self,
        destination: &mut Tensor<Self, bf16>,
        source: &Tensor<Self, bf16>,
        row_indices: &Tensor<Self, u32>,
    ) -> Result<()>;

    /// Returns `columns` of `source` in `f32`. Both bounds of `columns` are multiples of 8.
    fn convert_columns_to_f32(&self, source: &Tensor<Self, bf16>, columns: Range<usize>) -> Result<Tensor<Self, f32>>;
}
