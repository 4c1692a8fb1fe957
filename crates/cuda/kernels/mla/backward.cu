// The backward pass of MLA, for one chunk of tokens per launch and without atomics.
//
// `mla_backward_scores` computes each token's probabilities and score gradients. From those, `mla_backward_dq` computes
// the gradient of its queries, and `mla_backward_key_terms` its term of the gradient of each selected key.
// `accumulate_key_terms` then adds the terms of each key in token order.
#include "mla/operands.cuh"

static_assert(HEAD_DIM == 64 && WARPS == 4, "one warpgroup stores the results, one k-block per call");
// The number of a key's k-blocks that one block of `mla_backward_dq` or `mla_backward_key_terms` handles.
constexpr int GROUP_K_BLOCKS = KEY_K_BLOCKS / COLUMN_GROUPS;
static_assert(GROUP_K_BLOCKS * COLUMN_GROUPS == KEY_K_BLOCKS, "the column groups must partition the key");

enum ScoreMatrix { PROBABILITIES, SCORE_GRADIENTS };

// The workspace of the tokens from `first_token`. A `chunk_token` is an index relative to `first_token`.
struct MlaBackwardChunk {
  uint4* fragments;  // [chunk_token][tile][ScoreMatrix][warp][step][lane]
  bf16* key_terms;   // [chunk_token][selected key][KEY_WIDTH]
  // [slot][chunk_token]: 1 plus the slot's index among the token's selected keys, or 0 if it is not selected.
  unsigned short* term_indices;
  int first_token;
  int tile_count;
  int term_index_stride;

  DEVICE uint4& get_fragment(int chunk_token, int tile, int matrix, int warp, int step) const {
    return fragments[((((u64(chunk_token) * tile_count + tile) * 2 + matrix) * 4 + warp) * 4 + step) * 32 +
                     get_lane_index()];
  }
};

struct MlaBackwardScoresArguments {
  MlaBackwardChunk chunk;
  const bf16* output_gradient;
  const bf16* output;
  const float* logsumexp;
  MlaOperands operands;
};

// The first warpgroup holds the queries in registers, and the second the output gradient. Both multiply the same keys.
KERNEL __launch_bounds__(256, 1) mla_backward_scores(MlaBackwardScoresArguments args) {
  using KeyLoader = SlotTileLoader<STAGES, KEY_K_BLOCKS, 8>;
  static_assert(KeyLoader::BYTES + 128 * TILE_KEYS / 2 * 4 == SHARED_BYTES, "SHARED_BYTES must match this layout");
  const MlaBackwardChunk& chunk = args.chunk;
  const MlaOperands& operands = args.operands;
  wait_for_previous_kernel();
  int chunk_token = gridDim.x - 1 - blockIdx.x;
  int token = chunk.first_token + chunk_token;
  int matrix = get_warp_index() / 4;
  u32 operand_tile = get_shared_base() + (STAGES > 1 ? matrix * MLA_TILE_BYTES : 0);
  auto load_operand = [&] {
    if (matrix == PROBABILITIES) return operands.load_queries<4>(operand_tile, token);
    int row = operands.get_query_row(token, get_gathered_row<64, 4>());
    gather_tile_rows<64, LATENT_K_BLOCKS, 4>(operand_tile, args.output_gradient, KV_LORA_RANK, row);
  };
  if (STAGES > 1 || matrix == PROBABILITIES) load_operand();

  // The value that is subtracted from each row of the MMA result: the logsumexp, or `output_gradient . output`.
  float row_offsets[2];
  UNROLL for (int half = 0; half < 2; half++) {
    u64 row = operands.get_query_row(token, get_accumulator_head(half));
    u64 offset = row * KV_LORA_RANK + get_lane_index() % 4 * 8;
    float delta = 0;
    if (matrix == SCORE_GRADIENTS) {
      UNROLL for (int i = 0; i < KV_LORA_RANK; i += 32) {
        delta =
            accumulate_dot(load_vec8(args.output_gradient + offset + i), load_vec8(args.output + offset + i), delta);
      }
    }
    delta = warp_reduce<SumOp>(delta, 4);
    row_offsets[half] = matrix == SCORE_GRADIENTS ? delta : args.logsumexp[row];
  }

  Fragment operand[4 * KEY_K_BLOCKS][1];
  // With a single stage, the two warpgroups use the same tile one after the other.
  UNROLL for (int iteration = 0; iteration < (STAGES > 1 ? 1 : 2); iteration++) {
    if (iteration == 1 && matrix == SCORE_GRADIENTS) load_operand();
    commit_copy_group();
    wait_copy_groups<0>();
    if (STAGES > 1 || matrix == iteration) {
      UNROLL for (int step = 0; step < 4 * KEY_K_BLOCKS; step++) {
        operand[step][0] =
            load_fragment<false>(operand_tile + step / 4 * KEY_K_BLOCK_BYTES, get_warp_index() % 4 * 16, step % 4 * 16);
        // A value is its key without the RoPE part.
        if (step >= 4 * LATENT_K_BLOCKS && matrix == SCORE_GRADIENTS) operand[step][0] = {};
      }
    }
    __syncthreads();
  }

  KeyLoader loader(get_shared_base(), operands.kv_cache, operands.cache_stride, operands.get_key_slots(token),
                   operands.get_key_count(token));
  float scale = operands.softmax_scale * LOG2_E;
  // The first warpgroup passes the probabilities to the second through shared memory.
  auto access_probability = [&](int index) -> float& {
    return access_shared<float>(get_shared_base() + KeyLoader::BYTES + (index * 128 + threadIdx.x % 128) * 4);
  };
  for (int tile = 0; tile < loader.get_tile_count(); tile++) {
    u32 key_tile = loader.wait_for_tile(tile);
    float accumulators[1][TILE_KEYS / 2] = {};
    auto& values = accumulators[0];
    loader.prefetch_after(tile);
    begin_mma(accumulators, operand);
    UNROLL for (int step = 0; step < 4 * KEY_K_BLOCKS; step++) {
      multiply_fragments_by_rows<TILE_KEYS>(accumulators, operand[step], key_tile + step / 4 * KEY_K_BLOCK_BYTES,
                                            step % 4);
    }
    commit_and_wait_mma(accumulators);
    if (matrix == PROBABILITIES) {
      loader.mask_padding(values, tile);
      UNROLL for (int index = 0; index < TILE_KEYS / 2; index++) {
        float probability = fast_exp2(fmaf(values[index], scale, -row_offsets[index / 2 % 2]));
        access_probability(index) = values[index] =
            get_accumulator_head(index / 2 % 2) < operands.head_count ? probability : 0;
      }
    }
    __syncthreads();
    if (matrix == SCORE_GRADIENTS) {
      UNROLL for (int index = 0; index < TILE_KEYS / 2; index++) {
        values[index] =
            access_probability(index) * (values[index] - row_offsets[index / 2 % 2]) * operands.softmax_scale;
      }
    }
    UNROLL for (int step = 0; step < 4; step++) {
      Fragment fragment = convert_to_fragment(values + 8 * step);
      chunk.get_fragment(chunk_token, tile, matrix, get_warp_index() % 4, step) = {
          fragment.registers[0], fragment.registers[1], fragment.registers[2], fragment.registers[3]};
    }
  }
}

DEVICE Fragment as_fragment(uint4 registers) { return {{registers.x, registers.y, registers.z, registers.w}}; }

struct MlaBackwardDqArguments {
  bf16* nope_gradient;
  bf16* rope_gradient;
  MlaBackwardChunk chunk;
  MlaOperands operands;
};

// Without `__grid_constant__`, the compiler recomputes the shared memory base in the main loop.
KERNEL __launch_bounds__(128, 3) mla_backward_dq(const __grid_constant__ MlaBackwardDqArguments args) {
  const MlaBackwardChunk& chunk = args.chunk;
  const MlaOperands& operands = args.operands;
  wait_for_previous_kernel();
  int chunk_token = gridDim.y - 1 - blockIdx.y;
  int token = chunk.first_token + chunk_token;
  int first_k_block = blockIdx.x * GROUP_K_BLOCKS;
  SlotTileLoader<3, GROUP_K_BLOCKS, 4> loader(get_shared_base(), operands.kv_cache + 64 * first_k_block,
                                              operands.cache_stride, operands.get_key_slots(token),
                                              operands.get_key_count(token));
  uint4 prefetched[4];
  auto prefetch_fragments = [&](int tile) {
    UNROLL for (int step = 0; step < 4; step++) {
      prefetched[step] = chunk.get_fragment(chunk_token, min(tile, loader.get_tile_count() - 1), SCORE_GRADIENTS,
                                            threadIdx.x / 32, step);
    }
  };
  float accumulators[GROUP_K_BLOCKS][32] = {};
  prefetch_fragments(0);
  for (int tile = 0; tile < loader.get_tile_count(); tile++) {
    u32 key_tile = loader.wait_for_tile(tile);
    loader.prefetch_after(tile);
    Fragment score_gradients[4];
    UNROLL for (int step = 0; step < 4; step++) score_gradients[step] = as_fragment(prefetched[step]);
    prefetch_fragments(tile + 1);
    begin_mma(accumulators, score_gradients);
    UNROLL for (int i = 0; i < GROUP_K_BLOCKS; i++) {
      multiply_fragments_by_columns<64>(accumulators[i], score_gradients, key_tile + i * KEY_K_BLOCK_BYTES);
    }
    commit_and_wait_mma(accumulators);
  }
  UNROLL for (int i = 0; i < GROUP_K_BLOCKS; i++) {
    int k_block = first_k_block + i;
    store_output_rows(
        k_block < LATENT_K_BLOCKS ? args.nope_gradient : args.rope_gradient, accumulators[i], get_shared_base(),
        [&](int head) {
          int row = operands.get_query_row(token, head);
          return head >= operands.head_count ? -1 : k_block < LATENT_K_BLOCKS ? row * LATENT_K_BLOCKS + k_block : row;
        });
  }
}

struct MlaBackwardKeyTermsArguments {
  MlaBackwardChunk chunk;
  const bf16* output_gradient;
  MlaOperands operands;
};

// The score matrices are transposed here: their rows are keys, and the heads are the K dimension.
KERNEL __launch_bounds__(128, 3) mla_backward_key_terms(MlaBackwardKeyTermsArguments args) {
  const MlaBackwardChunk& chunk = args.chunk;
  const MlaOperands& operands = args.operands;
  wait_for_previous_kernel();
  int chunk_token = gridDim.y - 1 - blockIdx.y;
  int token = chunk.first_token + chunk_token;
  int first_k_block = blockIdx.x * GROUP_K_BLOCKS;
  int query_row = operands.get_query_row(token, get_gathered_row<64, 4>());
  int key_count = make_warp_uniform(operands.get_key_count(token));
  // The probabilities multiply the output gradient, and the score gradients multiply the queries.
  auto get_operand_tile = [](int matrix, int i) {
    return get_shared_base() + (1 + 2 * i + matrix) * KEY_K_BLOCK_BYTES;
  };
  UNROLL for (int i = 0; i < GROUP_K_BLOCKS; i++) {
    bool is_latent = first_k_block + i < LATENT_K_BLOCKS;
    int column = is_latent ? 64 * (first_k_block + i) : 0;
    gather_tile_rows<64, 1, 4>(get_operand_tile(SCORE_GRADIENTS, i),
                               is_latent ? operands.nope_queries + column : operands.rope_queries,
                               is_latent ? KV_LORA_RANK : 64, query_row);
    gather_tile_rows<64, 1, 4, true>(get_operand_tile(PROBABILITIES, i), args.output_gradient + column, KV_LORA_RANK,
                                     is_latent ? query_row : -1, 8);
  }
  commit_copy_group();
  for (int index = blockIdx.x * 128 + threadIdx.x; index < key_count; index += COLUMN_GROUPS * 128) {
    chunk.term_indices[u64(operands.get_key_slots(token)[index]) * chunk.term_index_stride + chunk_token] = index + 1;
  }
  uint4 prefetched[2][4];
  auto prefetch_fragments = [&](int tile) {
    UNROLL for (int i = 0; i < 8; i++) {
      prefetched[i / 4][i % 4] =
          chunk.get_fragment(chunk_token, min(tile, (key_count - 1) / TILE_KEYS), i / 4, i % 4, threadIdx.x / 32);
    }
  };
  prefetch_fragments(0);
  wait_copy_groups<0>();
  for (int tile = 0; tile * TILE_KEYS < key_count; tile++) {
    Fragment transposed[2][4];
    UNROLL for (int i = 0; i < 8; i++) {
      auto [x, y, z, w] = prefetched[i / 4][i % 4];
      transposed[i / 4][i % 4] = {{transpose_matrix(x), transpose_matrix(z), transpose_matrix(y), transpose_matrix(w)}};
    }
    prefetch_fragments(tile + 1);
    UNROLL for (int i = 0; i < GROUP_K_BLOCKS; i++) {
      float accumulators[32] = {};
      begin_mma(accumulators, transposed);
      UNROLL for (int matrix = 0; matrix < 2; matrix++) {
        multiply_fragments_by_columns<64>(accumulators, transposed[matrix], get_operand_tile(matrix, i));
      }
      commit_and_wait_mma(accumulators);
      store_output_rows(chunk.key_terms, accumulators, get_shared_base(), [&](int key) {
        return ((chunk_token * chunk.tile_count + tile) * TILE_KEYS + key) * KEY_K_BLOCKS + first_k_block + i;
      });
    }
  }
}

struct AccumulateKeyTermsArguments {
  float* key_accumulators;
  MlaBackwardChunk chunk;
};

// A block handles one key, and a thread eight of its elements. It clears the key's `term_indices` for the next chunk.
KERNEL __launch_bounds__(96) accumulate_key_terms(AccumulateKeyTermsArguments args) {
  static_assert(KEY_WIDTH <= 96 * 8, "the block must cover a key");
  const MlaBackwardChunk& chunk = args.chunk;
  wait_for_previous_kernel();
  // The number of the key's terms, followed by their rows in `key_terms`.
  int* term_list = &access_shared<int>(get_shared_base());
  if (threadIdx.x < 32) {
    int listed_count = 0;
    for (int first_token = 8 * get_lane_index(); first_token < chunk.term_index_stride; first_token += 256) {
      uint4& stored_indices =
          *reinterpret_cast<uint4*>(chunk.term_indices + u64(blockIdx.x) * chunk.term_index_stride + first_token);
      uint4 indices = stored_indices;
      u32 index_pairs[4] = {indices.x, indices.y, indices.z, indices.w};
      auto get_term_index = [&](int i) { return index_pairs[i / 2] >> i % 2 * 16 & 0xFFFF; };
      int lane_count = 0;
      UNROLL for (int i = 0; i < 8; i++) lane_count += get_term_index(i) != 0;
      if (lane_count) stored_indices = {};
      int inclusive_count = warp_inclusive_sum(lane_count);
      int list_index = listed_count + inclusive_count - lane_count;
      UNROLL for (int i = 0; i < 8; i++) {
        if (get_term_index(i))
          term_list[++list_index] = (first_token + i) * chunk.tile_count * TILE_KEYS + get_term_index(i) - 1;
      }
      listed_count += __shfl_sync(FULL_WARP_MASK, inclusive_count, 31);
    }
    if (threadIdx.x == 0) term_list[0] = listed_count;
  }
  __syncthreads();
  int term_count = term_list[0];
  int column = threadIdx.x * 8;
  if (term_count == 0 || column >= KEY_WIDTH) return;
  constexpr int LOADS_IN_FLIGHT = 8;
  float* accumulators = args.key_accumulators + u64(blockIdx.x) * KEY_WIDTH + column;
  Vec8 sum = load_vec8(accumulators);
  for (int first_term = 0; first_term < term_count; first_term += LOADS_IN_FLIGHT) {
    uint4 terms[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      const bf16* term = chunk.key_terms + u64(term_list[1 + min(first_term + i, term_count - 1)]) * KEY_WIDTH + column;
      terms[i] = __ldcs(reinterpret_cast<const uint4*>(term));
    }
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      if (first_term + i < term_count) sum = sum + unpack_bf16x8(terms[i]);
    }
  }
  store_vec8(accumulators, sum);
}
