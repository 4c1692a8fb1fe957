//! A reward term that calls a Python function on a pool of workers.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;

use common::CancellationToken;
use futures_util::future::join_all;
use serde_json::json;

use super::batch::RewardBatch;
use super::python_client::{FunctionClient, RequestFailure, StartedWorker, WorkerSlot, start_worker, stop_worker};
use super::python_request::partition_into_calls;
use super::term::{RewardTerm, TermOutput};
use super::term_config::RewardTermConfig;
use crate::error::{Error, Result};
use crate::example::Example;
use crate::python::{ProcessWorker, PythonTarget, WorkerLauncher, WorkerSettings, get_default_worker_count};
use crate::runtime::block_on;

/// The maximum number of calls of an `async` function that one worker awaits concurrently.
const MAX_CONCURRENT_CALLS: usize = 64;

pub struct PythonFunctionReward {
    client: FunctionClient,
    worker_slots: Vec<WorkerSlot>,
}

impl PythonFunctionReward {
    /// Starts the first of `worker_count` workers, and waits until it has imported the function.
    pub fn new(launcher: WorkerLauncher, worker_count: usize, config: &RewardTermConfig) -> Result<Self> {
        let launcher = Arc::new(launcher);
        let StartedWorker { worker, function_info } =
            block_on(start_worker(&launcher, config, &CancellationToken::new()))?;
        let mut worker_slots = vec![Some(worker)];
        worker_slots.resize_with(worker_count, || None);
        let client = FunctionClient { launcher, config: config.clone(), function_info, column_names: BTreeSet::new() };
        Ok(Self { client, worker_slots })
    }

    /// Creates a term whose workers are child processes that import `target`.
    pub fn from_target(target: PythonTarget, config: &RewardTermConfig) -> Result<Self> {
        let mut settings = WorkerSettings::new(target, config.kwargs.as_ref());
        settings.signature = json!(config.signature);
        let launcher: WorkerLauncher = Box::new(move || Ok(Box::new(ProcessWorker::spawn_process(&settings)?)));
        Self::new(launcher, config.workers.unwrap_or_else(get_default_worker_count), config)
    }

    /// Distributes the calls of `batch` over the workers. The first failure that is not skipped cancels the others.
    async fn dispatch_requests(&mut self, batch: &RewardBatch<'_>) -> Result<Vec<TermOutput>, RequestFailure> {
        let client = &self.client;
        let calls = partition_into_calls(batch, client.function_info.signature);
        let calls_per_request = match client.function_info.is_async {
            true => calls.len().div_ceil(self.worker_slots.len()).clamp(1, MAX_CONCURRENT_CALLS),
            false => 1,
        };
        let request_queue = RefCell::new(calls.chunks(calls_per_request));
        let pop_request = || request_queue.borrow_mut().next();
        let cancellation_token = batch.cancellation_token.child_token();
        let batch = &RewardBatch { cancellation_token: &cancellation_token, ..*batch };
        let first_failure = OnceCell::new();
        let process_requests = async |worker_slot: &mut WorkerSlot| {
            let mut outputs = Vec::new();
            while let Some(calls) = pop_request() {
                match client.execute_calls(worker_slot, batch, calls).await {
                    Ok(request_outputs) => outputs.extend(request_outputs),
                    Err(failure) => {
                        // Later failures may be consequences of the cancellation.
                        _ = first_failure.set(failure);
                        cancellation_token.cancel();
                        stop_worker(worker_slot).await;
                        break;
                    }
                }
            }
            outputs
        };
        let worker_outputs = join_all(self.worker_slots.iter_mut().map(&process_requests)).await;
        if let Some(failure) = first_failure.into_inner() {
            return Err(failure);
        }
        let mut outputs: Vec<_> = worker_outputs.into_iter().flatten().collect();
        outputs.sort_by_key(|indexed| indexed.sample_index);
        Ok(outputs.into_iter().map(|indexed| indexed.output).collect())
    }
}

impl RewardTerm for PythonFunctionReward {
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()> {
        let FunctionClient { column_names, function_info, .. } = &mut self.client;
        for example in examples {
            let label_column = (!example.label.is_null()).then_some("label");
            for name in example.columns.keys().map(String::as_str).chain(label_column) {
                if !column_names.contains(name) {
                    column_names.insert(name.to_owned());
                }
            }
        }
        match function_info.required_columns.iter().find(|name| !column_names.contains(*name)) {
            Some(name) => {
                Err(Error::MissingColumn { parameter: name.clone(), columns: column_names.iter().cloned().collect() })
            }
            None => Ok(()),
        }
    }

    fn compute_outputs(&mut self, batch: &RewardBatch) -> Result<Vec<TermOutput>> {
        block_on(self.dispatch_requests(batch)).map_err(|failure| match failure {
            RequestFailure::Function(failure) => block_on(self.client.isolate_failing_sample(batch, failure)),
            RequestFailure::Other(error) => error,
        })
    }
}
