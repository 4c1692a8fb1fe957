//! Work that runs on the engine's threads while the calling Python thread waits without the GIL.
//!
//! Python handles signals only on its main thread, and users' functions expect to run on the thread that passed them.
//! So the waiting thread polls for Ctrl-C, and runs the callbacks that the work posts to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use common::{CancellationToken, ErrorKind, ensure_not_cancelled};
use pyo3::prelude::*;
use rayon::ThreadPool;

use crate::error::{Error, Terminated, convert_to_exception};

const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A cancellation that takes this many polls is logged.
const SLOW_CANCELLATION_POLLS: u32 = 20;

/// Jobs whose callers have stopped waiting. They may still hold a run directory's lock, an engine or a model's memory,
/// so a new job waits for them first.
static ABANDONED_JOBS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

type Callback = Box<dyn FnOnce(Python) -> PyResult<()> + Send>;

/// A job's handle on the Python thread that waits for it.
#[derive(Clone)]
pub struct JobContext {
    /// `None` signals that the job has ended.
    callbacks: Sender<Option<Callback>>,
    /// Cancelled by Ctrl-C, and by a callback that raises.
    pub cancellation_token: CancellationToken,
    /// While it is set, the first Ctrl-C waits for the job to stop, because the job has state to save or to clean up.
    pub needs_graceful_stop: Arc<AtomicBool>,
}

impl JobContext {
    /// Runs `callback` on the waiting thread. If it raises, the job is cancelled and raises the same exception.
    pub fn post_callback(&self, callback: impl FnOnce(Python) -> PyResult<()> + Send + 'static) {
        // A caller that has stopped waiting has also cancelled the job.
        let _ = self.callbacks.send(Some(Box::new(callback)));
    }

    /// Like [`Self::post_callback`], and waits for the result. Returns `None` if the job is cancelled.
    pub fn run_callback<T: Send + 'static>(
        &self,
        callback: impl FnOnce(Python) -> PyResult<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = sync_channel(1);
        self.post_callback(move |py| callback(py).map(|value| _ = sender.send(value)));
        receiver.recv().ok()
    }
}

/// Runs `work` in `thread_pool`, and waits for it.
pub fn run_job<T: Send + 'static>(
    py: Python,
    thread_pool: Arc<ThreadPool>,
    work: impl FnOnce(&JobContext) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    halfbyte::init_logging().map_err(convert_to_exception)?;
    let (callbacks, mut callback_receiver) = channel();
    let (result_sender, result_receiver) = sync_channel(1);
    let cancellation_token = CancellationToken::new();
    let needs_graceful_stop = Arc::<AtomicBool>::default();
    let context = JobContext {
        callbacks,
        cancellation_token: cancellation_token.clone(),
        needs_graceful_stop: needs_graceful_stop.clone(),
    };
    let abandoned_jobs = std::mem::take(&mut *ABANDONED_JOBS.lock().expect("no thread panics with the lock"));
    let thread = std::thread::Builder::new().spawn(move || {
        abandoned_jobs.into_iter().for_each(|job| _ = job.join());
        let _ = result_sender.send(catch_unwind(AssertUnwindSafe(|| {
            ensure_not_cancelled(&context.cancellation_token)?;
            thread_pool.install(|| work(&context))
        })));
        let _ = context.callbacks.send(None);
    })?;

    let mut interruption = None;
    let mut polls_since_interruption = 0;
    loop {
        let receiver = &mut callback_receiver;
        let callback_result = match py.detach(move || receiver.recv_timeout(SIGNAL_POLL_INTERVAL)) {
            Ok(Some(callback)) if interruption.is_none() => callback(py),
            Ok(Some(_)) | Err(RecvTimeoutError::Timeout) => Ok(()),
            Ok(None) | Err(RecvTimeoutError::Disconnected) => break,
        };
        polls_since_interruption += u32::from(interruption.is_some());
        if polls_since_interruption == SLOW_CANCELLATION_POLLS {
            tracing::info!("stopping at a safe point; press Ctrl-C again to stop waiting");
        }
        if let Err(exception) = callback_result.and_then(|()| py.check_signals()) {
            cancellation_token.cancel();
            // Schedulers repeat their signals while a run saves.
            if interruption.is_some() && exception.is_instance_of::<Terminated>(py) {
                continue;
            }
            if interruption.is_some() || !needs_graceful_stop.load(Ordering::Relaxed) {
                ABANDONED_JOBS.lock().expect("no thread panics with the lock").push(thread);
                return Err(exception);
            }
            interruption = Some(exception);
        }
    }
    match (result_receiver.recv().expect("the job has ended"), interruption) {
        // A failure to save must be reported even after Ctrl-C.
        (Ok(Err(error)), Some(interruption))
            if matches!(
                halfbyte::find_error_kind(&error),
                Some(ErrorKind::Io | ErrorKind::OutOfMemory | ErrorKind::Internal)
            ) =>
        {
            let exception = convert_to_exception(error);
            exception.set_cause(py, Some(interruption));
            Err(exception)
        }
        (Ok(_), Some(interruption)) => Err(interruption),
        (Ok(result), None) => result.map_err(convert_to_exception),
        (Err(panic), _) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::new_err(format!("halfbyte has a bug: {}", message.unwrap_or("it panicked"))))
        }
    }
}
