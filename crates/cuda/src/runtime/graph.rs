//! CUDA graphs, and the device memory that they retain.
//!
//! Each `unsafe` block is a driver call with the context current and with pointers to live values.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "the driver is a C library; see above")]

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};
use ops::Result;

use super::driver::{Buffer, bind_stream, check_status};

/// The buffers that a graph uses. The graph retains them, so a replay can never access freed memory.
#[derive(Default)]
pub struct GraphMemory {
    /// The buffers that were allocated during the capture. One that has no other reference can be reused by later
    /// kernels of the graph.
    internal_buffers: Vec<Buffer>,
    /// The buffers that existed before the capture, by address.
    external_buffers: HashMap<u64, Buffer>,
}

impl GraphMemory {
    /// Returns an unused internal buffer of `byte_count` bytes, or else adds the result of `allocate_buffer`.
    pub fn reuse_or_allocate(
        &mut self,
        byte_count: usize,
        allocate_buffer: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let is_reusable = |buffer: &&Buffer| buffer.byte_count == byte_count && Arc::strong_count(buffer) == 1;
        if let Some(buffer) = self.internal_buffers.iter().find(is_reusable) {
            return Ok(buffer.clone());
        }
        let buffer = allocate_buffer()?;
        self.internal_buffers.push(buffer.clone());
        Ok(buffer)
    }

    pub fn retain_buffer(&mut self, buffer: &Buffer) {
        if !self.internal_buffers.iter().any(|internal_buffer| Arc::ptr_eq(internal_buffer, buffer)) {
            self.external_buffers.insert(buffer.address, buffer.clone());
        }
    }
}

/// An instantiated CUDA graph.
pub struct ExecutableGraph {
    /// The `CUgraphExec` as an integer, which unlike a pointer is `Send`.
    handle: usize,
    stream: Arc<CudaStream>,
    _memory: GraphMemory,
}

pub fn begin_capture(stream: &CudaStream) -> Result<()> {
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    check_status(unsafe { sys::cuStreamBeginCapture_v2(bind_stream(stream)?, mode) })
}

/// Ends the capture on `stream` and instantiates the graph, whose kernels use `memory`.
pub fn end_capture(stream: &Arc<CudaStream>, memory: GraphMemory) -> Result<ExecutableGraph> {
    let mut graph = null_mut();
    check_status(unsafe { sys::cuStreamEndCapture(bind_stream(stream)?, &mut graph) })?;
    let mut handle = null_mut();
    let instantiate_result = check_status(unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0) });
    check_status(unsafe { sys::cuGraphDestroy(graph) }).and(instantiate_result)?;
    Ok(ExecutableGraph { handle: handle as usize, stream: stream.clone(), _memory: memory })
}

impl ExecutableGraph {
    pub fn launch_on_stream(&self, stream: sys::CUstream) -> Result<()> {
        check_status(unsafe { sys::cuGraphLaunch(self.handle as _, stream) })
    }
}

impl Drop for ExecutableGraph {
    fn drop(&mut self) {
        // A destructor cannot return an error. If the device has failed, the next operation reports that.
        let _ = bind_stream(&self.stream).map(|_| unsafe { sys::cuGraphExecDestroy(self.handle as _) });
    }
}
