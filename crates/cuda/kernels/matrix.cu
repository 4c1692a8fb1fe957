// Conversions between row-major matrices and the layout of weight_layout.cuh, and random weights.
#include "common/nvfp4_block.cuh"

// A thread writes eight values, and the second grid dimension is the group. Each group of `source` has
// `source_row_count` by `source_column_count` values, and is padded with zeros.
template <class T>
DEVICE void write_bf16_layout(bf16* matrix, const T* source, u32 row_count, u32 column_count, u32 source_row_count,
                              u32 source_column_count) {
  // Adjacent threads write adjacent chunks: the 16 rows of a tile, and then the next eight columns.
  u32 index = get_global_thread_index();
  u32 row = index / (2 * column_count) * 16 + index % 16;
  u32 column = index % (2 * column_count) / 16 * 8;
  if (row >= row_count) return;
  source += (u64(blockIdx.y) * source_row_count + row) * source_column_count + column;
  Vec8 values = {};
  if (row < source_row_count && column < source_column_count) {
    if (source_column_count % 8 == 0) {
      values = load_vec8(source);
    } else if constexpr (sizeof(T) == sizeof(float)) {
      values = generate_vec8([&](int i) { return column + i < source_column_count ? source[i] : 0.0f; });
    }
  }
  store_vec8(matrix + get_bf16_offset(blockIdx.y * row_count + row, column, column_count), values);
}

struct CopyMasterArguments {
  bf16* matrix;
  const float* master_weights;
  int row_count;
  int column_count;
  int master_row_count;
  int master_column_count;
};

KERNEL copy_master_to_matrix(CopyMasterArguments args) {
  wait_for_previous_kernel();
  write_bf16_layout(args.matrix, args.master_weights, args.row_count, args.column_count, args.master_row_count,
                    args.master_column_count);
}

struct WriteBf16Arguments {
  bf16* matrix;
  const bf16* values;
  int row_count;
  int column_count;
};

KERNEL write_bf16_group(WriteBf16Arguments args) {
  wait_for_previous_kernel();
  write_bf16_layout(args.matrix, args.values, args.row_count, args.column_count, args.row_count, args.column_count);
}

struct ReadBf16Arguments {
  uint4* values;
  const bf16* matrix;
  int row_count;
  int column_count;
};

KERNEL read_bf16_group(ReadBf16Arguments args) {
  wait_for_previous_kernel();
  u64 index = get_global_thread_index();
  u64 row = index / (args.column_count / 8);
  u64 column = index % (args.column_count / 8) * 8;
  if (row >= args.row_count) return;
  args.values[index] = *reinterpret_cast<const uint4*>(args.matrix + get_bf16_offset(row, column, args.column_count));
}

struct WriteNvfp4Arguments {
  u8* matrix;
  const u64* codes;
  const u8* scales;
  int column_count;
};

// `codes` and `scales` are row-major, and the grid has one thread per scale.
KERNEL write_nvfp4_part(WriteNvfp4Arguments args) {
  wait_for_previous_kernel();
  BlockLocation location(get_global_thread_index(), args.column_count);
  u64 nibbles = args.codes[location.get_row_major_index()];
  u32 code_pairs[8];
  UNROLL for (int i = 0; i < 8; i++) code_pairs[i] = (nibbles >> 8 * i & 0xFF) * 0x1001 & 0x000F000F;
  location.write_block(args.matrix, code_pairs, args.scales[location.get_row_major_index()]);
}

struct ReadNvfp4Arguments {
  u64* codes;
  u8* scales;
  const u8* matrix;
  int column_count;
};

KERNEL read_nvfp4_part(ReadNvfp4Arguments args) {
  wait_for_previous_kernel();
  BlockLocation location(get_global_thread_index(), args.column_count);
  u32 code_pairs[8];
  args.scales[location.get_row_major_index()] = location.read_block(args.matrix, code_pairs);
  u64 nibbles = 0;
  UNROLL for (int i = 0; i < 8; i++) nibbles |= u64((code_pairs[i] | code_pairs[i] >> 12) & 0xFF) << 8 * i;
  args.codes[location.get_row_major_index()] = nibbles;
}

// The same function as the host's `RngKey::fold_in`.
DEVICE u64 fold_in(u64 key, u64 index) {
  u64 bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

struct RandomizeBf16Arguments {
  u32* matrix;
  u64 u32_count;
  u64 rng_key;
  float bound;
};

// Writes values that are uniform between `-bound` and `bound`.
KERNEL randomize_bf16(RandomizeBf16Arguments args) {
  wait_for_previous_kernel();
  u64 index = get_global_thread_index();
  if (index >= args.u32_count) return;
  u64 bits = fold_in(args.rng_key, index);
  args.matrix[index] = pack_bf16x2(int(bits) * 0x1p-31f * args.bound, int(bits >> 32) * 0x1p-31f * args.bound);
}

struct RandomizeNvfp4Arguments {
  u32* matrix;
  u64 u32_count;
  u64 rng_key;
  u32 min_scale;
};

// Writes uniform codes, and scales that differ from the E4M3 value `min_scale` only in the mantissa.
KERNEL randomize_nvfp4(RandomizeNvfp4Arguments args) {
  wait_for_previous_kernel();
  u64 index = get_global_thread_index();
  if (index >= args.u32_count) return;
  u32 bits = fold_in(args.rng_key, index);
  bool holds_codes = index % (NVFP4_SUBTILE_BYTES / 4) < NVFP4_SUBTILE_CODE_BYTES / 4;
  args.matrix[index] =
      holds_codes ? bits : (bits & 0x07070707) | convert_e4m3_to_stored_scale(args.min_scale) * 0x01010101;
}
