//! The HTTP server's task: accepting connections, and draining them at the end.

use std::sync::mpsc::Sender;
use std::time::Duration;

use axum::Router;
use axum::serve::ListenerExt;
use common::CancellationToken;
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::engine_client::EngineMessage;
use crate::options::ServerOptions;

/// The time for sending the errors of the requests that `--drain-timeout` aborts.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves `router` until `shutdown_token` is cancelled and the requests in flight have finished or `--drain-timeout`
/// has passed. Then it stops the engine loop through `engine_sender`.
pub async fn serve_http(
    listener: TcpListener,
    router: Router,
    options: ServerOptions,
    shutdown_token: CancellationToken,
    engine_sender: Sender<EngineMessage>,
) {
    let send_timeout = Duration::from_secs(options.send_timeout_seconds as u64);
    let listener = listener.tap_io(move |connection| {
        _ = connection.set_nodelay(true);
        _ = SockRef::from(&*connection).set_tcp_user_timeout(Some(send_timeout));
    });
    let server = axum::serve(listener, router).with_graceful_shutdown(shutdown_token.clone().cancelled_owned());
    let mut server = std::pin::pin!(server.into_future());
    let drain_deadline = async {
        shutdown_token.cancelled().await;
        sleep(Duration::from_secs(options.drain_timeout_seconds as u64)).await;
    };
    let is_drained = tokio::select! {
        _ = &mut server => true,
        () = drain_deadline => false,
    };
    let (stopped_sender, stopped_receiver) = oneshot::channel();
    _ = engine_sender.send(EngineMessage::Shutdown { _stopped_sender: stopped_sender });
    if !is_drained {
        warn!("aborting the requests that did not finish within --drain-timeout, {} s", options.drain_timeout_seconds);
        // The receiver resolves when the engine loop drops the message, after its current step.
        _ = stopped_receiver.await;
        _ = timeout(ABORT_TIMEOUT, server).await;
    }
}
