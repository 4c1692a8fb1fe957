//! Rewards that are callables of this process. They run on the thread that called `halfbyte.train`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use common::Cancelled;
use envs::{PythonWorker, RewardTermConfig, WorkerLauncher};
use pyo3::prelude::*;
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::RewardTimeout;
use crate::job::JobContext;

/// An interrupted callable has this long to clean up before it is interrupted again, or given up on.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(2);

/// The Python thread that runs the callables.
#[derive(Clone)]
pub struct RewardHost {
    context: JobContext,
    is_busy: Arc<AtomicBool>,
}

impl RewardHost {
    pub fn new(context: JobContext) -> Self {
        Self { context, is_busy: Arc::default() }
    }

    /// `callable` is a `HostedReward` of `_hosted_reward.py`.
    pub fn create_launcher(&self, callable: Py<PyAny>, term: &RewardTermConfig) -> WorkerLauncher {
        let host = self.clone();
        let callable = Arc::new(callable);
        let settings = json!({"signature": term.signature, "kwargs": term.kwargs}).to_string();
        Box::new(move || {
            if !host.wait_until_idle() {
                return Err(envs::Error::CallableStillRunning);
            }
            let (sender, replies) = unbounded_channel();
            let channel = ReplyChannel { sender, is_abandoned: Arc::default(), is_running: Arc::default() };
            let worker = HostedWorker { host: host.clone(), callable: callable.clone(), channel, replies };
            worker.call_method("start_worker", settings.clone());
            // A caller that has stopped waiting would never reply.
            host.context.run_callback(|_| Ok(())).ok_or(Cancelled)?;
            Ok(Box::new(worker))
        })
    }

    /// Waits for a running callable to return. Returns false on a timeout.
    pub fn wait_until_idle(&self) -> bool {
        let deadline = Instant::now() + INTERRUPT_TIMEOUT;
        while self.is_busy.load(Ordering::Relaxed) {
            if Instant::now() > deadline {
                return false;
            }
            sleep(INTERRUPT_TIMEOUT / 100);
        }
        true
    }
}

/// The Python side's handle on a [`HostedWorker`].
#[pyclass(frozen)]
#[derive(Clone)]
struct ReplyChannel {
    sender: UnboundedSender<String>,
    is_abandoned: Arc<AtomicBool>,
    is_running: Arc<AtomicBool>,
}

#[pymethods]
impl ReplyChannel {
    fn send_reply(&self, reply: &[u8]) {
        // An abandoned call has no receiver.
        let _ = self.sender.send(String::from_utf8_lossy(reply).into_owned());
    }

    fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::SeqCst)
    }
}

struct HostedWorker {
    host: RewardHost,
    callable: Arc<Py<PyAny>>,
    channel: ReplyChannel,
    replies: UnboundedReceiver<String>,
}

impl HostedWorker {
    fn call_method(&self, method: &'static str, request: String) {
        let callable = self.callable.clone();
        let channel = self.channel.clone();
        let is_busy = self.host.is_busy.clone();
        self.host.context.post_callback(move |py| {
            let flags = [&is_busy, &channel.is_running];
            flags.iter().for_each(|flag| flag.store(true, Ordering::SeqCst));
            let result =
                (!channel.is_abandoned()).then(|| callable.call_method1(py, method, (request, channel.clone())));
            flags.iter().for_each(|flag| flag.store(false, Ordering::SeqCst));
            match result {
                Some(Err(exception)) if !exception.is_instance_of::<RewardTimeout>(py) => Err(exception),
                _ => Ok(()),
            }
        });
    }
}

impl PythonWorker for HostedWorker {
    fn send_request(&mut self, request: String) {
        self.call_method("handle_request", request);
    }

    fn get_reply_receiver(&mut self) -> &mut UnboundedReceiver<String> {
        &mut self.replies
    }
}

impl Drop for HostedWorker {
    /// Interrupts a running call. A signal interrupts sleeps, reads and regular expressions, and SIGURG is ignored by a
    /// process that has no handler for it.
    fn drop(&mut self) {
        self.channel.is_abandoned.store(true, Ordering::SeqCst);
        let is_running = self.channel.is_running.clone();
        common::get_runtime().spawn(async move {
            // Most calls that are still running are about to return.
            tokio::time::sleep(INTERRUPT_TIMEOUT / 10).await;
            while is_running.load(Ordering::SeqCst) && kill_process(getpid(), Signal::URG).is_ok() {
                tokio::time::sleep(INTERRUPT_TIMEOUT).await;
            }
        });
    }
}
