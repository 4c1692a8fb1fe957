//! Tensor transfers between ranks, and the ordered reduction of the received partial sums.

use std::ops::Range;

use half::bf16;

use crate::error::Result;
use crate::shard::Shard;
use crate::tensor::{Element, Tensor, TensorOps};

/// A send of an [`AllToAll`].
pub struct SendOp<'a, D: TensorOps, T: Element> {
    /// The receiving rank.
    pub peer: usize,
    /// The tensor to read.
    pub source: &'a Tensor<D, T>,
    /// The elements of `source` to send. The range is not empty.
    pub range: Range<usize>,
}

/// A receive of an [`AllToAll`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceiveOp {
    /// The sending rank.
    pub peer: usize,
    /// The elements of [`AllToAll::destination`] to write. The range is not empty.
    pub range: Range<usize>,
}

/// A group of point-to-point transfers that are in flight together.
///
/// The sends and receives between two ranks are matched in order and have equal lengths. A rank may send to itself.
pub struct AllToAll<'a, D: TensorOps, T: Element> {
    /// The sends of this rank.
    pub sends: Vec<SendOp<'a, D, T>>,
    /// The receives of this rank.
    pub receives: Vec<ReceiveOp>,
    /// The tensor that all receives write.
    pub destination: &'a mut Tensor<D, T>,
}

/// Moves tensors between ranks, in order with the other operations of the device.
///
/// A communicator never reduces. The receiver adds the partial sums in rank order, so that the bits of a sum do not
/// depend on the batch size.
pub trait Communicator<D: TensorOps>: Send + Sync {
    /// Returns the index of this rank and the world size.
    fn rank(&self) -> Shard;

    /// Transfers activations or their gradients. The operation can be captured in a graph.
    fn all_to_all_bf16(&self, device: &D, transfers: AllToAll<D, bf16>) -> Result<()>;

    /// Transfers parameters or their gradients.
    fn all_to_all_f32(&self, device: &D, transfers: AllToAll<D, f32>) -> Result<()>;
}

/// The operations of a device that is one of several ranks.
pub trait CommunicatorOps: TensorOps {
    /// Returns the communicator, or `None` on a single rank.
    fn communicator(&self) -> Option<&dyn Communicator<Self>>;

    /// Makes the device a rank of `communicator`.
    fn set_communicator(&mut self, communicator: Box<dyn Communicator<Self>>);

    /// Sums the `partial_count` equal row blocks of `partials` in order, with `f32` accumulators.
    fn reduce_partials(&self, partials: &Tensor<Self, bf16>, partial_count: usize) -> Result<Tensor<Self, bf16>>;

    /// Sums the `partial_count` equal row blocks of `partials` in order.
    fn reduce_partials_f32(&self, partials: &Tensor<Self, f32>, partial_count: usize) -> Result<Tensor<Self, f32>>;
}
