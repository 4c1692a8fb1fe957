//! Compiling, loading and launching kernels, and the bindings of the driver and NCCL. This module knows no operation.

mod arguments;
mod compiler;
mod driver;
mod graph;
mod kernel_registry;
mod launch;
mod module;
mod nccl;
mod nvrtc;
mod profiler;
mod program;
mod stream;
mod target;
mod wgmma_header;

pub(crate) use arguments::{
    ArgumentEncoder, DevicePointer, DevicePointerMut, KernelArguments, KernelField, LayoutAssertions, kernel_struct,
};
pub use compiler::CompiledProgram;
pub(crate) use compiler::{DECODE_DIVISOR, compile_program};
pub(crate) use driver::{Buffer, count_gpus};
pub(crate) use graph::ExecutableGraph;
pub(crate) use launch::{LaunchConfig, Launcher, PreviousLaunch};
pub(crate) use nccl::{NcclCommunicator, NcclLibrary};
pub use profiler::KernelTime;
pub(crate) use profiler::{MAX_PROFILED_LAUNCHES, summarize_profile};
pub(crate) use program::{Program, ProgramSource};
pub use target::Target;
