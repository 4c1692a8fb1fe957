//! The operand types of the microkernels.

use bytemuck::{Pod, Zeroable};

/// The number of output columns in a panel.
pub const LANES: usize = 16;

/// The number of [`PairVector`]s of a bf16 panel that correspond to one NVFP4 block.
pub const BLOCK_STEPS: usize = nvfp4::BLOCK_SIZE / 2;

/// One cache line with a `u32` per lane. A lane usually holds two bf16 values, the first in the low half.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PairVector(pub [u32; LANES]);

/// The accumulators of one row for a pair of panels.
pub type Accumulators = [[f32; LANES]; 2];

/// The left operand: the bf16 values of each row, in pairs.
pub type InputRows<'a> = &'a [&'a [u32]];

/// The cache lines of the next pair of panels, which a kernel prefetches incrementally while it computes.
pub type NextPanels<'a> = [&'a [PairVector]; 2];

/// A panel in NVFP4. Each block of 16 indices of K has two [`PairVector`]s of eight codes per lane, and 16 scales.
#[derive(Clone, Copy)]
pub struct Nvfp4Panel<'a> {
    pub codes: &'a [[PairVector; 2]],
    pub scales: &'a [[u8; LANES]],
}

/// Sixteen values of an input row as 16-bit integers.
#[derive(Clone, Copy, Zeroable)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct IntegerBlock {
    pub(super) pairs: [u32; BLOCK_STEPS],
    /// The real value of 1 in the integer dot product of `pairs` and decoded codes.
    pub(super) scale: f32,
}

/// Prefetches the cache line `offset_bytes` after `address`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch_line<T>(address: &T, offset_bytes: usize) {
    // SAFETY: every x86-64 processor has the instruction, and it does not dereference the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(address).cast::<i8>().wrapping_add(offset_bytes));
    }
}
