// What a math warp of `gemm` does with the ring. mma.cuh gives the layout of its sums.
#pragma once

#include <graphpdl/gemm_mma.cuh>
#include <graphpdl/gemm_shape.cuh>

namespace graphpdl {

template <class S>
class TileProduct {
 public:
  __device__ __forceinline__ TileProduct(typename S::Shared& shared, int strip)
      : shared_(shared),
        tokens_(swizzled_rows(shared.tokens[0][0] + strip / 4 * 64 * 128)),
        weights_(swizzled_rows(shared.weights)),
        row_(16 * strip + threadIdx.x % 32 / 4) {}

  // Adds the next stage to `sums`, and hands its slot back.
  __device__ __forceinline__ void add_stage(float (&sums)[S::kWidth / 2]) {
    shared_.filled[at_.slot].await(at_.round);
    if constexpr (S::kFp8)
      add_scaled(sums);
    else
      add_directly(sums);
    at_.advance();
  }

 private:
  // A wide tile goes in two passes, since its sums would not fit the registers twice.
  static constexpr int kPasses = S::kWidth > 192 ? 2 : 1, kPassWidth = S::kWidth / kPasses;
  static constexpr int kPassSums = kPassWidth / 2;
  static constexpr int kScales = S::kScaleRun == 1 ? S::kWidth / 4 : S::kRuns;

  __device__ __forceinline__ void start(float* sums, int level, int pass, bool add) const {
    const u32 block = at_.slot * S::kDepth + level;
    const Descriptor a = tokens_ + block * S::kHeight * 8;
    const Descriptor b = weights_ + (block * S::kWidth + pass * kPassWidth) * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      multiply_wide<S::kFp8, kPassWidth>(sums, a + 2 * i, b + 2 * i, add || i > 0);
  }

  __device__ __forceinline__ void add_directly(float (&sums)[S::kWidth / 2]) {
    pin(sums);
    begin_products();
#pragma unroll
    for (int i = 0; i < S::kDepth * kPasses; ++i)
      start(sums + i % kPasses * kPassSums, i / kPasses, i % kPasses, true);
    finish_products();
    pin(sums);
    release();
  }

  // Each block of columns has its own scales, and FP8 sums would lose bits over a longer stretch.
  __device__ __forceinline__ void add_scaled(float (&sums)[S::kWidth / 2]) {
    float token_scales[S::kDepth][2], weight_scales[S::kDepth][kScales];
    float partials[S::kDepth][kPassSums];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      for (auto& partial : partials) pin(partial);
      begin_products();
#pragma unroll
      for (int level = 0; level < S::kDepth; ++level) start(partials[level], level, pass, false);
      if (pass == 0) read_scales(token_scales, weight_scales);
      finish_products();
      for (auto& partial : partials) pin(partial);
      if (pass == kPasses - 1) release();
#pragma unroll
      for (int level = 0; level < S::kDepth; ++level) {
#pragma unroll
        for (int i = 0; i < kPassSums; ++i) {
          const int sum = pass * kPassSums + i;
          const int scale = S::kScaleRun == 1 ? sum / 4 * 2 + sum % 2 : sum / 4 * 8 / S::kScaleRun;
          const float both = token_scales[level][sum / 2 % 2] * weight_scales[level][scale];
          sums[sum] = fmaf(partials[level][i], both, sums[sum]);
        }
      }
    }
  }

  __device__ __forceinline__ void read_scales(float (&tokens)[S::kDepth][2],
                                              float (&weights)[S::kDepth][kScales]) const {
#pragma unroll
    for (int level = 0; level < S::kDepth; ++level) {
      for (int i = 0; i < 2; ++i) tokens[level][i] = shared_.token_scales[at_.slot][level][row_ + 8 * i];
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const int run = S::kScaleRun == 1 ? i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2 : i;
        weights[level][i] = S::kBlockScales ? shared_.weight_scales[at_.slot][level][run] : 1.f;
      }
    }
  }

  __device__ __forceinline__ void release() {
    Barrier& emptied = shared_.emptied[at_.slot];
    if constexpr (S::kPaired) {
      __syncwarp();
      if (threadIdx.x % 32 < 2) emptied.arrive_in_block(threadIdx.x % 32);
    } else {
      emptied.arrive_as_warp();
    }
  }

  typename S::Shared& shared_;
  const Descriptor tokens_, weights_;
  const int row_;
  RingCursor<S::kStages> at_;
};

}  // namespace graphpdl
