//! The sizes of the temporary buffers of MLA. Tokens are processed in chunks, so that these sizes are bounded.

use ops::{IndexerConfig, MlaConfig, bf16};

use crate::batch::TILE_KEYS;

/// The limit on the per-chunk buffers of the backward pass.
const MAX_BACKWARD_CHUNK_BYTES: usize = 1 << 30;
const MAX_BACKWARD_CHUNK_TOKENS: usize = 1024;
/// The limit on the indexer's scores. It is small, because every captured graph keeps its buffer, and because the
/// scores should still be in the L2 cache when the top k are selected.
const MAX_SCORE_BYTES: usize = 128 << 20;
/// The SM count of an H100 or H200, for which workspace sizes are reported.
const HOPPER_SM_COUNT: usize = 132;

/// The number of `bf16` elements per token and selected key in the probabilities and the score gradients.
pub const FRAGMENT_WIDTH: usize = 2 * MlaConfig::MAX_HEAD_COUNT;

/// The shape of the indexer's scores.
pub struct IndexerChunking {
    /// Whether a token can have more than `top_k` positions. If not, no scores are computed.
    pub is_sparse: bool,
    pub tokens_per_chunk: usize,
    pub score_stride: usize,
}

impl IndexerChunking {
    pub fn new(token_count: usize, max_sequence_length: usize, config: IndexerConfig) -> Self {
        let is_sparse = max_sequence_length > config.top_k;
        let score_stride = if is_sparse { max_sequence_length.next_multiple_of(TILE_KEYS) } else { 1 };
        let tokens_per_chunk = (MAX_SCORE_BYTES / size_of::<f32>() / score_stride).clamp(1, token_count);
        Self { is_sparse, tokens_per_chunk, score_stride }
    }
}

/// The shapes of the buffers of `MlaBackwardChunk` in `mla/backward.cu`.
pub struct BackwardChunking {
    pub tokens_per_chunk: usize,
    /// The number of key tiles per token.
    pub tile_count: usize,
    /// The number of (token, selected key) pairs in a chunk, including the padding of the last tile.
    pub term_count: usize,
    pub term_index_stride: usize,
}

impl BackwardChunking {
    pub fn new(token_count: usize, selected_key_count: usize, config: MlaConfig, sm_count: usize) -> Self {
        let tile_count = selected_key_count.div_ceil(TILE_KEYS);
        let terms_per_token = tile_count * TILE_KEYS;
        let max_token_count =
            (MAX_BACKWARD_CHUNK_BYTES / (terms_per_token * get_term_bytes(config))).min(MAX_BACKWARD_CHUNK_TOKENS);
        // A chunk is a multiple of a full wave of blocks, if one fits. Terms are added one by one in token order, so
        // the chunk size does not affect the result.
        let tokens_per_chunk = (max_token_count - max_token_count % sm_count.min(max_token_count)).min(token_count);
        Self {
            tokens_per_chunk,
            tile_count,
            term_count: tokens_per_chunk * terms_per_token,
            term_index_stride: tokens_per_chunk.next_multiple_of(256),
        }
    }
}

fn get_term_bytes(config: MlaConfig) -> usize {
    (config.key_width() + FRAGMENT_WIDTH) * size_of::<bf16>()
}

/// Returns the size of the temporary buffers of [`ops::MlaOps::select_topk_keys`].
pub fn get_indexer_workspace_bytes(token_count: usize, max_sequence_length: usize, config: IndexerConfig) -> usize {
    let chunking = IndexerChunking::new(token_count, max_sequence_length, config);
    chunking.tokens_per_chunk * chunking.score_stride * size_of::<f32>()
}

/// Returns the size of the temporary buffers of [`ops::MlaOps::mla_backward`].
pub fn get_backward_workspace_bytes(token_count: usize, selected_key_count: usize, config: MlaConfig) -> usize {
    let chunking = BackwardChunking::new(token_count, selected_key_count, config, HOPPER_SM_COUNT);
    let bytes_per_key = chunking.term_index_stride * size_of::<u16>() + config.key_width() * size_of::<f32>();
    chunking.term_count * get_term_bytes(config) + token_count * bytes_per_key
}
