// inner[token] *= sigmoid(rmsnorm(x[token]) · router), which weights a shared expert's result.
// A CTA takes one token. Before its wait it only prefetches into L2.
#pragma once

#include <graphpdl/common/span.cuh>
#include <graphpdl/moe/scoring.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    moe_weigh_shared(const bf16* x, i64 x_stride, const bf16* router, const bf16* gain, float eps,
                     bf16* inner, int triggers) {
  constexpr int kStep = 8 * C::kThreads;
  const i64 token = blockIdx.x;
  if (triggers) trigger();
  for (int column = 8 * threadIdx.x; column < C::kHidden; column += kStep)
    early_prefetch(router + column);
  wait();
  float2 sums = {};  // The product, and the squares.
  for (int column = 8 * threadIdx.x; column < C::kHidden; column += kStep) {
    Span<8> values, row, factors;
    values.load(x + token * x_stride + column), row.load(router + column);
    if constexpr (C::kNorm) factors.load(gain + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = values.values[i];
      sums.x = fmaf(C::kNorm ? value * factors.values[i] : value, row.values[i], sums.x);
      sums.y = fmaf(value, value, sums.y);
    }
  }
  sums = sums_over_cta<C::kThreads>(sums);
  const float weight = sigmoid(C::kNorm ? sums.x * rsqrtf(sums.y / C::kHidden + eps) : sums.x);
  for (int column = 8 * threadIdx.x; column < C::kWidth; column += kStep) {
    Span<8> own;
    own.load(inner + token * C::kWidth + column);
#pragma unroll
    for (float& value : own.values) value *= weight;
    own.store(inner + token * C::kWidth + column);
  }
}

}  // namespace graphpdl
