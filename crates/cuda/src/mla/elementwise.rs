//! The argument structs of `mla/elementwise.cu`.

use ops::{RmsNorm, bf16};

use crate::batch::BatchMetadata;
use crate::device::{Cuda, Tensor};
use crate::runtime::{DevicePointer, DevicePointerMut, Program, ProgramSource, Target, kernel_struct};

/// The number of threads that compute the norms of one token. It determines the summation order.
pub const NORM_THREAD_COUNT: usize = 256;

kernel_struct! {
    pub struct MlaRopeParameters<'a> {
        inverse_frequencies: &'a Tensor<f32>,
        positions: DevicePointer<'a>,
        slot_mapping: DevicePointer<'a>,
    }
}

impl<'a> MlaRopeParameters<'a> {
    pub fn new(inverse_frequencies: &'a Tensor<f32>, metadata: &'a BatchMetadata) -> Self {
        Self { inverse_frequencies, positions: metadata.positions(), slot_mapping: metadata.slot_mapping() }
    }
}

kernel_struct! {
    pub struct RowNorm<'a> {
        weight: &'a Tensor<f32>,
        width: usize,
        epsilon: f32,
    }
}

impl<'a> From<&'a RmsNorm<Cuda>> for RowNorm<'a> {
    fn from(norm: &'a RmsNorm<Cuda>) -> Self {
        Self { weight: &norm.weight, width: norm.weight.element_count(), epsilon: norm.epsilon }
    }
}

kernel_struct! {
    #[kernel(split_latents_and_store_kv)]
    pub struct SplitLatentsArguments<'a> {
        query_latents: &'a mut Tensor<bf16>,
        kv_cache: &'a mut Tensor<bf16>,
        cache_stride: usize,
        projection: &'a Tensor<bf16>,
        query_norm: RowNorm<'a>,
        kv_norm: RowNorm<'a>,
        rope: MlaRopeParameters<'a>,
    }
}

kernel_struct! {
    #[kernel(split_latents_backward)]
    pub struct SplitLatentsBackwardArguments<'a> {
        projection_gradient: &'a mut Tensor<bf16>,
        query_latent_gradient: &'a Tensor<bf16>,
        nope_key_gradient: &'a Tensor<bf16>,
        rope_key_gradient: &'a Tensor<bf16>,
        projection: &'a Tensor<bf16>,
        query_norm: RowNorm<'a>,
        kv_norm: RowNorm<'a>,
        rope: MlaRopeParameters<'a>,
    }
}

kernel_struct! {
    #[kernel(split_queries)]
    pub struct SplitQueriesArguments<'a> {
        projection: DevicePointerMut<'a>,
        nope_queries: DevicePointerMut<'a>,
        rope_queries: DevicePointerMut<'a>,
        head_count: usize,
        qk_nope_head_dim: usize,
        direction: f32,
        rope: MlaRopeParameters<'a>,
    }
}

kernel_struct! {
    #[kernel(prepare_indexer_inputs)]
    pub struct PrepareIndexerArguments<'a> {
        queries: &'a mut Tensor<bf16>,
        keys: DevicePointerMut<'a>,
        key_stride: usize,
        keys_and_weights: &'a Tensor<f32>,
        input_stride: usize,
        head_count: usize,
        key_norm: RowNorm<'a>,
        key_norm_bias: &'a Tensor<f32>,
        rope: MlaRopeParameters<'a>,
    }
}

kernel_struct! {
    #[kernel(convert_key_gradients)]
    pub struct ConvertKeyGradientsArguments<'a> {
        nope_gradient: &'a mut Tensor<bf16>,
        rope_gradient: &'a mut Tensor<bf16>,
        key_accumulators: &'a Tensor<f32>,
        kv_lora_rank: usize,
    }
}

kernel_struct! {
    #[kernel(route_by_head)]
    pub struct RouteByHeadArguments<'a> {
        topk_ids: &'a mut Tensor<u32>,
        topk_weights: &'a mut Tensor<f32>,
        sorted_token_ids: &'a mut Tensor<u32>,
        expert_offsets: &'a mut Tensor<u32>,
        token_count: usize,
        head_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ElementwiseProgram;

impl Program for ElementwiseProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("mla/elementwise.cu")
            .with_kernel::<SplitLatentsArguments>()
            .with_kernel::<SplitLatentsBackwardArguments>()
            .with_kernel::<SplitQueriesArguments>()
            .with_kernel::<PrepareIndexerArguments>()
            .with_kernel::<ConvertKeyGradientsArguments>()
            .with_kernel::<RouteByHeadArguments>()
    }
}
