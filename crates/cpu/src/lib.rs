//! halfbyte's operations on CPU vector units, parallelized over the current rayon pool.
//!
//! Each trait of `ops` is implemented in the module of the same name. All matrix multiplications, including those of
//! attention, use the microkernels in `kernel`.

mod attention;
mod batch;
mod communicator;
mod device;
mod embedding;
mod error;
mod gemm;
mod graph;
mod kernel;
mod math;
mod matrix;
mod memory;
mod mla;
mod moe;
mod norm;
mod optimizer;
mod panels;
mod profile;
mod rope;
mod sampling;
mod softmax;
mod tensor;

pub use device::Cpu;
pub use kernel::Isa;
pub use memory::{release_freed_pages, retain_freed_pages};
