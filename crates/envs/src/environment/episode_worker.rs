//! One Python process that runs episodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use common::CancellationToken;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::UnboundedReceiver;

use super::contention_monitor::ContentionMonitor;
use super::reply_router::ReplyRouter;
use crate::error::{Error, PythonError, Result};
use crate::python::{ProcessWorker, PythonProcess, receive_handshake, receive_reply};

pub struct EpisodeWorker {
    pub process: PythonProcess,
    pub router: ReplyRouter,
    /// The parameters of `reset` that have no default value.
    pub required_columns: Vec<String>,
    contention_monitor: Arc<ContentionMonitor>,
    timeout: Duration,
    has_failed: AtomicBool,
}

#[derive(Deserialize)]
struct Handshake {
    required_columns: Vec<String>,
    process_id: u32,
}

impl EpisodeWorker {
    /// Waits until a new process has imported the class.
    pub async fn from_process(
        ProcessWorker { process, mut replies }: ProcessWorker,
        timeout: Duration,
        cancellation_token: &CancellationToken,
    ) -> Result<Arc<Self>> {
        let Handshake { required_columns, process_id } =
            receive_handshake(&mut replies, timeout, cancellation_token).await?;
        Ok(Arc::new(Self {
            process,
            router: ReplyRouter::new(replies),
            required_columns,
            contention_monitor: ContentionMonitor::spawn_task(process_id, timeout),
            timeout,
            has_failed: AtomicBool::new(false),
        }))
    }

    /// Returns whether the process has crashed or a call has timed out, so that it must get no further episodes.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Receives the reply to a call. Its timeout is extended by the time that it waits for the other calls.
    pub async fn receive_reply<T: DeserializeOwned>(
        &self,
        replies: &mut UnboundedReceiver<String>,
        cancellation_token: &CancellationToken,
    ) -> Result<T> {
        let _guard = self.contention_monitor.register_call();
        let mut remaining = self.timeout;
        let error = loop {
            let previous_wait = self.contention_monitor.get_wait_time();
            match receive_reply(replies, remaining, cancellation_token).await {
                Err(Error::Python(PythonError::Timeout { .. })) => {
                    remaining = self.contention_monitor.get_wait_time() - previous_wait;
                    if remaining.is_zero() {
                        break PythonError::Timeout { timeout: self.timeout };
                    }
                }
                Err(Error::Python(error)) => break error,
                result => return result,
            }
        };
        self.has_failed.store(true, Ordering::Relaxed);
        Err(Error::WorkerFailed(error))
    }
}
