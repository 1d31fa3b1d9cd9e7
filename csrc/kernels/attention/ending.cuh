// The sinks and the output gate of `attention`, which act once a query has met all its keys.
#pragma once

#include <graphpdl/attention/pages.cuh>

namespace graphpdl {

template <class C>
struct Ending {
  const void* sinks;  // A logit for each head, in float32 or bf16.
  const bf16* qkv;    // Each query in it is followed by its gate.
  i64 row_stride;

  __device__ __forceinline__ const u8* sink_at(int head) const {
    return static_cast<const u8*>(sinks) + head * (C::kWideSinks ? 4 : 2);
  }

  __device__ __forceinline__ float sink_of(int head) const {
    if constexpr (C::kWideSinks) return __ldcg(reinterpret_cast<const float*>(sink_at(head)));
    return widen(load_value(reinterpret_cast<const bf16*>(sink_at(head))));
  }

  __device__ __forceinline__ const bf16* gate_of(int row, int head) const {
    return qkv + row * row_stride + (2 * head + 1) * C::kSize;
  }

  // A sink takes a share and brings no value. The bound keeps the total finite, and keeps a NaN.
  static __device__ __forceinline__ float with_sink(float total, float peak, float sink) {
    if constexpr (!C::kHasSinks) return total;
    const float exponent = fmaf(sink, 1.44269504f, -peak);
    return total + power_of_two(exponent > 100 ? 100 : exponent);
  }

  // Two adjacent results in bf16, from their values and their gates' bits.
  static __device__ __forceinline__ u32 pair(float low, float high, u32 gates) {
    if constexpr (!C::kGated) return to_bf16_pair(low, high);
    const auto gated = [](float value, u32 bits) {
      return __fdividef(value, 1.f + __expf(-__uint_as_float(bits)));
    };
    return to_bf16_pair(gated(low, gates << 16), gated(high, gates & 0xffff0000u));
  }
};

}  // namespace graphpdl
