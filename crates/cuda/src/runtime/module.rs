//! Loaded machine code: CUDA modules and their kernels.
//!
//! Each `unsafe` block is a driver call with the context current and with pointers to live values of the given sizes.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "the driver is a C library; see above")]

use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};
use ops::Result;

use super::driver::{CAPTURE_LOCK, bind_stream, check_status, lock_mutex};
use super::stream::Stream;
use super::target::Target;
use crate::error::CudaError;

pub struct Module {
    /// The `CUmodule` as an integer, which unlike a pointer is `Send`.
    handle: usize,
    stream: Arc<CudaStream>,
}

/// A kernel of a loaded [`Module`].
pub struct Function {
    /// The `CUfunction` as an integer.
    handle: usize,
    _module: Arc<Module>,
}

/// The dimensions and attributes of one launch.
pub struct LaunchParameters {
    pub grid: [usize; 3],
    pub thread_count: usize,
    pub shared_bytes: usize,
    /// Whether the kernel may start before the previous kernel has finished (programmatic dependent launch).
    pub may_overlap: bool,
}

impl Module {
    pub fn from_cubin(stream: &Stream, cubin: &[u8]) -> Result<Arc<Self>> {
        let _guard = stream.block_other_captures();
        stream.bind_to_thread()?;
        let mut handle = null_mut();
        check_status(unsafe { sys::cuModuleLoadData(&mut handle, cubin.as_ptr().cast()) })?;
        Ok(Arc::new(Self { handle: handle as usize, stream: stream.main_stream().clone() }))
    }

    /// Sets the 64-bit global variable `name`, in the order of `stream`.
    pub fn set_global(&self, stream: &CudaStream, name: &CStr, value: u64) -> Result<()> {
        let stream = bind_stream(stream)?;
        let mut address = 0;
        check_status(unsafe { sys::cuModuleGetGlobal_v2(&mut address, null_mut(), self.handle as _, name.as_ptr()) })?;
        check_status(unsafe { sys::cuMemcpyHtoDAsync_v2(address, (&raw const value).cast(), size_of::<u64>(), stream) })
    }

    /// Loads a kernel, and allows it `max_shared_bytes` of dynamic shared memory within the limit of `target`.
    pub fn load_function(
        self: &Arc<Self>,
        stream: &Stream,
        target: Target,
        kernel_name: &'static str,
        max_shared_bytes: usize,
    ) -> Result<Function> {
        let name = CString::new(kernel_name).expect("a kernel name contains no NUL");
        let _guard = stream.block_other_captures();
        let mut handle = null_mut();
        check_status(unsafe { sys::cuModuleGetFunction(&mut handle, self.handle as _, name.as_ptr()) })?;
        let mut static_bytes = 0;
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
        check_status(unsafe { sys::cuFuncGetAttribute(&mut static_bytes, attribute, handle) })?;
        let required_bytes = static_bytes as usize + max_shared_bytes;
        if required_bytes > target.max_shared_bytes {
            let max_bytes = target.max_shared_bytes;
            return Err(CudaError::SharedMemoryExceeded { kernel_name, required_bytes, max_bytes }.into());
        }
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        check_status(unsafe { sys::cuFuncSetAttribute(handle, attribute, max_shared_bytes as i32) })?;
        Ok(Function { handle: handle as usize, _module: self.clone() })
    }
}

impl Function {
    /// Launches the kernel, whose only parameter must have the layout of `T`.
    pub fn launch_on_stream<T>(&self, stream: &Stream, parameters: LaunchParameters, arguments: &T) -> Result<()> {
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let [grid_x, grid_y, grid_z] = parameters.grid.map(|block_count| block_count as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: grid_x,
            gridDimY: grid_y,
            gridDimZ: grid_z,
            blockDimX: parameters.thread_count as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: parameters.shared_bytes as u32,
            hStream: stream.bind_to_thread()?,
            attrs: &mut attribute,
            numAttrs: parameters.may_overlap.into(),
        };
        // The driver only reads through this pointer.
        let mut pointer = ptr::from_ref(arguments).cast_mut().cast::<c_void>();
        check_status(unsafe { sys::cuLaunchKernelEx(&config, self.handle as _, &mut pointer, null_mut()) })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _guard = lock_mutex(&CAPTURE_LOCK);
        // A destructor cannot return an error. If the device has failed, the next operation reports that.
        let _ = self.stream.synchronize().map(|()| unsafe { sys::cuModuleUnload(self.handle as _) });
    }
}
