// Sorting routed tokens by expert, restricting them to a rank's experts, and combining the experts' outputs.
#include "common/common.cuh"

// The row index of a routed token whose expert is on another rank.
constexpr u32 NOT_LOCAL = 0xFFFFFFFF;

struct SortTokensByExpertArguments {
  u32* sorted_token_ids;
  u32* expert_offsets;
  const u32* topk_ids;
  int routed_token_count;
};

// A block lists the routed tokens of one expert, in ascending order. A warp scans a contiguous range of `topk_ids` in
// tiles of TILE_ROWS rows of ROW_LENGTH elements, and a lane reads four consecutive elements of each row.
KERNEL __launch_bounds__(1024) sort_tokens_by_expert(SortTokensByExpertArguments args) {
  __shared__ u32 match_counts[32];
  wait_for_previous_kernel();
  constexpr int ROW_LENGTH = 128;
  constexpr int TILE_ROWS = 8;
  constexpr int TILE_LENGTH = ROW_LENGTH * TILE_ROWS;
  u32 expert = blockIdx.x;
  u32 warp = threadIdx.x / 32;
  u32 warp_count = blockDim.x / 32;
  u32 lower_expert_count = 0;
  u32 match_count = 0;
  u32 match_mask = 0;
  int range_length = ceil_div(args.routed_token_count, 4 * blockDim.x) * ROW_LENGTH;
  int first = warp * range_length;
  int end = min(args.routed_token_count, first + range_length);
  // Returns one bit for each of the lane's elements that equals `expert`, and counts those of lower experts.
  auto scan_tile = [&](int tile_start) {
    uint4 ids[TILE_ROWS];
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
      int index = tile_start + row * ROW_LENGTH + 4 * get_lane_index();
      ids[row] = index + 4 <= end ? *reinterpret_cast<const uint4*>(args.topk_ids + index) : uint4{~0u, ~0u, ~0u, ~0u};
    }
    u32 mask = 0;
    auto compare_id = [&](u32 id, int bit) {
      lower_expert_count += id < expert;
      mask |= u32(id == expert) << bit;
    };
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
      compare_id(ids[row].x, 4 * row);
      compare_id(ids[row].y, 4 * row + 1);
      compare_id(ids[row].z, 4 * row + 2);
      compare_id(ids[row].w, 4 * row + 3);
    }
    // `routed_token_count` need not be a multiple of four.
    int tail_offset = end / 4 * 4 - tile_start;
    if (tail_offset < TILE_LENGTH && tail_offset % ROW_LENGTH == 4 * get_lane_index()) {
      NO_UNROLL for (int index = tile_start + tail_offset; index < end; index++) {
        compare_id(args.topk_ids[index], tail_offset / ROW_LENGTH * 4 + index % 4);
      }
    }
    return mask;
  };
  NO_UNROLL for (int tile_start = first; tile_start < end; tile_start += TILE_LENGTH) {
    match_mask = scan_tile(tile_start);
    match_count += __popc(match_mask);
  }
  match_count = __reduce_add_sync(FULL_WARP_MASK, match_count);
  if (get_lane_index() == 0) match_counts[warp] = match_count;
  u32 output_index = block_reduce<SumOp>(lower_expert_count);
  output_index += __reduce_add_sync(FULL_WARP_MASK, get_lane_index() < warp ? match_counts[get_lane_index()] : 0);

  NO_UNROLL for (int tile_start = first; tile_start < end; tile_start += TILE_LENGTH) {
    if (range_length > TILE_LENGTH) match_mask = scan_tile(tile_start);
    // Byte `row` of each of these counters belongs to that row of the tile.
    u64 lane_counts = 0;
    UNROLL for (int row = 0; row < TILE_ROWS; row++) lane_counts |= u64(__popc(match_mask >> 4 * row & 15)) << 8 * row;
    u64 preceding_counts = warp_inclusive_sum(lane_counts);
    u64 row_totals = __shfl_sync(FULL_WARP_MASK, preceding_counts, 31);
    preceding_counts -= lane_counts;
    NO_UNROLL for (int lane_start = tile_start + 4 * get_lane_index(); row_totals; lane_start += ROW_LENGTH) {
      u32 lane_output_index = output_index + u8(preceding_counts);
      for (u32 remaining = match_mask & 15; remaining; remaining &= remaining - 1) {
        args.sorted_token_ids[lane_output_index++] = lane_start + __ffs(remaining) - 1;
      }
      output_index += u8(row_totals);
      row_totals >>= 8;
      preceding_counts >>= 8;
      match_mask >>= 4;
    }
  }
  if (threadIdx.x == 0 && expert == 0) args.expert_offsets[0] = 0;
  if (get_lane_index() == 0 && warp == warp_count - 1) args.expert_offsets[expert + 1] = output_index;
}

struct SelectLocalRoutingArguments {
  u32* row_indices;
  u32* local_expert_offsets;
  // These three are null unless the local rows are packed.
  u32* packed_sorted_token_ids;
  u32* packed_token_indices;
  float* packed_topk_weights;
  const u32* sorted_token_ids;
  const u32* expert_offsets;  // Starts at the first local expert.
  const float* topk_weights;
  int routed_token_count;
  int top_k;
  int local_expert_count;
};

// A thread handles one element of `sorted_token_ids`, of which the local experts have a contiguous range. If that range
// is empty, the first local expert gets one dummy routed token.
KERNEL select_local_routing(SelectLocalRoutingArguments args) {
  wait_for_previous_kernel();
  u32 index = get_global_thread_index();
  u32 first = args.expert_offsets[0];
  u32 end = args.expert_offsets[args.local_expert_count];
  bool is_packed = args.packed_sorted_token_ids;
  if (index <= args.local_expert_count) {
    args.local_expert_offsets[index] = first == end ? index > 0 : args.expert_offsets[index] - (is_packed ? first : 0);
  }
  if (index >= args.routed_token_count) return;
  u32 routed_token = args.sorted_token_ids[index];
  bool is_local = first <= index && index < end;
  args.row_indices[routed_token] = !is_local ? NOT_LOCAL : is_packed ? index - first : routed_token;
  if (is_packed && (is_local || (first == end && index == 0))) {
    u32 row = is_local ? index - first : 0;
    args.packed_sorted_token_ids[row] = row;
    args.packed_token_indices[row] = routed_token / args.top_k;
    args.packed_topk_weights[row] = is_local ? args.topk_weights[routed_token] : 0;
  }
}

struct CombineExpertOutputsArguments {
  bf16* output;
  const bf16* expert_outputs;
  const u32* row_indices;
  int top_k;
  int column_count;
};

// A block sums the local rows of one token, best expert first.
KERNEL combine_expert_outputs(CombineExpertOutputsArguments args) {
  constexpr int LOADS_IN_FLIGHT = 4;
  wait_for_previous_kernel();
  NO_UNROLL for (int column = threadIdx.x * 8; column < args.column_count; column += blockDim.x * 8) {
    Vec8 sum = {};
    NO_UNROLL for (int first = 0; first < args.top_k; first += LOADS_IN_FLIGHT) {
      uint4 terms[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        u32 row = first + i < args.top_k ? args.row_indices[blockIdx.x * args.top_k + (first + i)] : NOT_LOCAL;
        terms[i] = row == NOT_LOCAL
                       ? uint4{}
                       : *reinterpret_cast<const uint4*>(args.expert_outputs + u64(row) * args.column_count + column);
      }
      UNROLL for (uint4 term : terms) sum = sum + unpack_bf16x8(term);
    }
    store_vec8(args.output + u64(blockIdx.x) * args.column_count + column, sum);
  }
}

struct GatherRoutedValuesArguments {
  float* output;
  const float* local_values;
  const u32* row_indices;
  int routed_token_count;
};

KERNEL gather_routed_values(GatherRoutedValuesArguments args) {
  wait_for_previous_kernel();
  u64 routed_token = get_global_thread_index();
  if (routed_token >= args.routed_token_count) return;
  u32 row = args.row_indices[routed_token];
  args.output[routed_token] = row == NOT_LOCAL ? 0 : args.local_values[row];
}

struct AddSharedExpertOutputArguments {
  bf16* expert_outputs;
  const bf16* shared_output;
  int rows_per_token;
  int column_count;
};

// A block adds one token's row of `shared_output` to the first of its rows of `expert_outputs`.
KERNEL add_shared_expert_output(AddSharedExpertOutputArguments args) {
  wait_for_previous_kernel();
  u64 row_offset = u64(blockIdx.x) * args.column_count;
  for (int column = threadIdx.x * 8; column < args.column_count; column += blockDim.x * 8) {
    bf16* destination = args.expert_outputs + row_offset * args.rows_per_token + column;
    store_vec8(destination, load_vec8(destination) + load_vec8(args.shared_output + row_offset + column));
  }
}
