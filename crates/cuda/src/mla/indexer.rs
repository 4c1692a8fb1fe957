//! The launches of the DSA indexer.

use ops::{IndexerConfig, IndexerInputs, Result, TensorOps, bf16};

use super::elementwise::{ElementwiseProgram, MlaRopeParameters, NORM_THREAD_COUNT, PrepareIndexerArguments};
use super::workspace::IndexerChunking;
use crate::batch::{AttentionSchedule, BatchMetadata, TILE_KEYS};
use crate::device::{Cuda, Tensor};
use crate::runtime::{DevicePointer, DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The number of positions that one block of `compute_indexer_scores` scores.
const POSITIONS_PER_BLOCK: usize = 1024;
const SCORE_WARP_COUNT: usize = 4;

kernel_struct! {
    #[derive(Clone, Copy)]
    struct IndexerChunk<'a> {
        scores: DevicePointerMut<'a>,
        positions: DevicePointer<'a>,
        table_offsets: DevicePointer<'a>,
        page_table: &'a Tensor<u32>,
        first_token: usize,
        end_token: usize,
        score_stride: usize,
        top_k: usize,
    }
}

kernel_struct! {
    #[kernel(compute_indexer_scores)]
    struct IndexerScoresArguments<'a> {
        chunk: IndexerChunk<'a>,
        queries: &'a Tensor<bf16>,
        keys: DevicePointer<'a>,
        head_weights: DevicePointer<'a>,
        head_count: usize,
        key_stride: usize,
        head_weight_stride: usize,
        tokens_per_block: usize,
    }
}

kernel_struct! {
    #[kernel(select_topk_keys)]
    struct SelectTopkKeysArguments<'a> {
        topk_keys: &'a mut Tensor<u32>,
        chunk: IndexerChunk<'a>,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct IndexerProgram;

impl Program for IndexerProgram {
    fn create_source(self, target: Target) -> ProgramSource {
        // Shared memory holds two query tiles and two key tiles.
        let tile_bytes = TILE_KEYS * IndexerConfig::HEAD_DIM * size_of::<bf16>();
        ProgramSource::new("mla/indexer.cu")
            .with_kernel::<IndexerScoresArguments>()
            .with_kernel::<SelectTopkKeysArguments>()
            .with_define("HEAD_DIM", IndexerConfig::HEAD_DIM)
            .with_define("WARPS", SCORE_WARP_COUNT)
            .with_define("MAX_INDEXER_HEADS", IndexerConfig::MAX_HEAD_COUNT)
            .with_define("SPLIT_KEYS", POSITIONS_PER_BLOCK)
            .with_tensor_cores(target.is_hopper, 4 * tile_bytes)
    }
}

/// Implements [`ops::MlaOps::select_topk_keys`].
pub fn run_indexer(
    device: &Cuda,
    inputs: IndexerInputs<Cuda>,
    metadata: &BatchMetadata,
    page_table: &Tensor<u32>,
    kv_cache: &mut Tensor<bf16>,
) -> Result<Tensor<u32>> {
    assert!(
        matches!(metadata.schedule(), AttentionSchedule::Mla),
        "the indexer needs a batch that was uploaded for MLA"
    );
    let IndexerInputs { config, mut queries, keys_and_weights, key_norm, key_norm_bias, inverse_frequencies } = inputs;
    let token_count = metadata.token_count();
    let max_sequence_length = metadata.max_sequence_length();
    let key_stride = kv_cache.column_count();
    let first_key_column = key_stride - IndexerConfig::HEAD_DIM;
    let arguments = PrepareIndexerArguments {
        queries: &mut queries,
        keys: DevicePointerMut::at_element(kv_cache, first_key_column),
        key_stride,
        keys_and_weights,
        input_stride: keys_and_weights.column_count(),
        head_count: config.head_count,
        key_norm: key_norm.into(),
        key_norm_bias,
        rope: MlaRopeParameters::new(inverse_frequencies, metadata),
    };
    device.launch_kernel(ElementwiseProgram, LaunchConfig::new(token_count, NORM_THREAD_COUNT), arguments)?;

    let IndexerChunking { is_sparse, tokens_per_chunk, score_stride } =
        IndexerChunking::new(token_count, max_sequence_length, config);
    let top_k = config.top_k.min(max_sequence_length);
    let mut topk_keys = device.allocate_uninitialized(token_count, top_k)?;
    let scores = device.allocate_uninitialized::<f32>(tokens_per_chunk, score_stride)?;
    let tokens_per_block = if metadata.is_decode() { 1 } else { 4 };
    for first_token in (0..token_count).step_by(tokens_per_chunk) {
        let chunk_token_count = tokens_per_chunk.min(token_count - first_token);
        let chunk = IndexerChunk {
            scores: DevicePointerMut::new(&scores),
            positions: metadata.positions(),
            table_offsets: metadata.schedule_table(),
            page_table,
            first_token,
            end_token: first_token + chunk_token_count,
            score_stride,
            top_k,
        };
        if is_sparse {
            let grid =
                [chunk_token_count.div_ceil(tokens_per_block), max_sequence_length.div_ceil(POSITIONS_PER_BLOCK), 1];
            let arguments = IndexerScoresArguments {
                chunk,
                queries: &queries,
                keys: DevicePointer::at_element(kv_cache, first_key_column),
                head_weights: DevicePointer::at_element(keys_and_weights, IndexerConfig::HEAD_DIM),
                head_count: config.head_count,
                key_stride,
                head_weight_stride: keys_and_weights.column_count(),
                tokens_per_block,
            };
            let launch = LaunchConfig::with_grid(grid, 32 * SCORE_WARP_COUNT);
            device.launch_labeled_kernel(IndexerProgram, launch, arguments, String::new)?;
        }
        let thread_count = if max_sequence_length > 8 * POSITIONS_PER_BLOCK { 1024 } else { 256 };
        let launch = LaunchConfig::new(chunk_token_count, thread_count).with_shared_bytes(0);
        let arguments = SelectTopkKeysArguments { topk_keys: &mut topk_keys, chunk };
        device.launch_labeled_kernel(IndexerProgram, launch, arguments, String::new)?;
    }
    Ok(topk_keys)
}
