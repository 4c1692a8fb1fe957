// The tile shapes, accumulator layout, causal mask and output store that the GQA and MLA kernels share.
//
// HEAD_DIM is the number of output columns per row, and WARPS the number of warps in a block, with 16 rows each. A
// partial tile is padded by repeating its last row. Padding either gets a weight of exactly 0 or is not stored.
#pragma once
#include "common/tensor_cores.cuh"

constexpr int BLOCK_ROWS = 16 * WARPS;
constexpr int TILE_KEYS = 64;
// The number of 16-byte chunks, and of k-blocks, in a row of HEAD_DIM elements.
constexpr int HEAD_CHUNKS = HEAD_DIM / 8;
constexpr int HEAD_K_BLOCKS = HEAD_DIM / 64;
constexpr int ROW_TILE_BYTES = BLOCK_ROWS * HEAD_DIM * 2;
constexpr int KEY_TILE_BYTES = TILE_KEYS * HEAD_DIM * 2;

// A lane holds accumulators for two rows of the block: `half` 0 is the upper row and `half` 1 the lower row.
DEVICE int get_accumulator_row(int half) { return threadIdx.x / 32 * 16 + get_lane_index() / 4 + 8 * half; }
DEVICE int get_accumulator_column(int index) { return index / 4 * 8 + get_lane_index() % 4 * 2 + index % 2; }

// Masks the scores of the keys after `last_keys[half]`, an index within the tile, for the lane's first HALVES rows.
template <int HALVES>
DEVICE void apply_causal_mask(float (&scores)[TILE_KEYS / 2], const int (&last_keys)[HALVES]) {
  if (min(last_keys[0], last_keys[HALVES - 1]) >= TILE_KEYS - 1) return;
  UNROLL for (int index = 0; index < TILE_KEYS / 2; index++) {
    if (index / 2 % 2 < HALVES && get_accumulator_column(index) > last_keys[index / 2 % 2 % HALVES]) {
      scores[index] = NEGATIVE_INFINITY;
    }
  }
}

// Returns the shared memory address of a 16-byte chunk in a tile of BLOCK_ROWS rows.
DEVICE u32 get_chunk_address(u32 tile, int row, int chunk) {
  return tile + chunk / 8 * BLOCK_ROWS * K_BLOCK_ROW_BYTES + get_swizzled_offset(row, chunk % 8);
}

// Rounds the block's accumulators to bf16 and stores them as rows of HEAD_DIM elements, overwriting `staging_tile`.
// `get_output_row(row)` returns the index of such a row in `output`, or a negative value for padding.
template <class GetOutputRow>
DEVICE void store_output_rows(bf16* output, const float (&accumulators)[HEAD_DIM / 2], u32 staging_tile,
                              GetOutputRow get_output_row) {
  __syncthreads();
  UNROLL for (int index = 0; index < HEAD_DIM / 2; index += 2) {
    access_shared<u32>(get_chunk_address(staging_tile, get_accumulator_row(index / 2 % 2), index / 4) +
                       get_lane_index() % 4 * 4) = pack_bf16x2(accumulators[index], accumulators[index + 1]);
  }
  __syncwarp();
  int warp_first_row = threadIdx.x / 32 * 16;
  int lane_output_row = get_output_row(warp_first_row + get_lane_index() % 16);
  int chunk = get_lane_index() % HEAD_CHUNKS;
  UNROLL for (int first_row = 0; first_row < 16; first_row += 32 / HEAD_CHUNKS) {
    int row = first_row + get_lane_index() / HEAD_CHUNKS;
    int output_row = __shfl_sync(FULL_WARP_MASK, lane_output_row, row);
    if (output_row >= 0) {
      *reinterpret_cast<uint4*>(output + u64(output_row) * HEAD_DIM + chunk * 8) =
          access_shared<uint4>(get_chunk_address(staging_tile, warp_first_row + row, chunk));
    }
  }
}
