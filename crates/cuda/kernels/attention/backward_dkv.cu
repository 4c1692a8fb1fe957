// The key and value gradients of GQA: partial sums per task, then their reduction in task order.
#include "attention/backward.cuh"

// Up to BLOCK_ROWS keys of one segment, and a range of the packed query rows that attend to them. So many rows attend
// to a shared prefix that its keys have several consecutive tasks.
struct KeyTask {
  int first_key;
  int end_key;
  int first_packed_row;
  int end_packed_row;
  int preceding_key_count;  // The total number of keys in all preceding tasks.

  // Returns the element offset of the task's partial sums for `kv_head`.
  DEVICE u64 get_partials_offset(int kv_head, const GqaHeads& heads) const {
    return (u64(preceding_key_count) * heads.kv_head_count + kv_head * (end_key - first_key)) * 2 * HEAD_DIM;
  }
};

struct AttentionBackwardDkvArguments {
  float* partials;
  const float* negative_deltas;
  const bf16* output_gradient;
  const float* logsumexp;
  const bf16* queries;
  const bf16* kv_cache;
  const KeyTask* tasks;
  const u32* launch_order;
  GqaHeads heads;
};

enum QueryStatistic { LOGSUMEXP, NEGATIVE_DELTA, STATISTIC_COUNT };

// The score matrix is transposed here: its rows are keys, and the 64 columns of a tile are queries.
KERNEL __launch_bounds__(32 * WARPS, 8 / WARPS) attention_backward_dkv(AttentionBackwardDkvArguments args) {
  constexpr int TILE_QUERIES = TILE_KEYS;
  const GqaHeads& heads = args.heads;
  int kv_head = blockIdx.x % heads.kv_head_count;
  KeyTask task = args.tasks[args.launch_order[blockIdx.x / heads.kv_head_count]];
  wait_for_previous_kernel();

  u32 key_tile = get_shared_base();
  u32 value_tile = key_tile + ROW_TILE_BYTES;
  int key = min(task.first_key + get_gathered_row<BLOCK_ROWS, WARPS>(), task.end_key - 1);
  int cache_stride = 2 * heads.kv_head_count * HEAD_DIM;
  gather_tile_rows<BLOCK_ROWS, HEAD_K_BLOCKS, WARPS>(key_tile, args.kv_cache + kv_head * HEAD_DIM, cache_stride, key);
  gather_tile_rows<BLOCK_ROWS, HEAD_K_BLOCKS, WARPS>(
      value_tile, args.kv_cache + (heads.kv_head_count + kv_head) * HEAD_DIM, cache_stride, key);

  auto get_stage = [&](u32 tile) { return get_shared_base() + STAGES_OFFSET + tile % STAGES * 2 * KEY_TILE_BYTES; };
  auto get_statistics = [&](u32 tile) {
    return get_shared_base() + STATISTICS_OFFSET + tile % STAGES * 2 * TILE_QUERIES * 4;
  };
  int tile_count = make_warp_uniform(ceil_div(task.end_packed_row - task.first_packed_row, TILE_QUERIES));
  auto load_tile = [&](int tile) {
    if (tile < tile_count) {
      int row = get_gathered_row<TILE_QUERIES, WARPS>();
      int statistic = get_lane_index() / (TILE_QUERIES / WARPS);
      int index = heads.get_query_index(min(task.first_packed_row + tile * TILE_QUERIES + row, task.end_packed_row - 1),
                                        kv_head);
      gather_tile_rows<TILE_QUERIES, HEAD_K_BLOCKS, WARPS>(get_stage(tile), args.queries, HEAD_DIM, index);
      gather_tile_rows<TILE_QUERIES, HEAD_K_BLOCKS, WARPS>(get_stage(tile) + KEY_TILE_BYTES, args.output_gradient,
                                                           HEAD_DIM, index);
      if (statistic < STATISTIC_COUNT) {
        cp_async_4(get_statistics(tile) + (statistic * TILE_QUERIES + row) * 4,
                   (statistic != LOGSUMEXP ? args.negative_deltas : args.logsumexp) + index);
      }
    }
    commit_copy_group();
  };

  // A warpgroup skips the tiles whose queries attend to none of its keys.
  int warpgroup_first_key = task.first_key + get_warp_index() / 4 * 64;
  int first_tile =
      make_warp_uniform(warpgroup_first_key < task.end_key
                            ? (warpgroup_first_key * heads.group_size - task.first_packed_row) / TILE_QUERIES
                            : tile_count);
  float scale = heads.softmax_scale * LOG2_E;
  float key_accumulators[HEAD_DIM / 2] = {};
  float value_accumulators[HEAD_DIM / 2] = {};
  constexpr int PREFETCH_DEPTH = STAGES - 1 - LAG;
  for (int tile = 0; tile < PREFETCH_DEPTH; tile++) load_tile(tile);
  bool is_delayed = is_delayed_warp();
  if (is_delayed) {
    wait_copy_groups<PREFETCH_DEPTH - 1>();
    load_tile(PREFETCH_DEPTH);
  }
  NO_UNROLL for (int tile = 0; tile < tile_count; tile++) {
    if (!is_delayed) wait_copy_groups<PREFETCH_DEPTH - 1>();
    if (tile < first_tile) {
      if (is_delayed) wait_copy_groups<PREFETCH_DEPTH - 1>();
      load_tile(tile + PREFETCH_DEPTH + is_delayed);
      continue;
    }
    u32 query_tile = get_stage(tile);
    u32 output_gradient_tile = query_tile + KEY_TILE_BYTES;
    auto read_statistic = [&](QueryStatistic statistic, int index) {
      float2 pair = access_shared<float2>(get_statistics(tile) +
                                          (statistic * TILE_QUERIES + get_accumulator_column(index & ~1)) * 4);
      return index % 2 ? pair.y : pair.x;
    };
    float scores[TILE_QUERIES / 2] = {};
    // The gradients of the probabilities, minus the delta of their query.
    float centered_gradients[TILE_QUERIES / 2];
    UNROLL for (int index = 0; index < TILE_QUERIES / 2; index++) {
      centered_gradients[index] = read_statistic(NEGATIVE_DELTA, index);
    }
    begin_mma(scores, centered_gradients);
    multiply_shared_tiles<BLOCK_ROWS, HEAD_DIM>(scores, key_tile, query_tile);
    commit_mma();
    multiply_shared_tiles<BLOCK_ROWS, HEAD_DIM, true>(centered_gradients, value_tile, output_gradient_tile);
    commit_mma();
    if (is_delayed) wait_copy_groups<PREFETCH_DEPTH - 1>();
    load_tile(tile + PREFETCH_DEPTH + is_delayed);
    wait_mma<1>(scores);

    int first_unmasked_column =
        (task.first_key + get_accumulator_row(0)) * heads.group_size - task.first_packed_row - tile * TILE_QUERIES;
    int end_column = task.end_packed_row - task.first_packed_row - tile * TILE_QUERIES;
    if (first_unmasked_column + 8 * heads.group_size > 0 || end_column < TILE_QUERIES) {
      UNROLL for (int index = 0; index < TILE_QUERIES / 2; index++) {
        bool precedes_key =
            get_accumulator_column(index) < first_unmasked_column + index / 2 % 2 * 8 * heads.group_size;
        if (precedes_key || get_accumulator_column(index) >= end_column) scores[index] = NEGATIVE_INFINITY;
      }
    }
    // Each MMA runs while the operand of the next one is computed.
    Fragment probabilities[4];
    Fragment score_gradient_fragments[4];
    UNROLL for (int index = 0; index < TILE_QUERIES / 2; index++) {
      scores[index] = fast_exp2(fmaf(scores[index], scale, -read_statistic(LOGSUMEXP, index)));
    }
    UNROLL for (int step = 0; step < 4; step++) probabilities[step] = convert_to_fragment(scores + 8 * step);
    begin_mma(value_accumulators, probabilities);
    multiply_fragments_by_columns<HEAD_DIM>(value_accumulators, probabilities, output_gradient_tile);
    commit_mma();
    wait_mma<1>(centered_gradients);
    float score_gradients[TILE_QUERIES / 2];
    UNROLL for (int index = 0; index < TILE_QUERIES / 2; index++) {
      score_gradients[index] = centered_gradients[index] * scores[index];
    }
    UNROLL for (int step = 0; step < 4; step++) {
      score_gradient_fragments[step] = convert_to_fragment(score_gradients + 8 * step);
    }
    begin_mma(key_accumulators, score_gradient_fragments);
    multiply_fragments_by_columns<HEAD_DIM>(key_accumulators, score_gradient_fragments, query_tile);
    commit_and_wait_mma(key_accumulators, value_accumulators);
  }

  if (LAG && !is_delayed) __syncthreads();
  float* task_partials = args.partials + task.get_partials_offset(kv_head, heads);
  UNROLL for (int index = 0; index < HEAD_DIM / 2; index += 2) {
    int row = get_accumulator_row(index / 2 % 2);
    if (task.first_key + row >= task.end_key) continue;
    float2* destination = reinterpret_cast<float2*>(task_partials + row * 2 * HEAD_DIM + get_accumulator_column(index));
    destination[0] = {key_accumulators[index] * heads.softmax_scale, key_accumulators[index + 1] * heads.softmax_scale};
    destination[HEAD_DIM / 2] = {value_accumulators[index], value_accumulators[index + 1]};
  }
}

struct ReduceDkvPartialsArguments {
  bf16* qkv_gradient;
  const float* partials;
  const KeyTask* tasks;
  int task_count;
  GqaHeads heads;
};

// A thread handles eight elements of one key. The blocks of a key's first task sum all of that key's tasks, and the
// blocks of its other tasks exit.
KERNEL reduce_dkv_partials(ReduceDkvPartialsArguments args) {
  wait_for_previous_kernel();
  const GqaHeads& heads = args.heads;
  const KeyTask* tasks = args.tasks;
  int first_task = blockIdx.x / heads.kv_head_count;
  int kv_head = blockIdx.x % heads.kv_head_count;
  int offset = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  int first_key = tasks[first_task].first_key;
  int key = first_key + offset / (2 * HEAD_DIM);
  if ((first_task > 0 && tasks[first_task - 1].first_key == first_key) || key >= tasks[first_task].end_key) return;
  Vec8 sum = {};
  for (int task = first_task; task < args.task_count && tasks[task].first_key == first_key; task++) {
    sum = sum + load_vec8(args.partials + tasks[task].get_partials_offset(kv_head, heads) + offset);
  }
  int head = heads.query_head_count + offset / HEAD_DIM % 2 * heads.kv_head_count + kv_head;
  store_vec8(args.qkv_gradient + (u64(key) * (heads.query_head_count + 2 * heads.kv_head_count) + head) * HEAD_DIM +
                 offset % HEAD_DIM,
             sum);
}
