// The online softmax of a thread's two queries. Of every 8 keys, lane l has the scores of the two
// from 2(l%4), as wgmma and mma.sync both leave them: scores[4j + 2 * query + key].
//
// A peak need not be the largest score: any will do that keeps the shares in range. So a step may
// try the peaks that it finds, and look for larger ones only if its shares turn out too large.
#pragma once

#include <graphpdl/attention/pages.cuh>
#include <graphpdl/common/maybe.cuh>

namespace graphpdl {

template <class S>
class Softmax {
 public:
  static constexpr int kTiles = S::kKeys / 16;
  using Scores = float[S::kKeys / 2];
  using Shares = Tile[kTiles];  // As a product's first operand.

  // A share is 2^(score × factor - peak). `totals` are of this thread's columns alone.
  float peaks[2], totals[2];

  // `factor` is positive. The whole warp calls it, with -1 as the position of no query. With a
  // soft cap, `factor` leads into its tanh.
  __device__ __forceinline__ void start(const int (&positions)[2], int window, float factor,
                                        float soft_cap) {
    factor_ = S::kCapped ? soft_cap : factor, window_ = window;
    if constexpr (S::kCapped) into_cap_ = factor;
    for (int i = 0; i < 2; ++i) positions_[i] = positions[i], peaks[i] = kNoScore, totals[i] = 0;
    const u32 lowest = __reduce_min_sync(~0u, min(u32(positions[0]), u32(positions[1])));
    last_open_ = (lowest & 0x7fffffff) - (S::kKeys - 1);
    first_open_ = __reduce_max_sync(~0u, most(positions[0], positions[1])) + 1 - window;
  }

  __device__ __forceinline__ bool is_padding(int query) const { return positions_[query] < 0; }

  // Only a step at the edge of what the warp's queries attend to needs a mask.
  __device__ __forceinline__ void finish_scores(Scores& scores, int first_key) const {
    if constexpr (S::kCapped) {
#pragma unroll
      for (float& score : scores) score = tanhf(score * into_cap_);
    }
    if (first_key <= last_open_ && (!S::kWindowed || first_key >= first_open_)) return;
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const int ahead = positions_[query] - first_key - threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < S::kKeys / 4; ++i) {
        const int key = i / 2 * 8 + i % 2;
        const bool seen = S::kWindowed ? u32(ahead - key) < u32(window_) : key <= ahead;
        if (!seen) scores[at(query, i)] = __uint_as_float(0xff800000);
      }
    }
  }

  // Raises the peaks to a step's scores. Returns the factors for what the steps before summed.
  __device__ __forceinline__ float2 raise_peaks(const Scores& scores) {
    float decays[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float tops[2] = {scores[at(query, 0)], scores[at(query, 1)]};
#pragma unroll
      for (int i = 2; i < S::kKeys / 4; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[at(query, i)]);
      const float peak = fmaxf(peaks[query], max_over_lanes<4>(fmaxf(tops[0], tops[1])) * factor_);
      decays[query] = power_of_two(peaks[query] - peak);
      peaks[query] = peak;
      totals[query] *= decays[query];
    }
    return {decays[0], decays[1]};
  }

  // A step's tiles of shares from kBegin and before kEnd. Tile 0 must be found first.
  template <int kBegin = 0, int kEnd = kTiles>
  __device__ __forceinline__ void find_shares(const Scores& scores, Shares& shares) {
#pragma unroll
    for (int i = 4 * kBegin; i < 4 * kEnd; ++i) {
      const int query = i % 2;
      const float low = power_of_two(fmaf(scores[2 * i], factor_, -peaks[query]));
      const float high = power_of_two(fmaf(scores[2 * i + 1], factor_, -peaks[query]));
      step_totals_[query] = i < 2 ? low + high : step_totals_[query] + (low + high);
      shares[i / 4].quarters[i % 4] =
          S::kWidens ? to_half_pair(low, high) : to_bf16_pair(low, high);
    }
  }

  // Whether all the warp's shares of this step are in the range of half precision.
  __device__ __forceinline__ bool shares_fit() const {
    return !__any_sync(~0u, step_totals_[0] > 0x1p15f || step_totals_[1] > 0x1p15f);
  }

  __device__ __forceinline__ void end_step() {
    for (int query = 0; query < 2; ++query) totals[query] += step_totals_[query];
  }

 private:
  static __device__ __forceinline__ int at(int query, int i) {
    return i / 2 * 4 + 2 * query + i % 2;
  }

  float factor_, step_totals_[2];
  int positions_[2], window_;
  int first_open_, last_open_;  // Steps from these keys, and between, hide nothing from the warp.
  [[no_unique_address]] Maybe<S::kCapped, float> into_cap_;
};

}  // namespace graphpdl
