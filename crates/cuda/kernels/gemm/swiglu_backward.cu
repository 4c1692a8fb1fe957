// The backward pass of the SwiGLU epilogue of gemm.cu.
#include "common/common.cuh"

struct SwigluBackwardArguments {
  bf16* gate_up_gradient;
  float* topk_weight_gradient;
  const bf16* activation_gradient;
  const bf16* gate_up;
  const float* topk_weights;  // Null for a dense MLP.
  int row_count;
  int intermediate_size;
};

// A warp processes one row.
KERNEL swiglu_backward(SwigluBackwardArguments args) {
  wait_for_previous_kernel();
  u64 row = get_global_thread_index() / 32;
  if (row >= args.row_count) return;
  float routing_weight = args.topk_weights ? args.topk_weights[row] : 1.0f;
  float routing_weight_gradient = 0;
  for (int column = get_lane_index() * 8; column < args.intermediate_size; column += 32 * 8) {
    u64 gate_offset = row * 2 * args.intermediate_size + column;
    Vec8 gradient = load_vec8(args.activation_gradient + row * args.intermediate_size + column);
    Vec8 gate = load_vec8(args.gate_up + gate_offset);
    Vec8 up = load_vec8(args.gate_up + gate_offset + args.intermediate_size);
    Vec8 sigmoid = generate_vec8([&](int i) { return fast_sigmoid(gate.values[i]); });
    Vec8 silu = gate * sigmoid;
    Vec8 silu_derivative =
        generate_vec8([&](int i) { return fmaf(silu.values[i], 1.0f - sigmoid.values[i], sigmoid.values[i]); });
    routing_weight_gradient = accumulate_dot(gradient, silu * up, routing_weight_gradient);
    store_vec8(args.gate_up_gradient + gate_offset, gradient * routing_weight * up * silu_derivative);
    store_vec8(args.gate_up_gradient + gate_offset + args.intermediate_size, gradient * routing_weight * silu);
  }
  routing_weight_gradient = warp_reduce<SumOp>(routing_weight_gradient);
  if (get_lane_index() == 0) args.topk_weight_gradient[row] = routing_weight_gradient;
}
