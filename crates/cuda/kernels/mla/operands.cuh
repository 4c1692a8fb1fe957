// The operands that the forward and backward kernels of MLA share.
//
// The heads of a token are the 64 rows of a tile, so its selected keys are loaded once for all heads. Fewer heads are
// padded by repeating the last one. A key is KV_LORA_RANK latent elements followed by 64 elements with RoPE.
#pragma once
#include "mla/slot_tile_loader.cuh"

constexpr int LATENT_K_BLOCKS = KV_LORA_RANK / 64;
constexpr int KEY_K_BLOCKS = LATENT_K_BLOCKS + 1;
constexpr int KEY_WIDTH = 64 * KEY_K_BLOCKS;
constexpr int MLA_TILE_BYTES = KEY_K_BLOCKS * KEY_K_BLOCK_BYTES;

struct MlaOperands {
  const bf16* nope_queries;
  const bf16* rope_queries;
  const bf16* kv_cache;
  const u32* topk_keys;
  const u32* positions;
  int head_count;
  int cache_stride;
  int top_k;
  float softmax_scale;

  DEVICE const u32* get_key_slots(int token) const { return topk_keys + u64(token) * top_k; }
  DEVICE int get_key_count(int token) const { return min(int(positions[token]) + 1, top_k); }
  DEVICE int get_query_row(int token, int head) const { return token * head_count + min(head, head_count - 1); }

  template <int LOADER_WARPS>
  DEVICE void load_queries(u32 tile, int token) const {
    int row = get_query_row(token, get_gathered_row<64, LOADER_WARPS>());
    gather_tile_rows<64, LATENT_K_BLOCKS, LOADER_WARPS>(tile, nope_queries, KV_LORA_RANK, row);
    gather_tile_rows<64, 1, LOADER_WARPS>(tile + LATENT_K_BLOCKS * KEY_K_BLOCK_BYTES, rope_queries, 64, row);
  }
};

// Returns the head of a lane's accumulators. Every warpgroup covers all heads.
DEVICE int get_accumulator_head(int half) { return get_accumulator_row(half) % 64; }
