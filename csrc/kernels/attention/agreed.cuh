// Telling the compiler that a warp's lanes agree, which keeps branches and counters uniform.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

// `uniform` for a value that all lanes already have. Before 9.0 ptxas trusts only a reduction.
__device__ __forceinline__ u32 agreed(u32 value) {
#if __CUDA_ARCH__ >= 900
  return uniform(value);
#else
  return __reduce_or_sync(~0u, value);
#endif
}

}  // namespace graphpdl
