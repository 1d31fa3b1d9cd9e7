// A warp's products on mma.sync, with the weights as its 16 rows and tokens as its 8 columns.
#pragma once

#include <graphpdl/linear/portable/operand.cuh>
#include <graphpdl/linear/portable/weights.cuh>

namespace graphpdl {

template <class S>
class PortableProduct {
  using Sums = float[S::kWarpTiles][S::kProducts][4];
  // The columns that are summed before their scales are applied.
  static constexpr int kSpan = S::kScalesSums ? least(S::kStep, S::kGroup) : S::kStep;

 public:
  __device__ __forceinline__ PortableProduct(const PortableWork<S>& work,
                                             const PortableWeights<S>& weights,
                                             const PortableOperand<S>& operand)
      : work_(work), weights_(weights), operand_(operand) {}

  __device__ __forceinline__ void add(const Stage<S>& stage) {
    if (is_spare()) return;
    Tile words[S::kWarpTiles];
    uint4 x[S::kProducts];
#pragma unroll
    for (int span = 0; span < S::kStep; span += kSpan) {
      u32 keys[S::kWarpTiles][2];
#pragma unroll
      for (int i = 0; i < 2 * S::kWarpTiles; ++i)
        keys[i / 2][i % 2] = weights_.key(stage, i / 2, i % 2, span);
      Sums unscaled = {};
#pragma unroll
      for (int chunk = span / 32; chunk < (span + kSpan) / 32; ++chunk)
#pragma unroll
        for (int t = 0; t < S::kWarpTiles; ++t) {
          const uint4 top = weights_.read(stage, t, 0, chunk, keys[t][0], words[t]);
          const uint4 bottom = weights_.read(stage, t, 1, chunk, keys[t][1], words[t]);
#pragma unroll
          for (int n = 0; n < S::kProducts; ++n) {
            if (t == 0) x[n] = operand_.fragment(stage, chunk, n);
            float (&sums)[4] = (S::kScalesSums ? unscaled : sums_)[t][n];
            S::Operand::multiply(sums, {{top.x, bottom.x, top.y, bottom.y}}, {x[n].x, x[n].y});
            S::Operand::multiply(sums, {{top.z, bottom.z, top.w, bottom.w}}, {x[n].z, x[n].w});
          }
        }
      if constexpr (S::kScalesSums)
        for_each_sum([&](int t, int n, int i) {
          const float of_token = operand_.scale(stage, span, n, i);
          for (int half = 0; half < 2; ++half)
            sums_[t][n][2 * half + i] =
                fmaf(unscaled[t][n][2 * half + i], weights_.scale(stage, t, half, span) * of_token,
                     sums_[t][n][2 * half + i]);
        });
    }
  }

  // Hands a pass's sums over, and starts again from zero.
  __device__ __forceinline__ void finish(u32 first_pair, PortableMemory<S>& memory) {
    if (is_spare()) return;
    const u32 pair = first_pair + work_.first_pair() + work_.lane / 4;
    constexpr float kFactor = S::Format::kFactor;
    for_each_sum([&](int t, int n, int i) {
      float (&sums)[4] = sums_[t][n];
      if (const u32 token = 8 * n + work_.lane % 4 * 2 + i; token < S::kTokens)
        memory.sums()[work_.depth()][token][pair + 8 * t] = {sums[i] * kFactor,
                                                             sums[2 + i] * kFactor};
      sums[i] = sums[2 + i] = 0;
    });
  }

 private:
  __device__ __forceinline__ bool is_spare() const {
    constexpr int kBusy = S::kRowWarps * S::kDepthWarps;
    return kBusy < S::kWarps && work_.warp >= kBusy;
  }

  // For each tile and product, and for each of the lane's two tokens there.
  template <class Action>
  static __device__ __forceinline__ void for_each_sum(Action action) {
#pragma unroll
    for (int t = 0; t < S::kWarpTiles; ++t)
#pragma unroll
      for (int n = 0; n < S::kProducts; ++n)
#pragma unroll
        for (int i = 0; i < least(S::kTokens, 2); ++i) action(t, n, i);
  }

  const PortableWork<S>& work_;
  const PortableWeights<S>& weights_;
  const PortableOperand<S>& operand_;
  Sums sums_ = {};
};

}  // namespace graphpdl
