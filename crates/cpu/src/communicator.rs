//! Ranks as threads of one process. They are no faster than a single rank; they test a parallel configuration without
//! GPUs.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};

use half::bf16;
use ops::{AllToAll, Communicator, CommunicatorOps, Element, ReceiveOp, Result, SendOp, Shard};

use crate::device::Cpu;
use crate::error::CpuError;
use crate::tensor::{Tensor, allocate_zeros, sum_rows};

/// A channel to and from each rank. The channels of a rank close when it is dropped, so no peer blocks on it.
struct ThreadCommunicator {
    rank: Shard,
    senders: Vec<Sender<Vec<u8>>>,
    receivers: Mutex<Vec<Receiver<Vec<u8>>>>,
    /// The first rank that any peer found disconnected. All ranks report it, since later exits are its consequence.
    first_exited_rank: Arc<OnceLock<usize>>,
}

impl Cpu {
    /// Creates `count` connected ranks with the instruction set of this device. Each must run on a separate thread.
    pub fn create_ranks(&self, count: usize) -> Vec<Self> {
        let first_exited_rank = Arc::default();
        let mut rank_senders = vec![Vec::new(); count];
        let mut rank_receivers = Vec::new();
        for _ in 0..count {
            let (senders, receivers): (Vec<_>, Vec<_>) = (0..count).map(|_| channel()).unzip();
            rank_senders.iter_mut().zip(senders).for_each(|(peer_senders, sender)| peer_senders.push(sender));
            rank_receivers.push(Mutex::new(receivers));
        }
        let create_rank = |(index, (senders, receivers))| {
            let rank = Shard { index, count };
            let first_exited_rank = Arc::clone(&first_exited_rank);
            let communicator = ThreadCommunicator { rank, senders, receivers, first_exited_rank };
            Self { isa: self.isa, kernels: self.kernels, communicator: Some(Box::new(communicator)) }
        };
        rank_senders.into_iter().zip(rank_receivers).enumerate().map(create_rank).collect()
    }
}

impl ThreadCommunicator {
    fn all_to_all<T: Element>(&self, transfers: AllToAll<Cpu, T>) -> Result<()> {
        let create_error = |peer: usize| CpuError::PeerExited { rank: *self.first_exited_rank.get_or_init(|| peer) };
        for SendOp { peer, source, range } in transfers.sends {
            let bytes = bytemuck::cast_slice(&source.buffer[range]).to_vec();
            self.senders[peer].send(bytes).map_err(|_| create_error(peer))?;
        }
        let receivers = self.receivers.lock().expect("no earlier transfer has panicked");
        for ReceiveOp { peer, range } in transfers.receives {
            let bytes = receivers[peer].recv().map_err(|_| create_error(peer))?;
            bytemuck::cast_slice_mut(&mut transfers.destination.buffer[range]).copy_from_slice(&bytes);
        }
        Ok(())
    }
}

impl Communicator<Cpu> for ThreadCommunicator {
    fn rank(&self) -> Shard {
        self.rank
    }

    fn all_to_all_bf16(&self, _: &Cpu, transfers: AllToAll<Cpu, bf16>) -> Result<()> {
        self.all_to_all(transfers)
    }

    fn all_to_all_f32(&self, _: &Cpu, transfers: AllToAll<Cpu, f32>) -> Result<()> {
        self.all_to_all(transfers)
    }
}

impl CommunicatorOps for Cpu {
    fn communicator(&self) -> Option<&dyn Communicator<Self>> {
        self.communicator.as_deref()
    }

    fn set_communicator(&mut self, communicator: Box<dyn Communicator<Self>>) {
        self.communicator = Some(communicator);
    }

    fn reduce_partials(&self, partials: &Tensor<bf16>, partial_count: usize) -> Result<Tensor<bf16>> {
        let row_count = partials.row_count() / partial_count;
        sum_rows(partials, row_count, |row| (row..partials.row_count()).step_by(row_count))
    }

    fn reduce_partials_f32(&self, partials: &Tensor<f32>, partial_count: usize) -> Result<Tensor<f32>> {
        let mut output = allocate_zeros(partials.row_count() / partial_count, partials.column_count())?;
        for partial in partials.buffer.chunks(output.element_count()) {
            output.buffer.iter_mut().zip(partial).for_each(|(accumulator, term)| *accumulator += term);
        }
        Ok(output)
    }
}
