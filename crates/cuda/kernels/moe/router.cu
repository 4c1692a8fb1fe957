// Top-k routers and their gradients. A warp handles one token, and its lane `j` the token's `j`-th best expert.
#include "common/common.cuh"

struct RouterParameters {
  int token_count;
  int logit_stride;
  int expert_count;
  int top_k;
  int renormalize;
};

// Returns the denominator of the softmax over all experts.
DEVICE float compute_softmax_denominator(const float* logits, int expert_count, float max_logit) {
  float sum = 0;
  for (int expert = get_lane_index(); expert < expert_count; expert += 32) sum += fast_exp(logits[expert] - max_logit);
  return warp_reduce<SumOp>(sum);
}

// Returns, in lane `j`, the expert with the `j`-th highest `get_score(expert)`. Ties go to the lowest index.
template <int EXPERTS_PER_LANE, class GetScore>
DEVICE u32 select_topk_experts(RouterParameters router, GetScore get_score) {
  u32 sort_keys[EXPERTS_PER_LANE];
  u32 lane_expert = 0;
  UNROLL for (int i = 0; i < EXPERTS_PER_LANE; i++) {
    sort_keys[i] =
        32 * i + get_lane_index() < router.expert_count ? get_sort_key(get_score(32 * i + get_lane_index())) : 0;
  }
  NO_UNROLL for (int rank = 0; rank < router.top_k; rank++) {
    u32 max_key = 0;
    u32 expert = 0;
    UNROLL for (int i = 0; i < EXPERTS_PER_LANE; i++) {
      if (sort_keys[i] > max_key) {
        max_key = sort_keys[i];
        expert = 32 * i + get_lane_index();
      }
    }
    expert = __reduce_min_sync(FULL_WARP_MASK,
                               max_key == __reduce_max_sync(FULL_WARP_MASK, max_key) ? expert : MAX_EXPERT_COUNT);
    UNROLL for (int i = 0; i < EXPERTS_PER_LANE; i++) {
      if (32 * i + get_lane_index() == expert) sort_keys[i] = 0;
    }
    if (get_lane_index() == rank) lane_expert = expert;
  }
  return lane_expert;
}

// The pointers refer to the rows of one token. Returns the lane's expert.
template <int EXPERTS_PER_LANE>
DEVICE u32 compute_topk_softmax(u32* topk_ids, float* topk_weights, const float* logits, RouterParameters router) {
  u32 expert = select_topk_experts<EXPERTS_PER_LANE>(router, [&](int index) { return logits[index]; });
  float logit = logits[expert];
  float max_logit = __shfl_sync(FULL_WARP_MASK, logit, 0);
  float weight = get_lane_index() < router.top_k ? fast_exp(logit - max_logit) : 0;
  weight /= router.renormalize ? warp_reduce<SumOp>(weight)
                               : compute_softmax_denominator(logits, router.expert_count, max_logit);
  if (get_lane_index() < router.top_k) {
    topk_ids[get_lane_index()] = expert;
    topk_weights[get_lane_index()] = weight;
  }
  return expert;
}

DEVICE u32 route_token_by_softmax(u32* topk_ids, float* topk_weights, const float* logits, u64 token,
                                  RouterParameters router) {
  topk_ids += token * router.top_k;
  topk_weights += token * router.top_k;
  logits += token * router.logit_stride;
  return router.expert_count <= 128
             ? compute_topk_softmax<4>(topk_ids, topk_weights, logits, router)
             : compute_topk_softmax<MAX_EXPERT_COUNT / 32>(topk_ids, topk_weights, logits, router);
}

struct RouteBySoftmaxArguments {
  u32* topk_ids;
  float* topk_weights;
  const float* logits;
  RouterParameters router;
};

KERNEL route_by_softmax(RouteBySoftmaxArguments args) {
  wait_for_previous_kernel();
  u64 token = get_global_thread_index() / 32;
  if (token < args.router.token_count)
    route_token_by_softmax(args.topk_ids, args.topk_weights, args.logits, token, args.router);
}

struct RouteAndSortArguments {
  u32* topk_ids;
  float* topk_weights;
  u32* sorted_token_ids;
  u32* expert_offsets;
  const float* logits;
  RouterParameters router;
};

// Fuses `route_by_softmax` and `sort_tokens_by_expert` for up to 32 tokens, in one block of 1024 threads. This saves a
// launch in small decode steps.
KERNEL __launch_bounds__(1024) route_by_softmax_and_sort(RouteAndSortArguments args) {
  // For each expert, one bit per token that selected it.
  __shared__ u32 token_masks[MAX_EXPERT_COUNT];
  __shared__ u32 expert_starts[MAX_EXPERT_COUNT];
  __shared__ u32 warp_totals[MAX_EXPERT_COUNT / 32];
  const RouterParameters& router = args.router;
  u32 token = threadIdx.x / 32;
  u32 routed_token = token * router.top_k + get_lane_index();
  // The expert whose offset this thread computes.
  u32 expert = threadIdx.x;
  bool has_routed_token = token < router.token_count && get_lane_index() < router.top_k;
  if (expert < MAX_EXPERT_COUNT) token_masks[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  u32 selected_expert = token < router.token_count
                            ? route_token_by_softmax(args.topk_ids, args.topk_weights, args.logits, token, router)
                            : 0;
  if (has_routed_token) atomicOr(&token_masks[selected_expert], 1u << token);
  __syncthreads();
  u32 count = expert < MAX_EXPERT_COUNT ? __popc(token_masks[expert]) : 0;
  u32 end = warp_inclusive_sum(count);
  if (expert < MAX_EXPERT_COUNT && get_lane_index() == 31) warp_totals[expert / 32] = end;
  __syncthreads();
  end += __reduce_add_sync(
      FULL_WARP_MASK, get_lane_index() < min(expert / 32, MAX_EXPERT_COUNT / 32) ? warp_totals[get_lane_index()] : 0);
  if (expert < router.expert_count) expert_starts[expert] = end - count;
  if (expert <= router.expert_count) args.expert_offsets[expert] = end - count;
  __syncthreads();
  if (has_routed_token) {
    args.sorted_token_ids[expert_starts[selected_expert] + __popc(token_masks[selected_expert] & ((1u << token) - 1))] =
        routed_token;
  }
}

struct RouteBySigmoidArguments {
  u32* topk_ids;
  float* topk_weights;
  const float* logits;
  RouterParameters router;
  const float* correction_bias;
  float routed_scaling_factor;
};

KERNEL route_by_sigmoid(RouteBySigmoidArguments args) {
  const RouterParameters& router = args.router;
  wait_for_previous_kernel();
  u64 token = get_global_thread_index() / 32;
  u64 routed_token = token * router.top_k + get_lane_index();
  if (token >= router.token_count) return;
  const float* logits = args.logits + token * router.logit_stride;
  u32 expert = select_topk_experts<MAX_EXPERT_COUNT / 32>(
      router, [&](int index) { return fast_sigmoid(logits[index]) + args.correction_bias[index]; });
  float weight = get_lane_index() < router.top_k ? fast_sigmoid(logits[expert]) : 0;
  if (router.renormalize) weight /= warp_reduce<SumOp>(weight) + 1e-20f;
  if (get_lane_index() < router.top_k) {
    args.topk_ids[routed_token] = expert;
    args.topk_weights[routed_token] = weight * args.routed_scaling_factor;
  }
}

struct RouterBackwardOperands {
  bf16* logit_gradient;
  const float* topk_weight_gradient;
  const float* logits;
  const u32* topk_ids;
  const float* topk_weights;
  RouterParameters router;
};

struct RouteBySoftmaxBackwardArguments {
  RouterBackwardOperands operands;
};

KERNEL route_by_softmax_backward(RouteBySoftmaxBackwardArguments args) {
  const auto& [logit_gradient, topk_weight_gradient, all_logits, topk_ids, topk_weights, router] = args.operands;
  wait_for_previous_kernel();
  u64 token = get_global_thread_index() / 32;
  u64 routed_token = token * router.top_k + get_lane_index();
  if (token >= router.token_count) return;
  const float* logits = all_logits + token * router.logit_stride;
  bool has_routed_token = get_lane_index() < router.top_k;
  float weight = has_routed_token ? topk_weights[routed_token] : 0;
  float gradient = has_routed_token ? topk_weight_gradient[routed_token] : 0;
  float mean_gradient = warp_reduce<SumOp>(weight * gradient);
  float max_logit = logits[topk_ids[token * router.top_k]];
  float coefficient =
      router.renormalize ? 0 : -mean_gradient / compute_softmax_denominator(logits, router.expert_count, max_logit);
  for (int expert = get_lane_index(); expert < router.logit_stride; expert += 32) {
    logit_gradient[token * router.logit_stride + expert] =
        pack_bf16x2(expert < router.expert_count ? fast_exp(logits[expert] - max_logit) * coefficient : 0, 0);
  }
  __syncwarp();
  if (has_routed_token) {
    logit_gradient[token * router.logit_stride + topk_ids[routed_token]] =
        pack_bf16x2(weight * (gradient - mean_gradient), 0);
  }
}

struct RouteBySigmoidBackwardArguments {
  RouterBackwardOperands operands;
  float routed_scaling_factor;
};

KERNEL route_by_sigmoid_backward(RouteBySigmoidBackwardArguments args) {
  const auto& [logit_gradient, topk_weight_gradient, logits, topk_ids, topk_weights, router] = args.operands;
  wait_for_previous_kernel();
  u64 token = get_global_thread_index() / 32;
  u64 routed_token = token * router.top_k + get_lane_index();
  u64 row_offset = token * router.logit_stride;
  if (token >= router.token_count) return;
  bool has_routed_token = get_lane_index() < router.top_k;
  float weight = has_routed_token ? topk_weights[routed_token] : 0;
  float gradient = has_routed_token ? topk_weight_gradient[routed_token] : 0;
  if (router.renormalize) gradient -= warp_reduce<SumOp>(weight * gradient) / args.routed_scaling_factor;
  for (int expert = get_lane_index(); expert < router.logit_stride; expert += 32)
    logit_gradient[row_offset + expert] = 0;
  __syncwarp();
  if (has_routed_token) {
    u64 offset = row_offset + topk_ids[routed_token];
    logit_gradient[offset] = pack_bf16x2(fast_sigmoid(-logits[offset]) * weight * gradient, 0);
  }
}
