//! A user-defined Python class as an environment; the client of `halfbyte_episode_server.py`.
//!
//! A worker runs its episodes concurrently, so each request and reply carries the id of its episode.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use common::{CancellationToken, Cancelled, format_error_chain};
use futures_util::future::{BoxFuture, try_join_all};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tracing::warn;

use super::episode_worker::EpisodeWorker;
use super::interface::{Environment, Episode, ResetOutput, StepOutput};
use crate::error::{Error, ExampleError, PythonError, Result};
use crate::example::Example;
use crate::python::{ProcessWorker, WorkerSettings};
use crate::runtime::block_on;

pub struct PythonEnvironment {
    settings: WorkerSettings,
    timeout: Duration,
    /// The workers that episodes share. One that has failed is replaced, and exits after its last episode.
    workers: Vec<Mutex<Arc<EpisodeWorker>>>,
    /// Limits the number of additional workers, which run one isolated episode each.
    isolation_permits: Arc<Semaphore>,
    next_episode_id: AtomicUsize,
}

/// The handle of one instance of the class.
struct PythonEpisode {
    id: usize,
    worker: Arc<EpisodeWorker>,
    replies: UnboundedReceiver<String>,
    cancellation_token: CancellationToken,
    /// Whether the last call has received no reply, so that the worker would not reply to `close` either.
    has_pending_call: bool,
    has_sent_close: bool,
    _isolation_permit: Option<OwnedSemaphorePermit>,
}

#[derive(Deserialize)]
struct EpisodeReply {
    result: CallResult,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum CallResult {
    Returned { observation: String, reward: f64, is_done: bool, is_invalid: bool, info: Map<String, Value> },
    Raised { message: String },
}

impl PythonEnvironment {
    /// Starts `worker_count` processes, and waits until each has imported the class.
    pub fn new(settings: WorkerSettings, worker_count: usize, timeout: Duration) -> Result<Self> {
        let cancellation_token = CancellationToken::new();
        let starts = (0..worker_count).map(|_| start_worker(&settings, timeout, &cancellation_token));
        let workers = block_on(try_join_all(starts))?.into_iter().map(Mutex::new).collect();
        let isolation_permits = Arc::new(Semaphore::new(worker_count));
        Ok(Self { settings, timeout, workers, isolation_permits, next_episode_id: AtomicUsize::new(0) })
    }

    /// Starts an episode in a new worker if there is an `isolation_permit`, and otherwise in a shared one, round-robin.
    async fn start_episode(
        &self,
        arguments: Map<String, Value>,
        isolation_permit: Option<OwnedSemaphorePermit>,
        cancellation_token: &CancellationToken,
    ) -> Result<ResetOutput> {
        let id = self.next_episode_id.fetch_add(1, Ordering::Relaxed);
        let worker = if isolation_permit.is_some() {
            start_worker(&self.settings, self.timeout, cancellation_token).await?
        } else {
            let mut worker = self.workers[id % self.workers.len()].lock().await;
            if worker.has_failed() {
                *worker = start_worker(&self.settings, self.timeout, cancellation_token).await?;
            }
            Arc::clone(&worker)
        };
        let mut episode = Box::new(PythonEpisode {
            id,
            replies: worker.router.register_episode(id),
            worker,
            cancellation_token: cancellation_token.clone(),
            has_pending_call: false,
            has_sent_close: false,
            _isolation_permit: isolation_permit,
        });
        match episode.call_method("reset", arguments.into()).await {
            Ok(output) => Ok(ResetOutput { episode, observation: output.observation }),
            Err(error) => {
                episode.close().await;
                Err(error)
            }
        }
    }
}

async fn start_worker(
    settings: &WorkerSettings,
    timeout: Duration,
    cancellation_token: &CancellationToken,
) -> Result<Arc<EpisodeWorker>> {
    common::ensure_not_cancelled(cancellation_token)?;
    EpisodeWorker::from_process(ProcessWorker::spawn_process(settings)?, timeout, cancellation_token).await
}

impl Environment for PythonEnvironment {
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()> {
        let required_columns = &self.workers[0].get_mut().required_columns;
        for example in examples {
            let arguments = build_reset_arguments(example, 0);
            if let Some(name) = required_columns.iter().find(|name| !arguments.contains_key(*name)) {
                let source = ExampleError::MissingResetArgument { parameter: name.clone() };
                return Err(Error::InvalidExample { example_name: example.name.clone(), source });
            }
        }
        Ok(())
    }

    fn reset<'a>(
        &'a self,
        example: &'a Example,
        seed: u32,
        cancellation_token: &'a CancellationToken,
    ) -> BoxFuture<'a, Result<ResetOutput>> {
        Box::pin(self.start_episode(build_reset_arguments(example, seed), None, cancellation_token))
    }

    fn reset_isolated<'a>(
        &'a self,
        example: &'a Example,
        seed: u32,
        cancellation_token: &'a CancellationToken,
    ) -> BoxFuture<'a, Result<ResetOutput>> {
        Box::pin(async move {
            let permit = Arc::clone(&self.isolation_permits).acquire_owned().await.map_err(|_| Cancelled)?;
            self.start_episode(build_reset_arguments(example, seed), Some(permit), cancellation_token).await
        })
    }
}

/// Returns the keyword arguments that `reset` may declare. A column takes precedence over the built-in `seed`,
/// `prompt` or `label` of the same name, unless its cell is blank.
fn build_reset_arguments(example: &Example, seed: u32) -> Map<String, Value> {
    let is_blank = |cell: &Value| cell.is_null() || cell.as_str().is_some_and(|text| text.trim().is_empty());
    let mut arguments = example.columns.clone();
    for (name, value) in [("seed", &seed.into()), ("prompt", &example.prompt), ("label", &example.label)] {
        if !value.is_null() && arguments.get(name).is_none_or(is_blank) {
            arguments.insert(name.to_owned(), value.clone());
        }
    }
    arguments
}

impl PythonEpisode {
    fn send_request(&self, method: &str, argument: Value) {
        let request = json!({"episode_id": self.id, "method": method, "argument": argument});
        // If the process has exited, the reply channel reports it.
        _ = self.worker.process.request_sender().send(request.to_string());
    }

    async fn call_method(&mut self, method: &'static str, argument: Value) -> Result<StepOutput> {
        let add_context = |error| Error::EnvironmentCall { method, source: Box::new(error) };
        self.send_request(method, argument);
        self.has_pending_call = true;
        let reply = self.worker.receive_reply(&mut self.replies, &self.cancellation_token).await;
        let EpisodeReply { result } = reply.map_err(add_context)?;
        self.has_pending_call = false;
        match result {
            CallResult::Returned { observation, reward, is_done, is_invalid, info } => {
                Ok(StepOutput { observation, reward, is_done, is_invalid, info })
            }
            CallResult::Raised { message } => Err(add_context(PythonError::Reported { message }.into())),
        }
    }
}

impl Episode for PythonEpisode {
    fn step<'a>(&'a mut self, action: &'a str) -> BoxFuture<'a, Result<StepOutput>> {
        Box::pin(self.call_method("step", action.into()))
    }

    fn close(mut self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if !self.has_pending_call {
                self.has_sent_close = true;
                if let Err(error) = self.call_method("close", Value::Null).await
                    && error.is_episode_failure()
                {
                    warn!("{}", format_error_chain(&error));
                }
            }
        })
    }
}

impl Drop for PythonEpisode {
    fn drop(&mut self) {
        if !self.has_sent_close {
            self.send_request("close", Value::Null);
        }
        self.worker.router.unregister_episode(self.id);
    }
}
