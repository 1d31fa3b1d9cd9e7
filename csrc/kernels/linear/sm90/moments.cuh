// The mean and the deviation of each token, for the LayerNorm of `linear`.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/linear/sm90/shape.cuh>

namespace graphpdl {

struct Moments {
  float mean, inverse_deviation;
};

// Every CTA reads whole rows, whatever its part of K, and so need not hear from its cluster. One
// pass sums the distances from the row's first value, and their squares. That value lies within
// √K deviations of the mean, so little cancels in the variance however large the mean is.
template <class S>
class MomentFinder {
 public:
  __device__ __forceinline__ MomentFinder(Rows<const bf16> x, int tokens) {
    // Threads beyond the last token read that one again.
    if constexpr (S::kCentered) row_ = settled(x.at(least(threadIdx.x / kTeam, tokens - 1), 0));
  }

  // Every consumer thread calls it, once, and each for the token that it wants to know of.
  __device__ __forceinline__ Moments find(typename S::Shared& shared, u32 token, float eps) const {
    __syncwarp();  // Or the compiler moves the caller's loads down, behind all of this.
    const float origin = widen(load_value(row_));
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int first = 0; first < kVectors; first += kAhead * kTeam) {
      const auto index = [&](int i) { return first + i * kTeam + threadIdx.x % kTeam; };
      uint4 vectors[kAhead] = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        if (index(i) < kVectors) vectors[i] = load_vector(row_ + 8 * index(i));
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (index(i) >= kVectors) break;
        float values[8];
        widen(vectors[i], values);
#pragma unroll
        for (float value : values)
          sum += value - origin, squares = fmaf(value - origin, value - origin, squares);
      }
    }
    sum = sum_over_lanes<kLanes>(sum), squares = sum_over_lanes<kLanes>(squares);

    float4* const shares = reinterpret_cast<float4*>(shared.thread_squares);
    if (threadIdx.x % kLanes == 0) shares[threadIdx.x / kLanes] = {sum, squares, origin, 0};
    MathBarrier::sync();
    float4 total = shares[token * kShares];
#pragma unroll
    for (int i = 1; i < kShares; ++i) {
      const float4 share = shares[token * kShares + i];
      total.x += share.x, total.y += share.y;
    }
    const float distance = total.x * (1.f / S::kColumns);
    const float variance = fmaf(-distance, distance, total.y * (1.f / S::kColumns));
    return {total.z + distance, rsqrtf(fmaxf(variance, 0) + eps)};
  }

 private:
  static constexpr int kVectors = S::kColumns / 8;         // Of a row.
  static constexpr int kTeam = kMathThreads / S::kTokens;  // Adjacent threads that share a row,
  static constexpr int kLanes = least(32, kTeam);          // so many in each
  static constexpr int kShares = kTeam / kLanes;           // of so many warps.
  static constexpr int kAhead = least(4, ceil_div(kVectors, kTeam));
  static_assert(kMathThreads / kLanes * sizeof(float4) <= sizeof(S::Shared::thread_squares));

  const bf16* row_ = nullptr;
};

}  // namespace graphpdl
