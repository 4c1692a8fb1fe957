//! What every layer needs to process one batch.

use distributed::{ParallelRank, all_reduce_tensor_parallel};
use ops::{Device, Result, Tensor, bf16};

use crate::weights::WeightStore;

/// The inputs of one layer's forward or backward pass, other than activations and LoRA weights.
pub(crate) struct ForwardContext<'a, D: Device> {
    pub device: &'a D,
    pub weights: &'a WeightStore<D>,
    pub rank: ParallelRank,
    /// The batch, uploaded for this layer's attention layout.
    pub metadata: &'a D::BatchMetadata,
    pub page_table: &'a Tensor<D, u32>,
    /// The token count of each data-parallel rank. Only expert parallelism reads it.
    pub dp_token_counts: &'a [usize],
    /// The multiplier of each sublayer's output when it is added to the residual.
    pub residual_scale: f32,
    /// If set, only these rows continue after this layer's attention.
    pub logits_indices: Option<&'a Tensor<D, u32>>,
    /// Whether the layer saves the activations that only its backward pass reads.
    pub saves_activations: bool,
    /// Whether the layer is recomputed for the backward pass, which does not read the layer's output.
    pub is_recomputation: bool,
}

impl<D: Device> ForwardContext<'_, D> {
    /// Sums `partial_sum` over the TP group.
    pub fn all_reduce(&self, partial_sum: Tensor<D, bf16>) -> Result<Tensor<D, bf16>> {
        all_reduce_tensor_parallel(self.device, self.rank, partial_sum)
    }

    /// Returns whether this rank accumulates the gradients that every rank of the TP group computes in full, so that
    /// they are counted once.
    pub fn accumulates_replicated_gradients(&self) -> bool {
        self.rank.tp_rank().index == 0
    }
}
