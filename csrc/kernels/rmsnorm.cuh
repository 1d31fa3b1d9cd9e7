// y = x / sqrt(mean(x²) + eps) × (offset + gain), one CTA to a row.
//
// Before its wait it only prefetches `gain` into L2. y may be x.
#pragma once

#include <graphpdl/common/norm.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    rmsnorm(const bf16* x, i64 x_stride, const bf16* gain, bf16* y, i64 y_stride, float eps,
            int trigger_phase, float offset) {
  normalise_row<C>(x, x_stride, gain, nullptr, y, y_stride, eps, offset, trigger_phase);
}

}  // namespace graphpdl
