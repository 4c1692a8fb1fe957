// The producer warps of gemm.cu, which load weights and gather input rows into the pipeline.
#pragma once
#include "gemm/tile_scheduler.cuh"

// A contiguous range of weights that is copied into each stage of a tile.
struct WeightRange {
  const u8* source;  // For the tile's first stage.
  int stage_offset;
  int bytes_per_k_block;  // 0 if the range is out of bounds.

  // A non-transposed range has a part of every k-block; a transposed range lies within one k-block.
  DEVICE u32 get_byte_count(int k_block_count) const {
    if (!TRANSPOSED || STAGE_K_BLOCKS == 1) return bytes_per_k_block * k_block_count;
    return stage_offset < k_block_count * (STAGE_WEIGHT_BYTES / STAGE_K_BLOCKS) ? bytes_per_k_block : 0;
  }
};

// A row block is 64 rows of NVFP4 or 16 rows of bf16. A non-transposed stage holds the k-blocks of each row block along
// N. A transposed stage holds the tile's output columns of each row block along K.
constexpr int ROW_BLOCK_SUBTILES = NVFP4 ? 4 : 1;
// The size of 64 columns of a row block.
constexpr int ROW_BLOCK_TILE_BYTES = ROW_BLOCK_SUBTILES * SUBTILE_BYTES;
constexpr int RANGE_COUNT = (TRANSPOSED ? 4 * STAGE_K_BLOCKS : TILE_N_BLOCKS) / ROW_BLOCK_SUBTILES;
constexpr int RANGE_BYTES = STAGE_WEIGHT_BYTES / RANGE_COUNT;

DEVICE WeightRange get_weight_range(const GemmArguments& args, const Tile& tile, int index) {
  if (TRANSPOSED) {
    u64 row_block = u64(tile.group) * (args.size_k / 16 / ROW_BLOCK_SUBTILES) + index;
    int first_n_block = tile.n_tile * TILE_N_BLOCKS;
    int n_block_count = min(TILE_N_BLOCKS, args.size_n / 16 - first_n_block);
    return {args.weights + (row_block * (args.size_n / 16) + first_n_block) * (ROW_BLOCK_TILE_BYTES / 4),
            index * RANGE_BYTES, n_block_count * (ROW_BLOCK_TILE_BYTES / 4)};
  }
  // A warp's gate n-block and its up n-block are in adjacent ranges.
  int n_block = tile.get_n_block(args, !NVFP4 ? index : IS_SWIGLU ? index / 2 * 8 + index % 2 : 4 * index);
  u64 row_block = (u64(tile.group) * (args.size_n / 16) + n_block) / ROW_BLOCK_SUBTILES;
  return {args.weights + row_block * (args.size_k / 64) * ROW_BLOCK_TILE_BYTES, index * RANGE_BYTES,
          n_block < 0 ? 0 : ROW_BLOCK_TILE_BYTES};
}

// Returns the number of bytes by which the source of a range advances per element of K.
DEVICE u32 get_weight_k_stride(const GemmArguments& args) {
  return TRANSPOSED ? args.size_n * (SUBTILE_BYTES / 64) / 16 : ROW_BLOCK_TILE_BYTES / 64;
}

// A LoRA stage covers 16 ranks: one bf16 tile per n-block.
DEVICE WeightRange get_lora_range(const GemmArguments& args, const Tile& tile, int index) {
  u32 n_block = tile.get_n_block(args, index);
  u32 n_block_count = args.size_n / 16;
  u32 step_count = args.lora_rank / 16;
  u32 tile_index = min(tile.group, args.lora_group_count - 1) * n_block_count * step_count +
                   (TRANSPOSED ? n_block : n_block * step_count);
  return {offset_by_rows(args.lora_weights, tile_index, BF16_TILE_BYTES), index * BF16_TILE_BYTES,
          int(n_block) < 0 ? 0 : BF16_TILE_BYTES};
}

// Copies this warp's part of TOTAL_RANGES ranges, which are assigned to the producer warps round-robin. On Hopper, one
// bulk copy moves a range. With RANGE_PER_LANE each lane computes one range, which makes the setup faster; but the
// lanes then issue their copies serially, which is slower.
template <int TOTAL_RANGES, bool RANGE_PER_LANE>
struct WeightLoader {
  static constexpr int PRODUCER_WARPS = PRODUCER_THREADS / 32;
  static constexpr int THREAD_RANGES = RANGE_PER_LANE ? 1 : ceil_div(TOTAL_RANGES, PRODUCER_WARPS);
  static_assert(TOTAL_RANGES <= PRODUCER_THREADS, "a lane has at most one range");
  WeightRange ranges[THREAD_RANGES];

  template <class GetRange>
  DEVICE WeightLoader(int producer_warp, GetRange get_range) {
    UNROLL for (int i = 0; i < THREAD_RANGES; i++) {
      int index = (RANGE_PER_LANE ? get_lane_index() : i) * PRODUCER_WARPS + producer_warp;
      ranges[i] = get_range(index);
      if ((RANGE_PER_LANE || TOTAL_RANGES % PRODUCER_WARPS) && index >= TOTAL_RANGES) ranges[i].bytes_per_k_block = 0;
      if (RANGE_PER_LANE) {
        keep_in_register(ranges[i].source);
        keep_in_register(ranges[i].bytes_per_k_block);
      }
    }
  }

  DEVICE void copy_ranges(const Pipeline& pipeline, u64 source_offset, int k_block_count) const {
#if HOPPER
    if (!RANGE_PER_LANE && !elect_one_lane()) return;
#endif
    UNROLL for (int i = 0; i < THREAD_RANGES; i++) {
      u32 destination = pipeline.get_weight_address() + ranges[i].stage_offset;
      u32 byte_count = ranges[i].get_byte_count(k_block_count);
#if HOPPER
      if (byte_count) {
        pipeline.full_barrier().copy_bulk<EVICT_WEIGHTS_FIRST>(destination, ranges[i].source + source_offset,
                                                               byte_count);
      }
#else
      NO_UNROLL for (u32 offset = get_lane_index() * 16; offset < byte_count; offset += 32 * 16) {
        cp_async_16(destination + offset, ranges[i].source + source_offset + offset);
      }
#endif
    }
  }
};

// As little as one warp issues all loads of a stage, so everything possible is computed once per tile.
// Rows past a tile's last token hold arbitrary values. They only reach accumulators that are never stored.
DEVICE void run_producer(const GemmArguments& args) {
  constexpr int ROW_STRIDE = PRODUCER_THREADS / 8;
  constexpr int THREAD_ROWS = TILE_M / ROW_STRIDE;
  // A LoRA stage has only two chunks per row.
  constexpr int LORA_ROW_STRIDE = PRODUCER_THREADS / 2;
  constexpr int THREAD_LORA_ROWS = ceil_div(TILE_M, LORA_ROW_STRIDE);
  int producer_warp = get_warp_index() - CONSUMER_WARPS;
  int producer_thread = threadIdx.x - 32 * CONSUMER_WARPS;
  int chunk = producer_thread % 8;
  int first_row = producer_thread / 8;
  // The swizzle repeats every eight rows.
  u32 swizzled_offsets[2] = {get_swizzled_offset(first_row, chunk),
                             get_swizzled_offset(first_row + 4, chunk) - 4 * K_BLOCK_ROW_BYTES};
  auto get_row_destination = [&](const Pipeline& pipeline, int i) {
    return pipeline.get_input_address() + swizzled_offsets[i * ROW_STRIDE % 8 / 4] + i * ROW_STRIDE * K_BLOCK_ROW_BYTES;
  };
  Pipeline pipeline;
  // ALL_OPERANDS means here that the wait has already happened.
  Dependency pending_dependency = args.dependency;
  auto wait_if_pending = [&](Dependency operand) {
    if (pending_dependency != operand) return;
    wait_for_previous_kernel(32 * CONSUMER_WARPS);
    pending_dependency = ALL_OPERANDS;
  };
  if (IS_LARGE_TILE) wait_if_pending(INPUTS);
  for_each_tile(args, [&](const Tile& tile, bool) {
    int rows[THREAD_ROWS];
    int lora_rows[THREAD_LORA_ROWS];
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
      // With many rows, copying the last row repeatedly is cheaper than predicating the copies.
      rows[i] = IS_LARGE_TILE ? tile.load_output_row(args, min(first_row + i * ROW_STRIDE, tile.token_count - 1))
                              : tile.load_output_row(args, first_row, i * ROW_STRIDE);
    }
    UNROLL for (int i = 0; i < THREAD_LORA_ROWS; i++) {
      lora_rows[i] = tile.load_output_row(args, producer_thread / 2, i * LORA_ROW_STRIDE);
    }
    WeightLoader<RANGE_COUNT, HOPPER && !IS_LARGE_TILE> weight_loader(
        producer_warp, [&](int index) { return get_weight_range(args, tile, index); });
    const bf16* sources[THREAD_ROWS];
    UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
      sources[i] = args.input + chunk * 8 +
                   u64(u32(get_operand_row(max(rows[i], 0), args.input_row_multiplier))) * u32(args.size_k);
      keep_in_register(sources[i]);
    }

    // `k_offset` is a constant, so it costs no instruction.
    auto load_stage = [&](u32 k, int k_offset, int k_block_count) {
      pipeline.empty_barrier().wait(pipeline.phase ^ 1);
      weight_loader.copy_ranges(pipeline, u64(k + k_offset) * get_weight_k_stride(args), k_block_count);
      if (!IS_LARGE_TILE) wait_if_pending(INPUTS);
      UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
        UNROLL for (int k_block = 0; k_block < STAGE_K_BLOCKS; k_block++) {
          cp_async_16_if((IS_LARGE_TILE || rows[i] >= 0) && (k_block == 0 || k_block < k_block_count),
                         get_row_destination(pipeline, i) + k_block * K_BLOCK_BYTES,
                         sources[i] + k_offset + k_block * 64);
        }
      }
      pipeline.full_barrier().arrive_after_copies();
      pipeline.advance_stage();
    };
    auto advance_sources = [&](int element_count) {
      UNROLL for (auto& source : sources) {
        source += element_count;
        keep_in_register(source);
      }
    };
    if (IS_LARGE_TILE) {
      NO_UNROLL for (int k = 0; k < args.size_k; k += 256) {
        UNROLL for (int k_offset = 0; k_offset < 256; k_offset += 64) {
          if (k_offset == 0 || k + k_offset < args.size_k) load_stage(k, k_offset, 1);
        }
        advance_sources(256);
      }
    } else {
      for_each_stage(args, args.size_k, [&](u32 k, int k_block_count) {
        load_stage(k, 0, k_block_count);
        advance_sources(64 * k_block_count);
      });
    }

    WeightLoader<TILE_N_BLOCKS, HOPPER> lora_loader(producer_warp,
                                                    [&](int index) { return get_lora_range(args, tile, index); });
    NO_UNROLL for (int k = 0; k < args.lora_rank; k += 16) {
      pipeline.empty_barrier().wait(pipeline.phase ^ 1);
      lora_loader.copy_ranges(pipeline, u32(k * (TRANSPOSED ? args.size_n / 16 : 1) * (BF16_TILE_BYTES / 16)), 1);
      wait_if_pending(LORA_INPUT);
      UNROLL for (int i = 0; i < THREAD_LORA_ROWS; i++) {
        u32 destination = pipeline.get_input_address() + get_swizzled_offset(producer_thread / 2, producer_thread % 2) +
                          i * LORA_ROW_STRIDE * K_BLOCK_ROW_BYTES;
        cp_async_16_if(lora_rows[i] >= 0, destination,
                       offset_by_rows(args.lora_input + k + producer_thread % 2 * 8,
                                      get_operand_row(lora_rows[i], args.lora_input_row_multiplier), args.lora_rank));
      }
      pipeline.full_barrier().arrive_after_copies();
      pipeline.advance_stage();
    }
  });
  // A block without tiles waits too, so that this kernel never finishes before the previous kernel.
  wait_if_pending(INPUTS);
  wait_if_pending(LORA_INPUT);
  // The asynchronous arrivals belong to this thread, so it must not exit before they have happened.
  asm volatile("cp.async.wait_all;" ::: "memory");
}
