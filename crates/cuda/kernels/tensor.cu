// Row indexing and conversion. A block processes one row.
#include "common/common.cuh"

struct GatherRowsArguments {
  uint4* output;
  const uint4* source;
  const u32* row_indices;
  int chunks_per_row;
};

KERNEL gather_rows(GatherRowsArguments args) {
  wait_for_previous_kernel();
  for (int chunk = threadIdx.x; chunk < args.chunks_per_row; chunk += blockDim.x) {
    args.output[u64(blockIdx.x) * args.chunks_per_row + chunk] =
        args.source[u64(args.row_indices[blockIdx.x]) * args.chunks_per_row + chunk];
  }
}

struct ScatterAddRowsArguments {
  bf16* destination;
  const bf16* source;
  const u32* row_indices;  // Sorted.
  int column_count;
};

// Of consecutive rows with the same index, the block of the first row adds all of them.
KERNEL scatter_add_rows(ScatterAddRowsArguments args) {
  wait_for_previous_kernel();
  u64 row = args.row_indices[blockIdx.x];
  if (blockIdx.x > 0 && args.row_indices[blockIdx.x - 1] == row) return;
  for (int column = threadIdx.x * 8; column < args.column_count; column += blockDim.x * 8) {
    Vec8 sum = load_vec8(args.destination + row * args.column_count + column);
    for (u64 source_row = blockIdx.x; source_row < gridDim.x && args.row_indices[source_row] == row; source_row++) {
      sum = sum + load_vec8(args.source + source_row * args.column_count + column);
    }
    store_vec8(args.destination + row * args.column_count + column, sum);
  }
}

struct ConvertColumnsArguments {
  float* output;
  const bf16* source;
  int source_stride;
  int column_count;
};

KERNEL convert_columns_to_f32(ConvertColumnsArguments args) {
  wait_for_previous_kernel();
  u64 row = blockIdx.x;
  NO_UNROLL for (int column = threadIdx.x * 8; column < args.column_count; column += blockDim.x * 8) {
    store_vec8(args.output + row * args.column_count + column,
               load_vec8(args.source + row * args.source_stride + column));
  }
}
