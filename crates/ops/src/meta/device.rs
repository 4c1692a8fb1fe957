//! The shape-only device: tensors, graphs and the communicator.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;

use super::memory_tracker::{Allocation, MemoryTracker};
use crate::communicator::{AllToAll, Communicator, CommunicatorOps};
use crate::error::{Error, Result};
use crate::graph::GraphOps;
use crate::profile::{DeviceProfile, WorkspaceQuery};
use crate::shard::Shard;
use crate::tensor::{Element, Tensor, TensorOps};

/// The simulated memory size. It is far beyond any real device, and small enough that sums of sizes do not overflow.
const CAPACITY_BYTES: usize = usize::MAX >> 4;

pub(super) type MetaTensor<T> = Tensor<MetaDevice, T>;

/// A device that tracks the shapes and the memory of tensors but stores no values.
///
/// Downloads return zeros, and routers distribute tokens evenly over the experts.
pub struct MetaDevice {
    profile: DeviceProfile,
    tracker: Arc<MemoryTracker>,
    communicator: Option<Box<dyn Communicator<Self>>>,
}

impl MetaDevice {
    /// Creates a device that simulates the device type of `profile` as rank `rank.index` of `rank.count`.
    pub fn new(profile: DeviceProfile, rank: Shard) -> Self {
        let mut device = Self { profile, tracker: Arc::default(), communicator: None };
        if rank.count > 1 {
            device.set_communicator(Box::new(NoOpCommunicator { rank }));
        }
        device
    }

    /// Returns the profile of the simulated device type.
    pub fn profile(&self) -> DeviceProfile {
        self.profile
    }

    /// Returns the total size of the live allocations.
    pub fn allocated_bytes(&self) -> usize {
        self.tracker.allocated_bytes()
    }

    /// Returns the maximum of [`Self::allocated_bytes`] since the last [`Self::reset_peak_bytes`].
    pub fn peak_bytes(&self) -> usize {
        self.tracker.peak_bytes()
    }

    /// Sets the peak to the current [`Self::allocated_bytes`].
    pub fn reset_peak_bytes(&self) {
        self.tracker.reset_peak_bytes();
    }

    pub(super) fn allocate_bytes(&self, byte_count: usize) -> Result<Allocation> {
        if byte_count > CAPACITY_BYTES - self.allocated_bytes() {
            return Err(Error::OutOfMemory { requested_bytes: byte_count });
        }
        Ok(self.tracker.allocate_bytes(byte_count))
    }

    /// Allocates a tensor with the shape of `tensor`.
    pub(super) fn allocate_like<T: Element, U: Element>(&self, tensor: &MetaTensor<U>) -> Result<MetaTensor<T>> {
        self.allocate_zeros(tensor.row_count(), tensor.column_count())
    }

    /// Returns a tensor that shares the memory of `tensor`.
    pub(super) fn create_view<T: Element>(&self, tensor: &MetaTensor<T>) -> MetaTensor<T> {
        Tensor::new(tensor.row_count(), tensor.column_count(), self.tracker.allocate_bytes(0))
    }

    pub(super) fn get_workspace_bytes(&self, query: WorkspaceQuery) -> usize {
        (self.profile.get_workspace_bytes)(query)
    }

    /// Records a temporary allocation of `byte_count` bytes on top of the live allocations.
    pub(super) fn record_temporary_bytes(&self, byte_count: usize) -> Result<()> {
        self.allocate_bytes(byte_count).map(drop)
    }

    /// Records the workspace of an operation whose results are already allocated.
    pub(super) fn record_workspace(&self, query: WorkspaceQuery) -> Result<()> {
        self.record_temporary_bytes(self.get_workspace_bytes(query))
    }
}

impl TensorOps for MetaDevice {
    type Buffer<T: Element> = Allocation;

    const HAS_STORAGE: bool = false;

    fn device_name(&self) -> String {
        "meta".into()
    }

    fn available_bytes(&self) -> Result<usize> {
        Ok(CAPACITY_BYTES - self.allocated_bytes())
    }

    fn allocate_zeros<T: Element>(&self, row_count: usize, column_count: usize) -> Result<MetaTensor<T>> {
        let byte_count = row_count.saturating_mul(column_count).saturating_mul(size_of::<T>());
        Ok(Tensor::new(row_count, column_count, self.allocate_bytes(byte_count)?))
    }

    fn write_tensor<T: Element>(&self, _: &mut MetaTensor<T>, _: &[T]) -> Result<()> {
        Ok(())
    }

    fn download<T: Element>(&self, tensor: &MetaTensor<T>) -> Result<Vec<T>> {
        Ok(bytemuck::zeroed_vec(tensor.element_count()))
    }

    fn copy_elements<T: Element>(
        &self,
        destination: &mut MetaTensor<T>,
        destination_offset: usize,
        source: &MetaTensor<T>,
        source_range: Range<usize>,
    ) -> Result<()> {
        assert!(source_range.end <= source.element_count());
        assert!(destination_offset + source_range.len() <= destination.element_count());
        Ok(())
    }

    fn gather_rows<T: Element>(&self, source: &MetaTensor<T>, row_indices: &MetaTensor<u32>) -> Result<MetaTensor<T>> {
        self.allocate_zeros(row_indices.element_count(), source.column_count())
    }

    fn scatter_add_rows(&self, _: &mut MetaTensor<bf16>, _: &MetaTensor<bf16>, _: &MetaTensor<u32>) -> Result<()> {
        Ok(())
    }

    fn convert_columns_to_f32(&self, source: &MetaTensor<bf16>, columns: Range<usize>) -> Result<MetaTensor<f32>> {
        self.allocate_zeros(source.row_count(), columns.len())
    }
}

impl GraphOps for MetaDevice {
    /// The intermediate tensors of the captured operations, which stay allocated for the lifetime of a graph.
    type Graph = Allocation;

    fn capture_graph<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Allocation, T)> {
        let previous_peak_bytes = self.peak_bytes();
        self.reset_peak_bytes();
        let result = work();
        let intermediate_bytes = self.peak_bytes() - self.allocated_bytes();
        self.tracker.raise_peak_bytes(previous_peak_bytes);
        let output = result?;
        Ok((self.allocate_bytes(intermediate_bytes)?, output))
    }

    fn replay_graph(&self, _: &Allocation) -> Result<()> {
        Ok(())
    }
}

struct NoOpCommunicator {
    rank: Shard,
}

impl Communicator<MetaDevice> for NoOpCommunicator {
    fn rank(&self) -> Shard {
        self.rank
    }

    fn all_to_all_bf16(&self, _: &MetaDevice, _: AllToAll<MetaDevice, bf16>) -> Result<()> {
        Ok(())
    }

    fn all_to_all_f32(&self, _: &MetaDevice, _: AllToAll<MetaDevice, f32>) -> Result<()> {
        Ok(())
    }
}

impl CommunicatorOps for MetaDevice {
    fn communicator(&self) -> Option<&dyn Communicator<Self>> {
        self.communicator.as_deref()
    }

    fn set_communicator(&mut self, communicator: Box<dyn Communicator<Self>>) {
        self.communicator = Some(communicator);
    }

    fn reduce_partials(&self, partials: &MetaTensor<bf16>, partial_count: usize) -> Result<MetaTensor<bf16>> {
        self.allocate_zeros(partials.row_count() / partial_count, partials.column_count())
    }

    fn reduce_partials_f32(&self, partials: &MetaTensor<f32>, partial_count: usize) -> Result<MetaTensor<f32>> {
        self.allocate_zeros(partials.row_count() / partial_count, partials.column_count())
    }
}
