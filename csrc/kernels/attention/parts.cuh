// How `attention` takes a head that is too wide for one warp's registers.
//
// Such a head has two *parts*, its first and its last columns, and each warp of a pair has one part
// of the queries, the keys and the values. The two add up their scores, and both run the softmax.
#pragma once

#include <graphpdl/common/barrier.cuh>

namespace graphpdl {

// As WARP_COLUMNS in ops/attention/call.py says.
__host__ __device__ constexpr int parts_of(int size) { return ceil_div(size, 256); }

// Where a pair meets: each warp's room in shared memory, and their named barrier.
struct PairMeeting {
  void *own, *other;
  u32 barrier;

  // Both warps get the same bits. Afterwards the rooms, of 128 × kCount bytes, are free again.
  template <int kCount>
  __device__ __forceinline__ void add_up(float (&scores)[kCount]) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      static_cast<float4*>(own)[8 * i + lane] = {scores[i], scores[i + 1], scores[i + 2],
                                                 scores[i + 3]};
    sync_if<64>(true, barrier);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 theirs = static_cast<const float4*>(other)[8 * i + lane];
      scores[i] += theirs.x, scores[i + 1] += theirs.y;
      scores[i + 2] += theirs.z, scores[i + 3] += theirs.w;
    }
    sync_if<64>(true, barrier);
  }
};

}  // namespace graphpdl
