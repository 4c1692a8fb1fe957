// Causal GQA for a batch with one token per sequence. Persistent blocks execute the tasks of `decode_plan.cu`, and
// `merge_attention_states` then merges the KV splits of the tokens that have more than one.
//
// The latency of a step is that of one warp's instructions. Therefore separate producer warps load the tiles, and a
// consumer warp computes 8 rows instead of 16.
#include "attention/decode_task.cuh"
#include "attention/gqa.cuh"
#include "attention/softmax.cuh"

// The stages follow the query tile in shared memory. A stage holds one tile of keys or of values.
struct TilePipeline : PipelineState<STAGES, ROW_TILE_BYTES + STAGES * KEY_TILE_BYTES> {
  DEVICE u32 get_tile() const { return get_shared_base() + ROW_TILE_BYTES + stage * KEY_TILE_BYTES; }
};
static_assert(ROW_TILE_BYTES + STAGES * (KEY_TILE_BYTES + 16) == SHARED_BYTES, "SHARED_BYTES must match this layout");

// The state of one head for one KV split: its accumulators, its maximum, its sum, and padding.
constexpr int STATE_FLOATS = HEAD_DIM + 4;

// Token `t` has the KV splits `split_offsets[t]..split_offsets[t + 1]` of `states`.
struct SplitStates {
  float* states;
  const int* split_offsets;

  DEVICE int get_split_count(int token) const { return split_offsets[token + 1] - split_offsets[token]; }
  DEVICE float* get_state(int token, int split, int head, const GqaHeads& heads) const {
    return offset_by_rows(states, (split_offsets[token] + split) * heads.query_head_count + head, STATE_FLOATS);
  }
};

struct DecodeAttentionArguments {
  bf16* output;
  float* logsumexp;
  const bf16* queries;
  const bf16* kv_cache;
  const DecodeTask* tasks;
  const int* task_count;  // In device memory, because it changes between replays of a graph.
  const u32* page_table;
  SplitStates splits;
  GqaHeads heads;
};

// Calls `callback(task, kv_head, is_first_task)` for each task of this block.
template <class Callback>
DEVICE void for_each_task(const DecodeAttentionArguments& args, Callback callback) {
  int work_item_count = make_warp_uniform(*args.task_count) * args.heads.kv_head_count;
  NO_UNROLL for (int iteration = 0;; iteration++) {
    int index = get_persistent_task_index(iteration);
    if (index >= work_item_count) return;
    callback(args.tasks[index / args.heads.kv_head_count], index % args.heads.kv_head_count, iteration == 0);
  }
}

// The producer loads the keys of a step before the values of the previous step. It reads the tasks and the page table
// before `wait_for_previous_kernel`, because the kernels that write them do not overlap with their successors.
DEVICE void run_producer(const DecodeAttentionArguments& args) {
  TilePipeline pipeline;
  for_each_task(args, [&](const DecodeTask& task, int kv_head, bool is_first_task) {
    int lane_table_index = task.table_indices[get_lane_index()];
    int lane_last_key = task.masks[get_lane_index()] % 256;
    int step_count = make_warp_uniform(task.step_count);
    auto load_slot = [&](int step) {
      int last_key = __shfl_sync(FULL_WARP_MASK, lane_last_key, step);
      return args.page_table[__shfl_sync(FULL_WARP_MASK, lane_table_index, step) +
                             min(get_gathered_row<TILE_KEYS, PRODUCER_WARPS>(), last_key)];
    };
    auto load_tile = [&](int cache_head, int slot) {
      pipeline.empty_barrier().wait(pipeline.phase ^ 1);
      gather_tile_rows<TILE_KEYS, HEAD_K_BLOCKS, PRODUCER_WARPS>(
          pipeline.get_tile(), args.kv_cache + cache_head * HEAD_DIM, 2 * args.heads.kv_head_count * HEAD_DIM, slot);
      pipeline.full_barrier().arrive_after_copies();
      pipeline.advance_stage();
    };
    int previous_slot = 0;
    int slot = load_slot(0);
    int next_slot = load_slot(1);
    if (is_first_task) wait_for_previous_kernel();
    NO_UNROLL for (int step = 0; step <= step_count; step++) {
      int prefetched_slot = load_slot(step + 2);
      if (step < step_count) load_tile(kv_head, slot);
      if (step > 0) load_tile(args.heads.kv_head_count + kv_head, previous_slot);
      previous_slot = slot;
      slot = next_slot;
      next_slot = prefetched_slot;
    }
  });
  // The asynchronous barrier arrivals belong to this thread, so it must not exit before they complete.
  asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void compute_task(const DecodeAttentionArguments& args, TilePipeline& pipeline, const DecodeTask& task,
                         int kv_head, bool is_first_task) {
  const GqaHeads& heads = args.heads;
  int lane_mask = task.masks[get_lane_index()];
  int step_count = make_warp_uniform(task.step_count);
  int split = task.split;
  int packed_row_count = task.member_count * heads.group_size;
  int packed_row = min(threadIdx.x / 4, packed_row_count - 1);
  int member = heads.get_token(packed_row);
  int token = task.first_row + member;
  int head = kv_head * heads.group_size + packed_row - member * heads.group_size;
  int query_index = token * heads.query_head_count + head;
  float* state = args.splits.get_split_count(token) > 1 ? args.splits.get_state(token, split, head, heads) : nullptr;
  if (is_first_task) wait_for_previous_kernel();
  gather_tile_rows<BLOCK_ROWS, HEAD_K_BLOCKS, WARPS>(
      get_shared_base(), args.queries, HEAD_DIM, __shfl_sync(FULL_WARP_MASK, query_index, get_lane_index() % 8 * 4));
  commit_copy_group();
  wait_copy_groups<0, 32 * WARPS>();

  OnlineSoftmax<1> softmax = OnlineSoftmax<1>::create_empty();
  float scale = heads.softmax_scale * LOG2_E;
  float scores[TILE_KEYS / 2];
  float corrections[1];
  Fragment probabilities[4];
  auto acquire_stage = [&] {
    TilePipeline stage = pipeline;
    pipeline.advance_stage();
    stage.full_barrier().wait(stage.phase);
    return stage;
  };
  auto issue_score_mma = [&](const TilePipeline& keys) {
    UNROLL for (float& score : scores) score = 0;
    begin_mma(scores);
    multiply_shared_tiles<BLOCK_ROWS, HEAD_DIM>(scores, get_shared_base(), keys.get_tile());
    commit_mma();
  };
  auto update_softmax = [&](const TilePipeline& keys, int step) {
    keys.empty_barrier().arrive();
    int mask = __shfl_sync(FULL_WARP_MASK, lane_mask, step);
    apply_causal_mask(scores, {mask / 256 == ALL_MEMBERS || mask / 256 == member ? mask % 256 : -1});
    return softmax.update_online_softmax(scores, scale, corrections);
  };
  auto issue_value_mma = [&](const TilePipeline& values) {
    begin_mma(softmax.accumulators, probabilities);
    multiply_fragments_by_columns<HEAD_DIM>(softmax.accumulators, probabilities, values.get_tile());
    commit_mma();
  };

  TilePipeline first_keys = acquire_stage();
  issue_score_mma(first_keys);
  wait_mma<0>(scores);
  softmax.prepare_value_mma(update_softmax(first_keys, 0), corrections, scores, probabilities);
  // The softmax of a step overlaps with the value MMA of the previous step.
  NO_UNROLL for (int step = 1; step < step_count; step++) {
    TilePipeline keys = acquire_stage();
    TilePipeline values = acquire_stage();
    issue_score_mma(keys);
    issue_value_mma(values);
    wait_mma<1>(scores);
    bool needs_rescale = update_softmax(keys, step);
    fence_registers(scores);
    // This barrier has already completed. Its branch keeps the compiler from moving the softmax below the next wait.
    values.full_barrier().wait(values.phase);
    wait_mma<0>(softmax.accumulators);
    values.empty_barrier().arrive();
    softmax.prepare_value_mma(needs_rescale, corrections, scores, probabilities);
  }
  TilePipeline last_values = acquire_stage();
  issue_value_mma(last_values);
  wait_mma<0>(softmax.accumulators);
  last_values.empty_barrier().arrive();
  softmax.reduce_row_sums();

  if (threadIdx.x / 4 >= packed_row_count) return;
  const float* accumulators = softmax.accumulators;
  if (state) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4) {
      *reinterpret_cast<float2*>(state + get_accumulator_column(i)) = {accumulators[i], accumulators[i + 1]};
    }
    if (get_lane_index() % 4 == 0)
      *reinterpret_cast<float2*>(state + HEAD_DIM) = {softmax.row_max[0], softmax.row_sum[0]};
    return;
  }
  softmax.normalize_accumulators();
  bf16* output = offset_by_rows(args.output, query_index, HEAD_DIM);
  UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 4) {
    *reinterpret_cast<u32*>(output + get_accumulator_column(i)) = pack_bf16x2(accumulators[i], accumulators[i + 1]);
  }
  if (get_lane_index() % 4 == 0) {
    args.logsumexp[query_index] = compute_logsumexp(softmax.row_max[0], softmax.row_sum[0], scale);
  }
}

KERNEL __launch_bounds__(32 * (WARPS + PRODUCER_WARPS), 2)
    decode_attention(const __grid_constant__ DecodeAttentionArguments args) {
  if (threadIdx.x < STAGES) {
    TilePipeline stage{{int(threadIdx.x)}};
    stage.full_barrier().init(32 * PRODUCER_WARPS);
    stage.empty_barrier().init(32 * WARPS);
  }
  __syncthreads();
  if (get_warp_index() >= WARPS) return run_producer(args);
  TilePipeline pipeline;
  for_each_task(args, [&](const DecodeTask& task, int kv_head, bool is_first_task) {
    compute_task(args, pipeline, task, kv_head, is_first_task);
    __syncwarp();
  });
}

struct MergeAttentionStatesArguments {
  bf16* output;
  float* logsumexp;
  SplitStates splits;
  GqaHeads heads;
};

// A block handles several heads of one token, and a thread two output elements.
KERNEL merge_attention_states(MergeAttentionStatesArguments args) {
  constexpr int LOADS_IN_FLIGHT = 8;
  const GqaHeads& heads = args.heads;
  int token = blockIdx.x;
  int head = (blockIdx.y * blockDim.x + threadIdx.x) / (HEAD_DIM / 2);
  int pair = threadIdx.x % (HEAD_DIM / 2);
  int split_count = args.splits.get_split_count(token);
  const float* first_state = args.splits.get_state(token, 0, head, heads);
  wait_for_previous_kernel();
  if (split_count == 1 || head >= heads.query_head_count) return;
  float scale = heads.softmax_scale * LOG2_E;
  float row_max = INITIAL_ROW_MAX;
  float row_sum = 0;
  float2 accumulators = {};
  NO_UNROLL for (int first_split = 0; first_split < split_count; first_split += LOADS_IN_FLIGHT) {
    float2 values[LOADS_IN_FLIGHT];
    float2 max_and_sum[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      auto state = reinterpret_cast<const float2*>(
          offset_by_rows(first_state, min(first_split + i, split_count - 1), heads.query_head_count * STATE_FLOATS));
      values[i] = state[pair];
      max_and_sum[i] = state[HEAD_DIM / 2];
    }
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      if (first_split + i >= split_count) break;
      SplitMerger merger(row_max, max_and_sum[i].x, scale);
      row_max = merger.row_max;
      row_sum = merger.merge_values(row_sum, max_and_sum[i].y);
      accumulators = {merger.merge_values(accumulators.x, values[i].x),
                      merger.merge_values(accumulators.y, values[i].y)};
    }
  }
  int query_index = token * heads.query_head_count + head;
  float inverse_sum = 1.0f / row_sum;
  reinterpret_cast<u32*>(offset_by_rows(args.output, query_index, HEAD_DIM))[pair] =
      pack_bf16x2(accumulators.x * inverse_sum, accumulators.y * inverse_sum);
  if (pair == 0) args.logsumexp[query_index] = compute_logsumexp(row_max, row_sum, scale);
}
