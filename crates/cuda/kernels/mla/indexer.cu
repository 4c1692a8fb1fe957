// The DSA indexer, for one chunk of tokens per launch: one kernel scores the positions, and the other selects the top
// k.
#include "mla/slot_tile_loader.cuh"

static_assert(HEAD_DIM == 128 && WARPS == 4 && MAX_INDEXER_HEADS == 32,
              "the heads of two tokens are the 64 columns of an MMA");
constexpr int MAX_BLOCK_TOKENS = 4;
using KeyLoader = SlotTileLoader<2, HEAD_K_BLOCKS, WARPS>;
static_assert(MAX_BLOCK_TOKENS / 2 * KEY_TILE_BYTES + KeyLoader::BYTES == SHARED_BYTES,
              "SHARED_BYTES must match this layout");

struct IndexerChunk {
  float* scores;  // [token - first_token][score_stride]
  const u32* positions;
  const u32* table_offsets;
  const u32* page_table;
  int first_token;
  int end_token;
  int score_stride;
  int top_k;
};

struct IndexerScoresArguments {
  IndexerChunk chunk;
  const bf16* queries;
  const bf16* keys;
  const float* head_weights;
  int head_count;
  int key_stride;
  int head_weight_stride;
  int tokens_per_block;  // MAX_BLOCK_TOKENS, or 1 if every token is in a different segment.
};

// Scores this block's SPLIT_KEYS positions for the tokens `first_token..end_token` of one segment.
DEVICE void score_segment_tokens(const IndexerScoresArguments& args, int first_token, int end_token) {
  const IndexerChunk& chunk = args.chunk;
  int key_count = chunk.positions[end_token - 1] + 1;
  int first_key = blockIdx.y * SPLIT_KEYS;
  if (key_count <= chunk.top_k || key_count <= first_key) return;
  __syncthreads();  // Other warps may still be reading the tiles of the previous segment.
  UNROLL for (int pair = 0; pair < MAX_BLOCK_TOKENS / 2; pair++) {
    int row = get_gathered_row<64, WARPS>();
    int token = min(first_token + 2 * pair + row / 32, end_token - 1);
    gather_tile_rows<64, HEAD_K_BLOCKS, WARPS>(get_shared_base() + pair * KEY_TILE_BYTES, args.queries, HEAD_DIM,
                                               token * args.head_count + min(row % 32, args.head_count - 1));
  }
  KeyLoader loader(get_shared_base() + MAX_BLOCK_TOKENS / 2 * KEY_TILE_BYTES, args.keys, args.key_stride,
                   chunk.page_table + chunk.table_offsets[first_token] + first_key,
                   min(key_count - first_key, SPLIT_KEYS));
  float weights[MAX_BLOCK_TOKENS][8];
  UNROLL for (int i = 0; i < 8 * MAX_BLOCK_TOKENS; i++) {
    int head = get_accumulator_column(i % 8 / 2 * 4 + i % 2);
    int token = min(first_token + i / 8, end_token - 1);
    weights[i / 8][i % 8] = head < args.head_count ? args.head_weights[u64(token) * args.head_weight_stride + head] : 0;
  }
  for (int tile = 0; tile < loader.get_tile_count(); tile++) {
    u32 key_tile = loader.wait_for_tile(tile);
    loader.prefetch_after(tile);
    UNROLL for (int pair = 0; pair < MAX_BLOCK_TOKENS / 2; pair++) {
      if (first_token + 2 * pair >= end_token) break;
      float head_scores[32] = {};
      begin_mma(head_scores);
      multiply_shared_tiles<TILE_KEYS, HEAD_DIM>(head_scores, key_tile, get_shared_base() + pair * KEY_TILE_BYTES);
      commit_and_wait_mma(head_scores);
      // A quad of lanes computes four scores, for two tokens and two keys, and each lane stores one of them.
      float lane_score = 0;
      UNROLL for (int quad_lane = 0; quad_lane < 4; quad_lane++) {
        float score = 0;
        UNROLL for (int i = 0; i < 8; i++) {
          float head_score = head_scores[quad_lane / 2 * 16 + i / 2 * 4 + quad_lane % 2 * 2 + i % 2];
          score = fmaf(weights[2 * pair + quad_lane / 2][i], fmaxf(head_score, 0), score);
        }
        score = warp_reduce<SumOp>(score, 4);
        if (get_lane_index() % 4 == quad_lane) lane_score = score;
      }
      int token = first_token + 2 * pair + get_lane_index() % 4 / 2;
      int position = first_key + tile * TILE_KEYS + get_accumulator_row(get_lane_index() % 2);
      if (token < end_token) chunk.scores[u64(token - chunk.first_token) * chunk.score_stride + position] = lane_score;
    }
  }
}

KERNEL __launch_bounds__(32 * WARPS, 3) compute_indexer_scores(IndexerScoresArguments args) {
  const IndexerChunk& chunk = args.chunk;
  wait_for_previous_kernel();
  int first_token = chunk.first_token + blockIdx.x * args.tokens_per_block;
  int end_token = min(first_token + args.tokens_per_block, chunk.end_token);
  for (int segment_end = first_token; first_token < end_token; first_token = segment_end) {
    while (segment_end < end_token && chunk.table_offsets[segment_end] == chunk.table_offsets[first_token])
      segment_end++;
    segment_end = make_warp_uniform(segment_end);
    score_segment_tokens(args, first_token, segment_end);
  }
}

struct SelectTopkKeysArguments {
  u32* topk_keys;
  IndexerChunk chunk;
};

// A block handles one token. A radix select, one byte per pass, finds the lowest selected score. The block then writes
// the slots of the selected positions in ascending position.
KERNEL __launch_bounds__(1024) select_topk_keys(SelectTopkKeysArguments args) {
  __shared__ u32 histogram[256];
  __shared__ struct {
    u32 byte;
    u32 tie_count;
  } selected;
  __shared__ struct {
    u32 greater[32];
    u32 equal[32];
  } warp_counts;
  const IndexerChunk& chunk = args.chunk;
  wait_for_previous_kernel();
  int token = chunk.first_token + blockIdx.x;
  int key_count = chunk.positions[token] + 1;
  const u32* slots = chunk.page_table + chunk.table_offsets[token];
  const float* scores = chunk.scores + u64(blockIdx.x) * chunk.score_stride;
  u32* topk_keys = args.topk_keys + u64(token) * chunk.top_k;
  if (key_count <= chunk.top_k) {
    for (int index = threadIdx.x; index < chunk.top_k; index += blockDim.x) {
      topk_keys[index] = index < key_count ? slots[index] : 0;
    }
    return;
  }
  // Of the sort keys whose leading bytes equal those of `threshold`, `tie_count` are selected.
  u32 threshold = 0;
  u32 tie_count = chunk.top_k;
  NO_UNROLL for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int position = threadIdx.x; position < key_count; position += blockDim.x) {
      u32 bin = (get_sort_key(scores[position]) ^ threshold) >> shift;
      if (bin < 256) atomicAdd(&histogram[bin], 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      u32 highest_bin = 255 - 8 * get_lane_index();
      u32 lane_count = 0;
      UNROLL for (int i = 0; i < 8; i++) lane_count += histogram[highest_bin - i];
      u32 greater_count = warp_inclusive_sum(lane_count) - lane_count;
      UNROLL for (int i = 0; i < 8; i++) {
        if (greater_count < tie_count && greater_count + histogram[highest_bin - i] >= tie_count) {
          selected.byte = highest_bin - i;
          selected.tie_count = tie_count - greater_count;
        }
        greater_count += histogram[highest_bin - i];
      }
    }
    __syncthreads();
    threshold |= selected.byte << shift;
    tie_count = selected.tie_count;
  }
  // A warp handles a contiguous range of positions. The counts of the preceding warps give its first output index.
  int warp = threadIdx.x / 32;
  int positions_per_warp = ceil_div(key_count, blockDim.x) * 32;
  int first_position = warp * positions_per_warp;
  int end_position = min(key_count, first_position + positions_per_warp);
  auto load_sort_key = [&](int position) { return position < end_position ? get_sort_key(scores[position]) : 0; };
  u32 greater_count = 0;
  u32 equal_count = 0;
  for (int position = first_position + get_lane_index(); position < end_position; position += 32) {
    greater_count += load_sort_key(position) > threshold;
    equal_count += load_sort_key(position) == threshold;
  }
  greater_count = __reduce_add_sync(FULL_WARP_MASK, greater_count);
  equal_count = __reduce_add_sync(FULL_WARP_MASK, equal_count);
  if (get_lane_index() == 0) {
    warp_counts.greater[warp] = greater_count;
    warp_counts.equal[warp] = equal_count;
  }
  __syncthreads();
  greater_count =
      __reduce_add_sync(FULL_WARP_MASK, get_lane_index() < warp ? warp_counts.greater[get_lane_index()] : 0);
  equal_count = __reduce_add_sync(FULL_WARP_MASK, get_lane_index() < warp ? warp_counts.equal[get_lane_index()] : 0);
  for (u32 lower_lanes = (1u << get_lane_index()) - 1; first_position < end_position; first_position += 32) {
    u32 sort_key = load_sort_key(first_position + get_lane_index());
    u32 greater_lanes = __ballot_sync(FULL_WARP_MASK, sort_key > threshold);
    u32 equal_lanes = __ballot_sync(FULL_WARP_MASK, sort_key == threshold);
    u32 preceding_ties = equal_count + __popc(equal_lanes & lower_lanes);
    if (sort_key > threshold || (sort_key == threshold && preceding_ties < tie_count)) {
      topk_keys[greater_count + __popc(greater_lanes & lower_lanes) + min(preceding_ties, tie_count)] =
          slots[first_position + get_lane_index()];
    }
    greater_count += __popc(greater_lanes);
    equal_count += __popc(equal_lanes);
  }
}
