// Loads a list of KV cache slots in tiles of 64, BUFFER_COUNT - 1 tiles ahead of their use.
#pragma once
#include "attention/tile.cuh"

// The size of 64 columns of one tile.
constexpr int KEY_K_BLOCK_BYTES = TILE_KEYS * K_BLOCK_ROW_BYTES;

// All LOADER_WARPS warps of the block must call each method.
template <int BUFFER_COUNT, int TILE_K_BLOCKS, int LOADER_WARPS>
struct SlotTileLoader {
  static constexpr int BYTES = BUFFER_COUNT * TILE_K_BLOCKS * KEY_K_BLOCK_BYTES;
  u32 buffers;
  const bf16* first_column;  // The first column to load, in slot 0.
  const u32* slots;
  int cache_stride;
  int key_count;
  int next_slot;

  DEVICE SlotTileLoader(u32 buffers, const bf16* first_column, int cache_stride, const u32* slots, int key_count)
      : buffers(buffers),
        first_column(first_column),
        slots(slots),
        cache_stride(cache_stride),
        key_count(make_warp_uniform(key_count)),
        next_slot(load_slot(0)) {
    for (int tile = 0; tile < BUFFER_COUNT - 1; tile++) load_tile(tile);
  }

  DEVICE int get_tile_count() const { return ceil_div(key_count, TILE_KEYS); }

  DEVICE u32 wait_for_tile(int tile) {
    if (BUFFER_COUNT == 1) {
      __syncthreads();
      load_tile(tile);
    }
    wait_copy_groups<(BUFFER_COUNT > 1 ? BUFFER_COUNT - 2 : 0)>();
    return get_buffer(tile);
  }
  // Must be called once per `wait_for_tile`, preferably while MMAs are in flight.
  DEVICE void prefetch_after(int tile) {
    if (BUFFER_COUNT > 1) load_tile(tile + BUFFER_COUNT - 1);
  }
  // The last tile is padded by repeating the last slot.
  DEVICE void mask_padding(float (&scores)[TILE_KEYS / 2], int tile) const {
    apply_causal_mask(scores, {key_count - 1 - tile * TILE_KEYS, key_count - 1 - tile * TILE_KEYS});
  }

 private:
  DEVICE u32 get_buffer(int tile) const { return buffers + tile % BUFFER_COUNT * TILE_K_BLOCKS * KEY_K_BLOCK_BYTES; }
  DEVICE int load_slot(int tile) const {
    return slots[min(tile * TILE_KEYS + get_gathered_row<TILE_KEYS, LOADER_WARPS>(), key_count - 1)];
  }
  DEVICE void load_tile(int tile) {
    if (tile < get_tile_count()) {
      gather_tile_rows<TILE_KEYS, TILE_K_BLOCKS, LOADER_WARPS>(get_buffer(tile), first_column, cache_stride, next_slot);
      next_slot = load_slot(tile + 1);
    }
    commit_copy_group();
  }
};
