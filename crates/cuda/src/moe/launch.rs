//! The launches of the MoE kernels.

use std::ops::Range;

use ops::{LocalRouting, MoeOps, Result, RouterConfig, Routing, SigmoidScoring, TensorOps, bf16};

use super::kernels::{
    AddSharedExpertOutputArguments, CombineExpertOutputsArguments, GatherRoutedValuesArguments, MoeProgram,
    RouteAndSortArguments, RouteBySigmoidArguments, RouteBySigmoidBackwardArguments, RouteBySoftmaxArguments,
    RouteBySoftmaxBackwardArguments, RouterBackwardOperands, RouterParameters, SelectLocalRoutingArguments,
    SortTokensByExpertArguments,
};
use crate::device::{Cuda, Tensor, alias_tensor};
use crate::runtime::{DevicePointer, LaunchConfig};

/// The number of tokens up to which one block both routes and sorts, with one warp per token.
const MAX_FUSED_SORT_TOKENS: usize = 32;

/// Allocates an uninitialized routing.
pub fn allocate_routing(device: &Cuda, token_count: usize, top_k: usize, expert_count: usize) -> Result<Routing<Cuda>> {
    Ok(Routing {
        topk_ids: device.allocate_uninitialized(token_count, top_k)?,
        topk_weights: device.allocate_uninitialized(token_count, top_k)?,
        sorted_token_ids: device.allocate_uninitialized(1, token_count * top_k)?,
        expert_offsets: device.allocate_uninitialized(1, expert_count + 1)?,
        sparsity: 1,
    })
}

/// Returns a configuration with one warp per token and four warps per block.
fn get_router_launch_config(token_count: usize) -> LaunchConfig {
    LaunchConfig::new(token_count.div_ceil(4), 128)
}

/// Computes `routing.sorted_token_ids` and `routing.expert_offsets` from `routing.topk_ids`.
fn sort_tokens_by_expert(device: &Cuda, routing: &mut Routing<Cuda>) -> Result<()> {
    let routed_token_count = routing.routed_token_count();
    let launch =
        LaunchConfig::new(routing.expert_count(), (routed_token_count / 4).next_power_of_two().clamp(32, 1024));
    let arguments = SortTokensByExpertArguments {
        sorted_token_ids: &mut routing.sorted_token_ids,
        expert_offsets: &mut routing.expert_offsets,
        topk_ids: &routing.topk_ids,
        routed_token_count,
    };
    device.launch_kernel(MoeProgram::Dispatch, launch, arguments)
}

fn create_backward_operands<'a>(
    logit_gradient: &'a mut Tensor<bf16>,
    topk_weight_gradient: &'a Tensor<f32>,
    logits: &'a Tensor<f32>,
    Routing { topk_ids, topk_weights, .. }: &'a Routing<Cuda>,
    config: RouterConfig,
) -> RouterBackwardOperands<'a> {
    let router = RouterParameters::new(logits, config);
    RouterBackwardOperands { logit_gradient, topk_weight_gradient, logits, topk_ids, topk_weights, router }
}

impl MoeOps for Cuda {
    fn route_by_softmax(&self, logits: &Tensor<f32>, config: RouterConfig) -> Result<Routing<Self>> {
        let token_count = logits.row_count();
        let router = RouterParameters::new(logits, config);
        let mut routing = allocate_routing(self, token_count, config.top_k, config.expert_count)?;
        let Routing { topk_ids, topk_weights, sorted_token_ids, expert_offsets, .. } = &mut routing;
        if token_count <= MAX_FUSED_SORT_TOKENS {
            let arguments =
                RouteAndSortArguments { topk_ids, topk_weights, sorted_token_ids, expert_offsets, logits, router };
            self.launch_kernel(MoeProgram::Router, LaunchConfig::new(1, 32 * MAX_FUSED_SORT_TOKENS), arguments)?;
        } else {
            let arguments = RouteBySoftmaxArguments { topk_ids, topk_weights, logits, router };
            self.launch_kernel(MoeProgram::Router, get_router_launch_config(token_count), arguments)?;
            sort_tokens_by_expert(self, &mut routing)?;
        }
        Ok(routing)
    }

    fn route_by_softmax_backward(
        &self,
        topk_weight_gradient: &Tensor<f32>,
        logits: &Tensor<f32>,
        routing: &Routing<Self>,
        config: RouterConfig,
    ) -> Result<Tensor<bf16>> {
        let mut logit_gradient = self.allocate_uninitialized(logits.row_count(), logits.column_count())?;
        let operands = create_backward_operands(&mut logit_gradient, topk_weight_gradient, logits, routing, config);
        let launch = LaunchConfig::per_element(32 * logits.row_count());
        self.launch_kernel(MoeProgram::Router, launch, RouteBySoftmaxBackwardArguments { operands })?;
        Ok(logit_gradient)
    }

    fn route_by_sigmoid(
        &self,
        logits: &Tensor<f32>,
        config: RouterConfig,
        scoring: &SigmoidScoring<Self>,
    ) -> Result<Routing<Self>> {
        let token_count = logits.row_count();
        let mut routing = allocate_routing(self, token_count, config.top_k, config.expert_count)?;
        let arguments = RouteBySigmoidArguments {
            topk_ids: &mut routing.topk_ids,
            topk_weights: &mut routing.topk_weights,
            logits,
            router: RouterParameters::new(logits, config),
            correction_bias: &scoring.correction_bias,
            routed_scaling_factor: scoring.routed_scaling_factor,
        };
        self.launch_kernel(MoeProgram::Router, get_router_launch_config(token_count), arguments)?;
        sort_tokens_by_expert(self, &mut routing)?;
        Ok(routing)
    }

    fn route_by_sigmoid_backward(
        &self,
        topk_weight_gradient: &Tensor<f32>,
        logits: &Tensor<f32>,
        routing: &Routing<Self>,
        config: RouterConfig,
        scoring: &SigmoidScoring<Self>,
    ) -> Result<Tensor<bf16>> {
        let mut logit_gradient = self.allocate_uninitialized(logits.row_count(), logits.column_count())?;
        let arguments = RouteBySigmoidBackwardArguments {
            operands: create_backward_operands(&mut logit_gradient, topk_weight_gradient, logits, routing, config),
            routed_scaling_factor: scoring.routed_scaling_factor,
        };
        self.launch_kernel(MoeProgram::Router, LaunchConfig::per_element(32 * logits.row_count()), arguments)?;
        Ok(logit_gradient)
    }

    fn add_shared_expert_output(&self, expert_outputs: &mut Tensor<bf16>, shared_output: &Tensor<bf16>) -> Result<()> {
        let token_count = shared_output.row_count();
        let column_count = shared_output.column_count();
        let rows_per_token = expert_outputs.row_count() / token_count;
        let arguments = AddSharedExpertOutputArguments { expert_outputs, shared_output, rows_per_token, column_count };
        self.launch_kernel(MoeProgram::Dispatch, LaunchConfig::per_row(token_count, column_count), arguments)
    }

    fn select_local_routing(
        &self,
        routing: &Routing<Self>,
        local_experts: Range<usize>,
        is_packed: bool,
    ) -> Result<LocalRouting<Self>> {
        let routed_token_count = routing.routed_token_count();
        let top_k = routing.topk_ids.column_count();
        let local_expert_count = local_experts.len();
        let (mut local_routing, mut token_indices) = if is_packed {
            let offsets = self.download(&routing.expert_offsets)?;
            let row_count = ((offsets[local_experts.end] - offsets[local_experts.start]) as usize).max(1);
            (
                allocate_routing(self, row_count, 1, local_expert_count)?,
                Some(self.allocate_uninitialized(row_count, 1)?),
            )
        } else {
            let local_routing = Routing {
                topk_ids: alias_tensor(&routing.topk_ids),
                topk_weights: alias_tensor(&routing.topk_weights),
                sorted_token_ids: alias_tensor(&routing.sorted_token_ids),
                expert_offsets: self.allocate_uninitialized(1, local_expert_count + 1)?,
                sparsity: routing.expert_count() / local_expert_count,
            };
            (local_routing, None)
        };
        let mut row_indices = self.allocate_uninitialized(routed_token_count / top_k, top_k)?;
        let arguments = SelectLocalRoutingArguments {
            row_indices: &mut row_indices,
            local_expert_offsets: &mut local_routing.expert_offsets,
            packed_sorted_token_ids: is_packed.then_some(&mut local_routing.sorted_token_ids),
            packed_token_indices: token_indices.as_mut(),
            packed_topk_weights: is_packed.then_some(&mut local_routing.topk_weights),
            sorted_token_ids: &routing.sorted_token_ids,
            expert_offsets: DevicePointer::at_element(&routing.expert_offsets, local_experts.start),
            topk_weights: &routing.topk_weights,
            routed_token_count,
            top_k,
            local_expert_count,
        };
        let launch = LaunchConfig::per_element(routed_token_count.max(local_expert_count + 1));
        self.launch_kernel(MoeProgram::Dispatch, launch, arguments)?;
        Ok(LocalRouting { routing: local_routing, row_indices, token_indices })
    }

    fn combine_expert_outputs(&self, expert_outputs: &Tensor<bf16>, row_indices: &Tensor<u32>) -> Result<Tensor<bf16>> {
        let token_count = row_indices.row_count();
        let top_k = row_indices.column_count();
        let column_count = expert_outputs.column_count();
        let mut output = self.allocate_uninitialized(token_count, column_count)?;
        let arguments =
            CombineExpertOutputsArguments { output: &mut output, expert_outputs, row_indices, top_k, column_count };
        self.launch_kernel(MoeProgram::Dispatch, LaunchConfig::per_row(token_count, column_count), arguments)?;
        Ok(output)
    }

    fn gather_routed_values(&self, local_values: &Tensor<f32>, row_indices: &Tensor<u32>) -> Result<Tensor<f32>> {
        let routed_token_count = row_indices.element_count();
        let mut output = self.allocate_uninitialized(routed_token_count, 1)?;
        let arguments =
            GatherRoutedValuesArguments { output: &mut output, local_values, row_indices, routed_token_count };
        self.launch_kernel(MoeProgram::Dispatch, LaunchConfig::per_element(routed_token_count), arguments)?;
        Ok(output)
    }
}
