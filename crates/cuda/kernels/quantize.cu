// NVFP4 quantization of master weights and activations, with the same bytes as the `nvfp4` crate. A thread processes a
// block of 16 values.
//
// Every parenthesis here is part of the format: reassociating a multiplication or a sum changes the bytes of rare
// blocks.
#include "common/nvfp4_block.cuh"

struct RecipeOptions {
  int uses_squared_error;
  int uses_fast_error;
  float max_scaled_value;  // The value that the global amax is scaled to.
};

struct Block {
  float values[16];

  template <class T>
  DEVICE Block(const T* source) : Block(load_vec8(source), load_vec8(source + 8)) {}
  DEVICE Block(const Vec8& low, const Vec8& high) {
    UNROLL for (int i = 0; i < 8; i++) {
      values[i] = low.values[i];
      values[i + 8] = high.values[i];
    }
  }

  // Returns the bits of the largest magnitude among `values` and `initial_bits`. As integers, magnitudes keep their
  // order and NaN is above infinity.
  DEVICE u32 compute_amax_bits(u32 initial_bits = 0) const {
    float amax = __uint_as_float(initial_bits);
    UNROLL for (float value : values) asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
    return __float_as_uint(amax);
  }
};

DEVICE float clamp_to_finite(float value) { return fminf(value, 0x1.FFFFFEp127f); }

struct QuantizedBlock {
  RoundedValue scale;
  RoundedValue values[16];
};

// Quantizes blocks that share one global scale.
struct Quantizer {
  RecipeOptions recipe;
  float amax;
  float encode_scale;
  float decode_scale;  // NaN if any value is not finite.

  DEVICE Quantizer(u32 amax_bits, RecipeOptions recipe)
      : recipe(recipe),
        amax(__uint_as_float(amax_bits)),
        encode_scale(clamp_to_finite(recipe.max_scaled_value / amax)),
        decode_scale(amax_bits < 0x7F800000 ? 1.0f / encode_scale : __uint_as_float(0x7FFFFFFF)) {}

  DEVICE float get_inverse_scale(float block_scale) const {
    return clamp_to_finite(1.0f / (block_scale * decode_scale));
  }

  // Four Over Six: returns whether scaling the block's amax to 4 gives a smaller error than scaling it to 6.
  // `get_difference(code * block_scale, original)` takes magnitudes, because the error of a negative value differs
  // only in its sign.
  template <class GetDifference>
  DEVICE bool is_four_better(const Block& block, float scale_for_six, GetDifference get_difference) const {
    auto compute_error = [&](float unrounded_scale) {
      float scale = round_e4m3(unrounded_scale).value;
      float inverse_scale = get_inverse_scale(scale);
      float total_error = 0;
      UNROLL for (int i = 0; i < 16; i++) {
        float magnitude = fabsf(block.values[i]);
        float error = fabsf(get_difference(round_e2m1_magnitude(magnitude * inverse_scale) * scale, magnitude));
        total_error += recipe.uses_squared_error ? error * error : error;
      }
      return total_error;
    };
    return compute_error(scale_for_six * 1.5f) < compute_error(scale_for_six);
  }

  DEVICE bool is_four_better(const Block& block, float scale_for_six) const {
    auto compare_errors = [&](auto get_difference) { return is_four_better(block, scale_for_six, get_difference); };
    if (recipe.uses_fast_error) {
      return compare_errors([&](float scaled, float original) { return scaled - original * encode_scale; });
    }
    if (amax < 0x1p-60f || amax > 0x1p100f) {
      return compare_errors(
          [&](float scaled, float original) { return (scaled * amax) / recipe.max_scaled_value - original; });
    }
    // Away from the ends of the exponent range, one Newton correction gives the bits of a division by either
    // `max_scaled_value`, for every mantissa.
    return compare_errors([&, reciprocal = 1.0f / recipe.max_scaled_value](float scaled, float original) {
      float dividend = scaled * amax;
      float quotient = dividend * reciprocal;
      return fmaf(fmaf(-quotient, recipe.max_scaled_value, dividend), reciprocal, quotient) - original;
    });
  }

  DEVICE QuantizedBlock quantize_block(const Block& block) const {
    float block_amax = __uint_as_float(block.compute_amax_bits());
    float scale = block_amax * (encode_scale * (1.0f / 6.0f));
    if (FOUR_OVER_SIX) {
      scale = (block_amax / 6.0f) * encode_scale;
      if (is_four_better(block, scale)) scale *= 1.5f;
    }
    QuantizedBlock result{round_e4m3(scale)};
    float inverse_scale = get_inverse_scale(result.scale.value);
    UNROLL for (int i = 0; i < 16; i++) result.values[i] = round_e2m1(block.values[i] * inverse_scale);
    return result;
  }
};

struct QuantizeGroupsArguments {
  u8* matrix;
  float* global_scales;
  u32* amax_bits;  // One per group.
  const float* master_weights;
  int first_quantized_group;
  int first_amax_group;  // Also the end of the quantized groups.
  int group_count;
  int row_count;
  int column_count;
  int part_count;
  RecipeOptions recipe;
};

// A launch quantizes some groups and computes the amax of the next groups, which are then still cached when the next
// launch reads them again. A thread block processes the same part of one group of each kind, so that its loads overlap
// its arithmetic.
KERNEL __launch_bounds__(256, FOUR_OVER_SIX ? 4 : 6) quantize_groups(QuantizeGroupsArguments args) {
  u32 group = args.first_quantized_group + blockIdx.y;
  u32 amax_group = args.first_amax_group + blockIdx.y;
  BlockLocation location(get_global_thread_index(), args.column_count);
  auto get_source = [&](u32 group) {
    return args.master_weights + u64(group) * args.row_count * args.column_count + location.get_row_major_index() * 16;
  };
  if (amax_group < args.group_count) prefetch_l2_line(get_source(amax_group));
  wait_for_previous_kernel();
  if (group < args.first_amax_group) {
    // These values are not read again.
    Block block(load_vec8_streaming(get_source(group)), load_vec8_streaming(get_source(group) + 8));
    Quantizer quantizer(args.amax_bits[group], args.recipe);
    QuantizedBlock quantized = quantizer.quantize_block(block);
    u32 code_pairs[8];
    UNROLL for (int i = 0; i < 8; i++) {
      code_pairs[i] = quantized.values[2 * i].code | quantized.values[2 * i + 1].code << 16;
    }
    location.write_block(args.matrix + u64(group) * args.row_count * args.column_count / 1024 * NVFP4_SUBTILE_BYTES,
                         code_pairs, quantized.scale.code);
    if (get_global_thread_index() < args.part_count) {
      args.global_scales[group * args.part_count + threadIdx.x] = quantizer.decode_scale * DECODE_DIVISOR;
    }
  }
  if (amax_group >= args.group_count) return;
  u32 amax_bits = block_reduce<MaxOp>(Block(get_source(amax_group)).compute_amax_bits());
  if (threadIdx.x == 0) atomicMax(args.amax_bits + amax_group, amax_bits);
}

struct QuantizeRowsArguments {
  bf16* output;
  float* row_scales;  // If null, `output` is multiplied by the row's scale.
  const bf16* input;
  int column_count;
  RecipeOptions recipe;
};

// With Four Over Six and no register limit, the compiler lowers the occupancy for no gain.
#if FOUR_OVER_SIX
#define QUANTIZE_ROWS_BOUNDS __maxnreg__(56)
#else
#define QUANTIZE_ROWS_BOUNDS __launch_bounds__(512)
#endif

// A thread block processes one row.
KERNEL QUANTIZE_ROWS_BOUNDS quantize_rows(QuantizeRowsArguments args) {
  wait_for_previous_kernel();
  u64 row_offset = u64(blockIdx.x) * args.column_count;
  u32 amax_bits = 0;
  NO_UNROLL for (int column = threadIdx.x * 16; column < args.column_count; column += blockDim.x * 16) {
    amax_bits = Block(args.input + row_offset + column).compute_amax_bits(amax_bits);
  }
  Quantizer quantizer(block_reduce<MaxOp>(amax_bits), args.recipe);
  if (args.row_scales && threadIdx.x == 0) args.row_scales[blockIdx.x] = quantizer.decode_scale;
  float output_scale = args.row_scales ? 1.0f : quantizer.decode_scale;
  NO_UNROLL for (int column = threadIdx.x * 16; column < args.column_count; column += blockDim.x * 16) {
    QuantizedBlock quantized = quantizer.quantize_block(Block(args.input + row_offset + column));
    UNROLL for (int offset = 0; offset < 16; offset += 8) {
      Vec8 values = generate_vec8([&](int i) { return quantized.values[offset + i].value; });
      store_vec8(args.output + row_offset + column + offset, values * quantized.scale.value * output_scale);
    }
  }
}
