// The shared memory layout of the backward pass of GQA over a prefix tree.
//
// The backward pass uses no atomics: a block of `backward_dq.cu` computes all contributions to its queries, and a block
// of `backward_dkv.cu` a fixed range of the contributions to its keys. Rows are in depth-first order, so the queries
// that attend to a key are the rows from the key's row to the end of its subtree. A row of `qkv_gradient` holds a
// token's query heads, key heads and value heads, in that order.
#pragma once
#include "attention/gqa.cuh"

// With eight warps, the second warpgroup is delayed: it passes each barrier only after it has issued the first MMAs of
// a tile. One warpgroup thus uses the tensor cores while the other computes probabilities. The delayed warpgroup reads
// each stage for one more barrier.
constexpr int LAG = WARPS == 8;
DEVICE bool is_delayed_warp() { return LAG && get_warp_index() >= 4; }

// Both kernels keep two resident tiles of BLOCK_ROWS rows, and stream pairs of 64-row tiles through STAGES stages. Each
// streamed query also has two statistics: its logsumexp and its negative delta, `-output_gradient . output`.
constexpr int STAGES_OFFSET = 2 * ROW_TILE_BYTES;
constexpr int STATISTICS_OFFSET = STAGES_OFFSET + STAGES * 2 * KEY_TILE_BYTES;
static_assert(STATISTICS_OFFSET + STAGES * 2 * TILE_KEYS * 4 == SHARED_BYTES, "SHARED_BYTES must match this layout");
