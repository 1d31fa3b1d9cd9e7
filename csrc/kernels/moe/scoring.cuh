// The arithmetic before and after a router's product.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

__device__ __forceinline__ uint4 normalised(const float (&values)[8], float inverse_rms,
                                            const uint4& gain) {
  float factors[8], results[8];
  widen(gain, factors);
#pragma unroll
  for (int i = 0; i < 8; ++i) results[i] = values[i] * inverse_rms * factors[i];
  return to_bf16(results);
}

template <class C>
__device__ __forceinline__ float finish_logit(float product, float scale, float bias) {
  if constexpr (C::kScaled) product *= scale;
  return C::kBias ? product + bias : product;
}

// An exact division would bring a branch, which the loads that follow it could not pass.
__device__ __forceinline__ float sigmoid(float logit) {
  return __fdividef(1.f, 1.f + expf(-logit));
}

}  // namespace graphpdl
