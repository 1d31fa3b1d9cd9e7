// Requests to memory that are spaced by the SM's clock.
#pragma once

#include <graphpdl/common/numbers.cuh>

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

}  // namespace graphpdl
