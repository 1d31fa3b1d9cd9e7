// Number formats and small arithmetic. CUDA's own headers would triple the time to compile.
#pragma once

namespace graphpdl {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// An element of an int64 tensor if kWide, and else of an int32 one.
template <bool kWide>
struct IndexOf {
  using Type = int;
};
template <>
struct IndexOf<true> {
  using Type = i64;
};
template <bool kWide>
using Index = typename IndexOf<kWide>::Type;

struct bf16 {
  unsigned short bits;
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int most(int a, int b) { return a > b ? a : b; }

__host__ __device__ constexpr int log2(int value) { return value > 1 ? 1 + log2(value / 2) : 0; }

__device__ __forceinline__ float widen(bf16 value) {
  return __uint_as_float(u32{value.bits} << 16);
}

__device__ __forceinline__ bf16 to_bf16(float value) {
  bf16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

// Eight bf16 values to float.
__device__ __forceinline__ void widen(const uint4& packed, float (&values)[8]) {
  const u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = __uint_as_float(pairs[i] << 16);
    values[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000u);
  }
}

// The largest magnitude among eight values.
__device__ __forceinline__ float peak_of(const float (&v)[8]) {
  return fmaxf(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))),
               fmaxf(fmaxf(fabsf(v[4]), fabsf(v[5])), fmaxf(fabsf(v[6]), fabsf(v[7]))));
}

// The same for bf16 values, which are compared two at a time.
__device__ __forceinline__ float peak_of(const uint4& packed) {
  const auto larger = [](u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    asm("max.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fffu), "r"(b & 0x7fff7fffu));
#endif
    return a;
  };
  const u32 pair = larger(larger(packed.x, packed.y), larger(packed.z, packed.w));
  return fabsf(__uint_as_float(larger(pair, pair << 16) & 0xffff0000u));
}

// The largest of eight bf16 values, compared two at a time. It is NaN only if all are.
__device__ __forceinline__ float largest_of(const uint4& group) {
  const auto larger = [](u32 a, u32 b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  };
  const u32 pair = larger(larger(group.x, group.y), larger(group.z, group.w));
  return __uint_as_float(larger(pair, pair << 16) & 0xffff0000u);
}

__device__ __forceinline__ u32 to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ u32 to_half_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Cards below 8.9 have no FP8 instructions. These give the same bits as those do.
namespace emulated {

// Rounds to the nearest e4m3, with ties to even. It saturates at 448, and a NaN becomes 0x7f.
__device__ __forceinline__ u32 to_fp8(float value) {
  constexpr u32 kLeastNormal = 121u << 23;  // 2^-6, whose spacing the subnormals share.
  const float magnitude = fminf(fabsf(value), 448.f);
  const u32 binade = max(__float_as_uint(magnitude) & 0x7f800000u, kLeastNormal);
  // 2^20 times the binade has e4m3's spacing as its last place, so the sum counts those steps.
  const u32 rounder = binade + (20u << 23);
  const u32 steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(rounder))) - rounder;
  const u32 code = steps + ((binade - kLeastNormal) >> 20);
  return value != value ? 0x7fu : code | (__float_as_uint(value) >> 24 & 0x80u);
}

// The bits of `ones` where kMask is set, and else those of `zeros`.
template <u32 kMask>
__device__ __forceinline__ u32 select_bits(u32 ones, u32 zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(ones) : "r"(zeros), "n"(kMask));
  return ones;
}

// An e4m3's exponent and mantissa, one bit lower, are those of a half that is 256 times smaller.
// A NaN also gets the half's top exponent bit, from the carry that only its seven ones make.
__device__ __forceinline__ uint2 fp8_to_halves(u32 quad) {
  constexpr u32 kTops = 0x80808080u;
  const u32 magnitudes = select_bits<kTops>((quad & ~kTops) + 0x01010101u, quad);
  const u32 high_bytes = select_bits<kTops>(quad, magnitudes >> 1), low_bytes = quad << 7 & kTops;
  const auto times_256 = [](u32 pair) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00u));
    return pair;
  };
  return {times_256(__byte_perm(low_bytes, high_bytes, 0x5140)),
          times_256(__byte_perm(low_bytes, high_bytes, 0x7362))};
}

}  // namespace emulated

__device__ __forceinline__ unsigned short to_fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return emulated::to_fp8(low) | emulated::to_fp8(high) << 8;
#endif
}

__device__ __forceinline__ uint4 to_bf16(const float (&v)[8]) {
  return {to_bf16_pair(v[0], v[1]), to_bf16_pair(v[2], v[3]), to_bf16_pair(v[4], v[5]),
          to_bf16_pair(v[6], v[7])};
}

// Eight values, each times `factor`, to e4m3.
__device__ __forceinline__ uint2 to_fp8(const float (&v)[8], float factor) {
  u32 quads[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high;"
        "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(quads[i])
        : "f"(v[4 * i] * factor), "f"(v[4 * i + 1] * factor), "f"(v[4 * i + 2] * factor),
          "f"(v[4 * i + 3] * factor));
#else
    quads[i] = to_fp8_pair(v[4 * i] * factor, v[4 * i + 1] * factor) |
               u32{to_fp8_pair(v[4 * i + 2] * factor, v[4 * i + 3] * factor)} << 16;
#endif
  return {quads[0], quads[1]};
}

// Four e4m3 values to half precision, which holds them exactly.
__device__ __forceinline__ uint2 fp8_to_halves(u32 quad) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("{ .reg .b16 low, high;"
      "  mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low;"
      "  cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(quad));
  return pairs;
#else
  return emulated::fp8_to_halves(quad);
#endif
}

// 1 / value, correctly rounded for ordinary values, without the branch that a division brings.
__device__ __forceinline__ float reciprocal(float value) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, fmaf(-value, guess, 1.f), guess);
}

__device__ __forceinline__ float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Reductions over each run of kLanes adjacent lanes; every lane gets the result.
template <int kLanes>
__device__ __forceinline__ float sum_over_lanes(float value) {
#pragma unroll
  for (int gap = kLanes / 2; gap; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
  return value;
}

template <int kLanes>
__device__ __forceinline__ float max_over_lanes(float value) {
#pragma unroll
  for (int gap = kLanes / 2; gap; gap /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, gap));
  return value;
}

// The sum over all kThreads threads of a CTA. A kernel may call it only once.
template <int kThreads>
__device__ __forceinline__ float sum_over_cta(float value) {
  __shared__ float warp_sums[kThreads / 32];
  value = sum_over_lanes<32>(value);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (float part : warp_sums) sum += part;
  return sum;
}

// Two such sums, for one barrier.
template <int kThreads>
__device__ __forceinline__ float2 sums_over_cta(float2 values) {
  __shared__ __align__(16) float2 warp_sums[kThreads / 32];
  values = {sum_over_lanes<32>(values.x), sum_over_lanes<32>(values.y)};
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = values;
  __syncthreads();
  float2 sums = {0, 0};
  for (float2 part : warp_sums) sums.x += part.x, sums.y += part.y;
  return sums;
}

// Lane 0's value, which the compiler then knows to be the same in all lanes.
__device__ __forceinline__ u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// The value, computed here and now. The compiler would otherwise put address arithmetic off until
// its use, which is after the wait, where every cycle delays the next kernel.
template <class T>
__device__ __forceinline__ T settled(T value) {
  if constexpr (sizeof(T) == 8)
    return T(__shfl_xor_sync(~0u, u64(value), threadIdx.y));
  else
    return __shfl_xor_sync(~0u, value, threadIdx.y);
}

}  // namespace graphpdl
