//! The GEMM microkernels: a generic implementation that is instantiated for each instruction set and selected at run
//! time. Only AVX2 has specialized GEMM kernels.
//!
//! The right operand of a GEMM is packed into *panels* of 16 output columns. A panel has one [`PairVector`] for every
//! two indices of K, so each output is accumulated in one lane, in ascending order, for any tiling.
#![allow(unsafe_code, reason = "vector instructions are sound only after the processor's features are detected")]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dispatch;
mod generic;
mod isa;
mod operands;
mod portable;
#[cfg(test)]
mod tests;

pub use dispatch::{Kernels, Nvfp4Kernels};
pub use isa::Isa;
pub use operands::{Accumulators, IntegerBlock, LANES, NextPanels, Nvfp4Panel, PairVector, prefetch_line};
