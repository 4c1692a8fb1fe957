// One NVFP4 block of 16 values: rounding to E2M1 and E4M3, and the block's location in the weight layout.
#pragma once
#include "common/weight_layout.cuh"

// A value of a small float format, and its encoding.
struct RoundedValue {
  float value;
  u32 code;
};

// Rounds `magnitude` to MANTISSA_BITS bits. Adding a large power of two makes the hardware round, with ties to even.
template <int MANTISSA_BITS>
DEVICE RoundedValue round_to_format(float magnitude, float min_normal) {
  u32 min_binade = __float_as_uint(min_normal);
  u32 binade = max(__float_as_uint(magnitude) & 0x7F800000, min_binade);
  float shifter = __uint_as_float(binade + ((23 - MANTISSA_BITS) << 23));
  float shifted = magnitude + shifter;
  return {shifted - shifter,
          ((binade - min_binade) >> (23 - MANTISSA_BITS)) + (__float_as_uint(shifted) - __float_as_uint(shifter))};
}
DEVICE RoundedValue round_e4m3(float magnitude) { return round_to_format<3>(fminf(magnitude, 448.0f), 1.0f / 64); }
DEVICE float round_e2m1_magnitude(float magnitude) { return round_to_format<1>(fminf(magnitude, 6.0f), 1.0f).value; }
DEVICE RoundedValue round_e2m1(float value) {
  // The code is the minimum of three linear functions, rounded. That takes fewer integer instructions than
  // `round_to_format`.
  float magnitude = fminf(fabsf(value), 6.0f);
  auto round_linear = [&](float coefficient, float intercept) {
    return __float_as_uint(fmaf(magnitude, coefficient, 0x1p23f + intercept));
  };
  u32 code = min(min(round_linear(2, 0), round_linear(1, 2)), round_linear(0.5f, 4));
  u32 sign = __float_as_uint(value + 0.0f) & 0x80000000;
  return {__uint_as_float(__float_as_uint(round_e2m1_magnitude(fabsf(value))) | sign), (code & 7) | sign >> 28};
}

// The NVFP4 block that a thread writes or reads. 64 threads cover a subtile, and adjacent threads share 16-bit
// elements. Codes are passed in pairs, one in each half of a `u32`.
struct BlockLocation {
  u32 row;
  u32 block;
  u32 blocks_per_row;

  DEVICE BlockLocation(u32 thread_index, u32 column_count) : blocks_per_row(column_count / 16) {
    u32 subtile = thread_index / 64;
    u32 subtiles_per_row = column_count / 64;
    row = subtile / subtiles_per_row * 16 + thread_index / 4 % 16;
    block = subtile % subtiles_per_row * 4 + thread_index % 4;
  }

  DEVICE u64 get_row_major_index() const { return u64(row) * blocks_per_row + block; }

  // Writes the codes and the E4M3 `scale`. All lanes of the warp must call this function.
  DEVICE void write_block(u8* matrix, const u32 (&code_pairs)[8], u32 scale) const {
    u32 elements[4];
    u32 is_odd = block % 2;
    UNROLL for (int i = 0; i < 4; i++) {
      // A stored scale cannot represent zero, so a block whose scale is zero gets zero codes.
      elements[i] =
          scale ? scatter_codes(code_pairs[i], 2 * is_odd) | scatter_codes(code_pairs[i + 4], 2 * is_odd + 1) : 0;
      elements[i] |= __shfl_xor_sync(FULL_WARP_MASK, elements[i], 1);
    }
    if (!is_odd) {
      *reinterpret_cast<uint4*>(matrix + get_codes_offset()) = {elements[0], elements[1], elements[2], elements[3]};
    }
    matrix[get_block_scale_offset()] = convert_e4m3_to_stored_scale(scale);
  }

  // Reads the codes into `code_pairs`, and returns the E4M3 scale.
  DEVICE u32 read_block(const u8* matrix, u32 (&code_pairs)[8]) const {
    UNROLL for (int i = 0; i < 8; i++) {
      u32 bits = gather_codes(reinterpret_cast<const u32*>(matrix + get_codes_offset())[i % 4], block % 2 * 2 + i / 4);
      code_pairs[i] = (bits >> 12 | bits >> 6) & 0x000F000F;
    }
    return round_e4m3(unpack_low_bf16(decode_scale_pair(matrix[get_block_scale_offset()], 0, 0)) * 0x1p-118f).code;
  }

 private:
  DEVICE u64 get_subtile_offset() const {
    return ((u64(row / 64) * (blocks_per_row / 4) + block / 4) * 4 + row / 16 % 4) * NVFP4_SUBTILE_BYTES;
  }
  DEVICE u64 get_codes_offset() const { return get_subtile_offset() + (block / 2 % 2 * 16 + row % 16) * 16; }
  DEVICE u64 get_block_scale_offset() const { return get_subtile_offset() + get_scale_offset(row % 16, block % 4); }
};
