// The residual addition fused with RMSNorm, and its gradients. A block processes one token, and a thread eight values
// at a time. A thread keeps its last eight values in registers between the two passes; at common hidden sizes those are
// all of its values.
#include "common/common.cuh"

#define FOR_THREAD_COLUMNS(column, column_count) \
  NO_UNROLL for (int column = threadIdx.x * 8; column < column_count; column += blockDim.x * 8)

DEVICE bool is_last_iteration(int column, int column_count) { return column + blockDim.x * 8 >= column_count; }

// A tensor with `rows_per_token` consecutive rows per token, which are to be summed.
struct PartialRows {
  const bf16* values;
  int rows_per_token;

  // Returns `sum` plus the rows of the block's token, in ascending order.
  template <int LOADS_IN_FLIGHT, bool STREAMING = false>
  DEVICE Vec8 accumulate_rows(Vec8 sum, int column, int column_count) const {
    const bf16* token_values = values + u64(blockIdx.x) * rows_per_token * column_count + column;
    NO_UNROLL for (int first_row = 0; first_row < rows_per_token; first_row += LOADS_IN_FLIGHT) {
      uint4 chunks[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        auto source = reinterpret_cast<const uint4*>(token_values + (first_row + i) * column_count);
        chunks[i] = first_row + i >= rows_per_token ? uint4{} : STREAMING ? __ldcs(source) : *source;
      }
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        if (first_row + i < rows_per_token) sum = sum + unpack_bf16x8(chunks[i]);
      }
    }
    return sum;
  }

  // Returns `sum` plus the rows of `token`, in ascending order.
  DEVICE Vec8 accumulate_token_rows(Vec8 sum, u64 token, int column, int column_count) const {
    for (int i = 0; i < rows_per_token; i++) {
      sum = sum + load_vec8(values + (token * rows_per_token + i) * column_count + column);
    }
    return sum;
  }
};

struct AddRmsNormArguments {
  float* updated_residual;
  bf16* output;
  const float* residual;
  PartialRows sublayer_output;
  const float* weight;
  int hidden_size;
  float residual_scale;
  float epsilon;
};

KERNEL __maxnreg__(80) add_rms_norm(AddRmsNormArguments args) {
  wait_for_previous_kernel();
  int hidden_size = args.hidden_size;
  u64 row_offset = u64(blockIdx.x) * hidden_size;
  Vec8 sum;
  Vec8 weight;
  float sum_of_squares = 0;
  FOR_THREAD_COLUMNS (column, hidden_size) {
    weight = load_vec8(args.weight + column);
    Vec8 residual = load_vec8_streaming(args.residual + row_offset + column);
    sum = residual + args.sublayer_output.accumulate_rows<8, true>({}, column, hidden_size) * args.residual_scale;
    // With a small batch, the residual is still cached when the next norm reads it.
    if (gridDim.x > 1024) {
      store_vec8_streaming(args.updated_residual + row_offset + column, sum);
    } else {
      store_vec8(args.updated_residual + row_offset + column, sum);
    }
    sum_of_squares = accumulate_dot(sum, sum, sum_of_squares);
  }
  float inverse_rms = rsqrtf(block_reduce<SumOp>(sum_of_squares) / hidden_size + args.epsilon);
  FOR_THREAD_COLUMNS (column, hidden_size) {
    store_vec8(args.output + row_offset + column, is_last_iteration(column, hidden_size)
                                                      ? sum * inverse_rms * weight
                                                      : load_vec8(args.updated_residual + row_offset + column) *
                                                            inverse_rms * load_vec8(args.weight + column));
  }
}

struct AddRmsNormBackwardArguments {
  float* residual_gradient;
  bf16* sublayer_gradient;
  PartialRows output_gradients[2];
  const float* input;
  const float* weight;
  int hidden_size;
  float residual_scale;
  float epsilon;
};

KERNEL __maxnreg__(80) add_rms_norm_backward(AddRmsNormBackwardArguments args) {
  wait_for_previous_kernel();
  int hidden_size = args.hidden_size;
  u64 row_offset = u64(blockIdx.x) * hidden_size;
  struct Operands {
    Vec8 input;
    Vec8 residual_gradient;
    Vec8 weighted_gradient;
  };
  auto load_operands = [&](int column) {
    Vec8 input = load_vec8(args.input + row_offset + column);
    Vec8 residual_gradient = load_vec8(args.residual_gradient + row_offset + column);
    Vec8 gradient = args.output_gradients[0].accumulate_rows<4>({}, column, hidden_size);
    gradient = args.output_gradients[1].accumulate_rows<1>(gradient, column, hidden_size);
    return Operands{input, residual_gradient, gradient * load_vec8(args.weight + column)};
  };
  Operands last;
  float sum_of_squares = 0;
  float projection = 0;
  FOR_THREAD_COLUMNS (column, hidden_size) {
    last = load_operands(column);
    sum_of_squares = accumulate_dot(last.input, last.input, sum_of_squares);
    projection = accumulate_dot(last.weighted_gradient, last.input, projection);
  }
  float inverse_rms = rsqrtf(block_reduce<SumOp>(sum_of_squares) / hidden_size + args.epsilon);
  projection = block_reduce<SumOp>(projection) * inverse_rms * inverse_rms / hidden_size;
  FOR_THREAD_COLUMNS (column, hidden_size) {
    Operands operands = is_last_iteration(column, hidden_size) ? last : load_operands(column);
    Vec8 gradient =
        operands.residual_gradient + (operands.weighted_gradient + operands.input * -projection) * inverse_rms;
    store_vec8(args.residual_gradient + row_offset + column, gradient);
    store_vec8(args.sublayer_gradient + row_offset + column, gradient * args.residual_scale);
  }
}

struct NormWeightGradientArguments {
  float* partials;  // Initialized to zeros.
  PartialRows output_gradients[2];
  const float* input;
  int token_count;
  int hidden_size;
  float epsilon;
};

// A block sums every `gridDim.x`-th token into its row of `partials`, which `accumulate_partials` then adds in order.
KERNEL norm_weight_gradient(NormWeightGradientArguments args) {
  wait_for_previous_kernel();
  int hidden_size = args.hidden_size;
  float* block_partials = args.partials + u64(blockIdx.x) * hidden_size;
  for (u64 token = blockIdx.x; token < args.token_count; token += gridDim.x) {
    float sum_of_squares = 0;
    for (int column = threadIdx.x * 8; column < hidden_size; column += blockDim.x * 8) {
      Vec8 input = load_vec8(args.input + token * hidden_size + column);
      sum_of_squares = accumulate_dot(input, input, sum_of_squares);
    }
    float inverse_rms = rsqrtf(block_reduce<SumOp>(sum_of_squares) / hidden_size + args.epsilon);
    for (int column = threadIdx.x * 8; column < hidden_size; column += blockDim.x * 8) {
      Vec8 gradient = args.output_gradients[0].accumulate_token_rows({}, token, column, hidden_size);
      gradient = args.output_gradients[1].accumulate_token_rows(gradient, token, column, hidden_size);
      store_vec8(block_partials + column,
                 load_vec8(block_partials + column) +
                     gradient * load_vec8(args.input + token * hidden_size + column) * inverse_rms);
    }
  }
}
