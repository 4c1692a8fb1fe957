//! The AVX2 kernels. AVX2 has only 16 registers and no bf16 arithmetic, so its GEMMs are specialized.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block needs only AVX2, FMA and F16C, which `Kernels::new` detects"
)]

pub mod floats;
pub mod integers;
mod vectors;

pub use vectors::Avx2;
