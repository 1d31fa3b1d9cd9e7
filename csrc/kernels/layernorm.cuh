// y = (x - mean(x)) / sqrt(variance(x) + eps) × gain + bias, one CTA to a row.
//
// Before its wait it reads `gain` and `bias` if kEarly says that they are Weights, and else
// prefetches them into L2. y may be x.
#pragma once

#include <graphpdl/common/norm.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    layernorm(const bf16* x, i64 x_stride, const bf16* gain, const bf16* bias, bf16* y,
              i64 y_stride, float eps, int trigger_phase) {
  __builtin_assume(threadIdx.x < C::kThreads);  // Drops the loops that a short row never enters.
  normalise_row<C>(x, x_stride, gain, bias, y, y_stride, eps, 0, trigger_phase);
}

}  // namespace graphpdl
