// The 4-bit formats of graphpdl/formats, as traits. A word holds eight codes, the first lowest.
//
//   key      what `unpack` needs to know of a group's zero point; kUsualKey where there is none
//   unpack   a word's values in bf16, exactly, but without their scale and over kFactor.
//            They come in the order 0, 4, 1, 5, 2, 6, 3, 7.
#pragma once

#include <graphpdl/common/formats.cuh>

namespace graphpdl {

// The types of scales, besides bf16.
using f32 = float;
struct f16 {
  unsigned short bits;
};
struct e8m0 {
  u8 bits;
};

__device__ __forceinline__ float widen(f32 value) { return value; }

__device__ __forceinline__ float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// The least is subnormal in float, and the greatest stands for NaN.
__device__ __forceinline__ float widen(e8m0 value) {
  return __uint_as_float(u32{value.bits} << 23 | (u8(value.bits + 1) < 2) << 22);
}

constexpr u32 kTwice = 0x00010001, kMinusZeros = 0x8000 * kTwice;

__device__ __forceinline__ u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Eight bf16 values, shuffled to meet a word's.
__device__ __forceinline__ uint4 in_order_of_codes(const uint4& v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
          __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
}

// A bf16's low byte alone counts in steps of 2^-133, so either of its nibbles needs only a mask.
struct Int4 {
  static constexpr int kBits = 4;
  static constexpr float kFactor = 64;
  static constexpr u32 kUsualKey = 0xbe00 * kTwice;  // -8 / kFactor.
  using Operand = Bf16;

  static __device__ __forceinline__ u32 key(u32 zero) {
    return multiply_add_pairs(zero * kTwice, kLowUnit | kMinusZeros, kMinusZeros);
  }

  static __device__ __forceinline__ uint4 unpack(u32 word, u32 key) {
    const auto low = [&](u32 bits) {
      return multiply_add_pairs(bits & 0xf * kTwice, kLowUnit, key);
    };
    const auto high = [&](u32 bits) {
      return multiply_add_pairs(bits & 0xf0 * kTwice, kHighUnit, key);
    };
    return {low(word), high(word), low(word >> 8), high(word >> 8)};
  }

 private:
  static constexpr u32 kLowUnit = 0x7f00 * kTwice, kHighUnit = 0x7d00 * kTwice;  // 2^127, 2^123.
};

// In a bf16's sign and its bits 6 to 8, an e2m1 code reads as its value over 2^126.
struct Mxfp4 {
  static constexpr int kBits = 4;
  static constexpr float kFactor = 1;
  static constexpr u32 kUsualKey = kMinusZeros;
  using Operand = Bf16;

  static __device__ __forceinline__ uint4 unpack(u32 word, u32 key) {
    // Each half of these has two codes: one in place, and one four bits lower.
    const u32 low = emulated::select_bits<0x8800 * kTwice>(word << 8, word << 2);
    const u32 high = emulated::select_bits<0x8800 * kTwice>(word, word >> 6);
    const auto pair = [&](u32 bits) {
      return multiply_add_pairs(bits & 0x81c0 * kTwice, 0x7e80 * kTwice, key);
    };
    return {pair(low << 4), pair(low), pair(high << 4), pair(high)};
  }
};

}  // namespace graphpdl
