//! Detecting that a rank has failed. NCCL does not notice a dead peer, so a kernel would wait for it forever.
//!
//! The protocol is lines of text: an empty line is a heartbeat, and any other line is the sender's exit status.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const SUCCESS_STATUS: &str = "done";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Receives the reason for which the job cannot continue.
type FailureHandler = Arc<dyn Fn(String) + Send + Sync>;

/// Exchanges heartbeats with the peers of this rank, on one thread per peer.
pub(crate) struct HeartbeatMonitor {
    streams: Vec<Arc<TcpStream>>,
    /// By the rank of the peer.
    threads: BTreeMap<usize, JoinHandle<()>>,
    is_closed: Arc<AtomicBool>,
}

impl HeartbeatMonitor {
    /// Starts monitoring `peers`. The loss of any of them ends this process.
    pub fn new(local_rank: usize, peers: Vec<(usize, TcpStream)>, timeout: Duration) -> Self {
        Self::with_handler(peers, timeout, Arc::new(move |reason| exit_process(local_rank, &reason)))
    }

    fn with_handler(peers: Vec<(usize, TcpStream)>, timeout: Duration, on_failure: FailureHandler) -> Self {
        let mut monitor = Self { streams: Vec::new(), threads: BTreeMap::new(), is_closed: Arc::default() };
        for (rank, stream) in peers {
            let stream = Arc::new(stream);
            let is_closed = monitor.is_closed.clone();
            let on_failure = on_failure.clone();
            monitor.streams.push(stream.clone());
            let thread = thread::spawn(move || {
                if let Some(failure) = monitor_peer(&stream, timeout)
                    && !is_closed.load(Ordering::SeqCst)
                {
                    on_failure(format!("rank {rank} {failure}"));
                }
            });
            monitor.threads.insert(rank, thread);
        }
        monitor
    }

    /// Tells the peers that this rank has finished, or the `failure` that stops it.
    pub fn send_exit_status(&self, failure: Option<&str>) {
        let status = match failure {
            Some(message) => format!("failed: {}\n", message.replace('\n', " ")),
            None => format!("{SUCCESS_STATUS}\n"),
        };
        for stream in &self.streams {
            // A peer that cannot be reached has already ended.
            let _ = stream.as_ref().write_all(status.as_bytes());
        }
    }

    /// Blocks until `rank` has finished. If it has failed instead, the failure handler runs first.
    pub fn wait_for_exit(&mut self, rank: usize) {
        self.threads.remove(&rank).map(JoinHandle::join);
    }
}

impl Drop for HeartbeatMonitor {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.streams.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Write));
    }
}

/// Sends and receives heartbeats until the peer exits. Returns a description of its failure, if it failed.
fn monitor_peer(mut stream: &TcpStream, timeout: Duration) -> Option<String> {
    if let Err(error) = stream.set_read_timeout(Some(HEARTBEAT_INTERVAL)) {
        return Some(format!("cannot be monitored: {error}"));
    }
    let mut reader = BufReader::new(stream);
    let mut line = String::new();
    let mut last_received = Instant::now();
    let mut last_sent = Instant::now();
    loop {
        if last_sent.elapsed() > HEARTBEAT_INTERVAL / 2 {
            // If the write fails, the read below reports the cause.
            let _ = stream.write_all(b"\n");
            last_sent = Instant::now();
        }
        match reader.read_line(&mut line) {
            Ok(1..) if line.trim() == SUCCESS_STATUS => return None,
            Ok(1..) if line.trim().is_empty() => {
                line.clear();
                last_received = Instant::now();
            }
            Ok(1..) => return Some(line.trim().to_owned()),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                if last_received.elapsed() > timeout {
                    return Some(format!("has been unresponsive for {timeout:?}"));
                }
            }
            _ => return Some("has ended".into()),
        }
    }
}

/// Exits without running exit handlers: they, like the model's thread, may wait for the lost rank inside the driver.
fn exit_process(local_rank: usize, reason: &str) {
    if local_rank > 0 {
        // A launcher kills all ranks once one has exited, and rank 0 may not have reported the cause yet.
        thread::sleep(HEARTBEAT_INTERVAL);
    }
    tracing::error!("{reason}, so rank {local_rank} ends too");
    signal_hook::low_level::exit(1)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    fn create_stream_pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    fn start_monitor(peers: Vec<(usize, TcpStream)>) -> (HeartbeatMonitor, Receiver<String>) {
        let (sender, failures) = channel();
        let on_failure = Arc::new(move |reason| _ = sender.send(reason));
        (HeartbeatMonitor::with_handler(peers, 2 * HEARTBEAT_INTERVAL, on_failure), failures)
    }

    fn receive_failure(failures: &Receiver<String>) -> String {
        failures.recv_timeout(30 * HEARTBEAT_INTERVAL).unwrap()
    }

    #[test]
    fn failed_and_terminated_ranks_are_named() {
        let (to_first, from_first) = create_stream_pair();
        let (to_second, from_second) = create_stream_pair();
        let (driver, driver_failures) = start_monitor(vec![(1, to_first), (2, to_second)]);
        let (first_worker, _) = start_monitor(vec![(0, from_first)]);
        let (_second_worker, second_failures) = start_monitor(vec![(0, from_second)]);
        first_worker.send_exit_status(Some("out of\nmemory"));
        assert_eq!(receive_failure(&driver_failures), "rank 1 failed: out of memory");
        drop(driver);
        assert_eq!(receive_failure(&second_failures), "rank 0 has ended");
    }

    #[test]
    fn unresponsive_rank_is_named_and_finished_rank_is_not() {
        let (to_first, from_first) = create_stream_pair();
        let (to_second, _unresponsive_stream) = create_stream_pair();
        let (_driver, driver_failures) = start_monitor(vec![(1, to_first), (2, to_second)]);
        let (first_worker, _) = start_monitor(vec![(0, from_first)]);
        first_worker.send_exit_status(None);
        drop(first_worker);
        assert_eq!(receive_failure(&driver_failures), "rank 2 has been unresponsive for 2s");
    }
}
