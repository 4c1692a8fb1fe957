// gradient[group] += wide^T . narrow, summed over the group's routed tokens in ascending order.
//
// A block owns 128 columns of the wide operand and NARROW_COLUMNS of the narrow operand for one group, so no atomics
// are needed. The strides determine which operand indexes the rows of the gradient. Adjacent blocks share the wide
// operand.
//
// With FUSE_LORA_B, the same pass over the wide operand also multiplies that operand by LoRA's B. Each block writes the
// partial sums over its columns, and `reduce_lora_b_partials` adds them.
#include "common/tensor_cores.cuh"

constexpr int WARP_COUNT = 4;
constexpr int STAGE_ROWS = 64;
constexpr int STAGE_COUNT = 3;
constexpr int K_BLOCK_BYTES = STAGE_ROWS * K_BLOCK_ROW_BYTES;
constexpr int NARROW_K_BLOCKS = ceil_div(NARROW_COLUMNS, 64);
constexpr int STAGE_BYTES = (2 + NARROW_K_BLOCKS) * K_BLOCK_BYTES;
static_assert(STAGE_COUNT * STAGE_BYTES == SHARED_BYTES, "the host computes the same size");

struct GradientOperand {
  const bf16* values;
  u64 row_multiplier;  // See `get_operand_row`.
  int column_count;
  int valid_column_count;  // Further columns are padding.
  int gradient_stride;     // The distance in the gradient between consecutive columns of this operand.
};

// The starts of the second and the third block of a block-diagonal gradient. A missing block starts past the end.
struct BlockStarts {
  int wide[2];
  int narrow[2];

  DEVICE bool is_on_diagonal(int wide_column, int narrow_column) const {
    return (wide_column >= wide[0]) + (wide_column >= wide[1]) ==
           (narrow_column >= narrow[0]) + (narrow_column >= narrow[1]);
  }
};

struct WeightGradientArguments {
  float* gradient;
  // Without the routing tables, the third grid dimension splits the rows evenly, and `gradient` holds partial sums.
  const u32* sorted_token_ids;
  const u32* expert_offsets;
  GradientOperand wide;
  GradientOperand narrow;
  int routed_token_count;
  BlockStarts block_starts;
  // Only with FUSE_LORA_B.
  const u32* lora_b;
  uint2* lora_partials;  // For each value of `blockIdx.y` and each sorted token, 16 ranks in the order of four lanes.
};

// The epilogue for a full weight matrix, whose rows are the columns of `wide`. Its column count is a multiple of 64.
template <int SIZE>
DEVICE void accumulate_vectorized(float* gradient, const float (&accumulators)[2][SIZE], const GradientOperand& wide,
                                  const GradientOperand& narrow) {
  UNROLL for (int first_column = 0; first_column < NARROW_COLUMNS; first_column += 64) {
    int column = blockIdx.x * NARROW_COLUMNS + first_column + get_lane_index() % 4 * 2;
    if (column >= narrow.valid_column_count) return;
    // A thread has two rows of each k-block. All loads precede the first store, so that they are in flight together.
    auto for_each_pair = [&](auto callback) {
      UNROLL for (int thread_row = 0; thread_row < 4; thread_row++) {
        int row =
            blockIdx.y * 128 + thread_row / 2 * 64 + threadIdx.x / 32 * 16 + thread_row % 2 * 8 + get_lane_index() / 4;
        auto pairs = reinterpret_cast<float2*>(
            offset_by_rows(gradient + column, min(row, wide.valid_column_count - 1), narrow.valid_column_count));
        UNROLL for (int i = 0; i < 8; i++) callback(thread_row, i, row < wide.valid_column_count, pairs + 4 * i);
      }
    };
    float2 previous[4][8];
    for_each_pair([&](int thread_row, int i, bool, float2* pair) { previous[thread_row][i] = __ldcs(pair); });
    for_each_pair([&](int thread_row, int i, bool is_valid, float2* pair) {
      const float* sums = accumulators[thread_row / 2] + first_column / 2 + 4 * i + thread_row % 2 * 2;
      if (is_valid) __stcs(pair, {previous[thread_row][i].x + sums[0], previous[thread_row][i].y + sums[1]});
    });
  }
}

KERNEL __launch_bounds__(32 * WARP_COUNT, 4 - NARROW_K_BLOCKS) weight_gradient(WeightGradientArguments args) {
  wait_for_previous_kernel();
  const GradientOperand& wide = args.wide;
  const GradientOperand& narrow = args.narrow;
  int group = blockIdx.z;
  int first_wide_column = blockIdx.y * 128;
  int first_narrow_column = blockIdx.x * NARROW_COLUMNS;
  auto get_group_start = [&](int group) {
    return args.expert_offsets ? int(args.expert_offsets[group])
                               : min(args.routed_token_count, group * ceil_div(args.routed_token_count, gridDim.z));
  };
  int start = get_group_start(group);
  int end = get_group_start(group + 1);
  int chunk_count = ceil_div(end - start, STAGE_ROWS);
  if (chunk_count == 0) return;

  auto load_routed_token = [&](int chunk) {
    int sorted_index = start + chunk * STAGE_ROWS + get_gathered_row<STAGE_ROWS, WARP_COUNT>();
    return sorted_index >= end ? -1 : args.sorted_token_ids ? int(args.sorted_token_ids[sorted_index]) : sorted_index;
  };
  auto get_stage = [](int chunk) { return get_shared_base() + chunk % STAGE_COUNT * STAGE_BYTES; };
  int next_routed_token = load_routed_token(0);
  auto prefetch_chunk = [&](int chunk) {
    if (chunk < chunk_count) {
      gather_tile_rows<STAGE_ROWS, 2, WARP_COUNT, true>(
          get_stage(chunk), wide.values + first_wide_column, wide.column_count,
          get_operand_row(next_routed_token, wide.row_multiplier), (wide.column_count - first_wide_column) / 8);
      gather_tile_rows<STAGE_ROWS, NARROW_K_BLOCKS, WARP_COUNT, true>(
          get_stage(chunk) + 2 * K_BLOCK_BYTES, narrow.values + first_narrow_column, narrow.column_count,
          get_operand_row(next_routed_token, narrow.row_multiplier),
          min(NARROW_COLUMNS, narrow.column_count - first_narrow_column) / 8);
      next_routed_token = load_routed_token(chunk + 1);
    }
    commit_copy_group();
  };

  float accumulators[2][NARROW_COLUMNS / 2] = {};
  for (int chunk = 0; chunk < STAGE_COUNT - 1; chunk++) prefetch_chunk(chunk);

  // The rows of LoRA's B for this block's columns of the wide operand.
  int k_step_count = min(128, wide.column_count - first_wide_column) / 16;
  Fragment lora_b[8];
  UNROLL for (int k_step = 0; k_step < 8 * FUSE_LORA_B; k_step++) {
    u32 tile = ((args.expert_offsets ? group * wide.column_count : 0) + first_wide_column) / 16 +
               min(k_step, k_step_count - 1);
    UNROLL for (int i = 0; i < 4; i++) {
      lora_b[k_step].registers[i] = offset_by_rows(args.lora_b, tile, 128)[32 * i + get_lane_index()];
    }
  }
  UNROLL for (int index = 0; index < 32 * FUSE_LORA_B; index++) {
    u32& pair = lora_b[index / 4].registers[index % 4];
    pair = transpose_matrix(index / 4 < k_step_count ? pair : 0);
  }

  for (int chunk = 0; chunk < chunk_count; chunk++) {
    wait_copy_groups<STAGE_COUNT - 2>();
    if (!WGMMA) prefetch_chunk(chunk + STAGE_COUNT - 1);
    if (FUSE_LORA_B) {
      // If the second k-block is out of bounds, the first k-block is multiplied by zeros instead.
      float lora_accumulators[2][8] = {};
      UNROLL for (int index = 0; index < 8; index++) {
        int k_block = index % 2;
        int k_step = index / 2;
        u32 source = get_stage(chunk) + (k_step_count > 4 ? k_block : 0) * K_BLOCK_BYTES;
        mma_sync(lora_accumulators[k_block], load_fragment<false>(source, threadIdx.x / 32 * 16, 16 * k_step),
                 lora_b[4 * k_block + k_step]);
      }
      Vec8 sums = generate_vec8([&](int i) { return lora_accumulators[0][i] + lora_accumulators[1][i]; });
      Fragment partials = convert_to_fragment(sums.values);
      UNROLL for (int half = 0; half < 2; half++) {
        int sorted_index = start + chunk * STAGE_ROWS + threadIdx.x / 32 * 16 + get_lane_index() / 4 + 8 * half;
        uint2* row = offset_by_rows(args.lora_partials, blockIdx.y * args.routed_token_count + sorted_index, 4);
        if (sorted_index < end) row[get_lane_index() % 4] = {partials.registers[half], partials.registers[half + 2]};
      }
    }
    Fragment wide_fragments[2][4];
    UNROLL for (int k_block = 0; k_block < 2; k_block++) {
      UNROLL for (int k_step = 0; k_step < 4; k_step++) {
        wide_fragments[k_block][k_step] =
            load_fragment<true>(get_stage(chunk) + k_block * K_BLOCK_BYTES, 16 * k_step, threadIdx.x / 32 * 16);
      }
      begin_mma(accumulators[k_block], wide_fragments[k_block]);
      multiply_fragments_by_columns<NARROW_COLUMNS>(accumulators[k_block], wide_fragments[k_block],
                                                    get_stage(chunk) + 2 * K_BLOCK_BYTES);
      commit_mma();
    }
    if (WGMMA) prefetch_chunk(chunk + STAGE_COUNT - 1);
    wait_mma<0>(accumulators);
  }

  float* gradient = args.gradient + u64(group) * wide.valid_column_count * narrow.valid_column_count;
#if NARROW_COLUMNS > 64
  accumulate_vectorized(gradient, accumulators, wide, narrow);
#else
  // The loads of a k-block have no branches and precede its first store, so that they are in flight together.
  UNROLL for (int k_block = 0; k_block < 2; k_block++) {
    auto for_each_accumulator = [&](auto callback) {
      UNROLL for (int index = 0; index < NARROW_COLUMNS / 2; index++) {
        int wide_column =
            first_wide_column + 64 * k_block + threadIdx.x / 32 * 16 + get_lane_index() / 4 + index / 2 % 2 * 8;
        int narrow_column = first_narrow_column + index / 4 * 8 + get_lane_index() % 4 * 2 + index % 2;
        bool is_valid = wide_column < wide.valid_column_count & narrow_column < narrow.valid_column_count &
                        args.block_starts.is_on_diagonal(wide_column, narrow_column);
        callback(accumulators[k_block][index], is_valid,
                 gradient + (wide_column * wide.gradient_stride + narrow_column * narrow.gradient_stride));
      }
    };
    for_each_accumulator([](float& accumulator, bool is_valid, float* address) {
      accumulator += __uint_as_float(load_bypass_l1_if(is_valid, address, 0));
    });
    for_each_accumulator([](float accumulator, bool is_valid, float* address) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(address),
                   "f"(accumulator), "r"(u32(is_valid)));
    });
  }
#endif
}
