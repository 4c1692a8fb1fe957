//! The errors of the CUDA back end.

use common::{ErrorKind, HasErrorKind};
use cudarc::driver::DriverError;

/// A failure of the GPU or of one of NVIDIA's libraries. Operations return it inside [`ops::Error::Backend`].
#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    /// The driver library is not installed.
    #[error("there is no usable NVIDIA GPU: the driver library, libcuda, was not found")]
    DriverNotFound,
    /// The driver is installed but could not be initialized.
    #[error("there is no usable NVIDIA GPU")]
    DriverInitialization(#[source] DriverError),
    /// No GPU is visible to this process.
    #[error("there is no usable NVIDIA GPU: the driver reports 0 devices")]
    NoVisibleGpu,
    /// The GPU is older than sm_80.
    #[error("{gpu_name} is sm_{compute_capability}, but sm_80 or later is required")]
    UnsupportedGpu {
        /// The model of the GPU.
        gpu_name: String,
        /// The compute capability, such as 75 for sm_75.
        compute_capability: u32,
    },
    /// A node has more ranks than visible GPUs.
    #[error("the local rank is {local_rank}, but only {gpu_count} GPUs are visible")]
    LocalRankOutOfRange {
        /// The index of this rank on its node.
        local_rank: usize,
        /// The number of visible GPUs.
        gpu_count: usize,
    },
    /// A driver call failed.
    #[error("a CUDA driver call failed")]
    Driver(#[source] DriverError),
    /// The driver is older than the CUDA version that the kernels are compiled with.
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, but CUDA 13.0 is required: install driver 580 or later",
        version / 1000,
        version % 1000 / 10
    )]
    DriverTooOld {
        /// The result of `cuDriverGetVersion`, such as 12080.
        version: i32,
    },
    /// NVRTC 13 is not installed.
    #[error(
        "failed to load libnvrtc.so.13, which compiles the GPU kernels (install the CUDA 13 toolkit, or \
         `pip install nvidia-cuda-nvrtc` and add its lib directory to LD_LIBRARY_PATH)"
    )]
    NvrtcNotLoaded(#[source] libloading::Error),
    /// An NVRTC call failed.
    #[error("NVRTC failed: {status}")]
    Nvrtc {
        /// The result of `nvrtcGetErrorString`.
        status: String,
    },
    /// A kernel needs more shared memory than the target has.
    #[error("kernel {kernel_name} needs {required_bytes} bytes of shared memory, but a block can have {max_bytes}")]
    SharedMemoryExceeded {
        /// The kernel.
        kernel_name: &'static str,
        /// Its static and dynamic shared memory.
        required_bytes: usize,
        /// The limit of the target.
        max_bytes: usize,
    },
    /// A kernel did not compile.
    #[error("failed to compile {description}\n{log}")]
    Compilation {
        /// The source file and the compiler options.
        description: String,
        /// The diagnostics of the compiler.
        log: String,
        /// The status code.
        #[source]
        source: Box<Self>,
    },
    /// NCCL is not installed, or lacks a function.
    #[error(
        "failed to load libnccl.so.2, which connects the GPUs (install NCCL, or `pip install nvidia-nccl-cu13` and \
         add its lib directory to LD_LIBRARY_PATH)"
    )]
    NcclNotLoaded(#[source] libloading::Error),
    /// An NCCL call failed.
    #[error("NCCL failed: {status}: {detail}")]
    Nccl {
        /// The result of `ncclGetErrorString`.
        status: String,
        /// The result of `ncclGetLastError`.
        detail: String,
    },
    /// The NCCL unique id that rank 0 sent has the wrong size.
    #[error("the NCCL unique id has {actual_bytes} bytes, expected {expected_bytes}")]
    InvalidUniqueId {
        /// The size of the received id.
        actual_bytes: usize,
        /// The size of `ncclUniqueId`.
        expected_bytes: usize,
    },
    /// A profile has too many launches, or replayed a graph that was captured before the profile started.
    #[error(
        "the profile has {timestamp_count} timestamps for {launch_count} launches: at most {max_launch_count} launches \
         are supported, and graphs must be captured while profiling"
    )]
    IncompleteProfile {
        /// The number of launches that the GPU counted.
        timestamp_count: u64,
        /// The number of launches that the host counted.
        launch_count: usize,
        /// The capacity of a profile.
        max_launch_count: usize,
    },
}

impl HasErrorKind for CudaError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Internal
    }
}

impl From<CudaError> for ops::Error {
    fn from(error: CudaError) -> Self {
        Self::from_backend(error)
    }
}
