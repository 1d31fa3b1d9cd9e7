// normed = rmsnorm(x) in bf16, and logits = normed × routerᵀ × scale + bias in float32. With
// kOwnNorm, `gain` serves only the logits, and `normed` is stored with `experts_gain`.
//
// A CTA holds kCtaExperts rows of the router in registers, and takes one token.
// Before its wait it reads `router`, `bias` and the gains, if `early` says that they are Weights.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/moe/scoring.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Adds up each of kCount values over the CTA. Each use needs its own, in shared memory.
template <int kWarps, int kCount>
struct CtaSums {
  float of_warp[kCount][kWarps];

  __device__ __forceinline__ void add(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float sum = sum_over_lanes<32>(values[i]);
      if (threadIdx.x % 32 == 0) of_warp[i][threadIdx.x / 32] = sum;
    }
    __syncthreads();
  }

  __device__ __forceinline__ float total(int i) const {
    float sum = 0;
#pragma unroll
    for (float part : of_warp[i]) sum += part;
    return sum;
  }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    moe_router(const bf16* x, i64 x_stride, const bf16* router, const bf16* gain, float eps,
               bf16* normed, float* logits, int early, int triggers, const bf16* experts_gain,
               float scale, const float* bias) {
  constexpr int kVectors = ceil_div(C::kHidden, 8 * C::kThreads);
  __shared__ __align__(16) CtaSums<C::kThreads / 32, 1> squares;
  __shared__ __align__(16) CtaSums<C::kThreads / 32, C::kCtaExperts> products;
  const i64 token = blockIdx.y;
  const int first_expert = blockIdx.x * C::kCtaExperts;
  const auto column = [](int v) { return 8 * (v * C::kThreads + threadIdx.x); };
  const auto inside = [&](int v) {
    return C::kHidden % (8 * C::kThreads) == 0 || column(v) < C::kHidden;
  };

  if (triggers) trigger();
  if (!early) wait();
  uint4 gains[kVectors] = {}, experts_gains[kVectors] = {}, rows[C::kCtaExperts][kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (!inside(v)) continue;
    if constexpr (C::kNorm) gains[v] = early_load_vector(gain + column(v));
    if constexpr (C::kOwnNorm) experts_gains[v] = early_load_vector(experts_gain + column(v));
#pragma unroll
    for (int e = 0; e < C::kCtaExperts; ++e) {
      const int expert = least(first_expert + e, C::kExperts - 1);
      rows[e][v] = early_load_vector(router + expert * C::kHidden + column(v));
    }
  }
  const float addend =
      C::kBias ? early_load(bias + least(first_expert + threadIdx.x, C::kExperts - 1)) : 0;
  __syncwarp();  // Keeps the loads above the wait.
  wait();

  float values[kVectors][8], square[1] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    widen(inside(v) ? load_vector(x + token * x_stride + column(v)) : uint4{}, values[v]);
#pragma unroll
    for (float value : values[v]) square[0] = fmaf(value, value, square[0]);
  }
  if constexpr (C::kNorm) {
    squares.add(square);
    const float inverse_rms = rsqrtf(squares.total(0) * (1.f / C::kHidden) + eps);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 rounded = normalised(values[v], inverse_rms, gains[v]);
      if (blockIdx.x == 0 && inside(v))
        *reinterpret_cast<uint4*>(normed + token * C::kHidden + column(v)) =
            C::kOwnNorm ? normalised(values[v], inverse_rms, experts_gains[v]) : rounded;
      widen(rounded, values[v]);
    }
  }

  float sums[C::kCtaExperts] = {};
#pragma unroll
  for (int e = 0; e < C::kCtaExperts; ++e) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float row[8];
      widen(rows[e][v], row);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[e] = fmaf(values[v][i], row[i], sums[e]);
    }
  }
  products.add(sums);
  if (threadIdx.x < C::kCtaExperts && first_expert + threadIdx.x < C::kExperts)
    logits[token * C::kExperts + first_expert + threadIdx.x] =
        finish_logit<C>(products.total(threadIdx.x), scale, addend);
}

}  // namespace graphpdl
