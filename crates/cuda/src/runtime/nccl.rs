//! Bindings of NCCL's point-to-point API. This module loads the library itself, because `cudarc` does not look for
//! `libnccl.so.2`, the only name that the run-time packages of pip and Debian install.
//!
//! Each `unsafe` block is a call as `nccl.h` declares it, with the context current and with ranges within live buffers.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "NCCL is a C library; see above")]

use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use libloading::Library;
use ops::{AllToAll, Element, Result, Shard, Tensor, TensorOps};

use super::driver::Buffer;
use super::stream::Stream;
use crate::error::CudaError;

const NCCL_UINT8: c_int = 1;
const NCCL_IN_PROGRESS: c_int = 7;
const UNIQUE_ID_BYTES: usize = 128;
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(1);

#[repr(C)]
struct UniqueId([u8; UNIQUE_ID_BYTES]);

/// The signature of `ncclSend` and `ncclRecv`.
type TransferFunction = unsafe extern "C" fn(
    address: u64,
    count: usize,
    data_type: c_int,
    peer: c_int,
    communicator: usize,
    stream: CUstream,
) -> c_int;

#[derive(Clone, Copy)]
pub struct NcclLibrary {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    comm_init_rank: unsafe extern "C" fn(*mut usize, c_int, UniqueId, c_int) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    send: TransferFunction,
    receive: TransferFunction,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    get_async_error: unsafe extern "C" fn(usize, *mut c_int) -> c_int,
    get_last_error: unsafe extern "C" fn(usize) -> *const c_char,
}

impl NcclLibrary {
    pub fn new() -> Result<Self, CudaError> {
        Self::load_symbols().map_err(CudaError::NcclNotLoaded)
    }

    fn load_symbols() -> Result<Self, libloading::Error> {
        // The library is never unloaded, because its threads run until the process exits.
        let library = ManuallyDrop::new(unsafe { Library::new("libnccl.so.2") }?);
        Ok(unsafe {
            Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                comm_init_rank: *library.get("ncclCommInitRank")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                get_error_string: *library.get("ncclGetErrorString")?,
                get_async_error: *library.get("ncclCommGetAsyncError")?,
                get_last_error: *library.get("ncclGetLastError")?,
            }
        })
    }

    fn check_status(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let copy_string = |pointer| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned();
        let status = copy_string(unsafe { (self.get_error_string)(status) });
        let detail = copy_string(unsafe { (self.get_last_error)(0) });
        Err(CudaError::Nccl { status, detail }.into())
    }

    /// Returns the error that NCCL's network threads have met on the communicator `handle`, if any.
    fn poll_async_error(&self, handle: usize) -> Result<()> {
        let mut status = 0;
        self.check_status(unsafe { (self.get_async_error)(handle, &mut status) })?;
        if status == NCCL_IN_PROGRESS { Ok(()) } else { self.check_status(status) }
    }

    pub fn create_unique_id(&self) -> Result<Vec<u8>> {
        let mut unique_id = UniqueId([0; UNIQUE_ID_BYTES]);
        self.check_status(unsafe { (self.get_unique_id)(&mut unique_id) })?;
        Ok(unique_id.0.to_vec())
    }
}

/// An `ncclComm_t`. It is never destroyed, because that waits for the other ranks, which may have exited.
pub struct NcclCommunicator {
    library: NcclLibrary,
    handle: usize,
    pub rank: Shard,
    _watchdog: Sender<()>,
}

/// Calls `poll_error` every `interval` until the returned sender is dropped, and passes an error to `on_error`.
fn start_watchdog(
    interval: Duration,
    poll_error: impl Fn() -> Result<()> + Send + 'static,
    on_error: impl FnOnce(ops::Error) + Send + 'static,
) -> Sender<()> {
    let (sender, receiver) = channel();
    thread::spawn(move || {
        let mut last_error = None;
        while receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            // An error is reported one interval late, since peers that shut down normally can cause one too.
            if let Some(error) = last_error {
                return on_error(error);
            }
            last_error = poll_error().err();
        }
    });
    sender
}

/// After a transport error, a kernel waits for its data forever, and so may exit handlers. The other ranks end when they
/// lose this rank's heartbeat.
fn exit_process(error: ops::Error) {
    tracing::error!("{}", common::format_error_chain(&error));
    signal_hook::low_level::exit(1)
}

impl NcclCommunicator {
    /// Joins the communicator `unique_id` with the GPU of `stream`. Blocks until all ranks have joined.
    pub fn new(stream: &Stream, rank: Shard, unique_id: &[u8]) -> Result<Self> {
        let size_error = CudaError::InvalidUniqueId { actual_bytes: unique_id.len(), expected_bytes: UNIQUE_ID_BYTES };
        let unique_id = UniqueId(*unique_id.as_array().ok_or(size_error)?);
        let library = NcclLibrary::new()?;
        stream.bind_to_thread()?;
        let mut handle = 0;
        let world_size = rank.count as c_int;
        library.check_status(unsafe {
            (library.comm_init_rank)(&mut handle, world_size, unique_id, rank.index as c_int)
        })?;
        let watchdog = start_watchdog(WATCHDOG_INTERVAL, move || library.poll_async_error(handle), exit_process);
        Ok(Self { library, handle, rank, _watchdog: watchdog })
    }

    /// Enqueues `transfers` on `stream` as one NCCL group.
    pub fn enqueue_transfers<D: TensorOps<Buffer<T> = Buffer>, T: Element>(
        &self,
        stream: &Stream,
        transfers: AllToAll<D, T>,
    ) -> Result<()> {
        let AllToAll { sends, receives, destination } = transfers;
        let library = &self.library;
        let stream_handle = stream.bind_to_thread()?;
        let enqueue_transfer = |function: TransferFunction, peer: usize, tensor: &Tensor<D, T>, range: Range<usize>| {
            assert!(range.end <= tensor.element_count());
            let address = stream.acquire_address(&tensor.buffer) + (range.start * size_of::<T>()) as u64;
            let byte_count = range.len() * size_of::<T>();
            let status =
                unsafe { function(address, byte_count, NCCL_UINT8, peer as c_int, self.handle, stream_handle) };
            library.check_status(status)
        };
        library.check_status(unsafe { (library.group_start)() })?;
        // The group is closed even if a transfer fails.
        let send_result =
            sends.into_iter().try_for_each(|send| enqueue_transfer(library.send, send.peer, send.source, send.range));
        let receive_result = receives
            .into_iter()
            .try_for_each(|receive| enqueue_transfer(library.receive, receive.peer, destination, receive.range));
        send_result.and(receive_result).and(library.check_status(unsafe { (library.group_end)() }))
    }
}

#[test]
fn watchdog_reports_an_asynchronous_error_only_while_it_runs() {
    let start_failing_watchdog = |interval| {
        let (sender, errors) = channel();
        let poll_error = || Err(CudaError::Nccl { status: "remote error".into(), detail: "reset".into() }.into());
        (start_watchdog(interval, poll_error, move |error| sender.send(error).unwrap()), errors)
    };
    let (_watchdog, errors) = start_failing_watchdog(Duration::from_millis(1));
    assert!(common::format_error_chain(&errors.recv().unwrap()).contains("remote error: reset"));
    let (watchdog, errors) = start_failing_watchdog(Duration::from_secs(60));
    drop(watchdog);
    assert!(errors.recv().is_err());
}
