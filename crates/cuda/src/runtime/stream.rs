//! The stream on which a device runs all operations: allocation, copies and graph capture.
//!
//! Each `unsafe` block is a driver call with the context current and with pointers to live values of the given sizes.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "the driver is a C library; see above")]

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard};

use cudarc::driver::sys::{self, CUmemPool_attribute};
use cudarc::driver::{CudaContext, CudaStream};
use ops::Result;

use super::driver::{
    Allocation, Buffer, CAPTURE_LOCK, GpuProperties, bind_stream, check_status, convert_error, count_gpus, lock_mutex,
    validate_driver_version,
};
use super::graph::{ExecutableGraph, GraphMemory, begin_capture, end_capture};

pub struct Stream {
    pub gpu: GpuProperties,
    main_stream: Arc<CudaStream>,
    /// The stream for work that must execute immediately while `main_stream` is being captured.
    pub side_stream: Arc<CudaStream>,
    /// The `CUmemoryPool` as an integer, which unlike a pointer is `Send`.
    memory_pool: usize,
    /// The memory of the graph that is being captured, if any.
    capture: Mutex<Option<GraphMemory>>,
}

impl Stream {
    /// Creates a stream on the visible GPU `gpu_index`.
    pub fn new(gpu_index: usize) -> Result<Self> {
        count_gpus()?;
        validate_driver_version()?;
        let _guard = lock_mutex(&CAPTURE_LOCK);
        let context = CudaContext::new(gpu_index).map_err(convert_error)?;
        let mut memory_pool = null_mut();
        check_status(unsafe { sys::cuDeviceGetDefaultMemPool(&mut memory_pool, context.cu_device()) })?;
        // Freed memory stays in the pool: releasing it at every synchronization would take longer than a decode step.
        let mut release_threshold = u64::MAX;
        let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        check_status(unsafe {
            sys::cuMemPoolSetAttribute(memory_pool, attribute, (&raw mut release_threshold).cast())
        })?;
        Ok(Self {
            gpu: GpuProperties::from_context(&context)?,
            main_stream: context.new_stream().map_err(convert_error)?,
            side_stream: context.new_stream().map_err(convert_error)?,
            memory_pool: memory_pool as usize,
            capture: Mutex::new(None),
        })
    }

    /// Makes the context current on this thread, and returns the handle of the main stream.
    pub fn bind_to_thread(&self) -> Result<sys::CUstream> {
        bind_stream(&self.main_stream)
    }

    pub fn main_stream(&self) -> &Arc<CudaStream> {
        &self.main_stream
    }

    pub fn wait_until_idle(&self) -> Result<()> {
        self.main_stream.synchronize().map_err(convert_error)
    }

    fn get_pool_bytes(&self, attribute: CUmemPool_attribute) -> Result<usize> {
        self.bind_to_thread()?;
        let mut bytes = 0u64;
        check_status(unsafe { sys::cuMemPoolGetAttribute(self.memory_pool as _, attribute, (&raw mut bytes).cast()) })?;
        Ok(bytes as usize)
    }

    pub fn get_available_bytes(&self) -> Result<usize> {
        self.wait_until_idle()?;
        let reserved_bytes = self.get_pool_bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let used_bytes = self.get_pool_bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        let free_bytes = match self.gpu.is_integrated {
            // On shared memory, the driver's figure omits the page cache, which the kernel reclaims on demand.
            true => common::get_available_host_bytes().map_err(ops::Error::from_backend)?,
            false => cudarc::driver::result::mem_get_info().map_err(convert_error)?.0,
        };
        Ok(free_bytes + reserved_bytes.saturating_sub(used_bytes))
    }

    pub fn get_peak_bytes(&self) -> Result<usize> {
        self.get_pool_bytes(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)
    }

    pub fn allocate_buffer(&self, byte_count: usize) -> Result<Buffer> {
        let byte_count = byte_count.max(1);
        match &mut *lock_mutex(&self.capture) {
            None => Allocation::new(byte_count, &self.main_stream, &self.main_stream),
            Some(memory) => memory.reuse_or_allocate(byte_count, || {
                let buffer = Allocation::new(byte_count, &self.side_stream, &self.main_stream)?;
                self.side_stream.synchronize().map_err(convert_error)?;
                Ok(buffer)
            }),
        }
    }

    /// Returns the address of `buffer` for an operation that is about to be issued. During a capture, the graph
    /// retains `buffer`.
    pub fn acquire_address(&self, buffer: &Buffer) -> u64 {
        if let Some(memory) = &mut *lock_mutex(&self.capture) {
            memory.retain_buffer(buffer);
        }
        buffer.address
    }

    fn acquire_range(&self, buffer: &Buffer, byte_offset: usize, byte_count: usize) -> u64 {
        assert!(byte_offset + byte_count <= buffer.byte_count);
        self.acquire_address(buffer) + byte_offset as u64
    }

    pub fn fill_with_zeros(&self, buffer: &Buffer) -> Result<()> {
        let address = self.acquire_address(buffer);
        check_status(unsafe { sys::cuMemsetD8Async(address, 0, buffer.byte_count, self.bind_to_thread()?) })
    }

    /// Copies `bytes` to `buffer`. The driver has staged pageable memory by the time that this function returns.
    pub fn copy_to_device(&self, buffer: &Buffer, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(!self.is_capturing(), "a graph cannot contain a copy from the host");
        let address = self.acquire_range(buffer, byte_offset, bytes.len());
        let stream = self.bind_to_thread()?;
        check_status(unsafe { sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream) })
    }

    /// Fills `bytes` from the start of `buffer`, after all previous operations.
    pub fn copy_to_host(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        assert!(!self.is_capturing(), "a graph cannot contain a copy to the host");
        let address = self.acquire_range(buffer, 0, bytes.len());
        let stream = self.bind_to_thread()?;
        check_status(unsafe { sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream) })?;
        self.wait_until_idle()
    }

    /// Copies `byte_count` bytes between two buffers. The offsets are in bytes.
    pub fn copy_on_device(
        &self,
        destination: &Buffer,
        destination_offset: usize,
        source: &Buffer,
        source_offset: usize,
        byte_count: usize,
    ) -> Result<()> {
        let destination = self.acquire_range(destination, destination_offset, byte_count);
        let source = self.acquire_range(source, source_offset, byte_count);
        check_status(unsafe { sys::cuMemcpyDtoDAsync_v2(destination, source, byte_count, self.bind_to_thread()?) })
    }

    fn is_capturing(&self) -> bool {
        lock_mutex(&self.capture).is_some()
    }

    /// Keeps other streams of this process from being captured while the guard lives. If this stream is being
    /// captured, `capture_graph` already holds the lock and the result is `None`.
    pub fn block_other_captures(&self) -> Option<MutexGuard<'static, ()>> {
        (!self.is_capturing()).then(|| lock_mutex(&CAPTURE_LOCK))
    }

    /// Captures the operations that `work` issues on this stream.
    pub fn capture_graph<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(ExecutableGraph, T)> {
        // After the synchronization, the side stream can reuse all memory that has been freed so far.
        self.wait_until_idle()?;
        let _guard = lock_mutex(&CAPTURE_LOCK);
        begin_capture(&self.main_stream)?;
        *lock_mutex(&self.capture) = Some(GraphMemory::default());
        let work_result = work();
        let memory = lock_mutex(&self.capture).take().unwrap_or_default();
        let graph_result = end_capture(&self.main_stream, memory);
        // An error of `work` is reported first, because it usually causes the error of the capture.
        let output = work_result?;
        Ok((graph_result?, output))
    }
}
