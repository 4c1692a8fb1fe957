//! How the ranks of a job connect: each worker opens two TCP connections to rank 0, for RPC and for heartbeats.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};

use crate::error::RendezvousError;
use crate::launcher_environment::LauncherEnvironment;

const HANDSHAKE_PREFIX: &str = "halfbyte ";
const MAX_HANDSHAKE_BYTES: u64 = 100;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const PURPOSES: [&str; 2] = ["rpc", "heartbeat"];

/// The connections between rank 0 and one worker.
pub(crate) struct PeerStreams {
    /// The rank at the other end.
    pub rank: usize,
    pub rpc: TcpStream,
    pub heartbeat: TcpStream,
}

/// Waits until all ranks have connected. Rank 0 gets the workers in rank order, and a worker gets rank 0.
pub(crate) fn connect_peers(launcher: &LauncherEnvironment) -> Result<Vec<PeerStreams>, RendezvousError> {
    let peers = if launcher.rank.index == 0 { accept_workers(launcher)? } else { vec![connect_to_driver(launcher)?] };
    for peer in &peers {
        // A command can take any time. Heartbeats detect a lost rank.
        peer.rpc.set_read_timeout(None)?;
        peer.rpc.set_nodelay(true)?;
    }
    Ok(peers)
}

fn format_handshake(rank: usize, world_size: usize, purpose: &str) -> String {
    format!("{HANDSHAKE_PREFIX}{}, {purpose}, rank {rank} of {world_size}\n", env!("CARGO_PKG_VERSION"))
}

fn bind_listener(launcher: &LauncherEnvironment) -> io::Result<TcpListener> {
    let host = launcher.host.as_str();
    let mut addresses: Vec<SocketAddr> = (host, launcher.port).to_socket_addrs()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    // A node's host name often resolves to a loopback address on that node only, which other nodes cannot reach.
    if host != "localhost" && !host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
        for address in &mut addresses {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() });
        }
    }
    let listener = TcpListener::bind(&addresses[..])?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn accept_workers(launcher: &LauncherEnvironment) -> Result<Vec<PeerStreams>, RendezvousError> {
    let listener = bind_listener(launcher)?;
    let world_size = launcher.rank.count;
    let deadline = Instant::now() + launcher.timeout;
    let mut pending_handshakes = BTreeMap::new();
    for rank in 1..world_size {
        pending_handshakes
            .extend(PURPOSES.map(|purpose| (format_handshake(rank, world_size, purpose), (rank, purpose))));
    }
    let mut streams = BTreeMap::new();
    while !pending_handshakes.is_empty() {
        let is_missing = |&rank: &usize| PURPOSES.iter().any(|&purpose| !streams.contains_key(&(rank, purpose)));
        let list_missing_ranks = || (1..world_size).filter(is_missing).collect();
        if Instant::now() > deadline {
            return Err(RendezvousError::Timeout { missing_ranks: list_missing_ranks(), timeout: launcher.timeout });
        }
        let stream = match listener.accept() {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                thread::sleep(POLL_INTERVAL);
                continue;
            }
            result => result?.0,
        };
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let mut handshake = String::new();
        let read_result = BufReader::new((&stream).take(MAX_HANDSHAKE_BYTES)).read_line(&mut handshake);
        // Other clients of the port, such as health checks, are ignored.
        if read_result.is_err() || !handshake.starts_with(HANDSHAKE_PREFIX) {
            continue;
        }
        let Some(key) = pending_handshakes.remove(&handshake) else {
            return Err(RendezvousError::UnexpectedHandshake {
                actual: handshake.trim().to_owned(),
                expected: format_handshake(1, world_size, PURPOSES[0]).trim().to_owned(),
                missing_ranks: list_missing_ranks(),
            });
        };
        streams.insert(key, stream);
    }
    let start_worker = |rank| {
        let [mut rpc, heartbeat] = PURPOSES.map(|purpose| streams.remove(&(rank, purpose)).expect("it was accepted"));
        rpc.write_all(b"\n")?;
        Ok(PeerStreams { rank, rpc, heartbeat })
    };
    (1..world_size).map(start_worker).collect()
}

fn connect_to_driver(launcher: &LauncherEnvironment) -> Result<PeerStreams, RendezvousError> {
    let deadline = Instant::now() + launcher.timeout;
    let try_connect = || {
        let mut result = Err(ErrorKind::AddrNotAvailable.into());
        for address in (launcher.host.as_str(), launcher.port).to_socket_addrs()? {
            result = result.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        result
    };
    let backoff = ConstantBuilder::new().with_delay(POLL_INTERVAL).without_max_times();
    let open_stream = |purpose| -> io::Result<TcpStream> {
        let mut stream = try_connect.retry(backoff).when(|_: &io::Error| Instant::now() < deadline).call()?;
        stream.write_all(format_handshake(launcher.rank.index, launcher.rank.count, purpose).as_bytes())?;
        Ok(stream)
    };
    let mut rpc = open_stream(PURPOSES[0])?;
    let heartbeat = open_stream(PURPOSES[1])?;
    // Rank 0 sends one byte when all ranks have connected.
    rpc.set_read_timeout(Some(launcher.timeout))?;
    rpc.read_exact(&mut [0]).map_err(RendezvousError::DriverExited)?;
    Ok(PeerStreams { rank: 0, rpc, heartbeat })
}

#[cfg(test)]
pub(crate) mod tests {
    use ops::Shard;

    use super::*;

    pub fn create_launcher(rank: usize, world_size: usize, port: u16) -> LauncherEnvironment {
        let rank = Shard { index: rank, count: world_size };
        LauncherEnvironment { rank, local_rank: 0, host: "127.0.0.1".into(), port, timeout: Duration::from_secs(2) }
    }

    pub fn find_free_port() -> u16 {
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
    }

    #[test]
    fn missing_rank_is_named_and_connected_workers_are_released() {
        let port = find_free_port();
        let worker = thread::spawn(move || connect_peers(&create_launcher(2, 3, port)).err().unwrap());
        let error = connect_peers(&create_launcher(0, 3, port)).err().unwrap();
        assert_eq!(error.to_string(), "ranks [1] did not connect within 2s");
        assert!(matches!(worker.join().unwrap(), RendezvousError::DriverExited(_)));
    }

    #[test]
    fn rank_of_another_job_is_rejected() {
        let port = find_free_port();
        let worker = thread::spawn(move || connect_peers(&create_launcher(1, 4, port)).is_err());
        let message = connect_peers(&create_launcher(0, 2, port)).err().unwrap().to_string();
        assert!(message.contains("rank 1 of 4\", but expected"), "{message}");
        assert!(worker.join().unwrap());
    }
}
