//! The basics of the CUDA driver API: error codes, GPU discovery and device memory.
//!
//! Each `unsafe` block is a driver call with the context current and with pointers to live values of the given sizes.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "the driver is a C library; see above")]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};
use ops::{Error, Result};

use crate::error::CudaError;

const MIN_DRIVER_VERSION: i32 = 13_000;

/// Creating a stream and loading or unloading a module can synchronize the whole context, which is an error while
/// another thread captures one of its streams. Those calls and graph capture therefore hold this process-wide lock.
pub static CAPTURE_LOCK: Mutex<()> = Mutex::new(());

/// Locks `mutex`, and ignores poisoning.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn convert_error(error: DriverError) -> Error {
    CudaError::Driver(error).into()
}

pub fn check_status(status: CUresult) -> Result<()> {
    status.result().map_err(convert_error)
}

/// Makes the context of `stream` current on this thread, and returns the handle of `stream`.
pub fn bind_stream(stream: &CudaStream) -> Result<sys::CUstream> {
    stream.context().bind_to_thread().map_err(convert_error)?;
    Ok(stream.cu_stream())
}

/// Returns the number of visible GPUs, which is at least 1. This function must be called before any other driver
/// call, because the bindings panic if the library is missing.
pub fn count_gpus() -> Result<usize, CudaError> {
    if !unsafe { sys::is_culib_present() } {
        return Err(CudaError::DriverNotFound);
    }
    match CudaContext::device_count().map_err(CudaError::DriverInitialization)? {
        0 => Err(CudaError::NoVisibleGpu),
        gpu_count => Ok(gpu_count as usize),
    }
}

/// Rejects a driver that cannot load the machine code of NVRTC 13.
pub fn validate_driver_version() -> Result<()> {
    let mut version = 0;
    check_status(unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < MIN_DRIVER_VERSION { Err(CudaError::DriverTooOld { version }.into()) } else { Ok(()) }
}

pub struct GpuProperties {
    pub name: String,
    /// The compute capability, such as 90 for sm_90.
    pub compute_capability: u32,
    pub sm_count: usize,
    /// Whether the GPU shares the host's memory, as in DGX Spark.
    pub is_integrated: bool,
}

impl GpuProperties {
    pub fn from_context(context: &CudaContext) -> Result<Self> {
        let get_attribute = |attribute| context.attribute(attribute).map(|value| value as u32).map_err(convert_error);
        let major = get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            name: context.name().map_err(convert_error)?,
            compute_capability: 10 * major + minor,
            sm_count: get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            is_integrated: get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 1,
        })
    }
}

/// Device memory. It is freed in stream order, so work that is in flight can still use it.
pub struct Allocation {
    pub address: u64,
    pub byte_count: usize,
    freeing_stream: Arc<CudaStream>,
}

/// The storage of a tensor.
pub type Buffer = Arc<Allocation>;

impl Allocation {
    /// Allocates `byte_count` bytes in the order of `allocating_stream`, to be freed in the order of `freeing_stream`.
    pub fn new(byte_count: usize, allocating_stream: &CudaStream, freeing_stream: &Arc<CudaStream>) -> Result<Buffer> {
        let mut address = 0;
        let status = unsafe { sys::cuMemAllocAsync(&mut address, byte_count, bind_stream(allocating_stream)?) };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(Error::OutOfMemory { requested_bytes: byte_count });
        }
        check_status(status)?;
        Ok(Arc::new(Self { address, byte_count, freeing_stream: freeing_stream.clone() }))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A destructor cannot return an error. If the device has failed, the next operation reports that.
        let _ = bind_stream(&self.freeing_stream).map(|stream| unsafe { sys::cuMemFreeAsync(self.address, stream) });
    }
}
