//! Workers that run as child processes.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use common::get_runtime;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::target::{PythonTarget, is_file_path};
use super::worker::PythonWorker;
use crate::error::{Error, Result};
use crate::runtime::get_core_count;

/// The source of the module `halfbyte_reward_caller`, for a host that runs a reward function in its own process.
pub const REWARD_CALLER_SOURCE: &str = include_str!("halfbyte_reward_caller.py");

/// Loads the worker's modules from environment variables, which keeps their sources out of `ps`. It also removes the
/// working directory from the import path, so that a `json.py` there does not shadow the standard library.
const BOOTSTRAP_SOURCE: &str = "import os, sys, types
sys.path[:] = [directory for directory in sys.path if directory]
for name in 'reward_caller', 'episode_server', 'worker':
    module = sys.modules['halfbyte_' + name] = types.ModuleType('halfbyte_' + name)
    exec(compile(os.environ.pop('HALFBYTE_SOURCE_' + name), '<halfbyte>', 'exec'), vars(module))
module.main()";

/// The line after which the worker's standard output carries only replies.
const PROTOCOL_START_MARKER: &str = "halfbyte";
/// How long shutdown waits for queued requests, such as those that close episodes, to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);
/// Each worker imports the user's file, including any model that it loads, so the default count is small.
const MAX_DEFAULT_WORKER_COUNT: usize = 4;

static DEFAULT_INTERPRETER: OnceLock<PathBuf> = OnceLock::new();

/// Makes workers use `interpreter` instead of `python3` from `PATH`. `HALFBYTE_PYTHON` takes precedence over both.
pub fn set_default_interpreter(interpreter: PathBuf) {
    DEFAULT_INTERPRETER.get_or_init(|| interpreter);
}

pub fn get_default_worker_count() -> usize {
    get_core_count().min(MAX_DEFAULT_WORKER_COUNT)
}

/// The first request to a worker, which `load_handler` in `halfbyte_worker.py` reads.
#[derive(Serialize)]
pub struct WorkerSettings {
    location: String,
    is_file: bool,
    attribute: String,
    pub is_environment: bool,
    /// The `signature` key of a reward, or null.
    pub signature: Value,
    kwargs: Option<toml::Table>,
}

impl WorkerSettings {
    pub fn new(target: PythonTarget, kwargs: Option<&toml::Table>) -> Self {
        Self {
            location: target.location.to_owned(),
            is_file: is_file_path(target.location),
            attribute: target.attribute.to_owned(),
            is_environment: false,
            signature: Value::Null,
            kwargs: kwargs.cloned(),
        }
    }
}

/// A Python process that exits, with all its descendants, when its standard input closes. The kernel closes that
/// socket even if this process is killed.
pub struct PythonProcess {
    child: Child,
    stdin_socket: UnixStream,
    /// The queue of the writer task. Queueing lets a call time out even if a worker stuck in C code does not read.
    request_sender: UnboundedSender<String>,
    /// Disconnects when the writer task has finished. The mutex only makes this type `Sync`.
    writer_finished: Mutex<mpsc::Receiver<()>>,
}

/// A [`PythonProcess`] with the channel of its reply lines.
pub struct ProcessWorker {
    pub process: PythonProcess,
    pub replies: UnboundedReceiver<String>,
}

impl ProcessWorker {
    /// Starts a process and sends it `settings`, without waiting for its handshake.
    pub fn spawn_process(settings: &WorkerSettings) -> Result<Self> {
        let configured = std::env::var_os("HALFBYTE_PYTHON").filter(|name| !name.is_empty()).map(PathBuf::from);
        let interpreter = configured.or(DEFAULT_INTERPRETER.get().cloned()).unwrap_or("python3".into());
        let mut worker =
            spawn_interpreter(&interpreter).map_err(|source| Error::SpawnInterpreter { interpreter, source })?;
        worker.send_request(serde_json::to_string(settings).expect("all keys of the settings are strings"));
        Ok(worker)
    }
}

fn spawn_interpreter(interpreter: &Path) -> io::Result<ProcessWorker> {
    let _runtime_guard = get_runtime().enter();
    let (stdin_socket, child_stdin) = UnixStream::pair()?;
    stdin_socket.set_nonblocking(true)?;
    let request_stream = tokio::net::UnixStream::from_std(stdin_socket.try_clone()?)?;
    let (reply_pipe, child_stdout) = io::pipe()?;
    let reply_pipe = pipe::Receiver::from_owned_fd(reply_pipe.into())?;
    let child = Command::new(interpreter)
        .args(["-c", BOOTSTRAP_SOURCE])
        .env("HALFBYTE_SOURCE_reward_caller", REWARD_CALLER_SOURCE)
        .env("HALFBYTE_SOURCE_episode_server", include_str!("halfbyte_episode_server.py"))
        .env("HALFBYTE_SOURCE_worker", include_str!("halfbyte_worker.py"))
        // With a random hash seed, the iteration order of a set of strings would differ between workers and runs.
        .env("PYTHONHASHSEED", std::env::var_os("PYTHONHASHSEED").unwrap_or("0".into()))
        .stdin(OwnedFd::from(child_stdin))
        .stdout(child_stdout)
        // A separate process group can be killed as a unit, and does not receive the terminal's Ctrl-C.
        .process_group(0)
        .spawn()?;

    let (reply_sender, replies) = unbounded_channel();
    tokio::spawn(read_replies(reply_pipe, reply_sender));
    let (request_sender, requests) = unbounded_channel();
    let (writer_guard, writer_finished) = mpsc::channel();
    tokio::spawn(async move {
        write_requests(requests, request_stream).await;
        drop(writer_guard);
    });
    let process = PythonProcess { child, stdin_socket, request_sender, writer_finished: writer_finished.into() };
    Ok(ProcessWorker { process, replies })
}

async fn read_replies(reply_pipe: pipe::Receiver, reply_sender: UnboundedSender<String>) {
    let mut lines = BufReader::new(reply_pipe).lines();
    // A `sitecustomize` module or a wrapper script can print before the worker has redirected standard output.
    let mut has_started = false;
    while let Ok(Some(line)) = lines.next_line().await {
        if !has_started {
            has_started = line == PROTOCOL_START_MARKER;
        } else if reply_sender.send(line).is_err() {
            break;
        }
    }
}

async fn write_requests(mut requests: UnboundedReceiver<String>, mut stream: tokio::net::UnixStream) {
    while let Some(request) = requests.recv().await {
        // A write fails only if the process has exited, which its last reply reports.
        if stream.write_all((request + "\n").as_bytes()).await.is_err() {
            break;
        }
    }
}

impl PythonProcess {
    pub fn request_sender(&self) -> &UnboundedSender<String> {
        &self.request_sender
    }
}

impl PythonWorker for ProcessWorker {
    fn send_request(&mut self, request: String) {
        _ = self.process.request_sender.send(request);
    }

    fn get_reply_receiver(&mut self) -> &mut UnboundedReceiver<String> {
        &mut self.replies
    }
}

impl Drop for PythonProcess {
    fn drop(&mut self) {
        // Closing the queue makes the writer task finish after the last request.
        self.request_sender = unbounded_channel().0;
        _ = self.writer_finished.get_mut().expect("the mutex is never locked").recv_timeout(FLUSH_TIMEOUT);
        _ = self.stdin_socket.shutdown(Shutdown::Both);
        _ = self.child.wait();
    }
}
