// The formats of graphpdl/formats, as traits. A kernel's Config names its weight's as `Format`.
//
//   kBits     of one value
//   Vector    eight values
//   unpack    makes them 16 bits each, for `multiply`, which is mma.sync on such values
//   kFactor   by which the unpacked values fall short
//   Operand   the format that activations take to meet it
//
// A format that is an Operand also has `pack`, and says in kScaled whether each 128 columns of a
// token have a scale.
#pragma once

#include <graphpdl/common/warp_mma.cuh>

namespace graphpdl {

struct Bf16 {
  static constexpr int kBits = 16;
  static constexpr float kFactor = 1;
  static constexpr bool kScaled = false;
  using Vector = uint4;
  using Operand = Bf16;

  static __device__ __forceinline__ Vector pack(const float (&values)[8]) {
    return to_bf16(values);
  }
  static __device__ __forceinline__ uint4 unpack(Vector vector) { return vector; }
  static __device__ __forceinline__ void multiply(float (&sums)[4], const Tile& a, uint2 b) {
    multiply_tile(sums, a, b);
  }
};

// e4m3, which half precision holds exactly. Values are scaled so that their peak becomes kLargest.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;
  static constexpr bool kScaled = true;
  static constexpr float kLargest = 448.f, kSmallestPeak = 1e-4f;
  using Vector = uint2;
  using Operand = Fp8;

  static __device__ __forceinline__ float factor_for(float peak) {
    return reciprocal(peak) * kLargest;
  }
  static __device__ __forceinline__ float scale_for(float peak) { return peak * (1 / kLargest); }
  static __device__ __forceinline__ Vector pack(const float (&values)[8], float factor) {
    return to_fp8(values, factor);
  }
  static __device__ __forceinline__ uint4 unpack(Vector vector) {
    const uint2 low = fp8_to_halves(vector.x), high = fp8_to_halves(vector.y);
    return {low.x, low.y, high.x, high.y};
  }
  static __device__ __forceinline__ void multiply(float (&sums)[4], const Tile& a, uint2 b) {
    multiply_half_tile(sums, a, b);
  }
};

// The columns in a K-block: 128 bytes of a row, which is the width of TMA's swizzle.
template <class Format>
constexpr int kColumnsInKBlock = 128 * 8 / Format::kBits;

template <class Format, class Other>
constexpr bool kIs = false;
template <class Format>
constexpr bool kIs<Format, Format> = true;

}  // namespace graphpdl
