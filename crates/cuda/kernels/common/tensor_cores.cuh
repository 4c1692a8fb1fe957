// Matrix multiply-accumulate (MMA) of 16 rows per warp with k-blocks in shared memory, by `wgmma` or by `mma.sync`.
//
// Both instructions add 16 elements of K at a time to f32 accumulators and give the same bits. Kernels that differ in
// instruction and tile size therefore agree, as long as they traverse K in the same order.
//
// In a 16 x 16 fragment of operand A, lane `4g + t` holds columns 2t and 2t+1 of row g and of row g+8, and then the
// same eight columns further. In the accumulators of the columns from 8j on, `[4j]` and `[4j+1]` are columns 2t and
// 2t+1 of row g, and the next two are those of row g+8.
#pragma once
#include "common/copy.cuh"
#if WGMMA
// The high 32 bits of every matrix descriptor: the 128-byte swizzle, and 1024 bytes between groups of eight rows.
#define DESCRIPTOR_HIGH "0x40000040"
// The host generates this header (see `runtime/wgmma_header.rs`).
#include "common/wgmma.cuh"
#endif

struct Fragment {
  u32 registers[4];
};

// Loads four 8 x 8 matrices; lane `8m + r` passes the address of row r of matrix m.
template <bool TRANSPOSE>
DEVICE Fragment load_matrices(u32 address) {
  Fragment fragment;
  u32* registers = fragment.registers;
  if (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
                 : "r"(address)
                 : "memory");
  }
  return fragment;
}

// Loads the fragment of 16 rows and 16 columns of `k_block`, or of their transpose. A fragment of operand B has its
// middle quarters swapped, because `mma.sync` expects each eight rows in adjacent registers.
template <bool TRANSPOSE, bool IS_OPERAND_B = false>
DEVICE Fragment load_fragment(u32 k_block, int first_row, int first_column) {
  int quarter = get_lane_index() / 8;
  int row_half = TRANSPOSE != IS_OPERAND_B ? quarter / 2 : quarter % 2;
  int column_half = TRANSPOSE != IS_OPERAND_B ? quarter % 2 : quarter / 2;
  return load_matrices<TRANSPOSE>(
      k_block + get_swizzled_offset(first_row + 8 * row_half + get_lane_index() % 8, first_column / 8 + column_half));
}

// Transposes the 8 x 8 matrix of 16-bit elements of which each lane holds one `pair`.
DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Rounds sixteen columns of accumulators to bf16, as operand A of another MMA.
DEVICE Fragment convert_to_fragment(const float* accumulators) {
  return {{pack_bf16x2(accumulators[0], accumulators[1]), pack_bf16x2(accumulators[2], accumulators[3]),
           pack_bf16x2(accumulators[4], accumulators[5]), pack_bf16x2(accumulators[6], accumulators[7])}};
}

// accumulators += a . b^T, where the fragment `b` has 16 output columns by 16 elements of K.
template <int COLUMN_COUNT = 16>
DEVICE void mma_sync(float* accumulators, const Fragment& a, const Fragment& b) {
  UNROLL for (int half = 0; half < COLUMN_COUNT / 8; half++) {
    float* d = accumulators + 4 * half;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.registers[0]), "r"(a.registers[1]), "r"(a.registers[2]), "r"(a.registers[3]),
          "r"(b.registers[2 * half]), "r"(b.registers[2 * half + 1]));
  }
}

#if WGMMA
// Returns the low 32 bits of a swizzled operand's matrix descriptor: `address` and `k_block_bytes`, in units of 16.
DEVICE u32 make_wgmma_descriptor(u32 address, u32 k_block_bytes = 16) {
  return (address >> 4) + (k_block_bytes >> 4 << 16);
}
#endif

// Prevents the compiler from moving arithmetic on these registers across the start or the end of an MMA group.
template <int SIZE>
DEVICE void fence_registers(float (&accumulators)[SIZE]) {
#if WGMMA
  UNROLL for (int i = 0; i < SIZE; i++) asm volatile("" : "+f"(accumulators[i])::"memory");
#endif
}
DEVICE void fence_registers(Fragment& fragment) {
#if WGMMA
  UNROLL for (int i = 0; i < 4; i++) asm volatile("" : "+r"(fragment.registers[i])::"memory");
#endif
}
template <class T, int SIZE>
DEVICE void fence_registers(T (&array)[SIZE]) {
  UNROLL for (int i = 0; i < SIZE; i++) fence_registers(array[i]);
}

// An MMA group starts with `begin_mma` and ends with `commit_mma`. `begin_mma` and `wait_mma` take the registers that
// the group uses. With `wgmma`, the four warps of a warpgroup execute it together.
template <class... Registers>
DEVICE void begin_mma(Registers&... registers) {
#if WGMMA
  (fence_registers(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}
DEVICE void commit_mma() {
#if WGMMA
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}
// Waits for all committed groups but the last PENDING_GROUPS.
template <int PENDING_GROUPS, class... Registers>
DEVICE void wait_mma(Registers&... registers) {
#if WGMMA
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_GROUPS) : "memory");
  (fence_registers(registers), ...);
#endif
}
template <class... Registers>
DEVICE void commit_and_wait_mma(Registers&... registers) {
  commit_mma();
  wait_mma<0>(registers...);
}

// accumulators[i] += a[i] . (the first N rows of `k_block`, 16 columns from 16 * k_step on)^T
template <int N, int FRAGMENT_COUNT, int SIZE>
DEVICE void multiply_fragments_by_rows(float (&accumulators)[FRAGMENT_COUNT][SIZE], const Fragment (&a)[FRAGMENT_COUNT],
                                       u32 k_block, int k_step) {
#if WGMMA
  UNROLL for (int i = 0; i < FRAGMENT_COUNT; i++) {
    wgmma_async<N, 0>(accumulators[i], a[i].registers, make_wgmma_descriptor(k_block) + 2 * k_step);
  }
#else
  UNROLL for (int row = 0; row < N; row += 16) {
    Fragment b = load_fragment<false, true>(k_block, row, 16 * k_step);
    UNROLL for (int i = 0; i < FRAGMENT_COUNT; i++) mma_sync<(N < 16 ? N : 16)>(accumulators[i] + row / 2, a[i], b);
  }
#endif
}

// accumulators += (the warp's rows of `a_tile`, which has A_ROWS rows) . (`b_tile`, which has 64 rows)^T, over SIZE_K
// columns. Unless ACCUMULATE is set, the accumulators must be zeros; `wgmma` then does not need them initialized.
template <int A_ROWS, int SIZE_K, bool ACCUMULATE = false>
DEVICE void multiply_shared_tiles(float (&accumulators)[32], u32 a_tile, u32 b_tile) {
  UNROLL for (int column = 0; column < SIZE_K; column += 16) {
    u32 a_offset = column / 64 * A_ROWS * K_BLOCK_ROW_BYTES;
    u32 b_offset = column / 64 * 64 * K_BLOCK_ROW_BYTES;
#if WGMMA
    u32 warpgroup_descriptor = make_wgmma_descriptor(a_tile + get_warp_index() / 4 * 64 * K_BLOCK_ROW_BYTES);
    u32 a_descriptor = warpgroup_descriptor + (a_offset + column % 64 * 2) / 16;
    u32 b_descriptor = make_wgmma_descriptor(b_tile) + (b_offset + column % 64 * 2) / 16;
    if (ACCUMULATE || column > 0) {
      wgmma_async<64, 1>(accumulators, a_descriptor, b_descriptor);
    } else {
      wgmma_async<64, 0>(accumulators, a_descriptor, b_descriptor);
    }
#else
    Fragment a = load_fragment<false>(a_tile + a_offset, threadIdx.x / 32 * 16, column % 64);
    UNROLL for (int row = 0; row < 64; row += 16) {
      mma_sync(accumulators + row / 2, a, load_fragment<false, true>(b_tile + b_offset, row, column % 64));
    }
#endif
  }
}

// accumulators += a . (the first N columns of `b_tile`, which has 64 rows)
template <int N>
DEVICE void multiply_fragments_by_columns(float (&accumulators)[N / 2], const Fragment (&a)[4], u32 b_tile) {
  constexpr u32 K_BLOCK_BYTES = 64 * K_BLOCK_ROW_BYTES;
  UNROLL for (int k_step = 0; k_step < 4; k_step++) {
#if WGMMA
    wgmma_async<N, 1>(accumulators, a[k_step].registers,
                      make_wgmma_descriptor(b_tile, K_BLOCK_BYTES) + k_step * K_BLOCK_ROW_BYTES);
#else
    UNROLL for (int column = 0; column < N; column += 16) {
      mma_sync(accumulators + column / 2, a[k_step],
               load_fragment<true, true>(b_tile + column / 64 * K_BLOCK_BYTES, 16 * k_step, column % 64));
    }
#endif
  }
}
