//! The argument structs and compile-time parameters of the GQA kernels.

use ops::{GqaConfig, bf16};

use crate::batch::{DecodeTask, SPLIT_KEYS, TILE_KEYS, get_backward_warp_count};
use crate::device::Tensor;
use crate::runtime::{DevicePointer, DevicePointerMut, Program, ProgramSource, Target, kernel_struct};

pub const DECODE_CONSUMER_WARP_COUNT: usize = 4;
pub const DECODE_PRODUCER_WARP_COUNT: usize = 2;

kernel_struct! {
    #[derive(Clone, Copy)]
    pub struct GqaHeads {
        query_head_count: usize,
        kv_head_count: usize,
        group_size: usize,
        softmax_scale: f32,
        inverse_group_size: u64,
    }
}

impl From<GqaConfig> for GqaHeads {
    fn from(config: GqaConfig) -> Self {
        Self {
            query_head_count: config.query_head_count,
            kv_head_count: config.kv_head_count,
            group_size: config.group_size(),
            softmax_scale: config.softmax_scale,
            inverse_group_size: (1u64 << 40).div_ceil(config.group_size() as u64),
        }
    }
}

kernel_struct! {
    #[kernel(prefill_attention)]
    pub struct PrefillAttentionArguments<'a> {
        output: &'a mut Tensor<bf16>,
        logsumexp: &'a mut Tensor<f32>,
        queries: &'a Tensor<bf16>,
        kv_cache: &'a Tensor<bf16>,
        query_blocks: DevicePointer<'a>,
        page_table: &'a Tensor<u32>,
        heads: GqaHeads,
    }
}

kernel_struct! {
    #[derive(Clone, Copy)]
    pub struct SplitStates<'a> {
        states: DevicePointerMut<'a>,
        split_offsets: DevicePointer<'a>,
    }
}

kernel_struct! {
    #[kernel(decode_attention)]
    pub struct DecodeAttentionArguments<'a> {
        output: &'a mut Tensor<bf16>,
        logsumexp: &'a mut Tensor<f32>,
        queries: &'a Tensor<bf16>,
        kv_cache: &'a Tensor<bf16>,
        tasks: &'a Tensor<DecodeTask>,
        task_count: &'a Tensor<u32>,
        page_table: &'a Tensor<u32>,
        splits: SplitStates<'a>,
        heads: GqaHeads,
    }
}

kernel_struct! {
    #[kernel(merge_attention_states)]
    pub struct MergeAttentionStatesArguments<'a> {
        output: &'a mut Tensor<bf16>,
        logsumexp: &'a mut Tensor<f32>,
        splits: SplitStates<'a>,
        heads: GqaHeads,
    }
}

kernel_struct! {
    #[kernel(attention_backward_dq)]
    pub struct AttentionBackwardDqArguments<'a> {
        qkv_gradient: &'a mut Tensor<bf16>,
        negative_deltas: &'a mut Tensor<f32>,
        output_gradient: &'a Tensor<bf16>,
        output: &'a Tensor<bf16>,
        logsumexp: &'a Tensor<f32>,
        queries: &'a Tensor<bf16>,
        kv_cache: &'a Tensor<bf16>,
        query_blocks: DevicePointer<'a>,
        task_count: usize,
        page_table: &'a Tensor<u32>,
        heads: GqaHeads,
    }
}

kernel_struct! {
    #[kernel(attention_backward_dkv)]
    pub struct AttentionBackwardDkvArguments<'a> {
        partials: &'a mut Tensor<f32>,
        negative_deltas: &'a Tensor<f32>,
        output_gradient: &'a Tensor<bf16>,
        logsumexp: &'a Tensor<f32>,
        queries: &'a Tensor<bf16>,
        kv_cache: &'a Tensor<bf16>,
        tasks: DevicePointer<'a>,
        launch_order: &'a Tensor<u32>,
        heads: GqaHeads,
    }
}

kernel_struct! {
    #[kernel(reduce_dkv_partials)]
    pub struct ReduceDkvPartialsArguments<'a> {
        qkv_gradient: &'a mut Tensor<bf16>,
        partials: &'a Tensor<f32>,
        tasks: DevicePointer<'a>,
        task_count: usize,
        heads: GqaHeads,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum AttentionVariant {
    Prefill { warp_count: usize },
    Decode,
    BackwardDq,
    BackwardDkv,
}

const FORWARD_VARIANTS: [AttentionVariant; 3] = [
    AttentionVariant::Prefill { warp_count: 4 },
    AttentionVariant::Prefill { warp_count: 8 },
    AttentionVariant::Decode,
];
const BACKWARD_VARIANTS: [AttentionVariant; 2] = [AttentionVariant::BackwardDq, AttentionVariant::BackwardDkv];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionProgram {
    pub variant: AttentionVariant,
    pub head_dim: usize,
}

impl Program for AttentionProgram {
    fn create_source(self, target: Target) -> ProgramSource {
        let tile_bytes = TILE_KEYS * self.head_dim * size_of::<bf16>();
        let configure_source = |source: ProgramSource, warp_count: usize, stage_count: usize, shared_bytes| {
            source
                .with_define("HEAD_DIM", self.head_dim)
                .with_define("WARPS", warp_count)
                .with_define("STAGES", stage_count)
                .with_define("SPLIT_KEYS", SPLIT_KEYS)
                .with_tensor_cores(target.is_hopper, shared_bytes)
        };
        let configure_backward_source = |source| {
            let warp_count = get_backward_warp_count(target);
            let stage_count = if target.is_hopper { 4 } else { 2 };
            let stage_bytes = 2 * (tile_bytes + TILE_KEYS * size_of::<f32>());
            configure_source(source, warp_count, stage_count, warp_count / 2 * tile_bytes + stage_count * stage_bytes)
        };
        match self.variant {
            AttentionVariant::Prefill { warp_count } => {
                let source = ProgramSource::new("attention/prefill.cu").with_kernel::<PrefillAttentionArguments>();
                let stage_count = if target.is_hopper && warp_count == 4 { 3 } else { 2 };
                configure_source(source, warp_count, stage_count, (warp_count / 4 + 2 * stage_count) * tile_bytes)
            }
            AttentionVariant::Decode => {
                let source = ProgramSource::new("attention/decode.cu")
                    .with_kernel::<DecodeAttentionArguments>()
                    .with_kernel::<MergeAttentionStatesArguments>()
                    .with_define("PRODUCER_WARPS", DECODE_PRODUCER_WARP_COUNT)
                    .with_define("DECODE_TASK_BYTES", size_of::<DecodeTask>());
                let stage_count = if target.is_hopper { 6 * 128 / self.head_dim } else { 5 };
                // A stage has a full and an empty barrier.
                let stage_bytes = tile_bytes + 2 * size_of::<u64>();
                configure_source(
                    source,
                    DECODE_CONSUMER_WARP_COUNT,
                    stage_count,
                    tile_bytes + stage_count * stage_bytes,
                )
            }
            AttentionVariant::BackwardDq => configure_backward_source(
                ProgramSource::new("attention/backward_dq.cu").with_kernel::<AttentionBackwardDqArguments>(),
            ),
            AttentionVariant::BackwardDkv => configure_backward_source(
                ProgramSource::new("attention/backward_dkv.cu")
                    .with_kernel::<AttentionBackwardDkvArguments>()
                    .with_kernel::<ReduceDkvPartialsArguments>(),
            ),
        }
    }

    fn list_related_variants(self, _target: Target) -> Vec<Self> {
        let variants: &[_] =
            if FORWARD_VARIANTS.contains(&self.variant) { &FORWARD_VARIANTS } else { &BACKWARD_VARIANTS };
        variants.iter().map(|&variant| Self { variant, ..self }).collect()
    }
}

pub fn list_programs(target: Target) -> Vec<ProgramSource> {
    let create_sources = |head_dim| {
        let variants = FORWARD_VARIANTS.into_iter().chain(BACKWARD_VARIANTS);
        variants.map(move |variant| AttentionProgram { variant, head_dim }.create_source(target))
    };
    GqaConfig::SUPPORTED_HEAD_DIMS.into_iter().flat_map(create_sources).collect()
}
