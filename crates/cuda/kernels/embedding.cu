// The embedding lookup and its gradient. A block processes one token.
#include "common/weight_layout.cuh"

struct EmbedTokensArguments {
  float* output;
  const bf16* weights;
  const u32* token_ids;
  int hidden_size;
  float scale;
};

KERNEL embed_tokens(EmbedTokensArguments args) {
  wait_for_previous_kernel();
  for (int column = threadIdx.x * 8; column < args.hidden_size; column += blockDim.x * 8) {
    Vec8 values = load_vec8(args.weights + get_bf16_offset(args.token_ids[blockIdx.x], column, args.hidden_size));
    store_vec8(args.output + u64(blockIdx.x) * args.hidden_size + column, values * args.scale);
  }
}

struct EmbeddingGradientArguments {
  float* weight_gradient;
  const float* output_gradient;
  const u32* token_ids;
  int hidden_size;
  float scale;
};

// The block of the first row with a token id adds all rows with that id in ascending order, so no atomics are needed.
KERNEL embedding_gradient(EmbeddingGradientArguments args) {
  wait_for_previous_kernel();
  u32 token_id = args.token_ids[blockIdx.x];
  bool is_duplicate = false;
  for (int row = threadIdx.x; row < blockIdx.x; row += blockDim.x) is_duplicate |= args.token_ids[row] == token_id;
  if (__syncthreads_or(is_duplicate)) return;
  for (int first_column = 0; first_column < args.hidden_size; first_column += blockDim.x * 8) {
    // Threads past the end of the row still take part in their warp's search.
    int column = first_column + threadIdx.x * 8;
    Vec8 sum = {};
    for (int first_row = blockIdx.x; first_row < gridDim.x; first_row += 32) {
      int row = first_row + get_lane_index();
      u32 match_mask = __ballot_sync(FULL_WARP_MASK, row < gridDim.x && args.token_ids[row] == token_id);
      for (; match_mask && column < args.hidden_size; match_mask &= match_mask - 1) {
        sum =
            sum + load_vec8(args.output_gradient + u64(first_row + __ffs(match_mask) - 1) * args.hidden_size + column);
      }
    }
    float* destination = args.weight_gradient + u64(token_id) * args.hidden_size + column;
    if (column < args.hidden_size) store_vec8(destination, load_vec8(destination) + sum * args.scale);
  }
}
