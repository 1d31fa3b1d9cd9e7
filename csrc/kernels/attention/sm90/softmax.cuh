// The online softmax of a thread's two queries. common/sm90/mma.cuh lays out their scores.
#pragma once

#include <graphpdl/attention/pages.cuh>

namespace graphpdl {

template <class S>
class Softmax {
 public:
  using Scores = float[S::kKeys / 2];

  // A share is 2^(score × factor - peak). `totals` are of this thread's columns alone.
  float peaks[2], totals[2];

  // `factor` is positive. The whole warp calls it, with -1 as the position of no query.
  __device__ __forceinline__ void start(const int (&positions)[2], int window, float factor) {
    factor_ = factor, window_ = window;
    for (int i = 0; i < 2; ++i) positions_[i] = positions[i], peaks[i] = kNoScore, totals[i] = 0;
    const u32 lowest = __reduce_min_sync(~0u, min(u32(positions[0]), u32(positions[1])));
    last_open_ = (lowest & 0x7fffffff) - (S::kKeys - 1);
    first_open_ = __reduce_max_sync(~0u, most(positions[0], positions[1])) + 1 - window;
  }

  __device__ __forceinline__ bool is_padding(int query) const { return positions_[query] < 0; }

  // Turns a step's scores into shares.
  __device__ __forceinline__ void share_out(Scores& scores, int first_key) {
    finish_scores(scores, first_key);
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float tops[2] = {scores[2 * query], scores[2 * query + 1]};
#pragma unroll
      for (int i = 2; i < S::kKeys / 4; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[at(query, i)]);
      const float top = max_over_lanes<4>(fmaxf(tops[0], tops[1])) * factor_;
      const float peak = top > peaks[query] + kSlack ? top : peaks[query];
      decays_[query] = power_of_two(peaks[query] - peak);
      peaks[query] = peak;
      totals[query] *= decays_[query];
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], factor_, -peaks[i / 2 % 2]));
      totals[i / 2 % 2] += scores[i];
    }
  }

  // Brings sums over the steps before to the peaks that `share_out` left.
  template <int kCount>
  __device__ __forceinline__ void rescale(float (&sums)[kCount]) const {
    if (!__any_sync(~0u, decays_[0] != 1 || decays_[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= decays_[i / 2 % 2];
  }

  // The shares as wgmma's first operand.
  static __device__ __forceinline__ void pack(const Scores& shares, Tile (&tiles)[S::kKeys / 16]) {
#pragma unroll
    for (int i = 0; i < S::kKeys / 4; ++i)
      tiles[i / 4].quarters[i % 4] = S::kWidens ? to_half_pair(shares[2 * i], shares[2 * i + 1])
                                                : to_bf16_pair(shares[2 * i], shares[2 * i + 1]);
  }

 private:
  // A peak follows only a score this far above it, so that few steps rescale. Shares up to 2^kSlack
  // fit half precision.
  static constexpr float kSlack = 8;

  static __device__ __forceinline__ int at(int query, int i) {
    return i / 2 * 4 + 2 * query + i % 2;
  }

  // Only a step at the edge of what the warp's queries attend to needs a mask.
  __device__ __forceinline__ void finish_scores(Scores& scores, int first_key) const {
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

  float factor_, decays_[2];
  int positions_[2], window_;
  int first_open_, last_open_;  // Steps from these keys, and between, hide nothing from the warp.
};

}  // namespace graphpdl
