// The gradient norm and AdamW.
#include "common/common.cuh"

struct SumSquaresArguments {
  float* partials;
  const float* values;
  u64 element_count;
};

// Each block writes one partial sum; the host adds them in order.
KERNEL sum_squares(SumSquaresArguments args) {
  wait_for_previous_kernel();
  float sum = 0;
  u64 vectorized_count = args.element_count / 8 * 8;
  for (u64 index = get_global_thread_index() * 8; index < vectorized_count; index += gridDim.x * blockDim.x * 8) {
    Vec8 values = load_vec8(args.values + index);
    sum = accumulate_dot(values, values, sum);
  }
  if (u64 index = vectorized_count + get_global_thread_index(); index < args.element_count) {
    sum = fmaf(args.values[index], args.values[index], sum);
  }
  sum = block_reduce<SumOp>(sum);
  if (threadIdx.x == 0) args.partials[blockIdx.x] = sum;
}

// The coefficients are those of `ops::AdamWUpdate`.
struct AdamWArguments {
  float* master_weights;
  float* gradient;
  float* first_moment;
  float* second_moment;
  u64 element_count;
  float gradient_scale;
  float beta1;
  float beta2;
  float step_size;
  float inverse_bias_correction2;
  float epsilon;
  float weight_decay_scale;
};

KERNEL apply_adamw(AdamWArguments args) {
  wait_for_previous_kernel();
  u64 index = get_global_thread_index();
  if (index >= args.element_count) return;
  float weight = args.master_weights[index];
  float gradient = args.gradient[index] * args.gradient_scale;
  float first_moment = args.beta1 * args.first_moment[index] + (1 - args.beta1) * gradient;
  float second_moment = args.beta2 * args.second_moment[index] + (1 - args.beta2) * gradient * gradient;
  args.master_weights[index] =
      weight * args.weight_decay_scale -
      args.step_size * first_moment / (sqrtf(second_moment * args.inverse_bias_correction2) + args.epsilon);
  args.gradient[index] = 0;
  args.first_moment[index] = first_moment;
  args.second_moment[index] = second_moment;
}
