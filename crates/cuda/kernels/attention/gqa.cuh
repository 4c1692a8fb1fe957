// The head layout and the key loader of the GQA kernels.
//
// The query heads of one KV head are packed into the row dimension: packed row = token * group_size + head in group.
#pragma once
#include "attention/tile.cuh"

struct GqaHeads {
  int query_head_count;
  int kv_head_count;
  int group_size;
  float softmax_scale;
  u64 inverse_group_size;  // In units of 2^-40, rounded up, so that a multiplication replaces the division.

  DEVICE int get_token(u32 packed_row) const { return packed_row * inverse_group_size >> 40; }
  // Returns token * query_head_count + query head.
  DEVICE int get_query_index(int packed_row, int kv_head) const {
    return packed_row + get_token(packed_row) * (query_head_count - group_size) + kv_head * group_size;
  }
};

// Up to BLOCK_ROWS packed rows of one segment. The methods take a row index within the block.
struct QueryBlock {
  int first_packed_row;
  int end_packed_row;
  int table_offset;
  int position_offset;  // A token's position minus its row in the batch.

  DEVICE int get_packed_row(int row) const { return min(first_packed_row + row, end_packed_row - 1); }
  DEVICE bool has_row(int row) const { return first_packed_row + row < end_packed_row; }
  DEVICE int get_position(int row, const GqaHeads& heads) const {
    return heads.get_token(get_packed_row(row)) + position_offset;
  }
};

// Loads the keys and values that a query block attends to, in tiles at absolute positions. Of the BUFFER_COUNT buffers,
// LAG may still be read by delayed warps, and the others are prefetched.
//
// The constructor reads the page table. No kernel that writes the page table or the batch metadata overlaps with its
// successor, so the constructor may run before `wait_for_previous_kernel`.
template <int BUFFER_COUNT, int LAG = 0>
struct KvTileLoader {
  u32 buffers;
  const bf16* keys;
  const bf16* values;
  const u32* slots;
  int cache_stride;
  int key_count;
  int next_slot;

  DEVICE KvTileLoader(u32 buffers, const bf16* kv_cache, const u32* page_table, const GqaHeads& heads,
                      const QueryBlock& block, int kv_head)
      : buffers(buffers),
        keys(kv_cache + kv_head * HEAD_DIM),
        values(keys + heads.kv_head_count * HEAD_DIM),
        slots(page_table + block.table_offset),
        cache_stride(2 * heads.kv_head_count * HEAD_DIM),
        key_count(make_warp_uniform(heads.get_token(block.end_packed_row - 1) + block.position_offset + 1)),
        next_slot(load_slot(0)) {
    // The slots of the second tile are needed right after the wait.
    if (BUFFER_COUNT > 2) {
      const u32* entry = slots + min(TILE_KEYS + get_gathered_row<TILE_KEYS, WARPS>(), key_count - 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(entry));
    }
  }

  // This is the first access to the KV cache, so it must follow `wait_for_previous_kernel`.
  DEVICE void start_loading() {
    for (int tile = 0; tile < BUFFER_COUNT - 1 - LAG; tile++) load_tile(tile);
  }

  // Returns a buffer that `start_loading` does not write.
  DEVICE u32 get_unused_buffer() const { return get_buffer(BUFFER_COUNT - 1); }
  DEVICE int get_tile_count() const { return ceil_div(key_count, TILE_KEYS); }

  // Returns the address of the tile's keys, which its values follow.
  DEVICE u32 wait_for_tile(int tile) const {
    wait_copy_groups<BUFFER_COUNT - 2 - LAG>();
    return get_buffer(tile);
  }
  // Must be called once per `wait_for_tile`, preferably while MMAs are in flight.
  DEVICE void prefetch_after(int tile) { load_tile(tile + BUFFER_COUNT - 1 - LAG); }

  DEVICE u32 get_buffer(int tile) const { return buffers + tile % BUFFER_COUNT * 2 * KEY_TILE_BYTES; }

 private:
  DEVICE int load_slot(int tile) const {
    return slots[min(tile * TILE_KEYS + get_gathered_row<TILE_KEYS, WARPS>(), key_count - 1)];
  }
  DEVICE void load_tile(int tile) {
    if (tile < get_tile_count()) {
      gather_tile_rows<TILE_KEYS, HEAD_K_BLOCKS, WARPS>(get_buffer(tile), keys, cache_stride, next_slot);
      gather_tile_rows<TILE_KEYS, HEAD_K_BLOCKS, WARPS>(get_buffer(tile) + KEY_TILE_BYTES, values, cache_stride,
                                                        next_slot);
      next_slot = load_slot(tile + 1);
    }
    commit_copy_group();
  }
};
