//! The launches of the forward and backward passes of MLA.

use ops::{AttentionOutput, MlaGradients, MlaInputs, NopeRopePair, QK_ROPE_HEAD_DIM, Result, TensorOps, bf16};

use super::elementwise::{ConvertKeyGradientsArguments, ElementwiseProgram};
use super::workspace::{BackwardChunking, FRAGMENT_WIDTH};
use crate::batch::TILE_KEYS;
use crate::device::{Cuda, Tensor};
use crate::runtime::{DevicePointer, DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

const K_BLOCK_COLUMNS: usize = 64;
const K_BLOCK_BYTES: usize = TILE_KEYS * K_BLOCK_COLUMNS * size_of::<bf16>();

kernel_struct! {
    #[derive(Clone, Copy)]
    struct MlaOperands<'a> {
        nope_queries: &'a Tensor<bf16>,
        rope_queries: &'a Tensor<bf16>,
        kv_cache: &'a Tensor<bf16>,
        topk_keys: &'a Tensor<u32>,
        positions: DevicePointer<'a>,
        head_count: usize,
        cache_stride: usize,
        top_k: usize,
        softmax_scale: f32,
    }
}

impl<'a> MlaOperands<'a> {
    fn new(inputs: &MlaInputs<'a, Cuda>) -> Self {
        Self {
            nope_queries: &inputs.queries.nope,
            rope_queries: &inputs.queries.rope,
            kv_cache: inputs.kv_cache,
            topk_keys: inputs.topk_keys,
            positions: inputs.metadata.positions(),
            head_count: inputs.config.head_count,
            cache_stride: inputs.kv_cache.column_count(),
            top_k: inputs.topk_keys.column_count(),
            softmax_scale: inputs.config.softmax_scale,
        }
    }
}

kernel_struct! {
    #[kernel(mla_forward)]
    struct MlaForwardArguments<'a> {
        output: &'a mut Tensor<bf16>,
        logsumexp: &'a mut Tensor<f32>,
        operands: MlaOperands<'a>,
    }
}

kernel_struct! {
    #[derive(Clone, Copy)]
    struct MlaBackwardChunk<'a> {
        fragments: DevicePointerMut<'a>,
        key_terms: DevicePointerMut<'a>,
        term_indices: DevicePointerMut<'a>,
        first_token: usize,
        tile_count: usize,
        term_index_stride: usize,
    }
}

kernel_struct! {
    #[kernel(mla_backward_scores)]
    struct MlaBackwardScoresArguments<'a> {
        chunk: MlaBackwardChunk<'a>,
        output_gradient: &'a Tensor<bf16>,
        output: &'a Tensor<bf16>,
        logsumexp: &'a Tensor<f32>,
        operands: MlaOperands<'a>,
    }
}

kernel_struct! {
    #[kernel(mla_backward_dq)]
    struct MlaBackwardDqArguments<'a> {
        nope_gradient: &'a mut Tensor<bf16>,
        rope_gradient: &'a mut Tensor<bf16>,
        chunk: MlaBackwardChunk<'a>,
        operands: MlaOperands<'a>,
    }
}

kernel_struct! {
    #[kernel(mla_backward_key_terms)]
    struct MlaBackwardKeyTermsArguments<'a> {
        chunk: MlaBackwardChunk<'a>,
        output_gradient: &'a Tensor<bf16>,
        operands: MlaOperands<'a>,
    }
}

kernel_struct! {
    #[kernel(accumulate_key_terms)]
    struct AccumulateKeyTermsArguments<'a> {
        key_accumulators: &'a mut Tensor<f32>,
        chunk: MlaBackwardChunk<'a>,
    }
}

/// Returns the size of a tile of keys in shared memory.
fn get_key_tile_bytes(kv_lora_rank: usize) -> usize {
    (kv_lora_rank + QK_ROPE_HEAD_DIM) / K_BLOCK_COLUMNS * K_BLOCK_BYTES
}

fn get_stage_count(kv_lora_rank: usize, target: Target) -> usize {
    if target.is_hopper || 2 * get_key_tile_bytes(kv_lora_rank) < target.get_shared_bytes_per_sm() { 2 } else { 1 }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MlaForwardProgram {
    pub kv_lora_rank: usize,
}

impl MlaForwardProgram {
    /// A warpgroup holds the accumulators of at most 256 output columns.
    fn get_warpgroup_count(self) -> usize {
        self.kv_lora_rank.div_ceil(256)
    }
}

impl Program for MlaForwardProgram {
    fn create_source(self, target: Target) -> ProgramSource {
        let stage_count = get_stage_count(self.kv_lora_rank, target);
        // With `wgmma`, the queries are in shared memory too.
        let tile_count = stage_count + usize::from(target.is_hopper);
        ProgramSource::new("mla/forward.cu")
            .with_kernel::<MlaForwardArguments>()
            .with_define("KV_LORA_RANK", self.kv_lora_rank)
            .with_define("STAGES", stage_count)
            .with_define("HEAD_DIM", self.kv_lora_rank / self.get_warpgroup_count())
            .with_define("WARPS", 4 * self.get_warpgroup_count())
            .with_tensor_cores(target.is_hopper, tile_count * get_key_tile_bytes(self.kv_lora_rank))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MlaBackwardProgram {
    pub kv_lora_rank: usize,
}

impl MlaBackwardProgram {
    /// Returns the number of blocks that partition the columns of a key. Each handles at most three k-blocks.
    fn get_column_group_count(self) -> usize {
        (self.kv_lora_rank + QK_ROPE_HEAD_DIM).div_ceil(3 * K_BLOCK_COLUMNS)
    }
}

impl Program for MlaBackwardProgram {
    fn create_source(self, target: Target) -> ProgramSource {
        let stage_count = get_stage_count(self.kv_lora_rank, target);
        let shared_bytes = stage_count * get_key_tile_bytes(self.kv_lora_rank) + 2 * K_BLOCK_BYTES;
        ProgramSource::new("mla/backward.cu")
            .with_kernel::<MlaBackwardScoresArguments>()
            .with_kernel::<MlaBackwardDqArguments>()
            .with_kernel::<MlaBackwardKeyTermsArguments>()
            .with_kernel::<AccumulateKeyTermsArguments>()
            .with_define("KV_LORA_RANK", self.kv_lora_rank)
            .with_define("STAGES", stage_count)
            .with_define("HEAD_DIM", K_BLOCK_COLUMNS)
            .with_define("WARPS", 4)
            .with_define("COLUMN_GROUPS", self.get_column_group_count())
            .with_tensor_cores(target.is_hopper, shared_bytes)
    }
}

pub fn allocate_nope_rope_pair(device: &Cuda, row_count: usize, nope_width: usize) -> Result<NopeRopePair<Cuda>> {
    Ok(NopeRopePair {
        nope: device.allocate_uninitialized(row_count, nope_width)?,
        rope: device.allocate_uninitialized(row_count, QK_ROPE_HEAD_DIM)?,
    })
}

/// Implements [`ops::MlaOps::mla_forward`].
pub fn run_forward(device: &Cuda, inputs: &MlaInputs<Cuda>) -> Result<AttentionOutput<Cuda>> {
    let config = inputs.config;
    let token_count = inputs.metadata.token_count();
    let mut output = device.allocate_uninitialized(token_count * config.head_count, config.kv_lora_rank)?;
    let mut logsumexp = device.allocate_uninitialized(token_count, config.head_count)?;
    let program = MlaForwardProgram { kv_lora_rank: config.kv_lora_rank };
    let launch = LaunchConfig::new(token_count, 128 * program.get_warpgroup_count());
    let arguments =
        MlaForwardArguments { output: &mut output, logsumexp: &mut logsumexp, operands: MlaOperands::new(inputs) };
    device.launch_labeled_kernel(program, launch, arguments, || format!("{token_count} tokens"))?;
    Ok(AttentionOutput { output, logsumexp })
}

/// Implements [`ops::MlaOps::mla_backward`].
pub fn run_backward(
    device: &Cuda,
    output_gradient: &Tensor<bf16>,
    AttentionOutput { output, logsumexp }: &AttentionOutput<Cuda>,
    inputs: &MlaInputs<Cuda>,
) -> Result<MlaGradients<Cuda>> {
    let config = inputs.config;
    let token_count = inputs.metadata.token_count();
    let operands = MlaOperands::new(inputs);
    let BackwardChunking { tokens_per_chunk, tile_count, term_count, term_index_stride } =
        BackwardChunking::new(token_count, operands.top_k, config, device.sm_count());
    let fragments = device.allocate_uninitialized::<bf16>(term_count, FRAGMENT_WIDTH)?;
    let key_terms = device.allocate_uninitialized::<bf16>(term_count, config.key_width())?;
    let term_indices = device.allocate_zeros::<u16>(token_count, term_index_stride)?;
    let mut key_accumulators = device.allocate_zeros(token_count, config.key_width())?;
    let mut queries = allocate_nope_rope_pair(device, token_count * config.head_count, config.kv_lora_rank)?;

    let program = MlaBackwardProgram { kv_lora_rank: config.kv_lora_rank };
    let column_group_count = program.get_column_group_count();
    let group_tile_bytes = get_key_tile_bytes(config.kv_lora_rank) / column_group_count;
    for first_token in (0..token_count).step_by(tokens_per_chunk) {
        let chunk_token_count = tokens_per_chunk.min(token_count - first_token);
        let chunk = MlaBackwardChunk {
            fragments: DevicePointerMut::new(&fragments),
            key_terms: DevicePointerMut::new(&key_terms),
            term_indices: DevicePointerMut::new(&term_indices),
            first_token,
            tile_count,
            term_index_stride,
        };
        let arguments = MlaBackwardScoresArguments { chunk, output_gradient, output, logsumexp, operands };
        device.launch_labeled_kernel(program, LaunchConfig::new(chunk_token_count, 256), arguments, String::new)?;

        let group_launch = LaunchConfig::with_grid([column_group_count, chunk_token_count, 1], 128);
        let launch = group_launch.with_shared_bytes(3 * group_tile_bytes);
        let arguments = MlaBackwardDqArguments {
            nope_gradient: &mut queries.nope,
            rope_gradient: &mut queries.rope,
            chunk,
            operands,
        };
        device.launch_labeled_kernel(program, launch, arguments, String::new)?;

        let launch = group_launch.with_shared_bytes(K_BLOCK_BYTES + 2 * group_tile_bytes);
        let arguments = MlaBackwardKeyTermsArguments { chunk, output_gradient, operands };
        device.launch_labeled_kernel(program, launch, arguments, String::new)?;

        // No token selects a key in a later row.
        let key_count = first_token + chunk_token_count;
        let launch = LaunchConfig::new(key_count, 96).with_shared_bytes((chunk_token_count + 1) * size_of::<i32>());
        let arguments = AccumulateKeyTermsArguments { key_accumulators: &mut key_accumulators, chunk };
        device.launch_labeled_kernel(program, launch, arguments, String::new)?;
    }

    let mut keys = allocate_nope_rope_pair(device, token_count, config.kv_lora_rank)?;
    let arguments = ConvertKeyGradientsArguments {
        nope_gradient: &mut keys.nope,
        rope_gradient: &mut keys.rope,
        key_accumulators: &key_accumulators,
        kv_lora_rank: config.kv_lora_rank,
    };
    device.launch_kernel(ElementwiseProgram, LaunchConfig::per_row(token_count, config.key_width()), arguments)?;
    Ok(MlaGradients { queries, keys })
}
