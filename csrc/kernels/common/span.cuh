// Reads and writes for the kernels that work a row at a time. All but `load_weight` belong after
// the wait.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// kVector adjacent values of a row: eight where the rows' alignment allows, and else one.
template <int kVector>
struct Span {
  float values[kVector] = {};

  __device__ __forceinline__ void load(const bf16* source) {
    if constexpr (kVector == 8)
      widen(load_vector(source), values);
    else
      values[0] = widen(*source);
  }

  __device__ __forceinline__ void load_weight(const bf16* weight) {
    widen(early_load(reinterpret_cast<const uint4*>(weight)), values);
  }

  __device__ __forceinline__ void store(bf16* target) const {
    if constexpr (kVector == 8)
      *reinterpret_cast<uint4*>(target) = to_bf16(values);
    else
      *target = to_bf16(values[0]);
  }
};

// Adjacent values that move in one access of up to 16 bytes, aligned to its size.
template <class T, int kCount>
struct alignas(sizeof(T) * (kCount & -kCount)) Run {
  T at[kCount];

  static __device__ __forceinline__ Run load(const void* source) {
    if constexpr (kCount == 4) {
      const uint4 words = __ldcg(static_cast<const uint4*>(source));
      return {words.x, words.y, words.z, words.w};
    } else if constexpr (kCount == 2) {
      const uint2 words = __ldcg(static_cast<const uint2*>(source));
      return {words.x, words.y};
    } else {
      return {__ldcg(static_cast<const u32*>(source))};
    }
  }

  __device__ __forceinline__ void store(void* target) const { *static_cast<Run*>(target) = *this; }
};

template <bool kWide>
__device__ __forceinline__ i64 load_index(const void* indices, i64 offset) {
  return __ldcg(static_cast<const Index<kWide>*>(indices) + offset);
}

}  // namespace graphpdl
