// Every GEMM with weights: dense or grouped, bf16 or NVFP4, transposed or not, with LoRA's B and SwiGLU fused in.
//
// The MMA operands are swapped: the weights, decoded in registers, are operand A, and the tokens (the GEMM's M) run
// along the instruction's N, so a small batch wastes little. Blocks are persistent and warp-specialized. Producer warps
// gather token rows and load weights into a pipeline of stages, and run ahead into the next tile while the consumer
// warps multiply. K is never split: each accumulator is one sum in ascending order, whatever the tile shape.
//
// Defined by the host:
//   NVFP4, TRANSPOSED   the format of the weights, and whether this is a backward GEMM
//   EPILOGUE            a value of `Epilogue`
//   CONSUMER_WARPS      the number of warps that execute MMAs
//   WARP_FRAGMENTS      the n-blocks (16 output columns) per consumer warp
//   TILE_M              the maximum number of tokens in a tile
//   WGMMA               whether to use `wgmma` instead of `mma.sync`
//   STAGE_K_BLOCKS      the k-blocks (64 elements of K) per stage
//   STAGE_COUNT         the number of pipeline stages
//   PRODUCER_THREADS    the number of threads that load
//   EPILOGUE_THREADS    the number of threads that store, or 0 if the consumer warps store
//   BLOCKS_PER_SM       the number of blocks that are resident on an SM
#include "gemm/producer.cuh"
#include "gemm/epilogue.cuh"

// The accumulators for TOKEN_COUNT tokens, rounded up because the epilogue stores 16 tokens at a time.
template <int TOKEN_COUNT>
using Accumulators = float[WARP_FRAGMENTS][ceil_div(TOKEN_COUNT, 16) * 8];

DEVICE Fragment load_bf16_fragment(u32 tile) {
  Fragment fragment = load_matrices<TRANSPOSED>(tile + get_lane_index() * 16);
  const u32* registers = fragment.registers;
  return TRANSPOSED ? Fragment{{registers[0], registers[2], registers[1], registers[3]}} : fragment;
}

// Decodes 16 rows by 16 columns: half `half` (0 or 1) of the columns in two 8 x 8 matrices of a subtile.
DEVICE Fragment decode_nvfp4_fragment(u32 upper_rows, u32 lower_rows, int half, u32 scales) {
  auto get_codes = [&](u32 elements, int index) { return gather_codes(elements, 2 * half + index); };
  if (TRANSPOSED) {
    u32 upper_scales = decode_scale_pair(scales, 0, 2);
    u32 lower_scales = decode_scale_pair(scales, 1, 3);
    return {{apply_scales<ELEMENTWISE>(get_codes(upper_rows, 0), upper_scales),
             apply_scales<ELEMENTWISE>(get_codes(upper_rows, 1), upper_scales),
             apply_scales<ELEMENTWISE>(get_codes(lower_rows, 0), lower_scales),
             apply_scales<ELEMENTWISE>(get_codes(lower_rows, 1), lower_scales)}};
  }
  int is_odd_row = get_lane_index() / 4 % 2;
  u32 row_scales = decode_scale_pair(scales, 2 * is_odd_row, 2 * is_odd_row + 1);
  return {{apply_scales<BROADCAST_LOW>(get_codes(upper_rows, 0), row_scales),
           apply_scales<BROADCAST_HIGH>(get_codes(lower_rows, 0), row_scales),
           apply_scales<BROADCAST_LOW>(get_codes(upper_rows, 1), row_scales),
           apply_scales<BROADCAST_HIGH>(get_codes(lower_rows, 1), row_scales)}};
}

// A warp's weights for one k-block. NVFP4 weights are loaded at once, and decoded one k-step (16 elements) at a time.
struct KBlockWeights {
  Fragment codes[2];
  u32 stage;
  u32 scales[4][2];
  int k_block;
  int first_n_block;

  DEVICE KBlockWeights(u32 stage, int k_block, int first_n_block)
      : stage(stage), k_block(k_block), first_n_block(first_n_block) {
    if (NVFP4 && TRANSPOSED) {
      // The warp reads half of each of the four subtiles of a 64 x 64 tile.
      u32 tile = stage + k_block * RANGE_BYTES + first_n_block / 4 * 4 * NVFP4_SUBTILE_BYTES;
      u32 lane_offset =
          get_lane_index() / 16 * NVFP4_SUBTILE_BYTES + (first_n_block % 4 * 8 + get_lane_index() % 16) * 16;
      UNROLL for (int pair = 0; pair < 2; pair++) {
        codes[pair] = load_matrices<true>(tile + 2 * pair * NVFP4_SUBTILE_BYTES + lane_offset);
      }
      UNROLL for (int k_step = 0; k_step < 4; k_step++) {
        uint2 packed = access_shared<uint2>(tile + k_step * NVFP4_SUBTILE_BYTES +
                                            get_scale_offset(get_lane_index() % 4 * 2, first_n_block % 4));
        scales[k_step][0] = packed.x;
        scales[k_step][1] = packed.y;
      }
    } else if (NVFP4) {
      UNROLL for (int i = 0; i < 2; i++) {
        int range = IS_SWIGLU ? first_n_block / 8 * 2 + i : first_n_block / 4;
        int subtile_index = IS_SWIGLU ? first_n_block / 2 % 4 : first_n_block % 4 + i;
        u32 subtile = stage + range * RANGE_BYTES + (4 * k_block + subtile_index) * NVFP4_SUBTILE_BYTES;
        codes[i] = load_matrices<false>(subtile + get_lane_index() * 16);
        uint4 packed = access_shared<uint4>(subtile + get_scale_offset(get_lane_index() / 8 * 2, 0));
        scales[0][i] = packed.x;
        scales[1][i] = packed.y;
        scales[2][i] = packed.z;
        scales[3][i] = packed.w;
      }
    }
  }

  // Returns the weights of the warp's n-block `i` for `k_step` (0 to 3).
  DEVICE Fragment get_fragment(int k_step, int i) const {
    if (NVFP4) {
      const u32* matrices =
          TRANSPOSED ? codes[k_step / 2].registers + k_step % 2 * 2 : codes[i].registers + k_step / 2 * 2;
      return decode_nvfp4_fragment(matrices[0], matrices[1], TRANSPOSED ? i : k_step % 2, scales[k_step][i]);
    }
    int stage_k_step = 4 * k_block + k_step;
    int n_block = first_n_block + i;
    return load_bf16_fragment(stage + (TRANSPOSED ? stage_k_step * RANGE_BYTES + n_block * BF16_TILE_BYTES
                                                  : n_block * RANGE_BYTES + stage_k_step * BF16_TILE_BYTES));
  }
};

// As in CUTLASS's `cp.async` main loop for Hopper, the barrier alone orders the copies before `wgmma`.
DEVICE void wait_for_stage(const Pipeline& pipeline) { pipeline.full_barrier().wait(pipeline.phase); }

DEVICE void release_stage(const Barrier& empty_barrier) {
  // An arrival can overtake `ldmatrix`, and a bulk copy would then overwrite data that has not been read yet. With
  // `wgmma` the MMAs have completed by now, and so have the loads of their operands.
#if HOPPER && !WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  empty_barrier.arrive();
}

// The decoded weights of two k-steps.
using HalfKBlock = Fragment[2][WARP_FRAGMENTS];

DEVICE void decode_half(HalfKBlock& weights, const KBlockWeights& source, int half) {
  UNROLL for (int k_step = 0; k_step < 2; k_step++) {
    UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) weights[k_step][i] = source.get_fragment(2 * half + k_step, i);
  }
}

template <int TOKEN_COUNT>
DEVICE void issue_half_mma(Accumulators<TOKEN_COUNT>& accumulators, HalfKBlock& weights, u32 input_k_block, int half) {
  begin_mma(weights);
  UNROLL for (int k_step = 0; k_step < 2; k_step++) {
    multiply_fragments_by_rows<TOKEN_COUNT>(accumulators, weights[k_step], input_k_block, 2 * half + k_step);
  }
  commit_mma();
}

// The main loop: accumulates one part of the base weights, for the tile's first TOKEN_COUNT tokens.
template <int TOKEN_COUNT>
DEVICE void multiply_part(Accumulators<TOKEN_COUNT>& accumulators, Pipeline& pipeline, const GemmArguments& args,
                          int first_n_block) {
  HalfKBlock halves[2];
#if WGMMA
  // Each half of a k-block is decoded while the previous half is multiplied.
  static_assert(STAGE_K_BLOCKS == 1, "the wgmma main loop handles one k-block per stage");
  wait_for_stage(pipeline);
  KBlockWeights source(pipeline.get_weight_address(), 0, first_n_block);
  decode_half(halves[0], source, 0);
  NO_UNROLL for (int remaining_stages = get_part_size_k(args) / 64; remaining_stages > 0; remaining_stages--) {
    fence_registers(accumulators);
    issue_half_mma<TOKEN_COUNT>(accumulators, halves[0], pipeline.get_input_address(), 0);
    decode_half(halves[1], source, 1);
    issue_half_mma<TOKEN_COUNT>(accumulators, halves[1], pipeline.get_input_address(), 1);
    Pipeline next = pipeline;
    next.advance_stage();
    // The last iteration decodes its stage again, which is cheaper than a branch while MMAs are in flight.
    Pipeline prefetched = remaining_stages > 1 ? next : pipeline;
    wait_for_stage(prefetched);
    source = KBlockWeights(prefetched.get_weight_address(), 0, first_n_block);
    wait_mma<1>();
    decode_half(halves[0], source, 0);
    // This wait returns immediately. Its branch keeps the compiler from moving the decoding below the next `wait_mma`.
    wait_for_stage(prefetched);
    wait_mma<0>(accumulators);
    release_stage(pipeline.empty_barrier());
    pipeline = next;
  }
#else
  auto multiply_k_block = [&](int k_block) {
    KBlockWeights source(pipeline.get_weight_address(), k_block, first_n_block);
    UNROLL for (int half = 0; half < 2; half++) {
      decode_half(halves[half], source, half);
      issue_half_mma<TOKEN_COUNT>(accumulators, halves[half], pipeline.get_input_address() + k_block * K_BLOCK_BYTES,
                                  half);
    }
  };
  for_each_stage(args, get_part_size_k(args), [&](int, int k_block_count) {
    wait_for_stage(pipeline);
    // Without branches between k-blocks, the loads of one k-block overlap the MMAs of the previous one.
    if (k_block_count == STAGE_K_BLOCKS) {
      UNROLL for (int k_block = 0; k_block < STAGE_K_BLOCKS; k_block++) multiply_k_block(k_block);
    } else {
      NO_UNROLL for (int k_block = 0; k_block < k_block_count; k_block++) multiply_k_block(k_block);
    }
    release_stage(pipeline.empty_barrier());
    pipeline.advance_stage();
  });
#endif
}

// Accumulates one LoRA stage, which covers 16 ranks.
template <int TOKEN_COUNT>
DEVICE void multiply_lora_stage(Accumulators<TOKEN_COUNT>& accumulators, Pipeline& pipeline, int first_n_block) {
  wait_for_stage(pipeline);
  Fragment weights[WARP_FRAGMENTS];
  UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) {
    weights[i] = load_bf16_fragment(pipeline.get_weight_address() + (first_n_block + i) * BF16_TILE_BYTES);
  }
  begin_mma(accumulators, weights);
  multiply_fragments_by_rows<TOKEN_COUNT>(accumulators, weights, pipeline.get_input_address(), 0);
  commit_and_wait_mma(accumulators);
  release_stage(pipeline.empty_barrier());
  pipeline.advance_stage();
}

// Multiplies each output column by `get_scale(i, half)`, where `i` is the warp's n-block and `half` (0 or 1) selects
// one of the lane's two columns.
template <int SIZE, class GetScale>
DEVICE void scale_columns(float (&accumulators)[WARP_FRAGMENTS][SIZE], GetScale get_scale) {
  UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) {
    float scales[2] = {get_scale(i, 0), get_scale(i, 1)};
    UNROLL for (int index = 0; index < SIZE; index++) accumulators[i][index] *= scales[index / 2 % 2];
  }
}

// Applies `args.row_scales`. Lane `i` loads the scales of tokens i, i + 32 and so on.
template <int SIZE>
DEVICE void scale_rows(float (&accumulators)[WARP_FRAGMENTS][SIZE], const GemmArguments& args, const Tile& tile) {
  float lane_scales[ceil_div(SIZE, 16)];
  UNROLL for (int i = 0; i < ceil_div(SIZE, 16); i++) {
    int row = get_operand_row(tile.load_output_row(args, get_lane_index(), 32 * i), args.input_row_multiplier);
    lane_scales[i] = __uint_as_float(load_bypass_l1_if(row >= 0, args.row_scales + row, 0));
  }
  UNROLL for (int index = 0; index < SIZE; index += 4) {
    UNROLL for (int parity = 0; parity < 2; parity++) {
      float scale = __shfl_sync(FULL_WARP_MASK, lane_scales[index / 16], 2 * index + get_lane_index() % 4 * 2 + parity);
      UNROLL for (int i = 0; i < WARP_FRAGMENTS; i++) {
        accumulators[i][index + parity] *= scale;
        accumulators[i][index + parity + 2] *= scale;
      }
    }
  }
}

// Computes `tile` with the smallest of a few values of TOKEN_COUNT that covers its tokens. Each value has separate
// accumulators from start to end, because sharing them makes the compiler serialize `wgmma`.
template <int TOKEN_COUNT>
DEVICE void compute_tile(const GemmArguments& args, const Tile& tile, Pipeline& pipeline, int warp,
                         u32 epilogue_phase) {
  constexpr int SMALLER_TOKEN_COUNT =
      TOKEN_COUNT <= 32 ? TOKEN_COUNT / 2
                        : TOKEN_COUNT - M_GRANULARITY * (EPILOGUE_THREADS && TOKEN_COUNT <= 112 ? 2 : 1);
  if constexpr (SMALLER_TOKEN_COUNT >= (TILE_M > 32 ? TILE_M / 4 : 8)) {
    if (tile.token_count <= SMALLER_TOKEN_COUNT) {
      return compute_tile<SMALLER_TOKEN_COUNT>(args, tile, pipeline, warp, epilogue_phase);
    }
  }
  int first_n_block = warp * WARP_FRAGMENTS;
  TileWriter writer(args, tile);
  float first_scale = NVFP4 ? load_bypass_l1(args.global_scales + tile.group * args.part_count) : 1.0f;
  float last_scale = NVFP4 ? load_bypass_l1(args.global_scales + (tile.group + 1) * args.part_count - 1) : 1.0f;
  Accumulators<TOKEN_COUNT> accumulators = {};

  NO_UNROLL for (int part = 0; part < count_k_parts(args); part++) {
    // The accumulators are in units of the global scale of the part that is being added.
    if (part > 0 && make_warp_uniform(first_scale != last_scale)) {
      scale_columns(accumulators, [&](int, int) { return first_scale / last_scale; });
    }
    multiply_part<TOKEN_COUNT>(accumulators, pipeline, args, first_n_block);
  }
  writer.load_routing_weights(args);
  if (NVFP4) {
    scale_columns(accumulators, [&](int i, int) {
      return TRANSPOSED || 32 * tile.get_n_block(args, first_n_block + i) >= args.size_n ? last_scale : first_scale;
    });
  }
  if (NVFP4 && !TRANSPOSED && args.row_scales) scale_rows(accumulators, args, tile);
  NO_UNROLL for (int k = 0; k < args.lora_rank; k += 16) {
    multiply_lora_stage<TOKEN_COUNT>(accumulators, pipeline, first_n_block);
  }
  if (!NVFP4 && args.column_scales) {
    scale_columns(accumulators, [&](int i, int half) {
      int n_block = max(tile.get_n_block(args, first_n_block + i), 0);
      return load_bypass_l1(args.column_scales + 16 * n_block + 8 * half + get_lane_index() / 4);
    });
  }
  writer.write_tile(args, tile, accumulators, warp, epilogue_phase);
}

DEVICE void run_consumer(const GemmArguments& args) {
  int warp = get_warp_index();
  Pipeline pipeline;
  u32 epilogue_phase = 0;
  // A function call would make the compiler serialize `wgmma`.
  for_each_tile(args, [&](const Tile& tile, bool is_last) __attribute__((always_inline)) {
    compute_tile<TILE_M>(args, tile, pipeline, warp, epilogue_phase);
#if EPILOGUE_THREADS
    if (is_last) store_staged_tile<CONSUMER_WARPS>(args, tile, warp, epilogue_phase);
    epilogue_phase ^= 1;
#endif
  });
}

KERNEL __launch_bounds__(32 * CONSUMER_WARPS + PRODUCER_THREADS + EPILOGUE_THREADS, BLOCKS_PER_SM)
    gemm(const __grid_constant__ GemmArguments args) {
  if (threadIdx.x < STAGE_COUNT + (EPILOGUE_THREADS > 0)) {
    Pipeline pipeline{{int(threadIdx.x)}};
    pipeline.full_barrier().init(pipeline.stage < STAGE_COUNT ? PRODUCER_THREADS : 32 * CONSUMER_WARPS);
    pipeline.empty_barrier().init(pipeline.stage < STAGE_COUNT ? 32 * CONSUMER_WARPS : EPILOGUE_THREADS);
#if HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // Makes the barriers visible to bulk copies.
#endif
  }
  if (args.dependency == ALL_OPERANDS) wait_for_previous_kernel();
  build_group_table(args);
  // The accumulators of eight consumer warps fit only if the other warps release registers.
  if (get_warp_index() >= CONSUMER_WARPS) {
    if constexpr (IS_LARGE_TILE) asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
#if EPILOGUE_THREADS
    if (get_warp_index() >= CONSUMER_WARPS + PRODUCER_THREADS / 32) return run_epilogue(args);
#endif
    run_producer(args);
  } else {
    if constexpr (IS_LARGE_TILE) asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    run_consumer(args);
  }
}
