//! The interface of a worker, and receiving its replies with a timeout.

use std::time::Duration;

use common::{CancellationToken, Cancelled};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::{Error, PythonError, Result};

/// Importing user code may load a model, so the import may take this long even if `timeout` is shorter.
const MIN_IMPORT_TIMEOUT: Duration = Duration::from_secs(300);
/// The most that one suspension of the process can consume of a timeout.
const MAX_TIMEOUT_SLICE: Duration = Duration::from_millis(100);

/// A connection to an interpreter that runs a reward function. Dropping it aborts any call in flight, and may block.
pub trait PythonWorker: Send {
    /// Enqueues one request line without blocking.
    fn send_request(&mut self, request: String);

    /// Returns the channel of the worker's reply lines.
    fn get_reply_receiver(&mut self) -> &mut UnboundedReceiver<String>;
}

/// Starts a worker. It runs on the blocking thread pool, and is called again to replace a worker that failed.
pub type WorkerLauncher = Box<dyn Fn() -> Result<Box<dyn PythonWorker>> + Send + Sync>;

#[derive(Deserialize)]
struct Handshake<T> {
    ready: T,
}

#[derive(Deserialize)]
struct Termination {
    terminated: String,
}

/// Waits until a new worker has imported the user's code, and returns its description of that code.
pub async fn receive_handshake<T: DeserializeOwned>(
    replies: &mut UnboundedReceiver<String>,
    timeout: Duration,
    cancellation_token: &CancellationToken,
) -> Result<T> {
    let handshake: Handshake<T> = receive_reply(replies, timeout.max(MIN_IMPORT_TIMEOUT), cancellation_token).await?;
    Ok(handshake.ready)
}

/// Receives and parses the next reply. A worker that has terminated or timed out yields [`Error::Python`].
pub async fn receive_reply<T: DeserializeOwned>(
    replies: &mut UnboundedReceiver<String>,
    timeout: Duration,
    cancellation_token: &CancellationToken,
) -> Result<T> {
    let line = tokio::select! {
        biased;
        () = cancellation_token.cancelled() => return Err(Cancelled.into()),
        line = replies.recv() => line.ok_or(PythonError::Disconnected)?,
        () = sleep_excluding_suspension(timeout) => return Err(PythonError::Timeout { timeout }.into()),
    };
    serde_json::from_str(&line).map_err(|source| match serde_json::from_str(&line) {
        Ok(Termination { terminated }) => PythonError::Reported { message: terminated }.into(),
        Err(_) => Error::MalformedReply { source },
    })
}

/// Sleeps in slices. A single deadline would expire while the process is suspended (Ctrl-Z), and fail a healthy call.
async fn sleep_excluding_suspension(duration: Duration) {
    let mut remaining = duration;
    while !remaining.is_zero() {
        let time_slice = remaining.min(MAX_TIMEOUT_SLICE);
        tokio::time::sleep(time_slice).await;
        remaining -= time_slice;
    }
}
