// Types, conversions and reductions that all kernels share. NVRTC has no standard headers.
//
// Kernels are compiled without contraction, so a fused multiply-add happens exactly where `fmaf` is written. HOPPER
// enables the instructions of sm_90a; without HOPPER, every kernel runs on sm_80 and later.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
// In decode a kernel starts with a cold instruction cache, so shorter code is faster.
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 FULL_WARP_MASK = 0xFFFFFFFF;
constexpr float LOG2_E = 1.4426950408889634f;
#define NEGATIVE_INFINITY __int_as_float(0xFF800000)

DEVICE int get_lane_index() { return threadIdx.x % 32; }

// Tells the compiler that `value` is the same in all lanes, so that `value` and the values derived from it can be held
// in uniform registers.
DEVICE int make_warp_uniform(int value) { return __shfl_sync(FULL_WARP_MASK, value, 0); }

DEVICE int get_warp_index() { return make_warp_uniform(threadIdx.x / 32); }
DEVICE u64 get_global_thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
constexpr DEVICE int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// Returns the task of a persistent block in `iteration`. Odd iterations reverse the order of the blocks, which balances
// the load when tasks are sorted by decreasing length.
DEVICE int get_persistent_task_index(int iteration) {
  return iteration * gridDim.x + (iteration % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

DEVICE u64 read_global_timer() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// Null unless profiling. Element 0 counts the launches; each further element is the time at which a kernel's inputs
// were ready.
__constant__ u64* profile_timestamps;

// Programmatic dependent launch: on Hopper a kernel starts while the previous kernel still runs, which hides the launch
// latency. Every kernel calls this function before it accesses memory that the previous kernel may use. The next kernel
// may start only after the wait, so at most two kernels are in flight.
// No pointer is `__restrict__`, because the compiler may move such loads above the wait.
DEVICE void wait_for_previous_kernel(int timestamp_thread = 0) {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  if (profile_timestamps && threadIdx.x == timestamp_thread && (blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
    u64 now = read_global_timer();
    profile_timestamps[1 + atomicAdd(profile_timestamps, 1) % MAX_PROFILED_LAUNCHES] = now;
  }
}

// Prefetches the 128 bytes at `address` into the L2 cache.
DEVICE void prefetch_l2_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Prefetches `byte_count` bytes into the L2 cache. All threads of the block call this function.
DEVICE void prefetch_l2_range(const void* start, int byte_count) {
  NO_UNROLL for (int offset = threadIdx.x * 128; offset < byte_count; offset += blockDim.x * 128) {
    prefetch_l2_line(static_cast<const u8*>(start) + offset);
  }
}

// Loads a 32-bit value without using the L1 cache.
template <class T>
DEVICE T load_bypass_l1(const T* source) {
  u32 bits;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(bits) : "l"(source) : "memory");
  return reinterpret_cast<T&>(bits);
}

// A predicated `load_bypass_l1` without a branch. Returns `fallback` if `predicate` is false.
DEVICE u32 load_bypass_l1_if(bool predicate, const void* source, u32 fallback) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.b32 %0, [%1]; }"
               : "+r"(fallback)
               : "l"(source), "r"(u32(predicate))
               : "memory");
  return fallback;
}

// Returns the operand row of `routed_token`, or -1 for -1. `row_multiplier` is the operand's rows per routed token in
// units of 2^-31, rounded up, which replaces a division by a multiplication.
DEVICE int get_operand_row(int routed_token, u64 row_multiplier) {
  return routed_token < 0 ? -1 : int(u32(routed_token) * u64(u32(row_multiplier)) >> 31);
}

DEVICE u32 pack_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float unpack_low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float unpack_high_bf16(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Eight consecutive values: one 16-byte access in bf16.
struct Vec8 {
  float values[8];
};

DEVICE Vec8 unpack_bf16x8(uint4 packed) {
  return {{unpack_low_bf16(packed.x), unpack_high_bf16(packed.x), unpack_low_bf16(packed.y), unpack_high_bf16(packed.y),
           unpack_low_bf16(packed.z), unpack_high_bf16(packed.z), unpack_low_bf16(packed.w),
           unpack_high_bf16(packed.w)}};
}
DEVICE uint4 pack_bf16x8(const Vec8& vector) {
  const float* values = vector.values;
  return {pack_bf16x2(values[0], values[1]), pack_bf16x2(values[2], values[3]), pack_bf16x2(values[4], values[5]),
          pack_bf16x2(values[6], values[7])};
}

DEVICE Vec8 load_vec8(const bf16* source) { return unpack_bf16x8(*reinterpret_cast<const uint4*>(source)); }
DEVICE Vec8 load_vec8(const float* source) {
  float4 low = reinterpret_cast<const float4*>(source)[0];
  float4 high = reinterpret_cast<const float4*>(source)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}
DEVICE void store_vec8(bf16* destination, const Vec8& vector) {
  *reinterpret_cast<uint4*>(destination) = pack_bf16x8(vector);
}
DEVICE void store_vec8(float* destination, const Vec8& vector) {
  const float* values = vector.values;
  reinterpret_cast<float4*>(destination)[0] = {values[0], values[1], values[2], values[3]};
  reinterpret_cast<float4*>(destination)[1] = {values[4], values[5], values[6], values[7]};
}

// Streaming accesses are for data that is not reused soon. Their cache lines are evicted first, so the inputs of the
// next kernel stay cached.
DEVICE Vec8 load_vec8_streaming(const float* source) {
  float4 low = __ldcs(reinterpret_cast<const float4*>(source));
  float4 high = __ldcs(reinterpret_cast<const float4*>(source) + 1);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}
DEVICE void store_vec8_streaming(float* destination, const Vec8& vector) {
  const float* values = vector.values;
  __stcs(reinterpret_cast<float4*>(destination), {values[0], values[1], values[2], values[3]});
  __stcs(reinterpret_cast<float4*>(destination) + 1, {values[4], values[5], values[6], values[7]});
}

// Returns the vector whose element `i` is `get_value(i)`.
template <class GetValue>
DEVICE Vec8 generate_vec8(GetValue get_value) {
  Vec8 result;
  UNROLL for (int i = 0; i < 8; i++) result.values[i] = get_value(i);
  return result;
}
DEVICE Vec8 operator+(const Vec8& a, const Vec8& b) {
  return generate_vec8([&](int i) { return a.values[i] + b.values[i]; });
}
DEVICE Vec8 operator*(const Vec8& a, const Vec8& b) {
  return generate_vec8([&](int i) { return a.values[i] * b.values[i]; });
}
DEVICE Vec8 operator*(const Vec8& a, float b) {
  return generate_vec8([&](int i) { return a.values[i] * b; });
}

// Returns `accumulator` plus the dot product of `a` and `b`, summed in ascending order.
DEVICE float accumulate_dot(const Vec8& a, const Vec8& b, float accumulator) {
  UNROLL for (int i = 0; i < 8; i++) accumulator = fmaf(a.values[i], b.values[i], accumulator);
  return accumulator;
}

DEVICE float fast_exp2(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float fast_sigmoid(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + fast_exp(-x)));
  return result;
}

// Returns an integer that sorts as `value` does, with -0 equal to 0. The key is never 0, so 0 can serve as a sentinel.
DEVICE u32 get_sort_key(float value) {
  u32 bits = __float_as_uint(value + 0.0f);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

struct SumOp {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct MaxOp {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Reduces `value` over each group of `lane_count` consecutive lanes, a power of two. Every lane gets the same bits.
template <class Op, class T>
DEVICE T warp_reduce(T value, int lane_count = 32) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < lane_count) value = Op()(value, __shfl_xor_sync(FULL_WARP_MASK, value, distance));
  }
  return value;
}

// Reduces `value` over the block, whose warp count must be a power of two.
template <class Op, class T>
DEVICE T block_reduce(T value) {
  __shared__ T warp_results[32];
  value = warp_reduce<Op>(value);
  __syncthreads();  // A previous call may still be reading `warp_results`.
  if (get_lane_index() == 0) warp_results[threadIdx.x / 32] = value;
  __syncthreads();
  int warp_count = blockDim.x / 32;
  return warp_reduce<Op>(warp_results[get_lane_index() & (warp_count - 1)], warp_count);
}

// Returns the sum of `value` over this lane and all lower lanes.
template <class T>
DEVICE T warp_inclusive_sum(T value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    T lower_sum = __shfl_up_sync(FULL_WARP_MASK, value, distance);
    if (get_lane_index() >= distance) value += lower_sum;
  }
  return value;
}
