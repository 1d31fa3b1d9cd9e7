// What keeps a prefetch at the pace of memory, and near the loads that it serves.
#pragma once

#include <graphpdl/common/barrier.cuh>

namespace graphpdl {

// A prefetch into L2 never says that it has arrived, so only time can keep its queue short. A long
// queue would delay every other load on the GPU. All lanes of a warp use this together.
class Metronome {
 public:
  __device__ __forceinline__ bool is_due() const { return __all_sync(~0u, int(now() - due_) >= 0); }

  // The next beat comes so long from now.
  __device__ __forceinline__ void rest(int cycles) { due_ = now() + cycles; }

  // The next beat comes so long after the last, however late that was noticed.
  __device__ __forceinline__ void keep_time(int cycles) { due_ += cycles; }

 private:
  static __device__ __forceinline__ u32 now() { return clock(); }
  u32 due_ = now();
};

// A count in shared memory that one warp keeps and another watches. It orders nothing, so it may
// only steer hints.
class Tally {
 public:
  __device__ __forceinline__ void init() { count_ = 0; }
  __device__ __forceinline__ void add_one() {
    asm volatile("red.relaxed.cta.shared.inc.u32 [%0], 0x7fffffff;" ::"r"(shared_address(&count_)));
  }
  // By all lanes of a warp together.
  __device__ __forceinline__ int read() {
    return uniform(threadIdx.x % 32 == 0 ? atomicOr(&count_, 0) : 0);
  }

 private:
  u32 count_;
};

}  // namespace graphpdl
