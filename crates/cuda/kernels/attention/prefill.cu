// Causal GQA for prefill and training. A block computes one `QueryBlock` for one KV head, over all of its keys.
#include "attention/gqa.cuh"
#include "attention/softmax.cuh"

static_assert(ROW_TILE_BYTES + STAGES * 2 * KEY_TILE_BYTES == SHARED_BYTES, "SHARED_BYTES must match this layout");

struct PrefillAttentionArguments {
  bf16* output;
  float* logsumexp;
  const bf16* queries;
  const bf16* kv_cache;
  const QueryBlock* query_blocks;
  const u32* page_table;
  GqaHeads heads;
};

// Merges the state of the `previous` KV splits into that of the `next` split.
DEVICE void merge_previous_splits(OnlineSoftmax<2>& next, const OnlineSoftmax<2>& previous, float scale) {
  SplitMerger mergers[2] = {{previous.row_max[0], next.row_max[0], scale},
                            {previous.row_max[1], next.row_max[1], scale}};
  UNROLL for (int index = 0; index < HEAD_DIM / 2; index++) {
    next.accumulators[index] =
        mergers[index / 2 % 2].merge_values(previous.accumulators[index], next.accumulators[index]);
  }
  UNROLL for (int half = 0; half < 2; half++) {
    next.row_max[half] = mergers[half].row_max;
    next.row_sum[half] = mergers[half].merge_values(previous.row_sum[half], next.row_sum[half]);
  }
}

KERNEL __launch_bounds__(32 * WARPS, 2) prefill_attention(PrefillAttentionArguments args) {
  constexpr int SPLIT_TILES = SPLIT_KEYS / TILE_KEYS;
  const GqaHeads& heads = args.heads;
  QueryBlock block = args.query_blocks[blockIdx.x / heads.kv_head_count];
  int kv_head = blockIdx.x % heads.kv_head_count;
  auto get_query_index = [&](int row) { return heads.get_query_index(block.get_packed_row(row), kv_head); };

  u32 query_tile = get_shared_base();
  KvTileLoader<STAGES> loader(query_tile + ROW_TILE_BYTES, args.kv_cache, args.page_table, heads, block, kv_head);
  int gathered_query = get_query_index(get_gathered_row<BLOCK_ROWS, WARPS>());
  wait_for_previous_kernel();
  gather_tile_rows<BLOCK_ROWS, HEAD_K_BLOCKS, WARPS>(query_tile, args.queries, HEAD_DIM, gathered_query);
  loader.start_loading();

  int positions[2] = {block.get_position(get_accumulator_row(0), heads),
                      block.get_position(get_accumulator_row(1), heads)};
  // Whether all rows of the warp, or of the warpgroup with `wgmma`, are padding.
  bool is_padding = make_warp_uniform(
      block.first_packed_row + (WGMMA ? threadIdx.x / 128 * 64 : threadIdx.x / 32 * 16) >= block.end_packed_row);
  float scale = heads.softmax_scale * LOG2_E;
  OnlineSoftmax<2> softmax = OnlineSoftmax<2>::create_empty();
  // The state of the previous splits is accessed too rarely to occupy registers. `blockIdx.y` is always 0, but the
  // compiler cannot know that, so the dynamic index keeps the state in local memory.
  OnlineSoftmax<2> local_memory_states[2];
  OnlineSoftmax<2>& previous_splits = local_memory_states[blockIdx.y];
  for (int tile = 0;;) {
    do {
      u32 key_tile = loader.wait_for_tile(tile);
      if (is_padding) {
        loader.prefetch_after(tile);
        continue;
      }
      float scores[TILE_KEYS / 2] = {};
      float corrections[2];
      begin_mma(scores);
      multiply_shared_tiles<BLOCK_ROWS, HEAD_DIM>(scores, query_tile, key_tile);
      commit_mma();
      loader.prefetch_after(tile);
      wait_mma<0>(scores);
      apply_causal_mask(scores, {positions[0] - tile * TILE_KEYS, positions[1] - tile * TILE_KEYS});
      bool needs_rescale = softmax.update_online_softmax(scores, scale, corrections);
      Fragment probabilities[4];
      softmax.prepare_value_mma(needs_rescale, corrections, scores, probabilities);
      begin_mma(softmax.accumulators, probabilities);
      multiply_fragments_by_columns<HEAD_DIM>(softmax.accumulators, probabilities, key_tile + KEY_TILE_BYTES);
      commit_and_wait_mma(softmax.accumulators);
    } while (++tile < loader.get_tile_count() && tile % SPLIT_TILES != 0);
    softmax.reduce_row_sums();
    if (tile > SPLIT_TILES) merge_previous_splits(softmax, previous_splits, scale);
    if (tile == loader.get_tile_count()) break;
    previous_splits = softmax;
    softmax = OnlineSoftmax<2>::create_empty();
  }
  UNROLL for (int half = 0; half < 2; half++) {
    if (block.has_row(get_accumulator_row(half)) && get_lane_index() % 4 == 0) {
      args.logsumexp[get_query_index(get_accumulator_row(half))] =
          compute_logsumexp(softmax.row_max[half], softmax.row_sum[half], scale);
    }
  }
  softmax.normalize_accumulators();
  store_output_rows(args.output, softmax.accumulators, query_tile,
                    [&](int row) { return block.has_row(row) ? get_query_index(row) : -1; });
}
