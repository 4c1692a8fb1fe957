//! Cooperative cancellation of long-running work.

pub use tokio_util::sync::CancellationToken;

/// The error of work that ended early because its [`CancellationToken`] was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the operation was cancelled")]
pub struct Cancelled;

/// Returns [`Cancelled`] if `token` has been cancelled.
pub fn ensure_not_cancelled(token: &CancellationToken) -> Result<(), Cancelled> {
    if token.is_cancelled() { Err(Cancelled) } else { Ok(()) }
}
