// y = soft_cap((scale × rmsnorm(x) + residual) × *out_scale), where all but the scale is optional.
// kCtas CTAs share a row, and a norm needs it in one.
//
// Before its wait it only prefetches `gain` and `out_scale` into L2. A thread writes just the
// columns that it has read, so y may be x or the residual.
#pragma once

#include <graphpdl/common/span.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Not `add`, which is what a planned graph calls torch's own kernel.
template <class C>
__global__ void __launch_bounds__(C::kThreads)
    scaled_add(const bf16* x, i64 x_stride, const bf16* residual, i64 residual_stride,
               const bf16* gain, bf16* y, i64 y_stride, float scale, float eps, int trigger_phase,
               const bf16* out_scale, float soft_cap) {
  static_assert(!C::kNorm || C::kCtas == 1);
  constexpr int kStride = C::kCtas * C::kThreads * C::kVector;
  const int first = (blockIdx.y * C::kThreads + threadIdx.x) * C::kVector;
  x += blockIdx.x * x_stride;
  residual += blockIdx.x * residual_stride;
  y += blockIdx.x * y_stride;

  if (trigger_phase == 0) trigger();
  if constexpr (C::kNorm)
    for (int column = first; column < C::kColumns; column += kStride) early_prefetch(gain + column);
  if constexpr (C::kOutScale) early_prefetch(out_scale);
  wait();
  if (trigger_phase == 1) trigger();

  // A thread's first kKept spans stay in registers; with a norm, the others are read twice.
  struct {
    Span<C::kVector> x, gains, addend;
  } kept[C::kKept];
  const auto load = [&](int k, int column) {
    kept[k].x.load(x + column);
    if constexpr (C::kNorm) kept[k].gains.load(gain + column);
    if constexpr (C::kResidual) kept[k].addend.load(residual + column);
  };
#pragma unroll
  for (int k = 0; k < C::kKept; ++k)
    if (first + k * kStride < C::kColumns) load(k, first + k * kStride);
  const int first_later =
      C::kKept * kStride < C::kColumns ? first + C::kKept * kStride : C::kColumns;
  Span<1> factor;
  if constexpr (C::kOutScale) factor.load(out_scale);

  float inverse_rms = 1;
  if constexpr (C::kNorm) {
    float squares = 0;
#pragma unroll 4
    for (int column = first_later; column < C::kColumns; column += kStride) {
      Span<C::kVector> later;
      later.load(x + column);
      for (float value : later.values) squares = fmaf(value, value, squares);
    }
    for (const auto& each : kept)
      for (float value : each.x.values) squares = fmaf(value, value, squares);
    inverse_rms = rsqrtf(sum_over_cta<C::kThreads>(squares) / C::kColumns + eps);
  }
  if (trigger_phase == 2) trigger();

  const auto store = [&](int k, int column) {
    for (int i = 0; i < C::kVector; ++i) {
      float& value = kept[k].x.values[i];
      if (C::kNorm) value = value * inverse_rms * kept[k].gains.values[i];
      value = C::kResidual ? fmaf(value, scale, kept[k].addend.values[i]) : value * scale;
      if (C::kOutScale) value *= factor.values[0];
      if (C::kSoftCap) value = soft_cap * tanhf(value / soft_cap);
    }
    kept[k].x.store(y + column);
  };
#pragma unroll
  for (int k = 0; k < C::kKept; ++k)
    if (first + k * kStride < C::kColumns) store(k, first + k * kStride);
  for (int column = first_later; column < C::kColumns; column += kStride)
    load(0, column), store(0, column);
  if (trigger_phase == 3) trigger();
}

}  // namespace graphpdl
