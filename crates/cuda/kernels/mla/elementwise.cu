// The norms, RoPE and layout changes around MLA. A block handles one token, and a thread eight elements per iteration.
#include "common/common.cuh"

constexpr int QK_ROPE_HEAD_DIM = 64;
constexpr int INDEXER_HEAD_DIM = 128;

#define FOR_THREAD_COLUMNS(column, width) \
  NO_UNROLL for (int column = threadIdx.x * 8; column < width; column += blockDim.x * 8)

struct MlaRopeParameters {
  const float* inverse_frequencies;
  const u32* positions;
  const u32* slot_mapping;
};

// The rotation of the four interleaved pairs that start at column `threadIdx.x % 8 * 8`, at the block's position.
struct RopeRotation {
  Vec8 cos_sin;

  // `direction` is 1 in the forward pass and -1 in the backward pass. All threads of the block must call it.
  DEVICE RopeRotation(const MlaRopeParameters& rope, float direction) {
    __shared__ __align__(16) float table[QK_ROPE_HEAD_DIM];
    if (threadIdx.x < QK_ROPE_HEAD_DIM / 2) {
      float angle = direction * rope.positions[blockIdx.x] * rope.inverse_frequencies[threadIdx.x];
      sincosf(angle, &table[2 * threadIdx.x + 1], &table[2 * threadIdx.x]);
    }
    __syncthreads();
    cos_sin = load_vec8(table + threadIdx.x % 8 * 8);
  }
  DEVICE Vec8 rotate_pairs(const Vec8& input) const {
    return generate_vec8([&](int i) {
      float sine_term = input.values[i ^ 1] * cos_sin.values[i | 1];
      return input.values[i] * cos_sin.values[i & ~1] + (i % 2 ? sine_term : -sine_term);
    });
  }
};

// An RMSNorm of one row, computed by the entire block.
struct RowNorm {
  const float* weight;
  int width;
  float epsilon;

  DEVICE float compute_inverse_rms(const bf16* input) const {
    float square_sum = 0;
    FOR_THREAD_COLUMNS (column, width) {
      square_sum = accumulate_dot(load_vec8(input + column), load_vec8(input + column), square_sum);
    }
    return rsqrtf(block_reduce<SumOp>(square_sum) / width + epsilon);
  }
  DEVICE void forward(bf16* output, const bf16* input) const {
    float inverse_rms = compute_inverse_rms(input);
    FOR_THREAD_COLUMNS (column, width) {
      store_vec8(output + column, load_vec8(input + column) * inverse_rms * load_vec8(weight + column));
    }
  }
  DEVICE void backward(bf16* input_gradient, const bf16* output_gradient, const bf16* input) const {
    auto load_weighted_gradient = [&](int column) {
      return load_vec8(output_gradient + column) * load_vec8(weight + column);
    };
    float inverse_rms = compute_inverse_rms(input);
    float coefficient = 0;
    FOR_THREAD_COLUMNS (column, width) {
      coefficient = accumulate_dot(load_weighted_gradient(column), load_vec8(input + column), coefficient);
    }
    coefficient = block_reduce<SumOp>(coefficient) * inverse_rms * inverse_rms / width;
    FOR_THREAD_COLUMNS (column, width) {
      store_vec8(input_gradient + column,
                 (load_weighted_gradient(column) + load_vec8(input + column) * -coefficient) * inverse_rms);
    }
  }
};

struct SplitLatentsArguments {
  bf16* query_latents;
  bf16* kv_cache;
  int cache_stride;
  const bf16* projection;
  RowNorm query_norm;
  RowNorm kv_norm;
  MlaRopeParameters rope;
};

KERNEL split_latents_and_store_kv(SplitLatentsArguments args) {
  const RowNorm& query_norm = args.query_norm;
  const RowNorm& kv_norm = args.kv_norm;
  RopeRotation rotation(args.rope, 1);
  wait_for_previous_kernel();
  const bf16* query_input = args.projection + u64(blockIdx.x) * (query_norm.width + kv_norm.width + QK_ROPE_HEAD_DIM);
  bf16* key = args.kv_cache + u64(args.rope.slot_mapping[blockIdx.x]) * args.cache_stride;
  query_norm.forward(args.query_latents + u64(blockIdx.x) * query_norm.width, query_input);
  const bf16* key_input = query_input + query_norm.width;
  kv_norm.forward(key, key_input);
  FOR_THREAD_COLUMNS (column, QK_ROPE_HEAD_DIM) {
    store_vec8(key + kv_norm.width + column, rotation.rotate_pairs(load_vec8(key_input + kv_norm.width + column)));
  }
}

struct SplitLatentsBackwardArguments {
  bf16* projection_gradient;
  const bf16* query_latent_gradient;
  const bf16* nope_key_gradient;
  const bf16* rope_key_gradient;
  const bf16* projection;
  RowNorm query_norm;
  RowNorm kv_norm;
  MlaRopeParameters rope;
};

KERNEL split_latents_backward(SplitLatentsBackwardArguments args) {
  const RowNorm& query_norm = args.query_norm;
  const RowNorm& kv_norm = args.kv_norm;
  RopeRotation rotation(args.rope, -1);
  wait_for_previous_kernel();
  u64 offset = u64(blockIdx.x) * (query_norm.width + kv_norm.width + QK_ROPE_HEAD_DIM);
  query_norm.backward(args.projection_gradient + offset,
                      args.query_latent_gradient + u64(blockIdx.x) * query_norm.width, args.projection + offset);
  offset += query_norm.width;
  kv_norm.backward(args.projection_gradient + offset, args.nope_key_gradient + u64(blockIdx.x) * kv_norm.width,
                   args.projection + offset);
  FOR_THREAD_COLUMNS (column, QK_ROPE_HEAD_DIM) {
    store_vec8(args.projection_gradient + offset + kv_norm.width + column,
               rotation.rotate_pairs(load_vec8(args.rope_key_gradient + u64(blockIdx.x) * QK_ROPE_HEAD_DIM + column)));
  }
}

struct SplitQueriesArguments {
  bf16* projection;
  bf16* nope_queries;
  bf16* rope_queries;
  int head_count;
  int qk_nope_head_dim;
  float direction;  // 1 reads `projection`. -1 is the backward pass, which writes it.
  MlaRopeParameters rope;
};

KERNEL split_queries(SplitQueriesArguments args) {
  int nope_width = args.qk_nope_head_dim;
  RopeRotation rotation(args.rope, args.direction);
  wait_for_previous_kernel();
  for (int head = threadIdx.x / 8; head < args.head_count; head += blockDim.x / 8) {
    u64 row = u64(blockIdx.x) * args.head_count + head;
    for (int column = threadIdx.x % 8 * 8; column < nope_width + QK_ROPE_HEAD_DIM; column += 64) {
      bf16* concatenated = args.projection + row * (nope_width + QK_ROPE_HEAD_DIM) + column;
      bf16* part = column < nope_width ? args.nope_queries + row * nope_width + column
                                       : args.rope_queries + row * QK_ROPE_HEAD_DIM + column - nope_width;
      Vec8 values = load_vec8(args.direction > 0 ? concatenated : part);
      store_vec8(args.direction > 0 ? part : concatenated,
                 column < nope_width ? values : rotation.rotate_pairs(values));
    }
  }
}

struct PrepareIndexerArguments {
  bf16* queries;
  bf16* keys;
  int key_stride;
  const float* keys_and_weights;
  int input_stride;
  int head_count;
  RowNorm key_norm;
  const float* key_norm_bias;
  MlaRopeParameters rope;
};

// Applies RoPE to the indexer's queries in place, and writes its key to `keys` after a LayerNorm and RoPE.
KERNEL prepare_indexer_inputs(PrepareIndexerArguments args) {
  RopeRotation rotation(args.rope, 1);
  wait_for_previous_kernel();
  for (int head = threadIdx.x / 8; head < args.head_count; head += blockDim.x / 8) {
    bf16* query = args.queries + (u64(blockIdx.x) * args.head_count + head) * INDEXER_HEAD_DIM + threadIdx.x % 8 * 8;
    store_vec8(query, rotation.rotate_pairs(load_vec8(query)));
  }
  if (threadIdx.x >= 32) return;
  constexpr int KEY_LANES = INDEXER_HEAD_DIM / 8;
  int column = get_lane_index() % KEY_LANES * 8;
  Vec8 key = load_vec8(args.keys_and_weights + u64(blockIdx.x) * args.input_stride + column);
  Vec8 ones = generate_vec8([](int) { return 1.0f; });
  key = key + ones * -(warp_reduce<SumOp>(accumulate_dot(key, ones, 0), KEY_LANES) / INDEXER_HEAD_DIM);
  float inverse_deviation =
      rsqrtf(warp_reduce<SumOp>(accumulate_dot(key, key, 0), KEY_LANES) / INDEXER_HEAD_DIM + args.key_norm.epsilon);
  key = key * inverse_deviation * load_vec8(args.key_norm.weight + column) + load_vec8(args.key_norm_bias + column);
  bf16* destination = args.keys + u64(args.rope.slot_mapping[blockIdx.x]) * args.key_stride;
  if (get_lane_index() < KEY_LANES)
    store_vec8(destination + column, column < QK_ROPE_HEAD_DIM ? rotation.rotate_pairs(key) : key);
}

struct ConvertKeyGradientsArguments {
  bf16* nope_gradient;
  bf16* rope_gradient;
  const float* key_accumulators;
  int kv_lora_rank;
};

// Rounds the accumulated key gradients to bf16 and splits them into the parts without and with RoPE.
KERNEL convert_key_gradients(ConvertKeyGradientsArguments args) {
  wait_for_previous_kernel();
  u64 token = blockIdx.x;
  int nope_width = args.kv_lora_rank;
  FOR_THREAD_COLUMNS (column, nope_width + QK_ROPE_HEAD_DIM) {
    store_vec8(column < nope_width ? args.nope_gradient + token * nope_width + column
                                   : args.rope_gradient + token * QK_ROPE_HEAD_DIM + column - nope_width,
               load_vec8(args.key_accumulators + token * (nope_width + QK_ROPE_HEAD_DIM) + column));
  }
}

struct RouteByHeadArguments {
  u32* topk_ids;
  float* topk_weights;
  u32* sorted_token_ids;
  u32* expert_offsets;
  int token_count;
  int head_count;
};

// A thread handles one (token, head) pair. Each head acts as an expert that receives every token with weight 1.
KERNEL route_by_head(RouteByHeadArguments args) {
  wait_for_previous_kernel();
  u32 index = get_global_thread_index();
  if (index <= args.head_count) args.expert_offsets[index] = index * args.token_count;
  if (index >= args.token_count * args.head_count) return;
  args.topk_ids[index] = index % args.head_count;
  args.topk_weights[index] = 1;
  args.sorted_token_ids[index] = index % args.token_count * args.head_count + index / args.token_count;
}
