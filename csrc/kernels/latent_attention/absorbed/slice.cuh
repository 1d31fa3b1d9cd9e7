// How a warp brings one slice of a *step* of 32 keys into shared memory.
#pragma once

#include <graphpdl/latent_attention/absorbed/workspace.cuh>

namespace graphpdl {

constexpr int kStepKeys = 32, kSliceVectors = kSliceColumns / 8;

using StepSlice = uint4[kStepKeys][kSliceVectors];  // Swizzled by the key's low three bits.

// Each lane gives the slot of its own key's slice, and eight lanes copy one. Keys from `count` on,
// and a lane's columns unless it `holds` them, become zeros. kStreams is for what is read once.
template <bool kStreams>
__device__ __forceinline__ void copy_slice(u32 slice, const uint4* cache, u32 slot, int count,
                                           bool holds) {
  const int lane = threadIdx.x % 32, key = lane / 8;
  const u32 to = (slice + 16 * lane) ^ 16 * key;
#pragma unroll
  for (int i = 0; i < kStepKeys; i += 4) {
    const uint4* from = cache + (__shfl_sync(~0u, slot, key + i) + lane % 8);
    const u32 target = (to ^ i % 8 * 16) + i * 128, wanted = holds && key + i < count;
    if constexpr (kStreams)
      stream_vector(target, from, wanted);
    else
      copy_vector_or_zeros(__cvta_shared_to_generic(target), from, wanted);
  }
}

}  // namespace graphpdl
