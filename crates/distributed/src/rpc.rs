//! The control channel between the driver, which is rank 0, and the workers.
//!
//! Messages are length-prefixed MessagePack on host sockets. Tensors go through the device's communicator instead.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use ops::Shard;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::RpcError;
use crate::heartbeat::HeartbeatMonitor;
use crate::launcher_environment::LauncherEnvironment;
use crate::rendezvous::connect_peers;

const LENGTH_BYTES: usize = size_of::<u64>();

trait Socket: Read + Write + Send + Sync {}
impl<T: Read + Write + Send + Sync> Socket for T {}

/// A device, and the control channel of its rank.
pub struct RankContext<D> {
    /// With several ranks, it has a communicator.
    pub device: D,
    /// The connection to the other ranks.
    pub rpc: RpcChannel,
}

impl<D> RankContext<D> {
    /// Returns the context of a job with one rank.
    pub fn single(device: D) -> Self {
        Self { device, rpc: RpcChannel::simulated(1) }
    }

    /// Returns the number of ranks.
    pub fn world_size(&self) -> usize {
        self.rpc.rank.count
    }
}

/// The driver's connections to all workers, or a worker's connection to the driver.
pub struct RpcChannel {
    rank: Shard,
    /// By the rank of the peer.
    sockets: BTreeMap<usize, BufReader<Box<dyn Socket>>>,
    /// Present if the ranks are processes.
    heartbeat: Option<HeartbeatMonitor>,
    /// The rank that failed first and its message. Ranks that are threads share it.
    first_failure: Arc<OnceLock<(usize, String)>>,
}

impl RpcChannel {
    fn new(rank: Shard, first_failure: Arc<OnceLock<(usize, String)>>) -> Self {
        Self { rank, sockets: BTreeMap::new(), heartbeat: None, first_failure }
    }

    /// Returns the channel of a driver whose `world_size - 1` workers do not exist, for timing or planning one rank.
    pub fn simulated(world_size: usize) -> Self {
        Self::new(Shard { index: 0, count: world_size }, Arc::default())
    }

    /// Connects the processes of a job. From then on, the loss of a rank ends this process.
    pub fn connect(launcher: &LauncherEnvironment) -> Result<Self, RpcError> {
        let add_address = |source| RpcError::Rendezvous { host: launcher.host.clone(), port: launcher.port, source };
        let mut channel = Self::new(launcher.rank, Arc::default());
        let mut heartbeat_streams = Vec::new();
        for peer in connect_peers(launcher).map_err(add_address)? {
            channel.add_socket(peer.rank, peer.rpc);
            heartbeat_streams.push((peer.rank, peer.heartbeat));
        }
        channel.heartbeat = Some(HeartbeatMonitor::new(launcher.rank.index, heartbeat_streams, launcher.timeout));
        Ok(channel)
    }

    /// Returns the channels of `world_size` ranks that are threads of this process, in rank order.
    pub fn create_local_group(world_size: usize) -> Vec<Self> {
        let first_failure = Arc::default();
        let create_channel = |index| Self::new(Shard { index, count: world_size }, Arc::clone(&first_failure));
        let mut channels: Vec<_> = (0..world_size).map(create_channel).collect();
        for rank in 1..world_size {
            let (driver_socket, worker_socket) = UnixStream::pair().expect("the process has free file descriptors");
            channels[0].add_socket(rank, driver_socket);
            channels[rank].add_socket(0, worker_socket);
        }
        channels
    }

    fn add_socket(&mut self, rank: usize, socket: impl Socket + 'static) {
        self.sockets.insert(rank, BufReader::new(Box::new(socket)));
    }

    /// Returns this rank and the world size.
    pub fn rank(&self) -> Shard {
        self.rank
    }

    /// Returns the connected ranks in ascending order: the workers on the driver, and rank 0 on a worker.
    pub fn list_peers(&self) -> Vec<usize> {
        self.sockets.keys().copied().collect()
    }

    /// Sends `message` to the peer `rank`.
    pub fn send_message(&mut self, rank: usize, message: &impl Serialize) -> Result<(), RpcError> {
        let mut frame = vec![0; LENGTH_BYTES];
        rmp_serde::encode::write_named(&mut frame, message).map_err(|source| RpcError::Encode { rank, source })?;
        let length = (frame.len() - LENGTH_BYTES) as u64;
        frame[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        let result = self.get_socket(rank).get_mut().write_all(&frame);
        result.map_err(|source| self.handle_disconnection(rank, source))
    }

    /// Waits for the next message of the peer `rank`.
    pub fn receive_message<T: DeserializeOwned>(&mut self, rank: usize) -> Result<T, RpcError> {
        let frame = read_frame(self.get_socket(rank)).map_err(|source| self.handle_disconnection(rank, source))?;
        rmp_serde::from_slice(&frame).map_err(|source| RpcError::Decode { rank, source })
    }

    /// Calls `create_value` on the driver only, and returns its value on every rank.
    pub fn broadcast_from_driver<T: Serialize + DeserializeOwned, E: From<RpcError>>(
        &mut self,
        create_value: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if self.rank.index > 0 {
            return Ok(self.receive_message(0)?);
        }
        let value = create_value()?;
        self.list_peers().into_iter().try_for_each(|rank| self.send_message(rank, &value))?;
        Ok(value)
    }

    /// Tells the other ranks why this rank cannot continue, which ends the job.
    pub fn report_failure(&self, message: &str) {
        self.first_failure.get_or_init(|| (self.rank.index, message.to_owned()));
        self.heartbeat.iter().for_each(|heartbeat| heartbeat.send_exit_status(Some(message)));
    }

    /// Returns the failure of another rank, which is the cause of any later error in a collective operation.
    pub fn get_peer_failure(&self) -> Option<RpcError> {
        let (rank, message) = self.first_failure.get().filter(|(rank, _)| *rank != self.rank.index)?;
        Some(RpcError::RankFailed { rank: *rank, message: message.clone() })
    }

    /// Tells the other ranks that this rank has finished. The driver then waits until the workers have too.
    pub fn report_success(&mut self) {
        let Some(heartbeat) = &mut self.heartbeat else { return };
        heartbeat.send_exit_status(None);
        if self.rank.index == 0 {
            self.sockets.keys().for_each(|&rank| heartbeat.wait_for_exit(rank));
        }
    }

    fn get_socket(&mut self, rank: usize) -> &mut BufReader<Box<dyn Socket>> {
        self.sockets.get_mut(&rank).expect("`rank` is a peer")
    }

    fn handle_disconnection(&mut self, rank: usize, source: io::Error) -> RpcError {
        // The monitor knows the peer's exit status, reports it and ends the process.
        self.heartbeat.iter_mut().for_each(|heartbeat| heartbeat.wait_for_exit(rank));
        self.get_peer_failure().unwrap_or(RpcError::Disconnected { rank, source })
    }
}

fn read_frame(socket: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut header = [0; LENGTH_BYTES];
    socket.read_exact(&mut header)?;
    let length = u64::from_le_bytes(header);
    // The buffer grows with the bytes that arrive, so a corrupt length allocates nothing.
    let mut frame = Vec::new();
    match socket.take(length).read_to_end(&mut frame)? as u64 == length {
        true => Ok(frame),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::rendezvous::tests::{create_launcher, find_free_port};

    #[test]
    fn messages_cross_tcp_in_both_directions() {
        let port = find_free_port();
        let run_rank = |rank: usize| {
            thread::spawn(move || {
                let mut channel = RpcChannel::connect(&create_launcher(rank, 3, port)).unwrap();
                let value = channel.broadcast_from_driver(|| Ok::<_, RpcError>(vec![rank + 7; 100_000])).unwrap();
                assert_eq!(value, vec![7; 100_000]);
                for peer in channel.list_peers() {
                    channel.send_message(peer, &(rank, peer)).unwrap();
                    assert_eq!(channel.receive_message::<(usize, usize)>(peer).unwrap(), (peer, rank));
                }
                channel.report_success();
            })
        };
        [0, 1, 2].map(run_rank).into_iter().for_each(|thread| thread.join().unwrap());
    }

    #[test]
    fn disconnection_reports_the_first_failure() {
        let mut channels = RpcChannel::create_local_group(3);
        channels.pop().unwrap().report_failure("out of memory");
        channels.pop().unwrap().report_failure("rank 2 has ended");
        assert_eq!(channels[0].receive_message::<()>(1).unwrap_err().to_string(), "rank 2: out of memory");
    }
}
