//! Asynchronous rollout: the servers generate later steps while the trainer updates on an earlier one.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use common::{CancellationToken, Cancelled, get_runtime};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::policy_version::PolicyVersion;
use crate::error::Error;

/// A thread that generates the rollouts of consecutive steps, each with the newest version available at its start.
pub struct RolloutPrefetcher<T, E> {
    /// It is `None` only during the drop.
    worker: Option<PrefetchWorker>,
    rollout_receiver: UnboundedReceiver<Result<T, E>>,
    cancellation_token: CancellationToken,
}

struct PrefetchWorker {
    version_sender: mpsc::Sender<Arc<PolicyVersion>>,
    thread: JoinHandle<()>,
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> RolloutPrefetcher<T, E> {
    /// Starts a thread that calls `generate_rollout` with each of `completed_step_counts` and with a version that is
    /// at most `max_staleness` steps behind that count. The thread ends after the first error.
    pub fn spawn_thread(
        completed_step_counts: Range<usize>,
        max_staleness: usize,
        mut generate_rollout: impl FnMut(usize, &Arc<PolicyVersion>, &CancellationToken) -> Result<T, E> + Send + 'static,
    ) -> Self {
        let (version_sender, version_receiver) = mpsc::channel::<Arc<PolicyVersion>>();
        let (rollout_sender, rollout_receiver) = unbounded_channel();
        let cancellation_token = CancellationToken::new();
        let thread_token = cancellation_token.clone();
        let thread = std::thread::spawn(move || {
            let mut current_version = None;
            for completed_step_count in completed_step_counts {
                let is_fresh = |version: &Arc<PolicyVersion>| version.step + max_staleness >= completed_step_count;
                let Some(oldest_fresh) = current_version.take().into_iter().chain(&version_receiver).find(is_fresh)
                else {
                    return;
                };
                let newest = current_version.insert(version_receiver.try_iter().last().unwrap_or(oldest_fresh));
                let result = generate_rollout(completed_step_count, newest, &thread_token);
                let has_failed = result.is_err();
                if rollout_sender.send(result).is_err() || has_failed {
                    return;
                }
            }
        });
        Self { worker: Some(PrefetchWorker { version_sender, thread }), rollout_receiver, cancellation_token }
    }

    /// Makes `current_version` available to the thread, and waits for the rollout of the step that follows it.
    pub fn receive_rollout(
        &mut self,
        current_version: Arc<PolicyVersion>,
        cancellation_token: &CancellationToken,
    ) -> Result<T, E> {
        if let Some(worker) = &self.worker {
            _ = worker.version_sender.send(current_version);
        }
        get_runtime().block_on(async {
            tokio::select! {
                // Ctrl-C in a terminal can also end the servers, so cancellation takes precedence over their errors.
                biased;
                () = cancellation_token.cancelled() => Err(Error::from(Cancelled).into()),
                rollout = self.rollout_receiver.recv() => rollout.unwrap_or_else(|| Err(Error::PrefetcherEnded.into())),
            }
        })
    }
}

impl<T, E> Drop for RolloutPrefetcher<T, E> {
    fn drop(&mut self) {
        self.cancellation_token.cancel();
        if let Some(PrefetchWorker { version_sender, thread }) = self.worker.take() {
            drop(version_sender);
            _ = thread.join();
        }
    }
}
