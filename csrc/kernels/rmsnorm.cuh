// y = x / sqrt(mean(x²) + eps) × (offset + gain), one CTA to a row. With kOthers, it norms the
// kColumns from kStart, and copies the rest.
//
// Before its wait it only prefetches `gain` into L2. y may be x.
#pragma once

#include <graphpdl/common/norm.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    rmsnorm(const bf16* x, i64 x_stride, const bf16* gain, bf16* y, i64 y_stride, float eps,
            int trigger_phase, float offset) {
  normalise_row<C>(x + C::kStart, x_stride, gain, nullptr, y + C::kStart, y_stride, eps, offset,
                   trigger_phase);
  if constexpr (C::kOthers > 0)
    for (int at = threadIdx.x * C::kVector; at < C::kOthers; at += C::kThreads * C::kVector) {
      const int column = at < C::kStart ? at : at + C::kColumns;
      Span<C::kVector> span;
      span.load(x + blockIdx.x * x_stride + column);
      span.store(y + blockIdx.x * y_stride + column);
    }
}

}  // namespace graphpdl
