//! [`CommunicatorOps`], and the [`Communicator`] that uses NCCL.

use ops::{AllToAll, Communicator, CommunicatorOps, ReceiveOp, Result, SendOp, Shard, TensorOps, bf16};

use crate::device::{Cuda, Tensor, alias_tensor};
use crate::runtime::{NcclCommunicator, NcclLibrary};

/// Creates the id of an NCCL communicator. Rank 0 calls this function and sends the id to all other ranks.
pub fn create_nccl_unique_id() -> Result<Vec<u8>> {
    NcclLibrary::new()?.create_unique_id()
}

impl Cuda {
    /// Makes this device the rank `rank` of the NCCL communicator `unique_id`. Blocks until all ranks have joined.
    pub fn init_nccl(&mut self, rank: Shard, unique_id: &[u8]) -> Result<()> {
        let communicator = NcclCommunicator::new(&self.launcher.stream, rank, unique_id)?;
        // NCCL connects two ranks at their first transfer. That must not happen during graph capture, and the memory
        // that it takes must be allocated before the engine measures the free memory.
        let source = self.allocate_zeros::<f32>(1, 1)?;
        let transfers = AllToAll {
            sends: (0..rank.count).map(|peer| SendOp { peer, source: &source, range: 0..1 }).collect(),
            receives: (0..rank.count).map(|peer| ReceiveOp { peer, range: peer..peer + 1 }).collect(),
            destination: &mut self.allocate_uninitialized(rank.count, 1)?,
        };
        communicator.all_to_all_f32(self, transfers)?;
        self.launcher.stream.wait_until_idle()?;
        self.set_communicator(Box::new(communicator));
        Ok(())
    }
}

impl Communicator<Cuda> for NcclCommunicator {
    fn rank(&self) -> Shard {
        self.rank
    }

    fn all_to_all_bf16(&self, device: &Cuda, transfers: AllToAll<Cuda, bf16>) -> Result<()> {
        device.disable_next_launch_overlap();
        self.enqueue_transfers(&device.launcher.stream, transfers)
    }

    fn all_to_all_f32(&self, device: &Cuda, transfers: AllToAll<Cuda, f32>) -> Result<()> {
        device.disable_next_launch_overlap();
        self.enqueue_transfers(&device.launcher.stream, transfers)
    }
}

impl CommunicatorOps for Cuda {
    fn communicator(&self) -> Option<&dyn Communicator<Self>> {
        self.communicator.as_deref()
    }

    fn set_communicator(&mut self, communicator: Box<dyn Communicator<Self>>) {
        self.communicator = Some(communicator);
    }

    fn reduce_partials(&self, partials: &Tensor<bf16>, partial_count: usize) -> Result<Tensor<bf16>> {
        self.sum_row_blocks(partials, partial_count)
    }

    fn reduce_partials_f32(&self, partials: &Tensor<f32>, partial_count: usize) -> Result<Tensor<f32>> {
        let mut sum = self.allocate_zeros(partials.row_count() / partial_count, partials.column_count())?;
        self.accumulate_partials(&mut sum, &alias_tensor(partials).with_row_count(partial_count))?;
        Ok(sum)
    }
}
