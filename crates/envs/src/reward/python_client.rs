//! Executes calls of a Python reward function on one worker, and attributes their failures to samples.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use common::{CancellationToken, format_error_chain};

use super::batch::RewardBatch;
use super::python_request::{CallReply, FunctionInfo, encode_request};
use super::term::TermOutput;
use super::term_config::RewardTermConfig;
use crate::error::{Error, PythonError, Result};
use crate::error_policy::ErrorPolicy;
use crate::python::{PythonWorker, WorkerLauncher, receive_handshake, receive_reply};
use crate::runtime::run_blocking;

/// A worker of the pool, or `None` before its first request and after a failure.
pub type WorkerSlot = Option<Box<dyn PythonWorker>>;

/// The state that the requests to all workers share.
pub struct FunctionClient {
    pub launcher: Arc<WorkerLauncher>,
    pub config: RewardTermConfig,
    pub function_info: FunctionInfo,
    /// The union of the columns of all examples, because TRL passes `None` for a column that only other examples have.
    pub column_names: BTreeSet<String>,
}

pub struct StartedWorker {
    pub worker: Box<dyn PythonWorker>,
    pub function_info: FunctionInfo,
}

pub struct IndexedOutput {
    pub sample_index: usize,
    pub output: TermOutput,
}

/// A failure of the function on at least one sample of `calls`. A crash or a timeout includes all pending calls.
pub struct CallFailure {
    calls: Vec<Vec<usize>>,
    error: PythonError,
}

pub enum RequestFailure {
    Function(CallFailure),
    /// The error already names its sample, or no sample caused it.
    Other(Error),
}

#[derive(Default)]
struct RequestOutput {
    outputs: Vec<IndexedOutput>,
    failures: Vec<CallFailure>,
}

impl FunctionClient {
    /// Returns an output for each sample of `calls`, which are lists of sample indices. After a failure, the worker may
    /// still be running a call, so the caller must stop it.
    pub async fn execute_calls(
        &self,
        worker_slot: &mut WorkerSlot,
        batch: &RewardBatch<'_>,
        calls: &[Vec<usize>],
    ) -> Result<Vec<IndexedOutput>, RequestFailure> {
        let RequestOutput { mut outputs, failures } =
            self.execute_request(worker_slot, batch, calls).await.map_err(RequestFailure::Other)?;
        for failure in failures {
            if self.config.get_error_policy() == ErrorPolicy::Stop {
                return Err(RequestFailure::Function(failure));
            }
            let recovered = self.skip_failing_samples(worker_slot, batch, failure).await;
            outputs.extend(recovered.map_err(RequestFailure::Other)?);
        }
        Ok(outputs)
    }

    /// Sends `calls` to the worker in `worker_slot`, which is started if necessary, and stopped if it is unresponsive.
    async fn execute_request(
        &self,
        worker_slot: &mut WorkerSlot,
        batch: &RewardBatch<'_>,
        calls: &[Vec<usize>],
    ) -> Result<RequestOutput> {
        let RewardBatch { cancellation_token, .. } = batch;
        let error_policy = self.config.get_error_policy();
        let worker = match worker_slot {
            Some(worker) => worker,
            None => worker_slot.insert(start_worker(&self.launcher, &self.config, cancellation_token).await?.worker),
        };
        worker.send_request(encode_request(batch, calls, self.function_info.signature, &self.column_names));
        let mut pending_calls = BTreeSet::from_iter(0..calls.len());
        let mut result = RequestOutput::default();
        while !pending_calls.is_empty() && (error_policy == ErrorPolicy::Skip || result.failures.is_empty()) {
            match receive_reply(worker.get_reply_receiver(), self.config.get_timeout(), cancellation_token).await {
                Ok(CallReply::Returned { call_index, .. } | CallReply::Raised { call_index, .. })
                    if !pending_calls.remove(&call_index) =>
                {
                    return Err(Error::UnexpectedReply { call_index });
                }
                Ok(CallReply::Returned { call_index, values, extras }) => {
                    for (&sample_index, (value, extras)) in calls[call_index].iter().zip(values.into_iter().zip(extras))
                    {
                        let mut output = TermOutput::from_json(value, self.config.key.as_deref()).or_else(|error| {
                            TermOutput::from_failure(&batch.add_sample_context(sample_index, error), error_policy)
                        })?;
                        output.extras.extend(extras);
                        result.outputs.push(IndexedOutput { sample_index, output });
                    }
                }
                Ok(CallReply::Raised { call_index, message }) => {
                    let error = PythonError::Reported { message };
                    result.failures.push(CallFailure { calls: vec![calls[call_index].clone()], error });
                }
                Err(Error::Python(error)) => {
                    let calls = pending_calls.iter().map(|&call_index| calls[call_index].clone()).collect();
                    result.failures.push(CallFailure { calls, error });
                    stop_worker(worker_slot).await;
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(result)
    }

    /// Executes one call. The inner error is the function's.
    async fn execute_call(
        &self,
        worker_slot: &mut WorkerSlot,
        batch: &RewardBatch<'_>,
        sample_indices: &[usize],
    ) -> Result<Result<Vec<IndexedOutput>, PythonError>> {
        let mut result = self.execute_request(worker_slot, batch, &[sample_indices.to_vec()]).await?;
        Ok(result.failures.pop().map_or(Ok(result.outputs), |failure| Err(failure.error)))
    }

    /// Returns an output for each sample of `failure`. Only the samples that cause a failure themselves are skipped.
    async fn skip_failing_samples(
        &self,
        worker_slot: &mut WorkerSlot,
        batch: &RewardBatch<'_>,
        CallFailure { calls, error }: CallFailure,
    ) -> Result<Vec<IndexedOutput>> {
        let skip_sample = |sample_index, error: &PythonError| {
            let reason = format_error_chain(&batch.add_sample_context(sample_index, error.clone()));
            IndexedOutput { sample_index, output: TermOutput { skip_reason: Some(reason), ..TermOutput::default() } }
        };
        if let [sample_index] = calls.concat()[..] {
            return Ok(vec![skip_sample(sample_index, &error)]);
        }
        let mut outputs = Vec::new();
        for call in calls {
            let mut remaining_indices = Vec::new();
            for &sample_index in &call {
                match self.execute_call(worker_slot, batch, &[sample_index]).await? {
                    Ok(call_outputs) if call.len() == 1 => outputs.extend(call_outputs),
                    Ok(_) => remaining_indices.push(sample_index),
                    Err(error) => outputs.push(skip_sample(sample_index, &error)),
                }
            }
            // A function may compare the samples of a group, so the remaining ones are scored together.
            if !remaining_indices.is_empty() {
                match self.execute_call(worker_slot, batch, &remaining_indices).await? {
                    Ok(call_outputs) => outputs.extend(call_outputs),
                    Err(error) => outputs.extend(remaining_indices.iter().map(|&index| skip_sample(index, &error))),
                }
            }
        }
        Ok(outputs)
    }

    /// Calls the function on each sample of `failure` separately, and attributes the error to the first sample that
    /// reproduces it. The search ends after twice the term's timeout.
    pub async fn isolate_failing_sample(
        &self,
        batch: &RewardBatch<'_>,
        CallFailure { calls, error }: CallFailure,
    ) -> Error {
        let sample_indices = calls.concat();
        let mut failing_index = (sample_indices.len() == 1).then_some(sample_indices[0]);
        let deadline = Instant::now() + self.config.get_timeout() * 2;
        let mut worker_slot = None;
        for &sample_index in &sample_indices {
            if failing_index.is_some() || Instant::now() > deadline {
                break;
            }
            match self.execute_call(&mut worker_slot, batch, &[sample_index]).await {
                Ok(Err(unbatched_error)) if unbatched_error == error => failing_index = Some(sample_index),
                Ok(_) => {}
                Err(cancelled @ Error::Cancelled(_)) => return cancelled,
                Err(_) => stop_worker(&mut worker_slot).await,
            }
        }
        stop_worker(&mut worker_slot).await;
        let error = match failing_index {
            Some(sample_index) => batch.add_sample_context(sample_index, error),
            None => batch.add_sample_context(
                sample_indices[0],
                Error::BatchedCall { other_sample_count: sample_indices.len() - 1, source: error },
            ),
        };
        Error::SampleFailed { message: format_error_chain(&error) }
    }
}

pub async fn start_worker(
    launcher: &Arc<WorkerLauncher>,
    config: &RewardTermConfig,
    cancellation_token: &CancellationToken,
) -> Result<StartedWorker> {
    let launcher = launcher.clone();
    let mut worker = run_blocking(move || launcher()).await?;
    match receive_handshake(worker.get_reply_receiver(), config.get_timeout(), cancellation_token).await {
        Ok(function_info) => Ok(StartedWorker { worker, function_info }),
        Err(error) => {
            stop_worker(&mut Some(worker)).await;
            Err(error)
        }
    }
}

/// Drops the worker on the blocking thread pool, so that the grace periods of several busy workers overlap.
pub async fn stop_worker(worker_slot: &mut WorkerSlot) {
    if let Some(worker) = worker_slot.take() {
        run_blocking(move || drop(worker)).await;
    }
}
