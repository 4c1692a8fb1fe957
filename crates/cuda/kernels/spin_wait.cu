// A kernel that only takes time. It simulates communication in benchmarks, and marks the start of host time in
// profiles.
#include "common/common.cuh"

struct SpinWaitArguments {
  u64 nanoseconds;
};

KERNEL spin_wait(SpinWaitArguments args) {
  wait_for_previous_kernel();
  for (u64 start_time = read_global_timer(); read_global_timer() - start_time < args.nanoseconds;) {
  }
}
