// The query gradient of GQA. Blocks are persistent, and look up their next task while they compute the current one.
#include "attention/backward.cuh"

struct AttentionBackwardDqArguments {
  bf16* qkv_gradient;
  float* negative_deltas;  // An output for `attention_backward_dkv`.
  const bf16* output_gradient;
  const bf16* output;
  const float* logsumexp;
  const bf16* queries;
  const bf16* kv_cache;
  const QueryBlock* query_blocks;
  int task_count;  // The number of query blocks times the number of KV heads.
  const u32* page_table;
  GqaHeads heads;
};

struct QueryTask {
  QueryBlock block;
  int kv_head;

  DEVICE int get_query_index(int row, const GqaHeads& heads) const {
    return heads.get_query_index(block.get_packed_row(row), kv_head);
  }
};

// Returns the last task if this block has no task in `iteration`.
DEVICE QueryTask load_query_task(const AttentionBackwardDqArguments& args, int iteration) {
  u32 index = min(get_persistent_task_index(iteration), args.task_count - 1);
  return {args.query_blocks[index / args.heads.kv_head_count], int(index % args.heads.kv_head_count)};
}

KERNEL __launch_bounds__(32 * WARPS, 8 / WARPS) attention_backward_dq(AttentionBackwardDqArguments args) {
  using Loader = KvTileLoader<STAGES, LAG>;
  const GqaHeads& heads = args.heads;
  u32 query_tile = get_shared_base();
  u32 output_gradient_tile = query_tile + ROW_TILE_BYTES;
  auto create_loader = [&](const QueryTask& task) {
    return Loader(get_shared_base() + STAGES_OFFSET, args.kv_cache, args.page_table, heads, task.block, task.kv_head);
  };
  auto load_rows = [&](const QueryTask& task) {
    int index = task.get_query_index(get_gathered_row<BLOCK_ROWS, WARPS>(), heads);
    gather_tile_rows<BLOCK_ROWS, HEAD_K_BLOCKS, WARPS>(query_tile, args.queries, HEAD_DIM, index);
    gather_tile_rows<BLOCK_ROWS, HEAD_K_BLOCKS, WARPS>(output_gradient_tile, args.output_gradient, HEAD_DIM, index);
  };
  auto prefetch_rows = [&](const QueryTask& task) {
    int index = task.get_query_index(get_gathered_row<BLOCK_ROWS, WARPS>(), heads);
    auto get_half_row = [&](const bf16* rows) {
      return offset_by_rows(rows, index, HEAD_DIM) + get_lane_index() / 16 * (HEAD_DIM / 2);
    };
    prefetch_l2_line(get_half_row(args.queries));
    prefetch_l2_line(get_half_row(args.output_gradient));
    prefetch_l2_line(get_half_row(args.output));
    prefetch_l2_line(args.logsumexp + index);
  };

  QueryTask task = load_query_task(args, 0);
  Loader loader = create_loader(task);
  wait_for_previous_kernel();
  load_rows(task);
  loader.start_loading();
  NO_UNROLL for (int iteration = 0; get_persistent_task_index(iteration) < args.task_count; iteration++) {
    QueryTask next_task = load_query_task(args, iteration + 1);
    bool has_next_task = get_persistent_task_index(iteration + 1) < args.task_count;
    int positions[2];
    float logsumexp[2];
    float negative_delta[2];
    // All global loads are issued before the first use of any of them.
    uint4 outputs[2][HEAD_DIM / 32];
    UNROLL for (int half = 0; half < 2; half++) {
      int index = task.get_query_index(get_accumulator_row(half), heads);
      positions[half] = task.block.get_position(get_accumulator_row(half), heads);
      logsumexp[half] = args.logsumexp[index];
      UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) {
        outputs[half][i] =
            reinterpret_cast<const uint4*>(offset_by_rows(args.output, index, HEAD_DIM))[4 * i + get_lane_index() % 4];
      }
    }
    loader.wait_for_tile(0);
    UNROLL for (int half = 0; half < 2; half++) {
      float partial_delta = 0;
      UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) {
        uint4 gradients = access_shared<uint4>(
            get_chunk_address(output_gradient_tile, get_accumulator_row(half), 4 * i + get_lane_index() % 4));
        partial_delta = accumulate_dot(unpack_bf16x8(gradients), unpack_bf16x8(outputs[half][i]), partial_delta);
      }
      negative_delta[half] = -warp_reduce<SumOp>(partial_delta, 4);
      if (task.block.has_row(get_accumulator_row(half)) && get_lane_index() % 4 == 0) {
        args.negative_deltas[task.get_query_index(get_accumulator_row(half), heads)] = negative_delta[half];
      }
    }
    prefetch_rows(next_task);
    // The page table lookup for the next task overlaps with the main loop.
    Loader next_loader = create_loader(next_task);

    float scale = heads.softmax_scale * LOG2_E;
    float accumulators[HEAD_DIM / 2] = {};
    bool is_delayed = is_delayed_warp();
    if (is_delayed) {
      loader.wait_for_tile(0);
      loader.prefetch_after(0);
    }
    NO_UNROLL for (int tile = 0; tile < loader.get_tile_count(); tile++) {
      u32 key_tile = is_delayed ? loader.get_buffer(tile) : loader.wait_for_tile(tile);
      float scores[TILE_KEYS / 2] = {};
      float score_gradients[TILE_KEYS / 2];
      UNROLL for (int index = 0; index < TILE_KEYS / 2; index++) score_gradients[index] = negative_delta[index / 2 % 2];
      begin_mma(scores, score_gradients);
      multiply_shared_tiles<BLOCK_ROWS, HEAD_DIM>(scores, query_tile, key_tile);
      commit_mma();
      multiply_shared_tiles<BLOCK_ROWS, HEAD_DIM, true>(score_gradients, output_gradient_tile,
                                                        key_tile + KEY_TILE_BYTES);
      commit_mma();
      if (is_delayed) loader.wait_for_tile(0);
      loader.prefetch_after(tile + is_delayed);
      wait_mma<1>(scores);
      apply_causal_mask(scores, {positions[0] - tile * TILE_KEYS, positions[1] - tile * TILE_KEYS});
      UNROLL for (int index = 0; index < TILE_KEYS / 2; index++) {
        scores[index] = fast_exp2(fmaf(scores[index], scale, -logsumexp[index / 2 % 2]));
      }
      fence_registers(scores);
      wait_mma<0>(score_gradients);
      UNROLL for (int index = 0; index < TILE_KEYS / 2; index++) score_gradients[index] *= scores[index];
      Fragment fragments[4];
      UNROLL for (int step = 0; step < 4; step++) fragments[step] = convert_to_fragment(score_gradients + 8 * step);
      begin_mma(accumulators, fragments);
      multiply_fragments_by_columns<HEAD_DIM>(accumulators, fragments, key_tile);
      commit_and_wait_mma(accumulators);
    }
    if (LAG && !is_delayed) __syncthreads();
    __syncthreads();
    loader = next_loader;
    if (has_next_task) {
      load_rows(next_task);
      loader.start_loading();
    }
    UNROLL for (int index = 0; index < HEAD_DIM / 2; index++) accumulators[index] *= heads.softmax_scale;
    store_output_rows(args.qkv_gradient, accumulators, loader.get_unused_buffer(), [&](int row) {
      int index = task.get_query_index(row, heads);
      return task.block.has_row(row) ? index + heads.get_token(task.block.get_packed_row(row)) * 2 * heads.kv_head_count
                                     : -1;
    });
    task = next_task;
  }
}
