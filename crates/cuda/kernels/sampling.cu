// Log-probabilities and token sampling. A block of ROW_THREADS threads processes one row of logits.
#include "common/common.cuh"

// The distribution of row `r` is softmax(scales[r] * values[r][..vocab_size]).
struct LogitsView {
  const float* values;
  const float* scales;
  int column_count;
  int vocab_size;

  DEVICE const float* get_row() const { return values + u64(blockIdx.x) * column_count; }
  DEVICE float load_scale() const { return scales[blockIdx.x]; }

  // Calls `callback(first_token, logits, valid_count)` for the part of [start, end) that belongs to `thread` of
  // `thread_count`. `start` is a multiple of 8. Several loads are in flight before the first call.
  template <class Callback>
  DEVICE void for_each_vec8(int start, int end, int thread, int thread_count, Callback callback) const {
    constexpr int LOADS_IN_FLIGHT = 4;
    for (int token = start + thread * 8, stride = thread_count * 8; token < end; token += LOADS_IN_FLIGHT * stride) {
      Vec8 logits[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        logits[i] = load_vec8(get_row() + (token + i * stride < end ? token + i * stride : token));
      }
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        int remaining_count = end - token - i * stride;
        if (remaining_count >= 8) {
          callback(token + i * stride, logits[i], 8);
        } else if (remaining_count > 0) {
          callback(token + i * stride, logits[i], remaining_count);
        }
      }
    }
  }

  // Calls `callback(token, logit)` for the same tokens as `for_each_vec8`.
  template <class Callback>
  DEVICE void for_each_logit(int start, int end, int thread, int thread_count, Callback callback) const {
    for_each_vec8(start, end, thread, thread_count, [&](int first_token, const Vec8& logits, int valid_count) {
      UNROLL for (int i = 0; i < 8; i++) {
        if (i < valid_count) callback(first_token + i, logits.values[i]);
      }
    });
  }

  // Calls `callback(token, logit)` for this thread's part of the vocabulary.
  template <class Callback>
  DEVICE void for_each_logit(Callback callback) const {
    for_each_logit(0, vocab_size, threadIdx.x, blockDim.x, callback);
  }

  DEVICE float compute_row_max() const {
    float row_max = NEGATIVE_INFINITY;
    for_each_logit([&](int, float logit) { row_max = fmaxf(row_max, logit); });
    return block_reduce<MaxOp>(row_max);
  }
};

// These three structs match the types of the same names in `ops`.
struct TokenScore {
  float logprob;
  float entropy;
  float logsumexp;
};
struct TokenGradient {
  float logprob;
  float entropy;
};
struct SamplingRow {
  u64 random_bits;
  u32 top_k;
  float top_p;
};

struct LogprobsArguments {
  TokenScore* scores;
  const u32* target_ids;
  LogitsView logits;
};

KERNEL __launch_bounds__(ROW_THREADS) compute_logprobs(LogprobsArguments args) {
  wait_for_previous_kernel();
  const LogitsView& logits = args.logits;
  float scale = logits.load_scale();
  // Online softmax: with x = scale * (logit - row_max), a thread rescales its sums of e^x and x e^x as `row_max` grows.
  float row_max = -0x1p126f;
  float exp_sum = 0;
  float weighted_sum = 0;
  auto update_row_max = [&](float new_max) {
    float shift = fmaxf((row_max - new_max) * scale, -1e30f);
    float correction = fast_exp(shift);
    weighted_sum = fmaf(shift, exp_sum, weighted_sum) * correction;
    exp_sum *= correction;
    row_max = new_max;
  };
  logits.for_each_vec8(0, logits.vocab_size, threadIdx.x, blockDim.x, [&](int, const Vec8& chunk, int valid_count) {
    float new_max = row_max;
    UNROLL for (int i = 0; i < 8; i++) new_max = i < valid_count ? fmaxf(new_max, chunk.values[i]) : new_max;
    update_row_max(new_max);
    UNROLL for (int i = 0; i < 8; i++) {
      float shifted = (chunk.values[i] - row_max) * scale;
      float weight = fast_exp(shifted);
      if (i < valid_count) {
        exp_sum += weight;
        weighted_sum = fmaf(weight, shifted, weighted_sum);
      }
    }
  });
  update_row_max(block_reduce<MaxOp>(row_max));
  exp_sum = block_reduce<SumOp>(exp_sum);
  weighted_sum = block_reduce<SumOp>(weighted_sum);
  if (threadIdx.x > 0) return;
  float log_exp_sum = logf(exp_sum);
  float target_logit = logits.get_row()[args.target_ids[blockIdx.x]];
  args.scores[blockIdx.x] = {(target_logit - row_max) * scale - log_exp_sum, log_exp_sum - weighted_sum / exp_sum,
                             row_max * scale + log_exp_sum};
}

struct LogprobsBackwardArguments {
  bf16* logit_gradient;
  const TokenGradient* token_gradients;
  const TokenScore* scores;
  const u32* target_ids;
  LogitsView logits;
};

// A thread processes eight columns, and the second grid dimension covers the row.
KERNEL compute_logprobs_backward(LogprobsBackwardArguments args) {
  wait_for_previous_kernel();
  const LogitsView& logits = args.logits;
  int first_token = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  int target_id = args.target_ids[blockIdx.x];
  if (first_token >= logits.column_count) return;
  float scale = logits.load_scale();
  TokenScore score = args.scores[blockIdx.x];
  TokenGradient gradient = args.token_gradients[blockIdx.x];
  Vec8 chunk = load_vec8(logits.get_row() + first_token);
  Vec8 result = generate_vec8([&](int i) {
    float logprob = fmaf(chunk.values[i], scale, -score.logsumexp);
    float softmax_term = fast_exp(logprob) * fmaf(gradient.entropy, logprob + score.entropy, gradient.logprob);
    return first_token + i >= logits.vocab_size
               ? 0
               : ((first_token + i == target_id ? gradient.logprob : 0) - softmax_term) * scale;
  });
  store_vec8(args.logit_gradient + u64(blockIdx.x) * logits.column_count + first_token, result);
}

// Returns the token with the largest logit; ties go to the lowest token id.
DEVICE u32 sample_greedy(const LogitsView& logits) {
  u64 best_key = 0;
  logits.for_each_logit(
      [&](int token, float logit) { best_key = max(best_key, u64(get_sort_key(logit)) << 32 | ~u32(token)); });
  return ~u32(block_reduce<MaxOp>(best_key));
}

// Returns the highest sort key such that `get_weight(logit)`, summed over the logits at or above that key, is at least
// `min_total`. The search determines one bit per pass.
template <class GetWeight>
DEVICE u32 find_threshold(const LogitsView& logits, u64 min_total, GetWeight get_weight) {
  u32 threshold = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    u64 total = 0;
    logits.for_each_logit([&](int, float logit) {
      if (get_sort_key(logit) >= (threshold | bit)) total += get_weight(logit);
    });
    if (block_reduce<SumOp>(total) >= min_total) threshold |= bit;
  }
  return threshold;
}

// Inverse transform sampling: tokens get integer weights, and `random_bits` selects a point in their cumulative sum.
DEVICE u32 sample_top_k_top_p(const LogitsView& logits, const SamplingRow& sampling_row, float scale) {
  __shared__ u64 warp_weights[32];
  float row_max = logits.compute_row_max();
  u32 top_k = sampling_row.top_k;
  u32 threshold = top_k < u32(logits.vocab_size) ? find_threshold(logits, top_k, [](float) { return 1; }) : 0;
  auto get_weight = [&](float logit) {
    return get_sort_key(logit) >= threshold ? u64(fast_exp((logit - row_max) * scale) * SAMPLING_WEIGHT_SCALE) : 0;
  };
  if (sampling_row.top_p < 1) {
    u64 total = 0;
    logits.for_each_logit([&](int, float logit) { total += get_weight(logit); });
    u64 min_total = max(u64(block_reduce<SumOp>(total) * double(sampling_row.top_p)), u64(1));
    threshold = max(threshold, find_threshold(logits, min_total, get_weight));
  }

  // A 32-ary search: each warp sums the weights of a subrange, and the subrange that contains `point` is the next
  // range.
  int start = 0;
  int end = logits.vocab_size;
  u64 point = 0;
  for (bool is_first_pass = true; end - start > 1; is_first_pass = false) {
    int subrange_size = end - start <= 32 ? 1 : ceil_div(end - start, 32 * 8) * 8;
    int warp_start = start + threadIdx.x / 32 * subrange_size;
    u64 weight = 0;
    if (subrange_size > 1) {
      logits.for_each_logit(warp_start, min(end, warp_start + subrange_size), get_lane_index(), 32,
                            [&](int, float logit) { weight += get_weight(logit); });
    } else if (warp_start < end && get_lane_index() == 0) {
      weight = get_weight(logits.get_row()[warp_start]);
    }
    weight = warp_reduce<SumOp>(weight);
    __syncthreads();
    if (get_lane_index() == 0) warp_weights[threadIdx.x / 32] = weight;
    __syncthreads();
    u64 cumulative_weight = warp_inclusive_sum(warp_weights[get_lane_index()]);
    if (is_first_pass) point = __umul64hi(sampling_row.random_bits, __shfl_sync(FULL_WARP_MASK, cumulative_weight, 31));
    // Only with NaN logits does no subrange contain `point`, and the log-probability then reports the NaN.
    int selected_warp = max(__ffs(__ballot_sync(FULL_WARP_MASK, cumulative_weight > point)) - 1, 0);
    point -= __shfl_sync(FULL_WARP_MASK, cumulative_weight - warp_weights[get_lane_index()], selected_warp);
    start += selected_warp * subrange_size;
    end = min(end, start + subrange_size);
  }
  return start;
}

struct SampleTokensArguments {
  u32* token_ids;
  const SamplingRow* sampling_rows;
  LogitsView logits;
};

KERNEL __launch_bounds__(ROW_THREADS) sample_tokens(SampleTokensArguments args) {
  wait_for_previous_kernel();
  const SamplingRow& sampling_row = args.sampling_rows[blockIdx.x];
  // The branch is uniform over the block, so both paths may use `__syncthreads`.
  u32 token_id = sampling_row.top_k == 1 ? sample_greedy(args.logits)
                                         : sample_top_k_top_p(args.logits, sampling_row, args.logits.load_scale());
  if (threadIdx.x == 0) args.token_ids[blockIdx.x] = token_id;
}
