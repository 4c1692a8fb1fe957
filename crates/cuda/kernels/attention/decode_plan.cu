// Builds the task list of decode attention on the device, once per step, so that host work does not grow with the
// context length. The partition into tasks affects only speed: every partition gives bitwise identical results.
//
// Merging rows that share a prefix into one task saves reads, but makes that task longer. So `plan_decode_candidates`
// merges neighboring rows greedily under each of several limits on a task's steps, and `write_decode_tasks` selects the
// candidate with the lowest estimated time and writes its tasks, longest first. In both kernels a block handles one KV
// split of all rows, and each of its 32 warps a contiguous range of rows.
#include "common/common.cuh"
#include "attention/decode_task.cuh"

constexpr int SPLIT_TILES = SPLIT_KEYS / TILE_KEYS;
constexpr int PLAN_WARPS = 32;
constexpr int CANDIDATE_COUNT = 32;
static_assert(MAX_TASK_STEPS == 32, "a lane handles one step of a task, or one histogram bucket");
static_assert(SPLIT_TILES <= MAX_TASK_STEPS, "the split of a single row must fit in a task");

struct DecodeRow {
  int table_offset;
  int sequence_length;
  // The number of leading full tiles that have the same slots as in the previous row; 0 for the first row.
  int shared_tile_count;
};

// The task that starts at a row under one candidate. All fields are 0 if no task starts there.
struct alignas(4) TaskShape {
  u8 member_count;
  u8 shared_tile_count;
  u8 step_count;
};
static_assert(sizeof(TaskShape) == sizeof(u32), "the host allocates one u32 per shape");

struct DecodePlanOperands {
  DecodeTask* tasks;
  int* task_count;
  TaskShape* shapes;  // [split][row][candidate]
  u32* histograms;    // [split][candidate][bucket]: the number of tasks with MAX_TASK_STEPS - bucket steps.
  const DecodeRow* rows;
  int row_count;
  int max_member_count;
  int kv_head_count;
  int saturating_block_count;  // The number of concurrent attention blocks that saturates the memory system.
};

// Returns how many of the first `tile_count` tiles of a sequence lie in this block's split.
DEVICE int count_tiles_in_split(int tile_count) {
  return min(max(tile_count - int(blockIdx.x) * SPLIT_TILES, 0), SPLIT_TILES);
}

// The tiles of one row within this block's split.
struct SplitTiles {
  int count;
  int shared_count;
};

// Rows past the end of the batch have no tiles.
DEVICE SplitTiles load_split_tiles(const DecodePlanOperands& plan, int row) {
  if (row >= plan.row_count) return {};
  return {count_tiles_in_split(ceil_div(plan.rows[row].sequence_length, TILE_KEYS)),
          count_tiles_in_split(plan.rows[row].shared_tile_count)};
}

DEVICE TaskShape& get_task_shape(const DecodePlanOperands& plan, int row, int candidate) {
  return plan.shapes[(u64(blockIdx.x) * plan.row_count + row) * CANDIDATE_COUNT + candidate];
}

struct RowRange {
  int first;
  int end;
};

DEVICE RowRange get_warp_rows(int row_count) {
  int rows_per_warp = ceil_div(row_count, PLAN_WARPS);
  int first = threadIdx.x / 32 * rows_per_warp;
  return {first, min(first + rows_per_warp, row_count)};
}

struct PlanDecodeCandidatesArguments {
  DecodePlanOperands plan;
};

// Each lane evaluates one candidate. A run is a maximal range of rows that each share a tile of this split with the
// previous row. No task crosses a run boundary, so a warp handles the runs that start in its rows, to their end.
KERNEL __launch_bounds__(32 * PLAN_WARPS) plan_decode_candidates(PlanDecodeCandidatesArguments args) {
  const DecodePlanOperands& plan = args.plan;
  // The padding column avoids bank conflicts.
  __shared__ u32 histogram[CANDIDATE_COUNT][MAX_TASK_STEPS + 1];
  histogram[threadIdx.x / 32][get_lane_index()] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  int candidate = get_lane_index();
  int max_step_count = min(2 * candidate, MAX_TASK_STEPS);
  RowRange warp_rows = get_warp_rows(plan.row_count);
  int row = warp_rows.first;
  while (row < warp_rows.end && load_split_tiles(plan, row).shared_count > 0) row++;

  if (row < warp_rows.end) {
    // The task that the next row may join.
    int first_row = row;
    int member_count = 0;
    int shared_tile_count = 0;
    int step_count = 0;
    auto finish_task = [&] {
      get_task_shape(plan, first_row, candidate) = {u8(member_count), u8(shared_tile_count), u8(step_count)};
      if (step_count > 0) atomicAdd(&histogram[candidate][MAX_TASK_STEPS - step_count], 1);
    };
    NO_UNROLL for (SplitTiles tiles = load_split_tiles(plan, row); row < warp_rows.end || tiles.shared_count > 0;
                   row++) {
      SplitTiles next_tiles = load_split_tiles(plan, row + 1);
      int merged_shared_count = min(tiles.shared_count, shared_tile_count);
      // A tile that the new row does not share becomes one step for each of the existing members.
      int merged_step_count = step_count + (member_count - 1) * (shared_tile_count - merged_shared_count) +
                              tiles.count - merged_shared_count;
      bool saves_steps = tiles.shared_count > 0 && merged_step_count < step_count + tiles.count;
      if (saves_steps && member_count < plan.max_member_count && merged_step_count <= max(max_step_count, step_count)) {
        get_task_shape(plan, row, candidate) = {};
        member_count++;
        shared_tile_count = merged_shared_count;
        step_count = merged_step_count;
      } else {
        finish_task();
        first_row = row;
        member_count = tiles.count > 0;
        shared_tile_count = tiles.count;
        step_count = tiles.count;
      }
      tiles = next_tiles;
    }
    finish_task();
  }
  __syncthreads();
  plan.histograms[blockIdx.x * blockDim.x + threadIdx.x] = histogram[threadIdx.x / 32][get_lane_index()];
}

// The warp writes one task, and each lane one of its steps. Steps past `step_count` are zeros, which makes the page
// table lookups that the attention kernel issues ahead of time valid.
DEVICE void write_task(DecodeTask& task, const DecodePlanOperands& plan, int first_row, TaskShape shape) {
  int step = get_lane_index();
  int table_index = 0;
  int mask = 0;
  if (step < shape.step_count) {
    int member = 0;
    int tile = step;
    for (int tile_count; tile >= (tile_count = load_split_tiles(plan, first_row + member).count); member++) {
      tile -= tile_count - shape.shared_tile_count;
    }
    DecodeRow row = plan.rows[first_row + member];
    int position = blockIdx.x * SPLIT_KEYS + tile * TILE_KEYS;
    int last_key = min(row.sequence_length - position, TILE_KEYS) - 1;
    table_index = row.table_offset + position;
    mask = last_key + 256 * (step < shape.shared_tile_count ? ALL_MEMBERS : member);
  }
  task.table_indices[step] = table_index;
  task.masks[step] = mask;
  if (step == 0) {
    task.first_row = first_row;
    task.member_count = shape.member_count;
    task.split = blockIdx.x;
    task.step_count = shape.step_count;
  }
}

struct WriteDecodeTasksArguments {
  DecodePlanOperands plan;
};

// A counting sort by descending step count, then by split, then by row. Tasks that read the same prefix therefore stay
// adjacent, run concurrently, and share it through the L2 cache. Lane `bucket` tracks one histogram bucket throughout.
KERNEL __launch_bounds__(32 * PLAN_WARPS) write_decode_tasks(WriteDecodeTasksArguments args) {
  const DecodePlanOperands& plan = args.plan;
  static_assert(CANDIDATE_COUNT == PLAN_WARPS, "a warp estimates the time of one candidate");
  __shared__ u32 estimated_times[CANDIDATE_COUNT];
  __shared__ u32 first_indices[CANDIDATE_COUNT][MAX_TASK_STEPS];
  __shared__ u32 counts_by_warp[PLAN_WARPS][MAX_TASK_STEPS];
  wait_for_previous_kernel();
  int warp = threadIdx.x / 32;
  int bucket = get_lane_index();
  int bucket_step_count = MAX_TASK_STEPS - bucket;

  // Every block repeats the selection, which is cheaper than a third launch.
  u32 total_count = 0;
  u32 earlier_split_count = 0;
  for (int split = 0; split < gridDim.x; split++) {
    u32 count = plan.histograms[split * blockDim.x + threadIdx.x];
    total_count += count;
    if (split < blockIdx.x) earlier_split_count += count;
  }
  u32 bucket_end = warp_inclusive_sum(total_count);
  first_indices[warp][bucket] = bucket_end - total_count + earlier_split_count;
  // Attention takes as long as its longest task or as all its reads, whichever is longer.
  u32 max_step_count = __reduce_max_sync(FULL_WARP_MASK, u32(total_count > 0 ? bucket_step_count : 0));
  u32 total_step_count = __reduce_add_sync(FULL_WARP_MASK, total_count * bucket_step_count);
  if (bucket == 0) {
    estimated_times[warp] = max(max_step_count * plan.saturating_block_count, total_step_count * plan.kv_head_count);
  }
  __syncthreads();
  u32 time = estimated_times[get_lane_index()];
  int candidate = __ffs(__ballot_sync(FULL_WARP_MASK, time == __reduce_min_sync(FULL_WARP_MASK, time))) - 1;
  if (blockIdx.x == 0 && warp == candidate && bucket == MAX_TASK_STEPS - 1) *plan.task_count = bucket_end;

  RowRange warp_rows = get_warp_rows(plan.row_count);
  u32 warp_count = 0;
  for (int row = warp_rows.first; row < warp_rows.end; row++) {
    warp_count += get_task_shape(plan, row, candidate).step_count == bucket_step_count;
  }
  counts_by_warp[warp][bucket] = warp_count;
  __syncthreads();
  u32 next_index = first_indices[candidate][bucket];
  for (int earlier_warp = 0; earlier_warp < warp; earlier_warp++) next_index += counts_by_warp[earlier_warp][bucket];

  NO_UNROLL for (int row = warp_rows.first; row < warp_rows.end; row++) {
    TaskShape shape = get_task_shape(plan, row, candidate);
    if (shape.step_count == 0) continue;
    write_task(plan.tasks[__shfl_sync(FULL_WARP_MASK, next_index, MAX_TASK_STEPS - shape.step_count)], plan, row,
               shape);
    next_index += shape.step_count == bucket_step_count;
  }
}
