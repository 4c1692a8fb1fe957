//! The argument structs and programs of the MoE kernels.

use ops::{RouterConfig, bf16};

use crate::device::Tensor;
use crate::runtime::{DevicePointer, Program, ProgramSource, Target, kernel_struct};

kernel_struct! {
    pub struct RouterParameters {
        token_count: usize,
        logit_stride: usize,
        expert_count: usize,
        top_k: usize,
        renormalize: bool,
    }
}

impl RouterParameters {
    pub fn new(logits: &Tensor<f32>, RouterConfig { expert_count, top_k, renormalize }: RouterConfig) -> Self {
        Self { token_count: logits.row_count(), logit_stride: logits.column_count(), expert_count, top_k, renormalize }
    }
}

kernel_struct! {
    #[kernel(route_by_softmax)]
    pub struct RouteBySoftmaxArguments<'a> {
        topk_ids: &'a mut Tensor<u32>,
        topk_weights: &'a mut Tensor<f32>,
        logits: &'a Tensor<f32>,
        router: RouterParameters,
    }
}

kernel_struct! {
    #[kernel(route_by_softmax_and_sort)]
    pub struct RouteAndSortArguments<'a> {
        topk_ids: &'a mut Tensor<u32>,
        topk_weights: &'a mut Tensor<f32>,
        sorted_token_ids: &'a mut Tensor<u32>,
        expert_offsets: &'a mut Tensor<u32>,
        logits: &'a Tensor<f32>,
        router: RouterParameters,
    }
}

kernel_struct! {
    #[kernel(route_by_sigmoid)]
    pub struct RouteBySigmoidArguments<'a> {
        topk_ids: &'a mut Tensor<u32>,
        topk_weights: &'a mut Tensor<f32>,
        logits: &'a Tensor<f32>,
        router: RouterParameters,
        correction_bias: &'a Tensor<f32>,
        routed_scaling_factor: f32,
    }
}

kernel_struct! {
    pub struct RouterBackwardOperands<'a> {
        logit_gradient: &'a mut Tensor<bf16>,
        topk_weight_gradient: &'a Tensor<f32>,
        logits: &'a Tensor<f32>,
        topk_ids: &'a Tensor<u32>,
        topk_weights: &'a Tensor<f32>,
        router: RouterParameters,
    }
}

kernel_struct! {
    #[kernel(route_by_softmax_backward)]
    pub struct RouteBySoftmaxBackwardArguments<'a> {
        operands: RouterBackwardOperands<'a>,
    }
}

kernel_struct! {
    #[kernel(route_by_sigmoid_backward)]
    pub struct RouteBySigmoidBackwardArguments<'a> {
        operands: RouterBackwardOperands<'a>,
        routed_scaling_factor: f32,
    }
}

kernel_struct! {
    #[kernel(sort_tokens_by_expert)]
    pub struct SortTokensByExpertArguments<'a> {
        sorted_token_ids: &'a mut Tensor<u32>,
        expert_offsets: &'a mut Tensor<u32>,
        topk_ids: &'a Tensor<u32>,
        routed_token_count: usize,
    }
}

kernel_struct! {
    #[kernel(select_local_routing)]
    pub struct SelectLocalRoutingArguments<'a> {
        row_indices: &'a mut Tensor<u32>,
        local_expert_offsets: &'a mut Tensor<u32>,
        packed_sorted_token_ids: Option<&'a mut Tensor<u32>>,
        packed_token_indices: Option<&'a mut Tensor<u32>>,
        packed_topk_weights: Option<&'a mut Tensor<f32>>,
        sorted_token_ids: &'a Tensor<u32>,
        expert_offsets: DevicePointer<'a>,
        topk_weights: &'a Tensor<f32>,
        routed_token_count: usize,
        top_k: usize,
        local_expert_count: usize,
    }
}

kernel_struct! {
    #[kernel(combine_expert_outputs)]
    pub struct CombineExpertOutputsArguments<'a> {
        output: &'a mut Tensor<bf16>,
        expert_outputs: &'a Tensor<bf16>,
        row_indices: &'a Tensor<u32>,
        top_k: usize,
        column_count: usize,
    }
}

kernel_struct! {
    #[kernel(gather_routed_values)]
    pub struct GatherRoutedValuesArguments<'a> {
        output: &'a mut Tensor<f32>,
        local_values: &'a Tensor<f32>,
        row_indices: &'a Tensor<u32>,
        routed_token_count: usize,
    }
}

kernel_struct! {
    #[kernel(add_shared_expert_output)]
    pub struct AddSharedExpertOutputArguments<'a> {
        expert_outputs: &'a mut Tensor<bf16>,
        shared_output: &'a Tensor<bf16>,
        rows_per_token: usize,
        column_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum MoeProgram {
    Router,
    Dispatch,
}

impl Program for MoeProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        match self {
            Self::Router => ProgramSource::new("moe/router.cu")
                .with_kernel::<RouteBySoftmaxArguments>()
                .with_kernel::<RouteAndSortArguments>()
                .with_kernel::<RouteBySigmoidArguments>()
                .with_kernel::<RouteBySoftmaxBackwardArguments>()
                .with_kernel::<RouteBySigmoidBackwardArguments>()
                .with_define("MAX_EXPERT_COUNT", RouterConfig::MAX_EXPERT_COUNT),
            Self::Dispatch => ProgramSource::new("moe/dispatch.cu")
                .with_kernel::<SortTokensByExpertArguments>()
                .with_kernel::<SelectLocalRoutingArguments>()
                .with_kernel::<CombineExpertOutputsArguments>()
                .with_kernel::<GatherRoutedValuesArguments>()
                .with_kernel::<AddSharedExpertOutputArguments>(),
        }
    }

    fn list_related_variants(self, _target: Target) -> Vec<Self> {
        if self == Self::Router { vec![Self::Dispatch] } else { Vec::new() }
    }
}

pub fn list_programs(target: Target) -> Vec<ProgramSource> {
    vec![MoeProgram::Router.create_source(target), MoeProgram::Dispatch.create_source(target)]
}
