//! The shapes of mixture-of-experts routing, assuming that every expert gets the same number of tokens.

use std::ops::Range;

use half::bf16;

use super::device::{MetaDevice, MetaTensor};
use crate::error::Result;
use crate::moe::{LocalRouting, MoeOps, RouterConfig, Routing, SigmoidScoring};
use crate::tensor::TensorOps;

pub(super) fn allocate_routing(
    device: &MetaDevice,
    token_count: usize,
    top_k: usize,
    expert_count: usize,
) -> Result<Routing<MetaDevice>> {
    Ok(Routing {
        topk_ids: device.allocate_zeros(token_count, top_k)?,
        topk_weights: device.allocate_zeros(token_count, top_k)?,
        sorted_token_ids: device.allocate_zeros(1, token_count * top_k)?,
        expert_offsets: device.allocate_zeros(1, expert_count + 1)?,
        sparsity: 1,
    })
}

impl MoeOps for MetaDevice {
    fn route_by_softmax(&self, logits: &MetaTensor<f32>, config: RouterConfig) -> Result<Routing<Self>> {
        allocate_routing(self, logits.row_count(), config.top_k, config.expert_count)
    }

    fn route_by_softmax_backward(
        &self,
        _: &MetaTensor<f32>,
        logits: &MetaTensor<f32>,
        _: &Routing<Self>,
        _: RouterConfig,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_like(logits)
    }

    fn route_by_sigmoid(
        &self,
        logits: &MetaTensor<f32>,
        config: RouterConfig,
        _: &SigmoidScoring<Self>,
    ) -> Result<Routing<Self>> {
        allocate_routing(self, logits.row_count(), config.top_k, config.expert_count)
    }

    fn route_by_sigmoid_backward(
        &self,
        _: &MetaTensor<f32>,
        logits: &MetaTensor<f32>,
        _: &Routing<Self>,
        _: RouterConfig,
        _: &SigmoidScoring<Self>,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_like(logits)
    }

    fn add_shared_expert_output(&self, _: &mut MetaTensor<bf16>, _: &MetaTensor<bf16>) -> Result<()> {
        Ok(())
    }

    fn select_local_routing(
        &self,
        routing: &Routing<Self>,
        local_experts: Range<usize>,
        is_packed: bool,
    ) -> Result<LocalRouting<Self>> {
        let row_indices = self.allocate_like(&routing.topk_ids)?;
        if is_packed {
            let row_count = (routing.routed_token_count() * local_experts.len()).div_ceil(routing.expert_count());
            return Ok(LocalRouting {
                routing: allocate_routing(self, row_count, 1, local_experts.len())?,
                row_indices,
                token_indices: Some(self.allocate_zeros(row_count, 1)?),
            });
        }
        let local_routing = Routing {
            topk_ids: self.create_view(&routing.topk_ids),
            topk_weights: self.create_view(&routing.topk_weights),
            sorted_token_ids: self.create_view(&routing.sorted_token_ids),
            expert_offsets: self.allocate_zeros(1, local_experts.len() + 1)?,
            sparsity: routing.expert_count() / local_experts.len(),
        };
        Ok(LocalRouting { routing: local_routing, row_indices, token_indices: None })
    }

    fn combine_expert_outputs(
        &self,
        expert_outputs: &MetaTensor<bf16>,
        row_indices: &MetaTensor<u32>,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_zeros(row_indices.row_count(), expert_outputs.column_count())
    }

    fn gather_routed_values(&self, _: &MetaTensor<f32>, row_indices: &MetaTensor<u32>) -> Result<MetaTensor<f32>> {
        self.allocate_zeros(row_indices.element_count(), 1)
    }
}
