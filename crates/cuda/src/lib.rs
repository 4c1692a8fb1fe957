//! halfbyte's operations on NVIDIA GPUs, from sm_80 up.
//!
//! The driver, NVRTC and NCCL are loaded at run time, so this crate builds and links without CUDA. The kernels in
//! `kernels/` are compiled for the GPU when they are first launched, and cached on disk. `runtime` compiles and
//! launches kernels; most other modules implement the `ops` trait of the same name.

mod attention;
mod batch;
mod communicator;
mod device;
mod embedding;
mod error;
mod gemm;
mod graph;
mod matrix;
mod mla;
mod moe;
mod norm;
mod optimizer;
mod profile;
mod programs;
mod quantize;
mod reduce;
mod rope;
mod runtime;
mod sampling;
mod tensor;
mod workspace;

pub use communicator::create_nccl_unique_id;
pub use device::Cuda;
pub use error::CudaError;
pub use programs::compile_programs;
pub use runtime::{CompiledProgram, KernelTime, Target};
