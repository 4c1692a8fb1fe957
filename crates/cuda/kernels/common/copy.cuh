// Asynchronous copies into shared memory, and the barriers that wait for them. Shared addresses have 32 bits.
#pragma once
#include "common/common.cuh"

// Swizzled tiles need this alignment.
extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE u32 get_shared_base() { return u32(__cvta_generic_to_shared(shared_memory)); }

// Returns a reference to the `T` at the shared-memory `address`.
template <class T>
DEVICE T& access_shared(u32 address) {
  return *reinterpret_cast<T*>(__cvta_shared_to_generic(address));
}

// Prevents the compiler from rematerializing the argument at each use.
template <class T>
DEVICE void keep_in_register(const T*& pointer) {
  asm volatile("" : "+l"(pointer));
}
DEVICE void keep_in_register(int& value) { asm volatile("" : "+r"(value)); }

// Returns `pointer + row * stride`. This form compiles to one instruction; `mad.wide` compiles to three.
template <class T>
DEVICE T* offset_by_rows(T* pointer, u32 row, u32 stride) {
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low; "
      "madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(pointer)
      : "r"(row), "r"(stride * u32(sizeof(T))));
  return pointer;
}

// A k-block is a shared-memory tile with 64 bf16 values per row. Its 16-byte chunks are permuted so that the same chunk
// of eight consecutive rows falls in different banks; this is the 128-byte swizzle that `wgmma` reads.
constexpr int K_BLOCK_ROW_BYTES = 128;
DEVICE u32 get_swizzled_offset(int row, int chunk) { return row * K_BLOCK_ROW_BYTES + (chunk ^ row % 8) * 16; }

DEVICE void cp_async_16(u32 destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}
DEVICE void cp_async_16_if(bool predicate, u32 destination, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(destination),
      "l"(source), "r"(u32(predicate))
      : "memory");
}
// Writes zeros if `is_valid` is false.
DEVICE void cp_async_16_zero_fill(u32 destination, const void* source, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(is_valid ? 16 : 0)
               : "memory");
}
DEVICE void cp_async_4(u32 destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}
DEVICE void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all copy groups but the last PENDING_GROUPS are complete, in the first THREAD_COUNT threads of the block,
// or in all threads if THREAD_COUNT is 0.
template <int PENDING_GROUPS, int THREAD_COUNT = 0>
DEVICE void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
#if WGMMA
  // `wgmma` reads through the async proxy, while `cp.async` writes through the generic proxy.
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  if (THREAD_COUNT == 0) return __syncthreads();
  asm volatile("bar.sync 1, %0;" ::"n"(THREAD_COUNT) : "memory");
}

// Gathers ROW_COUNT rows of K_BLOCK_COUNT k-blocks into `tile`, with WARP_COUNT warps. Each warp copies consecutive
// rows, and lane `i` passes the `source_row` of the warp's row `i`; rows of `source` are `stride` values apart. With
// IS_PADDED, a negative `source_row` gives zeros, and only the first `chunk_count` chunks of each row are copied.
template <int ROW_COUNT, int K_BLOCK_COUNT, int WARP_COUNT, bool IS_PADDED = false>
DEVICE void gather_tile_rows(u32 tile, const bf16* source, u32 stride, int source_row, u32 chunk_count = 0) {
  constexpr int ROWS_PER_WARP = ROW_COUNT / WARP_COUNT;
  static_assert(ROWS_PER_WARP <= 32, "a lane passes one source row");
  static_assert(ROWS_PER_WARP % 8 == 0, "a warp copies complete swizzle patterns");
  u32 chunk = threadIdx.x % 8;
  u32 lane_row = threadIdx.x % 32 / 8;
  u32 warp_tile = tile + threadIdx.x / 32 % WARP_COUNT * ROWS_PER_WARP * K_BLOCK_ROW_BYTES;
  // A lane copies every fourth row, so its swizzle repeats after two rows.
  u32 destinations[2] = {warp_tile + get_swizzled_offset(lane_row, chunk),
                         warp_tile + get_swizzled_offset(lane_row + 4, chunk)};
  UNROLL for (int first_row = 0; first_row < ROWS_PER_WARP; first_row += 4) {
    int row = __shfl_sync(FULL_WARP_MASK, source_row, first_row + lane_row);
    const bf16* row_source = offset_by_rows(source + chunk * 8, IS_PADDED ? max(row, 0) : row, stride);
    UNROLL for (int k_block = 0; k_block < K_BLOCK_COUNT; k_block++) {
      u32 destination = destinations[first_row / 4 % 2] + (k_block * ROW_COUNT + first_row / 8 * 8) * K_BLOCK_ROW_BYTES;
      if (IS_PADDED) {
        if (8 * k_block + chunk < chunk_count) cp_async_16_zero_fill(destination, row_source + k_block * 64, row >= 0);
      } else {
        cp_async_16(destination, row_source + k_block * 64);
      }
    }
  }
}

// Returns the tile row whose `source_row` this thread passes to `gather_tile_rows`.
template <int ROW_COUNT, int WARP_COUNT>
DEVICE int get_gathered_row() {
  return threadIdx.x / 32 % WARP_COUNT * (ROW_COUNT / WARP_COUNT) + get_lane_index() % (ROW_COUNT / WARP_COUNT);
}

#if HOPPER
// Returns true in one lane of the warp, in a way that tells the compiler that only one lane is active.
DEVICE bool elect_one_lane() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}
#endif

// An `mbarrier` in shared memory.
struct Barrier {
  u32 address;

  DEVICE void init(int arrival_count) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrival_count) : "memory");
  }
  DEVICE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }
  // Arrives when this thread's pending `cp.async` copies are complete.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  // Waits until the phase with parity `phase` is complete.
  DEVICE void wait(u32 phase) const {
    asm volatile(
#if HOPPER
        "{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra RETRY; }"
#else
        "{ .reg .pred done; RETRY: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra RETRY; }"
#endif
        ::"r"(address),
        "r"(phase)
        : "memory");
  }
#if HOPPER
  // Copies contiguous bytes with the TMA unit. The barrier also waits for the copy, provided that this thread has not
  // arrived yet.
  template <bool EVICT_FIRST>
  DEVICE void copy_bulk(u32 destination, const void* source, u32 byte_count) const {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(byte_count) : "memory");
#define BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    if (EVICT_FIRST) {
      u64 policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile(BULK_COPY ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(destination), "l"(source),
                   "r"(byte_count), "r"(address), "l"(policy)
                   : "memory");
    } else {
      asm volatile(BULK_COPY " [%0], [%1], %2, [%3];" ::"r"(destination), "l"(source), "r"(byte_count), "r"(address)
                   : "memory");
    }
  }
#endif
};

// A warp's position in a circular pipeline of stages, which producer warps fill and consumer warps empty in the same
// order. Each stage has two barriers, from the shared-memory offset BARRIERS_OFFSET on.
template <int PIPELINE_DEPTH, int BARRIERS_OFFSET>
struct PipelineState {
  int stage = 0;
  u32 phase = 0;

  DEVICE Barrier full_barrier() const { return {get_shared_base() + BARRIERS_OFFSET + stage * 16}; }
  DEVICE Barrier empty_barrier() const { return {full_barrier().address + 8}; }
  DEVICE void advance_stage() {
    if (++stage == PIPELINE_DEPTH) {
      stage = 0;
      phase ^= 1;
    }
  }
};
