// What all kernels of `gated_delta` know of a layer: its columns, its gates and its indices.
//
// C, from ops/gated_delta/call.py, has:
//   kKeyHeads, kGroup      the heads of queries and keys, and the value heads that share each;
//   kKeySize, kValueSize   a state is a matrix of those sizes for each value head;
//   kWidth                 the conv's taps. Its state is a ring, with position p at entry p %
//   kWidth.
//                          So a token writes the one entry that no CTA reads for it;
//   kWidePositions, kWideSlots   whether those are int64.
#pragma once

#include <graphpdl/common/epilogue.cuh>
#include <graphpdl/common/span.cuh>

namespace graphpdl::delta {

constexpr int kPadding = -1;

template <class C>
struct Layer {
  static constexpr int kHeads = C::kKeyHeads * C::kGroup;
  // Where the parts of a row of qkvz start. The conv covers all but the gate.
  static constexpr int kKeys = C::kKeyHeads * C::kKeySize, kValues = 2 * kKeys;
  static constexpr int kChannels = kValues + kHeads * C::kValueSize;
  static constexpr int kStateSize = C::kKeySize * C::kValueSize;

  // The channel at `index` in a key head's query, its key, and the values from `head` on.
  static __device__ __forceinline__ int channel(int head, int index) {
    const int key_start = head / C::kGroup * C::kKeySize;
    return index < C::kKeySize       ? key_start + index
           : index < 2 * C::kKeySize ? kKeys + key_start + index - C::kKeySize
                                     : kValues + head * C::kValueSize + index - 2 * C::kKeySize;
  }

  // A small number with the position's ring entry, and as many tokens before it as the conv sees.
  template <class Position>
  static __device__ __forceinline__ int phase_of(Position position) {
    if (position < 0) return kPadding;
    return position < C::kWidth ? int(position) : C::kWidth + int(u64(position) % C::kWidth);
  }

  // The ring entry of the token `back` before one with that phase.
  static __device__ __forceinline__ int entry_of(int phase, int back = 0) {
    return u32(phase + C::kWidth - back) % C::kWidth;
  }

  static __device__ __forceinline__ float query_scale() { return rsqrtf(C::kKeySize); }
};

template <class Slot>
__device__ __forceinline__ int checked_slot(Slot slot, int count) {
  return slot >= 0 && slot < count ? int(slot) : kPadding;
}

__device__ __forceinline__ float low_of(u32 pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_of(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
__device__ __forceinline__ float rounded(float value) { return widen(to_bf16(value)); }

// The value at `index` among adjacent bf16 values.
template <int kPairs>
__device__ __forceinline__ float value_at(const u32 (&pairs)[kPairs], int index) {
  return index % 2 ? high_of(pairs[index / 2]) : low_of(pairs[index / 2]);
}

__device__ __forceinline__ float inverse_length(float squares) { return rsqrtf(squares + 1e-6f); }

__device__ __forceinline__ float beta_of(float b) { return __fdividef(1.f, 1.f + __expf(-b)); }

// The natural logarithm of the decay, where `rate` is exp(a_log).
__device__ __forceinline__ float log_decay_of(float a, float rate, float dt_bias) {
  const float step = a + dt_bias;
  return -rate * (step > 20.f ? step : log1pf(__expf(step)));
}

// What multiplies two normed results, from pairs of their gains and their gates.
__device__ __forceinline__ float2 gated_gains(u32 gains, u32 gates) {
  return {low_of(gains) * Silu::of(low_of(gates)), high_of(gains) * Silu::of(high_of(gates))};
}

}  // namespace graphpdl::delta
