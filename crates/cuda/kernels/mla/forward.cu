// The forward pass of MLA, for both decode and training. A block processes the selected keys of one token, in order.
//
// Each warpgroup accumulates HEAD_DIM columns of the output. Every warpgroup computes all scores, which is faster than
// exchanging them, because loading the keys is the bottleneck.
#include "attention/softmax.cuh"
#include "mla/operands.cuh"

constexpr int WARPGROUPS = WARPS / 4;
constexpr int MMA_COLUMNS = HEAD_DIM < 128 ? HEAD_DIM : 128;
// Without `wgmma`, the queries are read through the L1 cache, which leaves all shared memory for the keys.
constexpr int QUERY_TILE_BYTES = WGMMA ? MLA_TILE_BYTES : 0;
using KeyLoader = SlotTileLoader<STAGES, KEY_K_BLOCKS, WARPS>;
static_assert(WARPGROUPS * HEAD_DIM == KV_LORA_RANK, "the warpgroups must partition the latent");
static_assert(QUERY_TILE_BYTES + KeyLoader::BYTES == SHARED_BYTES, "SHARED_BYTES must match this layout");

DEVICE void issue_score_mma(float (&scores)[TILE_KEYS / 2], const MlaOperands& operands, int token, u32 key_tile) {
#if WGMMA
  UNROLL for (int column = 0; column < KEY_WIDTH; column += 16) {
    u32 offset = (column / 64 * KEY_K_BLOCK_BYTES + column % 64 * 2) / 16;
    wgmma_async<64, 1>(scores, make_wgmma_descriptor(get_shared_base()) + offset,
                       make_wgmma_descriptor(key_tile) + offset);
  }
#else
  NO_UNROLL for (int k_block = 0; k_block < KEY_K_BLOCKS; k_block++) {
    const u32* pairs[2];
    UNROLL for (int half = 0; half < 2; half++) {
      u64 row = operands.get_query_row(token, get_accumulator_head(half));
      auto query = k_block < LATENT_K_BLOCKS ? operands.nope_queries + row * KV_LORA_RANK + k_block * 64
                                             : operands.rope_queries + row * 64;
      pairs[half] = reinterpret_cast<const u32*>(query) + get_lane_index() % 4;
    }
    UNROLL for (int step = 0; step < 4; step++) {
      Fragment queries = {{pairs[0][8 * step], pairs[1][8 * step], pairs[0][8 * step + 4], pairs[1][8 * step + 4]}};
      UNROLL for (int key = 0; key < TILE_KEYS; key += 16) {
        mma_sync(scores + key / 2, queries,
                 load_fragment<false, true>(key_tile + k_block * KEY_K_BLOCK_BYTES, key, 16 * step));
      }
    }
  }
#endif
}

struct MlaForwardArguments {
  bf16* output;
  float* logsumexp;
  MlaOperands operands;
};

KERNEL __launch_bounds__(32 * WARPS, 1) mla_forward(MlaForwardArguments args) {
  const MlaOperands& operands = args.operands;
  wait_for_previous_kernel();
  // Later tokens have more keys, so their blocks start first.
  int token = gridDim.x - 1 - blockIdx.x;
  int warpgroup = get_warp_index() / 4;
  if (WGMMA) operands.load_queries<WARPS>(get_shared_base(), token);
  KeyLoader loader(get_shared_base() + QUERY_TILE_BYTES, operands.kv_cache, operands.cache_stride,
                   operands.get_key_slots(token), operands.get_key_count(token));

  float scale = operands.softmax_scale * LOG2_E;
  OnlineSoftmax<2> softmax = OnlineSoftmax<2>::create_empty();
  for (int tile = 0; tile < loader.get_tile_count(); tile++) {
    u32 key_tile = loader.wait_for_tile(tile);
    float scores[TILE_KEYS / 2] = {};
    float corrections[2];
    begin_mma(scores);
    issue_score_mma(scores, operands, token, key_tile);
    commit_mma();
    loader.prefetch_after(tile);
    wait_mma<0>(scores);
    loader.mask_padding(scores, tile);
    bool needs_rescale = softmax.update_online_softmax(scores, scale, corrections);
    Fragment probabilities[4];
    softmax.prepare_value_mma(needs_rescale, corrections, scores, probabilities);
    begin_mma(softmax.accumulators, probabilities);
    UNROLL for (int column = 0; column < HEAD_DIM; column += MMA_COLUMNS) {
      multiply_fragments_by_columns<MMA_COLUMNS>(
          reinterpret_cast<float (&)[MMA_COLUMNS / 2]>(softmax.accumulators[column / 2]), probabilities,
          key_tile + (warpgroup * HEAD_DIM + column) / 64 * KEY_K_BLOCK_BYTES);
    }
    commit_and_wait_mma(softmax.accumulators);
  }
  softmax.reduce_row_sums();
  UNROLL for (int half = 0; half < 2; half++) {
    if (get_accumulator_row(half) < operands.head_count && get_lane_index() % 4 == 0) {
      args.logsumexp[operands.get_query_row(token, get_accumulator_row(half))] =
          compute_logsumexp(softmax.row_max[half], softmax.row_sum[half], scale);
    }
  }
  softmax.normalize_accumulators();
  store_output_rows(args.output, softmax.accumulators, get_shared_base(), [&](int row) {
    return row % 64 < operands.head_count ? operands.get_query_row(token, row % 64) * WARPGROUPS + row / 64 : -1;
  });
}
