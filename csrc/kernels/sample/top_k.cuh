// The k-th largest logit of a row, by radix select on a histogram of integer counts.
#pragma once

#include <graphpdl/sample/cluster.cuh>

namespace graphpdl {

// The row's threads form at least k sets, so k logits reach the lowest of the sets' maxima.
// This is the lowest among the warp's sets; -inf if there are too few threads.
template <class C>
__device__ __forceinline__ float floor_of_warp(float largest, int k) {
  constexpr int kThreads = C::kCtas * C::kThreads;
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) {
    const float other = __shfl_xor_sync(~0u, largest, gap);
    largest = k <= kThreads / (2 * gap) ? fmaxf(largest, other) : fminf(largest, other);
  }
  return k <= kThreads ? largest : minus_infinity();
}

// A CTA's logits, counted by how many bf16 values they lie below a top. The nearest values have a
// bin each, which settles most rows in one pass. A wide bin beyond them takes a second.
template <class C>
class Histogram {
  static constexpr int kBins = 32 * 32, kWidth = 256, kNarrow = kBins - (1 << 16) / kWidth;
  static_assert(Cluster<C>::kCounters * 4 == kBins, "a CTA's counters read four bins each");

 public:
  // A barrier of the CTA must follow.
  __device__ __forceinline__ void clear() {
    share_out<C, kBins / 4>([&](u32 i) { quads()[i] = {}; });
  }

  // Of a row in which k logits reach `floor`. Those that tie with it, however many, go uncounted.
  __device__ __forceinline__ float kth_largest(const Logits<C>& logits, Cluster<C>& cluster, int k,
                                               float floor, float top) {
    float lowest = next_above(floor);
    while (true) {
      count(logits, lowest, top);
      const int run = find(k, cluster.count_by_lane([&](u32 i) {
        const int4 quad = quads()[i];
        return sum_of_octet(quad.x + quad.y + quad.z + quad.w);
      }));
      if (run < 0) return floor;
      const int bin = 32 * run + find(k, cluster.count_by_lane([&](u32 i) {
                        return bins_[32 * run + i / Cluster<C>::kCopies];
                      }));
      if (bin < kNarrow) return logit_at(ordinal_of(top) - bin);
      const int highest = ordinal_of(top) - kNarrow - (bin - kNarrow) * kWidth;
      top = logit_at(highest);
      lowest = logit_at(max(ordinal_of(lowest), highest - kWidth + 1));
      __syncthreads();
      clear();
      __syncthreads();
    }
  }

 private:
  __device__ __forceinline__ void count(const Logits<C>& logits, float lowest, float top) {
    const int highest = ordinal_of(top);
    logits.each_from(lowest, [&](const uint4& group, int) {
      float values[kGroup];
      widen(group, values);
#pragma unroll
      for (const float value : values) {
        const u32 below = highest - ordinal_of(value);
        const u32 bin = min(below, below / kWidth + (kNarrow - kNarrow / kWidth));
        // A spare bin spares a branch for each logit.
        atomicAdd(&bins_[lowest <= value && value <= top ? bin : kBins], 1);
      }
    });
  }

  // The first lane at which the running total reaches k, or -1. Takes the lanes before it off k.
  static __device__ __forceinline__ int find(int& k, int count) {
    int total = count;
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
      const int before = __shfl_up_sync(~0u, total, gap);
      if (threadIdx.x % 32 >= gap) total += before;
    }
    const int lane = __ffs(__ballot_sync(~0u, total >= k)) - 1;
    k -= __shfl_sync(~0u, total - count, lane & 31);
    return lane;
  }

  static __device__ __forceinline__ int sum_of_octet(int count) {
#pragma unroll
    for (int gap = 1; gap < 8; gap *= 2) count += __shfl_xor_sync(~0u, count, gap);
    return count;
  }

  __device__ __forceinline__ int4* quads() { return reinterpret_cast<int4*>(bins_); }

  alignas(16) int bins_[kBins + 1];
};

}  // namespace graphpdl
