// The layout of weights in device memory. Both formats are stored in row blocks, so that any GEMM tile, transposed or
// not, consists of a few contiguous ranges.
//
// bf16: a row block has 16 rows, stored as 16 x 16 tiles from left to right. A tile is its four 8 x 8 quarters in
// fragment order.
//
// NVFP4: a row block has 64 rows, stored as 64 x 64 tiles from left to right. A tile is four subtiles of 16 rows. A
// subtile is four 8 x 8 matrices of 16-bit elements, each for 8 rows and 32 columns, followed by its 64 block scales.
// Element `e` of a row holds the codes of columns e, e + 8, e + 16 and e + 24. So `ldmatrix` gives a lane the codes of
// its non-transposed fragments, and `ldmatrix.trans` the codes of its transposed fragments.
#pragma once
#include "common/common.cuh"

constexpr int BF16_TILE_BYTES = 16 * 16 * 2;
constexpr int NVFP4_SUBTILE_CODE_BYTES = 16 * 64 / 2;
constexpr int NVFP4_SUBTILE_BYTES = NVFP4_SUBTILE_CODE_BYTES + 16 * 4;

// Returns the element offset of the eight bf16 values from `column` on, a multiple of 8. `row` counts across groups.
DEVICE u64 get_bf16_offset(u64 row, int column, int column_count) {
  return (row / 16 * (column_count / 16) + column / 16) * 256 + column / 8 % 2 * 128 + row % 16 * 8;
}

// An E2M1 code whose sign and magnitude are put at bit 15 and bits 8 to 6 of a bf16 reads as its value times 2^-126.
// The bits of an element's four codes are scattered so that few shifts and masks move code `code_index` there, in both
// halves of a 32-bit register at once.
DEVICE u32 scatter_codes(u32 code_pair, int code_index) {
  u32 signs = code_pair & 0x00080008;
  u32 magnitudes = code_pair & 0x00070007;
  return code_index < 3 ? (signs << 12 | magnitudes << 6) >> 3 * code_index
                        : (code_pair & 0x000C000C) << 8 | (code_pair & 0x00030003) << 13;
}

// Extracts code `code_index` of two elements as a pair of bf16. For index 3, one multiplication performs three shifts
// whose bits never overlap.
DEVICE u32 gather_codes(u32 elements, int code_index) {
  return (code_index < 3 ? elements << 3 * code_index : (elements >> 8 & 0x006C006C) * (1 << 1 | 1 << 6 | 1 << 12)) &
         0x81C081C0;
}

// Block scales are stored with five exponent bits and no subnormals: bits 11 to 4 of the bf16 of scale * 2^118. A
// decoded weight is thus exactly code * scale / DECODE_DIVISOR, and global scales are stored times DECODE_DIVISOR.
static_assert(DECODE_DIVISOR == 1 << (126 - 118), "the host multiplies global scales by the same divisor");
DEVICE u32 convert_e4m3_to_stored_scale(u32 e4m3) {
  return e4m3 >= 8 ? e4m3 + (14 << 3) : e4m3 == 0 ? 0 : (__float_as_uint(e4m3 / 512.0f) >> 20) - (106 << 3);
}

// Returns the byte offset, within a subtile, of the scale of `row` and `block` (0 to 3). Four consecutive bytes hold
// rows 2t, 2t + 8, 2t + 1 and 2t + 9.
DEVICE int get_scale_offset(int row, int block) {
  return NVFP4_SUBTILE_CODE_BYTES + row % 8 / 2 * 16 + block * 4 + row % 2 * 2 + row / 8;
}

// Converts bytes `low_byte` and `high_byte` of four stored `scales` to a pair of bf16.
DEVICE u32 decode_scale_pair(u32 scales, int low_byte, int high_byte) {
  return __byte_perm(scales, 0, 0x4040 | high_byte << 8 | low_byte) * 16 + 0x70007000;
}

// The halves of a scale pair by which `apply_scales` multiplies a pair of codes.
enum ScaleSelector { BROADCAST_LOW, BROADCAST_HIGH, ELEMENTWISE };

// Multiplies a pair of `codes` by `scales`. The result is exact.
template <ScaleSelector SELECTOR>
DEVICE u32 apply_scales(u32 codes, u32 scales) {
#if HOPPER
#define MULTIPLY_BY(halves) \
  "{ .reg .b16 low, high; .reg .b32 by; mov.b32 {low, high}, %2; mov.b32 by, " halves "; mul.rn.bf16x2 %0, %1, by; }"
#else
#define MULTIPLY_BY(halves)                                                           \
  "{ .reg .b16 low, high; .reg .b32 by; mov.b32 {low, high}, %2; mov.b32 by, " halves \
  "; fma.rn.bf16x2 %0, %1, by, %3; }"
#endif
  constexpr u32 NEGATIVE_ZEROS = 0x80008000;
  u32 pair;
  if (SELECTOR == BROADCAST_LOW) {
    asm(MULTIPLY_BY("{low, low}") : "=r"(pair) : "r"(codes), "r"(scales), "r"(NEGATIVE_ZEROS));
  } else if (SELECTOR == BROADCAST_HIGH) {
    asm(MULTIPLY_BY("{high, high}") : "=r"(pair) : "r"(codes), "r"(scales), "r"(NEGATIVE_ZEROS));
  } else {
    asm(MULTIPLY_BY("{low, high}") : "=r"(pair) : "r"(codes), "r"(scales), "r"(NEGATIVE_ZEROS));
  }
  return pair;
}
