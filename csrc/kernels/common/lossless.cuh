// The lossless format of graphpdl/formats/lossless.py.
//
// A weight is its row's scale times a *code*: a bf16 whose exponent field is below 16. An
// *exception* has the code 0, and is listed with its column.
#pragma once

#include <graphpdl/common/four_bit.cuh>

namespace graphpdl {

struct Exception {
  u32 bits;
  __device__ __forceinline__ bf16 value() const { return {static_cast<unsigned short>(bits)}; }
  __device__ __forceinline__ u32 column() const { return bits >> 16; }
};

struct Lossless {
  static constexpr int kBits = 12;
  static constexpr float kFactor = 1;
  using Vector = uint2;  // Of low bytes.
  using Operand = Bf16;

  static __device__ __forceinline__ u32 key(bf16 scale) { return scale.bits * kTwice; }

  // Eight adjacent weights, but for their exceptions.
  static __device__ __forceinline__ uint4 unpack(Vector lows, u32 highs, u32 key) {
    constexpr u32 kUsed = 0x87878787;
    const u32 first = highs & kUsed, second = __funnelshift_l(highs, highs, 4) & kUsed;
    const auto pair = [&](u32 low, u32 high, u32 order) {
      return multiply_add_pairs(__byte_perm(low, high, order), key, kMinusZeros);
    };
    return {pair(lows.x, first, 0x5140), pair(lows.x, first, 0x7362), pair(lows.y, second, 0x5140),
            pair(lows.y, second, 0x7362)};
  }
};

}  // namespace graphpdl
