//! The mapping between a MoE block's tokens and the rows of this rank's grouped GEMMs.

use distributed::reduce_expert_outputs;
use ops::{Device, LocalRouting, Result, Routing, Tensor, bf16};

use super::context::ForwardContext;

/// Dispatches tokens to this rank's experts and combines their results.
///
/// If the expert group is a single rank, it launches no kernel of its own: the result keeps one row per routed token,
/// and the next norm sums them.
pub(crate) struct TokenDispatcher<D: Device> {
    /// The routed tokens of this rank's experts. `None` if the expert group is a single rank.
    local_routing: Option<LocalRouting<D>>,
}

impl<D: Device> TokenDispatcher<D> {
    pub fn new(context: &ForwardContext<D>, routing: &Routing<D>) -> Result<Self> {
        let rank = context.rank;
        if rank.config.expert_group_size() == 1 {
            return Ok(Self { local_routing: None });
        }
        // Saved activations must not have rows for remote experts: they would waste memory, and the gradient of a LoRA
        // matrix that all experts share would read them.
        let is_packed = context.saves_activations && rank.config.ep_size > 1;
        let local_experts = rank.ep_rank().get_range(routing.expert_count());
        Ok(Self { local_routing: Some(context.device.select_local_routing(routing, local_experts, is_packed)?) })
    }

    /// Returns the part of `global_routing` that this rank's grouped GEMMs run.
    pub fn get_expert_routing<'a>(&'a self, global_routing: &'a Routing<D>) -> &'a Routing<D> {
        self.local_routing.as_ref().map_or(global_routing, |local| &local.routing)
    }

    /// Gathers one row of `tokens` per local routed token. Returns `None` if the grouped GEMMs read `tokens` directly.
    pub fn pack_rows(&self, device: &D, tokens: &Tensor<D, bf16>) -> Result<Option<Tensor<D, bf16>>> {
        let token_indices = self.local_routing.as_ref().and_then(|local| local.token_indices.as_ref());
        token_indices.map(|token_indices| device.gather_rows(tokens, token_indices)).transpose()
    }

    /// Converts `expert_rows`, the output of a grouped GEMM, to the input of [`Self::reduce_outputs`].
    pub fn combine_local_rows(&self, device: &D, expert_rows: Tensor<D, bf16>) -> Result<Tensor<D, bf16>> {
        match &self.local_routing {
            Some(local) => device.combine_expert_outputs(&expert_rows, &local.row_indices),
            None => Ok(expert_rows),
        }
    }

    /// Converts one value per row of the grouped GEMMs to one per global routed token, with 0 for remote experts.
    pub fn unpack_values(&self, device: &D, local_values: Tensor<D, f32>) -> Result<Tensor<D, f32>> {
        match &self.local_routing {
            Some(local) => device.gather_routed_values(&local_values, &local.row_indices),
            None => Ok(local_values),
        }
    }

    /// Adds `partial_sum` to `routed_rows` if both have yet to be summed over the expert group. On a single rank it is
    /// returned instead, because the norm's backward pass adds it without an extra kernel or rounding.
    pub fn merge_partial_sum(
        &self,
        device: &D,
        routed_rows: &mut Tensor<D, bf16>,
        partial_sum: Tensor<D, bf16>,
    ) -> Result<Option<Tensor<D, bf16>>> {
        match &self.local_routing {
            Some(_) => device.add_shared_expert_output(routed_rows, &partial_sum).map(|()| None),
            None => Ok(Some(partial_sum)),
        }
    }

    /// Sums `routed_rows` and `shared_rows` over all ranks that hold a part of them, for the tokens of this rank.
    pub fn reduce_outputs(
        &self,
        context: &ForwardContext<D>,
        mut routed_rows: Tensor<D, bf16>,
        shared_rows: Option<&Tensor<D, bf16>>,
    ) -> Result<Tensor<D, bf16>> {
        let ForwardContext { device, rank, dp_token_counts, .. } = *context;
        if self.local_routing.is_some() {
            return reduce_expert_outputs(device, rank, &routed_rows, shared_rows, dp_token_counts);
        }
        if let Some(shared_rows) = shared_rows {
            device.add_shared_expert_output(&mut routed_rows, shared_rows)?;
        }
        Ok(routed_rows)
    }
}
