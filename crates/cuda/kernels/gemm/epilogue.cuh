// The epilogue of gemm.cu. The accumulators are output columns by tokens; a staging buffer in shared memory transposes
// them into output rows.
#pragma once
#include "gemm/tile_scheduler.cuh"

// Stores the transpose of `fragment` as 16 rows of the staging buffer, from the address `staging` on.
DEVICE void stage_transposed(u32 staging, const Fragment& fragment) {
  int lane = get_lane_index();
#if HOPPER
  u32 address = staging + (lane % 8 + lane / 16 * 8) * STAGING_ROW_BYTES + lane / 8 % 2 * 16;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment.registers[0]), "r"(fragment.registers[1]), "r"(fragment.registers[2]),
               "r"(fragment.registers[3])
               : "memory");
#else
  UNROLL for (int quarter = 0; quarter < 4; quarter++) {
    u32 row = lane / 4 + quarter / 2 * 8;
    access_shared<u32>(staging + row * STAGING_ROW_BYTES + quarter % 2 * 16 + lane % 4 * 4) =
        transpose_matrix(fragment.registers[quarter]);
  }
#endif
}

// A predicated 16-byte store without a branch.
DEVICE void store_chunk_if(bool predicate, bf16* destination, uint4 chunk) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(predicate)),
      "l"(destination), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
}

// A staged row holds its n-blocks in order; with SwiGLU, the gate n-blocks and then the up n-blocks. LANES_PER_ROW
// lanes store a row, and each stores CHUNKS_PER_LANE of its 16-byte chunks.
constexpr int OUTPUT_ROW_CHUNKS = IS_SWIGLU ? STAGING_N_BLOCKS : 2 * STAGING_N_BLOCKS;
constexpr int LANES_PER_ROW = OUTPUT_ROW_CHUNKS < 8 ? OUTPUT_ROW_CHUNKS : 8;
constexpr int CHUNKS_PER_LANE = OUTPUT_ROW_CHUNKS / LANES_PER_ROW;
constexpr int ROWS_PER_ITERATION = 32 / LANES_PER_ROW;

// The output row and the routing weight of one of the tile's tokens.
struct OutputRow {
  int index;  // -1 past the tile's last token.
  float routing_weight;

  DEVICE void load_routing_weight(const GemmArguments& args) {
    if (IS_SWIGLU) routing_weight = args.topk_weights && index >= 0 ? load_bypass_l1(args.topk_weights + index) : 1.0f;
  }
  DEVICE OutputRow shuffle_from_lane(int lane) const {
    return {__shfl_sync(FULL_WARP_MASK, index, lane),
            IS_SWIGLU ? __shfl_sync(FULL_WARP_MASK, routing_weight, lane) : 0};
  }
};

// Stores this lane's chunks of `staged_row`. The function has no branch, so the latencies of several calls overlap.
DEVICE void store_row(const GemmArguments& args, u32 staged_row, OutputRow row, int first_n_block) {
  constexpr int CHUNK_STRIDE = 8 * LANES_PER_ROW;
  int column = 16 * first_n_block + get_lane_index() % LANES_PER_ROW * 8;
  int column_count = IS_SWIGLU ? args.size_n / 2 : args.size_n;
  auto is_valid = [&](int i) { return row.index >= 0 && column + i * CHUNK_STRIDE < column_count; };
  auto load_chunk = [&](int index) {
    return access_shared<uint4>(staged_row + (get_lane_index() % LANES_PER_ROW + index) * 16);
  };
  bf16* output = offset_by_rows(static_cast<bf16*>(args.output) + column, row.index, column_count);
  bf16* gate_output = offset_by_rows(args.gate_up + column, row.index, 2 * column_count);
  uint4 chunks[CHUNKS_PER_LANE];
  uint4 up_chunks[CHUNKS_PER_LANE];
  UNROLL for (int i = 0; i < CHUNKS_PER_LANE; i++) {
    chunks[i] = load_chunk(i * LANES_PER_ROW);
    if (IS_SWIGLU) up_chunks[i] = load_chunk(i * LANES_PER_ROW + OUTPUT_ROW_CHUNKS);
  }
  UNROLL for (int i = 0; i < CHUNKS_PER_LANE; i++) {
    if (IS_SWIGLU) {
      store_chunk_if(is_valid(i) && args.gate_up, gate_output + i * CHUNK_STRIDE, chunks[i]);
      store_chunk_if(is_valid(i) && args.gate_up, gate_output + column_count + i * CHUNK_STRIDE, up_chunks[i]);
      Vec8 gate = unpack_bf16x8(chunks[i]);
      Vec8 gate_sigmoid = generate_vec8([&](int element) { return fast_sigmoid(gate.values[element]); });
      chunks[i] = pack_bf16x8(gate * gate_sigmoid * unpack_bf16x8(up_chunks[i]) * row.routing_weight);
    }
    store_chunk_if(is_valid(i), output + i * CHUNK_STRIDE, chunks[i]);
  }
}

#if EPILOGUE_THREADS
// The consumer warps only stage a tile, and start the next tile while the epilogue warps store it.
struct TileWriter {
  DEVICE TileWriter(const GemmArguments&, const Tile&) {}
  DEVICE void load_routing_weights(const GemmArguments&) {}

  template <int SIZE>
  DEVICE void write_tile(const GemmArguments&, const Tile&, const float (&accumulators)[WARP_FRAGMENTS][SIZE], int warp,
                         u32 phase) const {
    get_epilogue_pipeline().empty_barrier().wait(phase ^ 1);
    UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) {
      u32 staging =
          get_shared_base() + STAGING_OFFSET + 32 * (IS_SWIGLU ? i * CONSUMER_WARPS + warp : warp * WARP_FRAGMENTS + i);
      UNROLL for (int first_token = 0; first_token < 2 * SIZE; first_token += 16) {
        stage_transposed(staging + first_token * STAGING_ROW_BYTES,
                         convert_to_fragment(accumulators[i] + first_token / 2));
      }
    }
    get_epilogue_pipeline().full_barrier().arrive();
  }
};

// Waits for a staged tile and stores it. The tokens are assigned round-robin to WARP_COUNT warps, of which this is
// `warp`.
template <int WARP_COUNT>
DEVICE void store_staged_tile(const GemmArguments& args, const Tile& tile, int warp, u32 phase) {
  int first_n_block = tile.get_n_block(args, 0);
  auto load_lane_row = [&](int first_token) {
    OutputRow row{tile.load_output_row(args, first_token + get_lane_index() * WARP_COUNT)};
    row.load_routing_weight(args);
    return row;
  };
  OutputRow lane_row = load_lane_row(warp);
  get_epilogue_pipeline().full_barrier().wait(phase);
  NO_UNROLL for (int token = warp, first_lane = 0; token < tile.token_count; token += WARP_COUNT * ROWS_PER_ITERATION) {
    if (first_lane == 32) {
      lane_row = load_lane_row(token);
      first_lane = 0;
    }
    int row_offset = get_lane_index() / LANES_PER_ROW;
    u32 staged_row =
        get_shared_base() + STAGING_OFFSET + min(token + row_offset * WARP_COUNT, TILE_M - 1) * STAGING_ROW_BYTES;
    store_row(args, staged_row, lane_row.shuffle_from_lane(first_lane + row_offset), first_n_block);
    first_lane += ROWS_PER_ITERATION;
  }
}

// The consumer warps store the block's last tile, because there are more of them and they are idle by then.
DEVICE void run_epilogue(const GemmArguments& args) {
  u32 phase = 0;
  for_each_tile(args, [&](const Tile& tile, bool is_last) {
    if (is_last) return;
    store_staged_tile<EPILOGUE_THREADS / 32>(args, tile, get_warp_index() - CONSUMER_WARPS - PRODUCER_THREADS / 32,
                                             phase);
    get_epilogue_pipeline().empty_barrier().arrive();
    phase ^= 1;
  });
}
#else
// Each consumer warp stores its part of a tile. Lane `i` holds the output rows of tokens i, i + 32 and so on.
struct TileWriter {
  static constexpr int LANE_ROWS = (TILE_M + 31) / 32;
  OutputRow rows[LANE_ROWS];

  DEVICE TileWriter(const GemmArguments& args, const Tile& tile) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) rows[i].index = tile.load_output_row(args, get_lane_index(), 32 * i);
  }

  DEVICE void load_routing_weights(const GemmArguments& args) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) rows[i].load_routing_weight(args);
  }

  // Stores 16 tokens directly from the accumulators.
  template <int SIZE>
  DEVICE void store_f32(const GemmArguments& args, const float (&accumulators)[WARP_FRAGMENTS][SIZE], int first_token,
                        int first_n_block) const {
    UNROLL for (int index = 0; index < 8; index++) {
      int source_lane = first_token % 32 + index / 4 * 8 + get_lane_index() % 4 * 2 + index % 2;
      int row = rows[first_token / 32].shuffle_from_lane(source_lane).index;
      float* output = static_cast<float*>(args.output) + 16 * first_n_block + get_lane_index() / 4 + index / 2 % 2 * 8;
      UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) {
        if (row >= 0 && 16 * (first_n_block + i) < args.size_n) {
          offset_by_rows(output, row, args.size_n)[16 * i] = accumulators[i][first_token / 2 + index];
        }
      }
    }
  }

  template <int SIZE>
  DEVICE void write_tile(const GemmArguments& args, const Tile& tile, const float (&accumulators)[WARP_FRAGMENTS][SIZE],
                         int warp, u32) const {
    int first_n_block = tile.get_n_block(args, warp * WARP_FRAGMENTS);
    if (first_n_block < 0) return;
    u32 staging = get_shared_base() + STAGING_OFFSET + warp * 16 * STAGING_ROW_BYTES;
    UNROLL for (int first_token = 0; first_token < 2 * SIZE; first_token += 16) {
      if (EPILOGUE == STORE_F32) {
        store_f32(args, accumulators, first_token, first_n_block);
        continue;
      }
      __syncwarp();
      UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) {
        stage_transposed(staging + 32 * i, convert_to_fragment(accumulators[i] + first_token / 2));
      }
      __syncwarp();
      UNROLL for (int first_row = 0; first_row < 16; first_row += ROWS_PER_ITERATION) {
        int row = first_row + get_lane_index() / LANES_PER_ROW;
        store_row(args, staging + row * STAGING_ROW_BYTES,
                  rows[first_token / 32].shuffle_from_lane(first_token % 32 + row), first_n_block);
      }
    }
  }
};
#endif
