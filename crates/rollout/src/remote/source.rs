//! Dispatches generation requests to the servers of a pool, with load balancing and failover.

use std::collections::{HashMap, VecDeque};
use std::panic::resume_unwind;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use backon::{ConstantBuilder, Retryable};
use common::{CancellationToken, ensure_not_cancelled, get_runtime};
use engine::Completion;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::policy_version::PolicyVersion;
use super::server_pool::{Server, ServerPool};
use crate::error::{Error, Result, ServerError};
use crate::source::{FinishedRequest, GenerationSource, SampleRequest, SourceOutput};

/// The limits of one [`RequestBatch`]: its number of samples, and the sum of their prompt lengths.
const MAX_BATCH_SAMPLES: usize = 64;
const MAX_BATCH_PROMPT_TOKENS: usize = 1 << 19;
/// If a batch fails this many times, the cause is taken to be the batch and not a server.
const MAX_ATTEMPTS: usize = 8;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The longest that one step waits for a response. It bounds the delay before the caller can add further requests.
const STEP_TIMEOUT: Duration = Duration::from_millis(2);

/// The samples of one HTTP request. They share their prompt, so that the server computes it once.
struct RequestBatch {
    requests: Vec<SampleRequest>,
    /// The serial number of each request.
    serial_numbers: Vec<u64>,
    failure_count: usize,
}

/// The result of a background task.
enum TaskOutput {
    WeightsSynced { server_index: usize, result: Result<(), Arc<ServerError>> },
    BatchFinished { server_index: usize, batch: RequestBatch, result: Result<Vec<Completion>, ServerError> },
}

/// The state of one server during a rollout.
#[derive(Clone, Copy)]
struct ServerLoad {
    /// Whether the server has loaded the version. If not, a weight sync task is running.
    is_ready: bool,
    in_flight_count: usize,
}

/// The servers of a pool, with one policy version, as a [`GenerationSource`].
pub struct RemoteSource<'a> {
    pool: &'a ServerPool,
    version: Arc<PolicyVersion>,
    cancellation_token: &'a CancellationToken,
    tasks: JoinSet<TaskOutput>,
    queue: VecDeque<RequestBatch>,
    loads: Vec<ServerLoad>,
    /// The serial number of each unfinished request, by id. Ids are reused, so the serial number distinguishes the
    /// response to an aborted request from the response to a later one.
    unfinished_requests: HashMap<usize, u64>,
    next_serial_number: u64,
    /// The server that last ran each request id, and so has cached the context of its episode.
    server_affinity: HashMap<usize, usize>,
    has_started_dispatch: bool,
    last_ready_time: Instant,
    /// The latest error that took a server out of service.
    last_error: Arc<Mutex<Option<Error>>>,
}

impl<'a> RemoteSource<'a> {
    /// Creates a source that samples from `version`, and starts to load it on the servers that lack it.
    pub fn new(pool: &'a ServerPool, version: Arc<PolicyVersion>, cancellation_token: &'a CancellationToken) -> Self {
        let mut source = Self {
            pool,
            version,
            cancellation_token,
            tasks: JoinSet::new(),
            queue: VecDeque::new(),
            loads: vec![ServerLoad { is_ready: true, in_flight_count: 0 }; pool.servers.len()],
            unfinished_requests: HashMap::new(),
            next_serial_number: 0,
            server_affinity: HashMap::new(),
            has_started_dispatch: false,
            last_ready_time: Instant::now(),
            last_error: Arc::default(),
        };
        for (server_index, server) in pool.servers.iter().enumerate() {
            let monitored_server = Arc::clone(server);
            source.spawn_task(async move { monitored_server.monitor_health().await });
            let has_version = server.lock_loaded_version().as_ref() == Some(&source.version.name);
            if !has_version {
                source.spawn_weight_sync(server_index, None);
            }
        }
        source
    }

    fn spawn_task(&mut self, task: impl Future<Output = TaskOutput> + Send + 'static) {
        self.tasks.spawn_on(task, get_runtime().handle());
    }

    /// Takes a server out of service until it has loaded the version. `cause` is the error that it has just returned.
    fn spawn_weight_sync(&mut self, server_index: usize, cause: Option<ServerError>) {
        let server = Arc::clone(&self.pool.servers[server_index]);
        let version = Arc::clone(&self.version);
        let last_error = Arc::clone(&self.last_error);
        self.loads[server_index].is_ready = false;
        *server.lock_loaded_version() = None;
        self.spawn_task(async move {
            let record_error = |error: Arc<ServerError>| {
                server.mark_down(&error);
                *last_error.lock().expect("the lock is held only to assign") = Some(attach_url(&server, error));
            };
            if let Some(error) = cause {
                record_error(Arc::new(error));
                sleep(RETRY_DELAY).await;
            }
            // The retries end with the rollout, which fails if no server is ready within the pool's timeout.
            let result = (|| async { server.sync_weights(&version).await.map_err(Arc::new) })
                .retry(ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times())
                .when(|error| error.is_retryable())
                .notify(|error, _| record_error(Arc::clone(error)))
                .await;
            TaskOutput::WeightsSynced { server_index, result }
        });
    }

    /// Sends queued batches, in order, to the ready servers that have capacity.
    fn dispatch_requests(&mut self) {
        // Dispatch waits for every server that is up; otherwise the first one to be ready would get all requests.
        self.has_started_dispatch |=
            self.pool.servers.iter().zip(&self.loads).all(|(server, load)| load.is_ready || !server.is_up());
        while self.has_started_dispatch
            && let Some(server_index) = self.queue.front().and_then(|batch| self.select_server(batch))
            && let Some(batch) = self.queue.pop_front()
        {
            self.loads[server_index].in_flight_count += batch.requests.len();
            self.server_affinity.insert(batch.requests[0].request_id, server_index);
            let server = Arc::clone(&self.pool.servers[server_index]);
            let version = Arc::clone(&self.version);
            self.spawn_task(async move {
                let generation = server.client.generate_completions(&version, &batch.requests);
                let result = server.run_while_responsive(generation).await;
                if let Err(ServerError::Busy) = result {
                    sleep(RETRY_DELAY).await;
                }
                TaskOutput::BatchFinished { server_index, batch, result }
            });
        }
    }

    /// Prefers the server that has cached the batch's context, and then the least loaded one.
    fn select_server(&self, batch: &RequestBatch) -> Option<usize> {
        let preferred_index = self.server_affinity.get(&batch.requests[0].request_id).copied();
        let has_capacity = |(_, load): &(usize, &ServerLoad)| {
            load.is_ready && load.in_flight_count + batch.requests.len() <= self.pool.config.max_concurrency
        };
        let candidates = self.loads.iter().enumerate().filter(has_capacity);
        let best = candidates.min_by_key(|&(index, load)| (Some(index) != preferred_index, load.in_flight_count));
        best.map(|(index, _)| index)
    }

    fn handle_task_output(&mut self, task_output: TaskOutput, output: &mut SourceOutput) -> Result<()> {
        match task_output {
            TaskOutput::WeightsSynced { server_index, result } => {
                let server = &self.pool.servers[server_index];
                result.map_err(|error| attach_url(server, error))?;
                *server.lock_loaded_version() = Some(self.version.name.clone());
                self.loads[server_index].is_ready = true;
            }
            TaskOutput::BatchFinished { server_index, batch, result } => {
                self.loads[server_index].in_flight_count -= batch.requests.len();
                match result {
                    Ok(completions) => self.finish_batch(&batch, completions, output),
                    Err(error) => self.retry_batch(server_index, batch, error)?,
                }
            }
        }
        Ok(())
    }

    fn finish_batch(&mut self, batch: &RequestBatch, completions: Vec<Completion>, output: &mut SourceOutput) {
        for ((request, serial_number), completion) in batch.requests.iter().zip(&batch.serial_numbers).zip(completions)
        {
            let request_id = request.request_id;
            if self.unfinished_requests.get(&request_id) == Some(serial_number) {
                self.unfinished_requests.remove(&request_id);
                output.sampled_token_count += completion.tokens.len();
                output.finished_requests.push(FinishedRequest { request_id, completion });
            }
        }
    }

    /// Queues a failed batch again, for any server. A full request queue does not count as a failure.
    fn retry_batch(&mut self, server_index: usize, mut batch: RequestBatch, error: ServerError) -> Result<()> {
        if !matches!(error, ServerError::Busy) {
            batch.failure_count += 1;
            if batch.failure_count == MAX_ATTEMPTS {
                let error = ServerError::TooManyAttempts { attempt_count: MAX_ATTEMPTS, source: Box::new(error) };
                return Err(attach_url(&self.pool.servers[server_index], Arc::new(error)));
            }
            if self.loads[server_index].is_ready {
                self.spawn_weight_sync(server_index, Some(error));
            }
        }
        self.pool.retry_count.fetch_add(batch.requests.len(), Ordering::Relaxed);
        self.queue.push_front(batch);
        Ok(())
    }

    /// Removes the batches at the front of the queue whose requests have all been aborted.
    fn discard_aborted_batches(&mut self) {
        let is_aborted = |batch: &mut RequestBatch| {
            let mut requests = batch.requests.iter().zip(&batch.serial_numbers);
            requests.all(|(request, serial)| self.unfinished_requests.get(&request.request_id) != Some(serial))
        };
        while self.queue.pop_front_if(is_aborted).is_some() {}
    }

    fn validate_timeout(&mut self) -> Result<()> {
        let timeout = self.pool.config.timeout;
        if self.loads.iter().any(|load| load.is_ready) {
            self.last_ready_time = Instant::now();
        } else if self.last_ready_time.elapsed() > timeout {
            let last_error = self.last_error.lock().expect("the lock is held only to assign").take();
            let cause = last_error.unwrap_or(Error::VersionNotLoaded { version_name: self.version.name.clone() });
            return Err(Error::NoServerReady { timeout, source: Box::new(cause) });
        }
        Ok(())
    }
}

fn attach_url(server: &Server, error: Arc<ServerError>) -> Error {
    Error::Server { url: server.client.url.clone(), source: error }
}

impl GenerationSource for RemoteSource<'_> {
    fn add_request(&mut self, mut request: SampleRequest) -> Result<()> {
        let prompt_length = request.prompt.len();
        request.max_tokens = request.max_tokens.min(self.pool.max_position_embeddings.saturating_sub(prompt_length));
        let serial_number = self.next_serial_number;
        self.next_serial_number += 1;
        self.unfinished_requests.insert(request.request_id, serial_number);

        let max_batch_size = (MAX_BATCH_PROMPT_TOKENS / prompt_length.max(1))
            .clamp(1, MAX_BATCH_SAMPLES)
            .min(self.pool.config.max_concurrency);
        let accepts_request = |batch: &&mut RequestBatch| {
            Arc::ptr_eq(&batch.requests[0].prompt, &request.prompt) && batch.requests.len() < max_batch_size
        };
        if let Some(batch) = self.queue.back_mut().filter(accepts_request) {
            batch.requests.push(request);
            batch.serial_numbers.push(serial_number);
        } else {
            let batch = RequestBatch { requests: vec![request], serial_numbers: vec![serial_number], failure_count: 0 };
            self.queue.push_back(batch);
        }
        Ok(())
    }

    fn abort_request(&mut self, request_id: usize) {
        self.unfinished_requests.remove(&request_id);
    }

    fn step(&mut self) -> Result<SourceOutput> {
        // The caller may not have stepped for a long time, during which a ready server was not found to be down.
        if self.loads.iter().any(|load| load.is_ready) {
            self.last_ready_time = Instant::now();
        }
        self.discard_aborted_batches();
        self.dispatch_requests();
        let mut joined = get_runtime().block_on(async { timeout(STEP_TIMEOUT, self.tasks.join_next()).await.ok()? });
        // Ctrl-C in a terminal can also end the servers, so cancellation takes precedence over their errors.
        ensure_not_cancelled(self.cancellation_token)?;
        let mut output = SourceOutput::default();
        while let Some(result) = joined {
            self.handle_task_output(result.unwrap_or_else(|error| resume_unwind(error.into_panic())), &mut output)?;
            joined = self.tasks.try_join_next();
        }
        self.validate_timeout()?;
        Ok(output)
    }
}

impl Drop for RemoteSource<'_> {
    fn drop(&mut self) {
        // The tasks must release the version now, so that its files are removed before the process can exit.
        get_runtime().block_on(self.tasks.shutdown());
    }
}
