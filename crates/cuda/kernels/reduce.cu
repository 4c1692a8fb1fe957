// Sums of partial results in a fixed order.
#include "common/common.cuh"

struct AccumulatePartialsArguments {
  float* destination;
  const float* partials;
  u64 element_count;
  int partial_count;
};

// Adds `partial_count` arrays of `element_count` elements to `destination`.
KERNEL accumulate_partials(AccumulatePartialsArguments args) {
  wait_for_previous_kernel();
  u64 index = get_global_thread_index();
  if (index >= args.element_count) return;
  float sum = args.destination[index];
  for (int first_partial = 0; first_partial < args.partial_count; first_partial += 8) {
    Vec8 partials = generate_vec8([&](int i) {
      return __uint_as_float(load_bypass_l1_if(first_partial + i < args.partial_count,
                                               args.partials + (first_partial + i) * args.element_count + index, 0));
    });
    UNROLL for (float partial : partials.values) sum += partial;
  }
  args.destination[index] = sum;
}

struct ReducePartialsArguments {
  bf16* output;
  const bf16* partials;
  int partial_count;
  int column_count;
};

// Sums `partial_count` matrices of `gridDim.x` rows. A block processes one row.
KERNEL reduce_partials(ReducePartialsArguments args) {
  constexpr int LOADS_IN_FLIGHT = 4;
  wait_for_previous_kernel();
  NO_UNROLL for (int column = threadIdx.x * 8; column < args.column_count; column += blockDim.x * 8) {
    Vec8 sum = {};
    NO_UNROLL for (int first_partial = 0; first_partial < args.partial_count; first_partial += LOADS_IN_FLIGHT) {
      uint4 chunks[LOADS_IN_FLIGHT];
      UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        u32 row = (first_partial + i) * gridDim.x + blockIdx.x;
        auto source = reinterpret_cast<const uint4*>(args.partials + u64(row) * args.column_count + column);
        chunks[i] = first_partial + i < args.partial_count ? *source : uint4{};
      }
      UNROLL for (uint4 chunk : chunks) sum = sum + unpack_bf16x8(chunk);
    }
    store_vec8(args.output + u64(blockIdx.x) * args.column_count + column, sum);
  }
}
