// RoPE for GQA, fused with the per-head QK norms and the KV cache write, and its gradients.
//
// A block handles one token at a time, and a thread eight pairs (j, j + head_dim / 2) of a head.
#include "common/common.cuh"

constexpr int MAX_HEAD_DIM = 128;

struct RopeParameters {
  const float* inverse_frequencies;
  const float* query_norm_weight;  // Both norm weights are null if the model has no QK norms.
  const float* key_norm_weight;
  int query_head_count;
  int kv_head_count;
  int head_dim;
  float epsilon;

  DEVICE int get_qkv_head_count() const { return query_head_count + 2 * kv_head_count; }
  DEVICE int get_lanes_per_head() const { return head_dim / 16; }
  DEVICE int get_first_pair() const { return (threadIdx.x & (get_lanes_per_head() - 1)) * 8; }
};

// Eight elements from the first half of a head, and the corresponding elements from its second half.
struct RopePairs {
  Vec8 first;
  Vec8 second;

  DEVICE RopePairs operator*(const RopePairs& other) const { return {first * other.first, second * other.second}; }
  DEVICE RopePairs operator*(float scale) const { return {first * scale, second * scale}; }
  DEVICE RopePairs operator+(const RopePairs& other) const { return {first + other.first, second + other.second}; }
  // `direction` is 1 in the forward pass and -1 in the backward pass.
  DEVICE RopePairs apply_rotation(const RopePairs& cos_sin, float direction) const {
    Vec8 sines = cos_sin.second * direction;
    return {first * cos_sin.first + second * sines * -1.0f, second * cos_sin.first + first * sines};
  }
};

template <class T>
DEVICE RopePairs load_pairs(const T* head, const RopeParameters& rope) {
  return {load_vec8(head + rope.get_first_pair()), load_vec8(head + rope.get_first_pair() + rope.head_dim / 2)};
}

DEVICE void store_pairs(bf16* head, const RopePairs& pairs, const RopeParameters& rope) {
  store_vec8(head + rope.get_first_pair(), pairs.first);
  store_vec8(head + rope.get_first_pair() + rope.head_dim / 2, pairs.second);
}

// Returns the mean of `a * b` over the head. All lanes of the warp must call it.
DEVICE float compute_mean_dot(const RopePairs& a, const RopePairs& b, const RopeParameters& rope) {
  float lane_sum = accumulate_dot(a.second, b.second, accumulate_dot(a.first, b.first, 0));
  return warp_reduce<SumOp>(lane_sum, rope.get_lanes_per_head()) / rope.head_dim;
}

// Returns the cosines and sines of the thread's pairs. All threads of the block must call it.
DEVICE RopePairs compute_cos_sin(int position, const RopeParameters& rope) {
  __shared__ __align__(16) float table[MAX_HEAD_DIM];
  for (int pair = threadIdx.x; pair < rope.head_dim / 2; pair += blockDim.x) {
    sincosf(position * rope.inverse_frequencies[pair], &table[rope.head_dim / 2 + pair], &table[pair]);
  }
  __syncthreads();
  return load_pairs(table, rope);
}

// Calls `callback(head, is_valid)` on full warps, so that it can shuffle. Excess threads repeat the last head.
template <class Callback>
DEVICE void for_each_head(int head_count, const RopeParameters& rope, Callback callback) {
  for (int first_head = 0; first_head < head_count; first_head += blockDim.x / rope.get_lanes_per_head()) {
    int head = first_head + threadIdx.x / rope.get_lanes_per_head();
    callback(min(head, head_count - 1), head < head_count);
  }
}

struct ApplyRopeArguments {
  bf16* queries;
  bf16* kv_cache;
  const bf16* qkv;
  const u32* positions;
  const u32* slot_mapping;
  RopeParameters rope;
};

KERNEL apply_rope_and_store_kv(ApplyRopeArguments args) {
  const RopeParameters& rope = args.rope;
  // The previous kernel writes neither the batch metadata nor the frequencies, so these reads and the prefetch can
  // precede the wait.
  u64 token = blockIdx.x;
  u64 slot = args.slot_mapping[token];
  prefetch_l2_range(args.qkv + token * rope.get_qkv_head_count() * rope.head_dim,
                    rope.get_qkv_head_count() * rope.head_dim * 2);
  RopePairs cos_sin = compute_cos_sin(args.positions[token], rope);
  wait_for_previous_kernel();
  for_each_head(rope.get_qkv_head_count(), rope, [&](int head, bool is_valid) {
    bool is_query = head < rope.query_head_count;
    bool is_value = head >= rope.query_head_count + rope.kv_head_count;
    RopePairs input = load_pairs(args.qkv + (token * rope.get_qkv_head_count() + head) * rope.head_dim, rope);
    RopePairs normalized = input;
    if (rope.query_norm_weight) {
      RopePairs weight = load_pairs(is_query ? rope.query_norm_weight : rope.key_norm_weight, rope);
      normalized = input * rsqrtf(compute_mean_dot(input, input, rope) + rope.epsilon) * weight;
    }
    bf16* destination =
        is_query ? args.queries + (token * rope.query_head_count + head) * rope.head_dim
                 : args.kv_cache + (slot * 2 * rope.kv_head_count + head - rope.query_head_count) * rope.head_dim;
    if (is_valid) store_pairs(destination, is_value ? input : normalized.apply_rotation(cos_sin, 1.0f), rope);
  });
}

struct ApplyRopeBackwardArguments {
  bf16* gradient;
  const bf16* qkv;
  const u32* positions;
  RopeParameters rope;
};

KERNEL apply_rope_backward(ApplyRopeBackwardArguments args) {
  const RopeParameters& rope = args.rope;
  wait_for_previous_kernel();
  u64 row_offset = u64(blockIdx.x) * rope.get_qkv_head_count() * rope.head_dim;
  int query_and_key_bytes = (rope.query_head_count + rope.kv_head_count) * rope.head_dim * 2;
  prefetch_l2_range(args.gradient + row_offset, query_and_key_bytes);
  if (rope.query_norm_weight) prefetch_l2_range(args.qkv + row_offset, query_and_key_bytes);
  RopePairs cos_sin = compute_cos_sin(args.positions[blockIdx.x], rope);
  for_each_head(rope.query_head_count + rope.kv_head_count, rope, [&](int head, bool is_valid) {
    u64 offset = row_offset + head * rope.head_dim;
    RopePairs gradient =
        is_valid ? load_pairs(args.gradient + offset, rope).apply_rotation(cos_sin, -1.0f) : RopePairs{};
    if (rope.query_norm_weight) {
      RopePairs input = load_pairs(args.qkv + offset, rope);
      gradient =
          gradient * load_pairs(head < rope.query_head_count ? rope.query_norm_weight : rope.key_norm_weight, rope);
      float inverse_rms = rsqrtf(compute_mean_dot(input, input, rope) + rope.epsilon);
      gradient =
          (gradient + input * (-compute_mean_dot(gradient, input, rope) * inverse_rms * inverse_rms)) * inverse_rms;
    }
    if (is_valid) store_pairs(args.gradient + offset, gradient, rope);
  });
}

struct QkNormPartialsArguments {
  float* partials;
  const bf16* output_gradient;
  const bf16* qkv;
  const u32* positions;
  RopeParameters rope;
  int token_count;
  int first_head;
  int head_count;
};

// The gradient of the norm weight that the `head_count` heads from `first_head` share. A block sums every
// `gridDim.x`-th token into its row of `partials`, and the host then reduces the rows in order.
KERNEL compute_qk_norm_partials(QkNormPartialsArguments args) {
  const RopeParameters& rope = args.rope;
  wait_for_previous_kernel();
  RopePairs sum = {};
  for (u64 token = blockIdx.x; token < args.token_count; token += gridDim.x) {
    __syncthreads();  // Other threads may still be reading the previous token's table.
    RopePairs cos_sin = compute_cos_sin(args.positions[token], rope);
    for_each_head(args.head_count, rope, [&](int head, bool is_valid) {
      u64 offset = (token * rope.get_qkv_head_count() + args.first_head + head) * rope.head_dim;
      RopePairs input = load_pairs(args.qkv + offset, rope);
      float inverse_rms = rsqrtf(compute_mean_dot(input, input, rope) + rope.epsilon);
      if (is_valid)
        sum =
            sum + load_pairs(args.output_gradient + offset, rope).apply_rotation(cos_sin, -1.0f) * input * inverse_rms;
    });
  }
  // Each group of `get_lanes_per_head()` threads writes one full head.
  __shared__ __align__(16) float head_sums[QK_NORM_THREADS * 16];
  float* thread_sums = head_sums + threadIdx.x / rope.get_lanes_per_head() * rope.head_dim + rope.get_first_pair();
  store_vec8(thread_sums, sum.first);
  store_vec8(thread_sums + rope.head_dim / 2, sum.second);
  __syncthreads();
  for (int column = threadIdx.x; column < rope.head_dim; column += blockDim.x) {
    float total = 0;
    for (int index = column; index < QK_NORM_THREADS * 16; index += rope.head_dim) total += head_sums[index];
    args.partials[blockIdx.x * rope.head_dim + column] = total;
  }
}
