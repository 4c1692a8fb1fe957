//! Bridges between blocking and asynchronous code on the shared Tokio runtime.

use common::get_runtime;

/// Runs `future` to completion on the calling thread, which may itself belong to the shared runtime.
pub fn block_on<F: Future>(future: F) -> F::Output {
    tokio::task::block_in_place(|| get_runtime().block_on(future))
}

/// Runs `work` on the blocking thread pool, and propagates its panic.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let result = get_runtime().spawn_blocking(work).await;
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

pub fn get_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
