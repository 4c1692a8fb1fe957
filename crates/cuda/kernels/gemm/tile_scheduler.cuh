// What the producer and consumer warps of gemm.cu share: the arguments, the shared-memory layout and the tile order.
#pragma once
#include "common/tensor_cores.cuh"
#include "common/weight_layout.cuh"

enum Epilogue { STORE_BF16, STORE_F32, STORE_SWIGLU };

// The first operand, in load order, that the previous kernel may still be writing. The producers wait for that kernel
// only when they reach this operand, so a GEMM proceeds with its base weights while LoRA's A is still being applied.
// Stores depend on the producers' loads, and therefore follow the wait. Reads before the wait bypass the L1 cache,
// which only the wait invalidates.
enum Dependency { ALL_OPERANDS, INPUTS, LORA_INPUT };

struct GemmArguments {
  void* output;
  bf16* gate_up;  // Only with STORE_SWIGLU; may be null.
  const bf16* input;
  const u8* weights;
  const float* global_scales;  // Only with NVFP4: `part_count` per group.
  const bf16* lora_input;      // Null if `lora_rank` is 0.
  const u8* lora_weights;
  const float* row_scales;     // Only with NVFP4 and not TRANSPOSED; may be null.
  const float* column_scales;  // May be null.
  // The three routing tables are null for a dense GEMM.
  const u32* sorted_token_ids;
  const u32* expert_offsets;
  const float* topk_weights;
  // See `get_operand_row`.
  u64 input_row_multiplier;
  u64 lora_input_row_multiplier;
  int group_count;
  int lora_group_count;
  int size_m;
  int size_k;
  int size_n;
  int part_count;
  int lora_rank;
  Dependency dependency;
};

constexpr bool IS_SWIGLU = EPILOGUE == STORE_SWIGLU;
constexpr bool IS_LARGE_TILE = CONSUMER_WARPS == 8;
// With few tokens nothing reads the weights again, and they should not evict code and activations from the cache.
constexpr bool EVICT_WEIGHTS_FIRST = TILE_M == 16 && WARP_FRAGMENTS == 2;
// An n-block is 16 output columns: the rows of one fragment of weights.
constexpr int TILE_N_BLOCKS = CONSUMER_WARPS * WARP_FRAGMENTS;
// The weights of one n-block and one k-block.
constexpr int SUBTILE_BYTES = NVFP4 ? NVFP4_SUBTILE_BYTES : 4 * BF16_TILE_BYTES;
constexpr int K_BLOCK_BYTES = TILE_M * K_BLOCK_ROW_BYTES;
constexpr int STAGE_INPUT_BYTES = STAGE_K_BLOCKS * K_BLOCK_BYTES;
constexpr int STAGE_WEIGHT_BYTES = STAGE_K_BLOCKS * TILE_N_BLOCKS * SUBTILE_BYTES;
// Epilogue warps receive a complete tile. Without them, each consumer warp stages its outputs for 16 tokens at a time.
constexpr int STAGING_N_BLOCKS = EPILOGUE_THREADS ? TILE_N_BLOCKS : WARP_FRAGMENTS;
constexpr int STAGING_ROWS = EPILOGUE_THREADS ? TILE_M : CONSUMER_WARPS * 16;
constexpr int STAGING_ROW_BYTES = STAGING_N_BLOCKS * 32 + 16;  // The padding avoids bank conflicts.
// Groups are split into tiles at multiples of this token count.
constexpr int M_GRANULARITY = EPILOGUE_THREADS ? 8 : 32;

constexpr int WEIGHTS_OFFSET = STAGE_COUNT * STAGE_INPUT_BYTES;
constexpr int STAGING_OFFSET = WEIGHTS_OFFSET + STAGE_COUNT * STAGE_WEIGHT_BYTES;
constexpr int BARRIERS_OFFSET = STAGING_OFFSET + STAGING_ROWS * STAGING_ROW_BYTES;
constexpr int GROUP_TABLE_OFFSET = BARRIERS_OFFSET + (STAGE_COUNT + 1) * 16;

static_assert(GROUP_TABLE_OFFSET == SHARED_BYTES, "the host computes the same size, and appends the group table");
static_assert(!IS_SWIGLU || WARP_FRAGMENTS == 2, "a warp holds a gate n-block and its up n-block");
static_assert(!IS_SWIGLU || !TRANSPOSED, "SwiGLU is fused only into forward GEMMs");
static_assert(!NVFP4 || CONSUMER_WARPS % 4 == 0, "a tile covers complete NVFP4 row blocks");
static_assert(!NVFP4 || WARP_FRAGMENTS == 2, "a warp decodes two NVFP4 subtiles");
static_assert(!EPILOGUE_THREADS || EPILOGUE != STORE_F32, "the epilogue warps receive a tile in bf16");
static_assert(!WGMMA || CONSUMER_WARPS % 4 == 0, "wgmma needs a warpgroup of four warps");

struct Pipeline : PipelineState<STAGE_COUNT, BARRIERS_OFFSET> {
  DEVICE u32 get_input_address() const { return get_shared_base() + stage * STAGE_INPUT_BYTES; }
  DEVICE u32 get_weight_address() const { return get_shared_base() + WEIGHTS_OFFSET + stage * STAGE_WEIGHT_BYTES; }
};

// The staging buffer between the consumer and epilogue warps is a pipeline with one stage, whose barriers follow those
// of the main pipeline.
constexpr DEVICE Pipeline get_epilogue_pipeline() { return {{STAGE_COUNT}}; }

// An entry of the group table: the start of a group among the sorted tokens and among the tiles along M.
struct GroupStart {
  int sorted_index;
  int m_tile;
};
DEVICE GroupStart& get_group_start(int group) {
  return access_shared<GroupStart>(get_shared_base() + GROUP_TABLE_OFFSET + 8 * group);
}

DEVICE void build_group_table(const GemmArguments& args) {
  NO_UNROLL for (int group = threadIdx.x; group <= args.group_count; group += blockDim.x) {
    get_group_start(group).sorted_index =
        args.expert_offsets ? load_bypass_l1(args.expert_offsets + group) : group * args.size_m;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    NO_UNROLL for (int first_group = 0, previous_tiles = 0; first_group <= args.group_count; first_group += 32) {
      int group = first_group + get_lane_index();
      int tile_count =
          group < args.group_count
              ? ceil_div(get_group_start(group + 1).sorted_index - get_group_start(group).sorted_index, TILE_M)
              : 0;
      int end_tile = previous_tiles + warp_inclusive_sum(tile_count);
      if (group <= args.group_count) get_group_start(group).m_tile = end_tile - tile_count;
      previous_tiles = __shfl_sync(FULL_WARP_MASK, end_tile, 31);
    }
  }
  __syncthreads();
}

DEVICE int count_n_tiles(const GemmArguments& args) { return ceil_div(args.size_n, 16 * TILE_N_BLOCKS); }
DEVICE int count_tiles(const GemmArguments& args) {
  return make_warp_uniform(get_group_start(args.group_count).m_tile) * count_n_tiles(args);
}

struct Tile {
  int group;
  int first_sorted_index;
  int token_count;
  int n_tile;

  static DEVICE Tile from_index(const GemmArguments& args, int index) {
    u32 m_tile = index / u32(count_n_tiles(args));
    u32 n_tile = index % u32(count_n_tiles(args));
    if (args.group_count == 1) {
      // Threadblock swizzle: the tiles in flight form roughly a square, which minimizes the traffic from memory.
      constexpr u32 SWIZZLE_M_TILES = 16;
      u32 first_m_tile = m_tile / SWIZZLE_M_TILES * SWIZZLE_M_TILES;
      u32 height = min(SWIZZLE_M_TILES, get_group_start(1).m_tile - first_m_tile);
      u32 local_index = index - first_m_tile * count_n_tiles(args);
      m_tile = first_m_tile + local_index % height;
      n_tile = local_index / height;
    }
    int group = 0;
    NO_UNROLL for (int step = 1 << (31 - __clz(args.group_count)); step > 0; step /= 2) {
      if (get_group_start(min(group + step, args.group_count)).m_tile <= m_tile) group += step;
    }
    GroupStart start = get_group_start(group);
    GroupStart end = get_group_start(group + 1);
    u32 local_tile = m_tile - start.m_tile;
    u32 first_token = local_tile * TILE_M;
    u32 token_count = TILE_M;
    if (TILE_M > M_GRANULARITY) {
      // The tiles of a group get about equal token counts, because a tile with few tokens is bound by its weights.
      u32 unit_count = ceil_div(end.sorted_index - start.sorted_index, M_GRANULARITY);
      u32 tile_count = end.m_tile - start.m_tile;
      first_token = (local_tile * (unit_count / tile_count) + min(local_tile, unit_count % tile_count)) * M_GRANULARITY;
      token_count = (unit_count / tile_count + (local_tile < unit_count % tile_count)) * M_GRANULARITY;
    }
    return {group, int(start.sorted_index + first_token),
            int(min(token_count, end.sorted_index - start.sorted_index - first_token)), int(n_tile)};
  }

  // Returns the output row of the tile's token `token + offset`, or -1. A constant `offset` costs no registers.
  DEVICE int load_output_row(const GemmArguments& args, int token, int offset = 0) const {
    bool is_valid = offset < token_count - token;
    int dense_row = is_valid ? first_sorted_index + token + offset : -1;
    return load_bypass_l1_if(is_valid && args.sorted_token_ids,
                             args.sorted_token_ids + (first_sorted_index + token) + offset, dense_row);
  }

  // Returns the index in the matrix of the tile's n-block `local_block`, or -1 if that is out of bounds.
  DEVICE int get_n_block(const GemmArguments& args, int local_block) const {
    int index = IS_SWIGLU ? n_tile * CONSUMER_WARPS + local_block / 2 : n_tile * TILE_N_BLOCKS + local_block;
    int limit = args.size_n / (IS_SWIGLU ? 32 : 16);
    return index >= limit ? -1 : IS_SWIGLU ? local_block % 2 * limit + index : index;
  }
};

// Calls `callback(tile, is_last)` for each tile of this block. The lanes of a warp look up 32 tiles at once.
template <class Callback>
DEVICE void for_each_tile(const GemmArguments& args, Callback callback) {
  int first_sorted_index = 0;
  int n_tile = 0;
  int group_and_token_count = 0;
  NO_UNROLL for (int index = blockIdx.x, iteration = 0, tile_count = count_tiles(args); index < tile_count;
                 index += gridDim.x, iteration++) {
    if (iteration % 32 == 0) {
      Tile lane_tile = Tile::from_index(args, min(index + get_lane_index() * gridDim.x, tile_count - 1));
      first_sorted_index = lane_tile.first_sorted_index;
      n_tile = lane_tile.n_tile;
      group_and_token_count = lane_tile.group << 16 | lane_tile.token_count;
    }
    auto broadcast_field = [&](int field) { return __shfl_sync(FULL_WARP_MASK, field, iteration); };
    callback(Tile{broadcast_field(group_and_token_count) >> 16, broadcast_field(first_sorted_index),
                  broadcast_field(group_and_token_count) & 0xFFFF, broadcast_field(n_tile)},
             index + gridDim.x >= tile_count);
  }
}

// In a transposed GEMM, the parts of the weights, each with a global scale, follow each other along K.
DEVICE int count_k_parts(const GemmArguments& args) { return NVFP4 && TRANSPOSED ? args.part_count : 1; }
DEVICE int get_part_size_k(const GemmArguments& args) {
  return count_k_parts(args) == 1 ? args.size_k : args.size_k / 2;
}

// Calls `callback(first_k, k_block_count)` for each stage of the first `size_k` elements of K. No stage spans two
// parts.
template <class Callback>
DEVICE void for_each_stage(const GemmArguments& args, int size_k, Callback callback) {
  NO_UNROLL for (int k = 0, k_block_count; k < size_k; k += 64 * k_block_count) {
    k_block_count = STAGE_K_BLOCKS == 1
                        ? 1
                        : min(STAGE_K_BLOCKS, ((k < get_part_size_k(args) ? get_part_size_k(args) : size_k) - k) / 64);
    callback(k, k_block_count);
  }
}
