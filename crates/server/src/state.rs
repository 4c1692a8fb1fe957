//! The state that request handlers share.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use crate::api_error::{ApiError, Result};
use crate::engine_client::EngineClient;
use crate::model_registry::SharedRegistry;
use crate::options::{BYTES_PER_MIB, ServerOptions};
use crate::request_parser::RequestParser;

/// The limit on the total size of the bodies in memory, as a multiple of `--max-body`.
const MAX_BUFFERED_BODIES: usize = 32;
/// The limit on concurrent blocking tasks. It is low because a parsed body is many times the size of its text.
const MAX_BLOCKING_TASKS: usize = 4;

pub struct ServerState {
    pub options: ServerOptions,
    pub bearer_token: Option<String>,
    pub parser: RequestParser,
    pub engine_client: EngineClient,
    pub registry: SharedRegistry,
    /// One permit per running or waiting sample.
    queue_permits: Arc<Semaphore>,
    /// One permit per byte of the bodies that are being read or parsed.
    pub body_permits: Semaphore,
    /// Serializes uploads, so that their total size stays within `--max-upload`.
    pub upload_lock: Mutex<()>,
    /// The start time of the server, in Unix seconds.
    pub start_timestamp: i64,
    blocking_permits: Arc<Semaphore>,
}

impl ServerState {
    pub fn new(
        options: ServerOptions,
        bearer_token: Option<String>,
        parser: RequestParser,
        engine_client: EngineClient,
        registry: SharedRegistry,
    ) -> Self {
        Self {
            queue_permits: Semaphore::new(options.queue_capacity).into(),
            body_permits: Semaphore::new(MAX_BUFFERED_BODIES * options.max_body_mib * BYTES_PER_MIB),
            upload_lock: Mutex::default(),
            start_timestamp: jiff::Timestamp::now().as_second(),
            blocking_permits: Semaphore::new(MAX_BLOCKING_TASKS).into(),
            options,
            bearer_token,
            parser,
            engine_client,
            registry,
        }
    }

    /// Reserves the queue for one request's samples. An eighth of the queue is always left for other requests.
    pub fn acquire_queue_permit(&self, sample_count: usize) -> Result<OwnedSemaphorePermit> {
        let capacity = self.options.queue_capacity;
        let permit_count = sample_count.min(capacity - capacity / 8);
        self.queue_permits
            .clone()
            .try_acquire_many_owned(permit_count as u32)
            .map_err(|_| ApiError::QueueFull { capacity })
    }

    /// Runs `task` on a blocking thread, so that it does not delay other requests.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.blocking_permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        // The task owns the permit, because it continues to run if the client disconnects.
        tokio::task::spawn_blocking(move || {
            let _permit = permit;
            task()
        })
        .await?
    }
}
