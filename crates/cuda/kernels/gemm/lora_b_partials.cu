// The second pass of the fused backward GEMM through LoRA's B; see weight_gradient.cu.
#include "common/common.cuh"

struct ReduceLoraBPartialsArguments {
  uint2* output;
  const uint4* partials;
  const u32* sorted_token_ids;  // Null for a dense GEMM.
  const float* column_scales;
  int routed_token_count;
  int partial_count;
};

// Adds the partial sums that `weight_gradient` wrote for each sorted token. A thread takes the values of two of that
// kernel's lanes: four consecutive ranks of the first eight, and four of the last eight.
KERNEL reduce_lora_b_partials(ReduceLoraBPartialsArguments args) {
  wait_for_previous_kernel();
  u32 sorted_index = get_global_thread_index() / 2;
  u32 half = threadIdx.x % 2;
  if (sorted_index >= args.routed_token_count) return;
  u64 row = args.sorted_token_ids ? args.sorted_token_ids[sorted_index] : sorted_index;
  Vec8 sum = {};
  for (int first_partial = 0; first_partial < args.partial_count; first_partial += 8) {
    uint4 chunks[8];
    UNROLL for (int i = 0; i < 8; i++) {
      chunks[i] = first_partial + i < args.partial_count
                      ? args.partials[u64(first_partial + i) * args.routed_token_count * 2 + get_global_thread_index()]
                      : uint4{};
    }
    UNROLL for (uint4 chunk : chunks) sum = sum + unpack_bf16x8(chunk);
  }
  Vec8 scales = generate_vec8([&](int i) { return args.column_scales[i / 2 % 2 * 8 + 4 * half + i / 4 * 2 + i % 2]; });
  uint4 result = pack_bf16x8(sum * scales);
  args.output[4 * row + half] = {result.x, result.z};
  args.output[4 * row + half + 2] = {result.y, result.w};
}
