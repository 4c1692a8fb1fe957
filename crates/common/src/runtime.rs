//! The one Tokio runtime of the process.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

/// The runtime only waits for sockets and pipes, so it leaves the other cores to the CPU back end.
const MAX_WORKER_THREADS: usize = 4;

/// Returns the runtime on which HTTP clients, the server and episodes run. The first call starts it.
pub fn get_runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(core_count.min(MAX_WORKER_THREADS)).thread_name("halfbyte-io").enable_all();
        builder.build().expect("the operating system provides threads and an event queue")
    });
    &RUNTIME
}

/// Raises the soft limit on open files to the hard limit. The default of 1,024 is less than the number of HTTP
/// requests that can be in flight.
pub fn raise_open_file_limit() {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit });
}
