//! An output tensor to which parallel tasks write disjoint, non-contiguous regions, which slices cannot express.
#![allow(unsafe_code, reason = "the borrow checker cannot prove that the regions are disjoint")]

use std::marker::PhantomData;

use ops::Element;

use crate::tensor::Tensor;

pub struct SharedRows<'a, T> {
    pointer: *mut T,
    row_count: usize,
    column_count: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the value represents a `&mut [T]`, and callers of `write_values` access disjoint elements.
unsafe impl<T: Send> Sync for SharedRows<'_, T> {}

impl<'a, T: Element> SharedRows<'a, T> {
    pub fn new(tensor: &'a mut Tensor<T>) -> Self {
        Self {
            pointer: tensor.buffer.as_mut_ptr(),
            row_count: tensor.row_count(),
            column_count: tensor.column_count(),
            borrow: PhantomData,
        }
    }

    /// Writes `values` to `row`, starting at `column`.
    ///
    /// # Safety
    /// No other task may write those elements.
    #[inline(always)]
    pub unsafe fn write_values(&self, row: usize, column: usize, values: &[T]) {
        assert!(row < self.row_count);
        assert!(column + values.len() <= self.column_count);
        let offset = row * self.column_count + column;
        // SAFETY: the assertions check the bounds, and the caller guarantees exclusive access.
        unsafe { self.pointer.add(offset).copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }
}
