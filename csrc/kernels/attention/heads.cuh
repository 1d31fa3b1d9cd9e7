// How `attention` normalises and rotates the heads of a row of qkv.
#pragma once

#include <graphpdl/attention/pages.cuh>
#include <graphpdl/common/span.cuh>

namespace graphpdl {

// What Rope.packed gives in ops/attention/rope.py.
struct Rope {
  double log2_theta, factor, low_freq_factor, high_freq_factor, original_context;

  __device__ __forceinline__ float frequency(int pair, int size) const {
    const double plain = exp2(log2_theta * (-2. * pair / size));
    const double turns = plain * original_context * 0.15915494309189535;
    const float kept =
        __saturatef(__fdividef(turns - low_freq_factor, high_freq_factor - low_freq_factor));
    return plain * (kept + (1. - kept) * double{1.f / float(factor)});
  }
};

// The cosine and sine of a large angle. Whole turns are taken off in two steps, to lose no bits.
__device__ __forceinline__ float2 turn(float angle) {
  const float whole = rintf(angle * 0.15915494f);
  const float rest = fmaf(whole, 1.7484555e-7f, fmaf(whole, -6.2831855f, angle));
  return {__cosf(rest), __sinf(rest)};
}

enum class HeadKind { kQuery, kKey, kValue };

struct HeadRecipe {
  const bf16 *q_gain, *k_gain;
  float eps;
  const float* frequencies;  // The caller's table, or what `find_frequencies` left.
};

// Where RoPE's frequencies are. Without a table, the CTA's last threads compute them into `room`,
// and a barrier must follow.
template <class C>
__device__ __forceinline__ const float* find_frequencies(const Rope& rope, const float* table,
                                                         float* room) {
  if constexpr (C::kRopeTable) return table;
  const int pair = C::kThreads - 1 - threadIdx.x;
  if (C::kRotates && pair < C::kSize / 2) room[pair] = rope.frequency(pair, C::kSize);
  return room;
}

// A run of kLanes lanes makes one head. Each holds kPairs adjacent pairs of NeoX RoPE, whose two
// *sides* are columns i and i + kSize/2.
template <class C, int kPairs>
class HeadMaker {
  static constexpr int kHalf = C::kSize / 2, kWords = kPairs / 2;
  using Side = Run<u32, kWords>;

 public:
  static constexpr int kLanes = 1 << log2(2 * (kHalf / kPairs) - 1);

  struct Head {
    Side sides[2];
  };
  struct Raw {
    Head values, gains;
  };
  struct Turns {
    float2 by[kPairs];
  };

  __device__ __forceinline__ explicit HeadMaker(const HeadRecipe& recipe) : recipe_(recipe) {}

  __device__ __forceinline__ void prefetch_gains() const {
    const int column = 16 * threadIdx.x;
    if (C::kQNorm && column < C::kSize) early_prefetch(recipe_.q_gain + column);
    if (C::kKNorm && column < C::kSize) early_prefetch(recipe_.k_gain + column);
  }

  __device__ __forceinline__ Raw load(const bf16* head, HeadKind kind) const {
    const bf16* gain = kind == HeadKind::kQuery ? recipe_.q_gain : recipe_.k_gain;
    Raw raw{};
#pragma unroll
    for (int side = 0; side < 2 && holds(); ++side) {
      raw.values.sides[side] = Side::load(head + column(side));
      if (is_normed(kind)) raw.gains.sides[side] = Side::load(gain + column(side));
    }
    return raw;
  }

  __device__ __forceinline__ Turns turns_at(int position) const {
    Turns turns{};
#pragma unroll
    for (int p = 0; p < kPairs && C::kRotates; ++p)
      turns.by[p] = turn(position * recipe_.frequencies[holds() ? column(0) + p : 0]);
    return turns;
  }

  // The whole warp calls it.
  __device__ __forceinline__ Head finish(const Raw& raw, HeadKind kind, const Turns& turns) const {
    float v[2][kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) v[i % 2][i / 2] = at(raw.values.sides[i % 2], i / 2);
    if constexpr (C::kQNorm || C::kKNorm) normalise(v, raw.gains, is_normed(kind));
#pragma unroll
    for (int p = 0; p < kPairs && C::kRotates; ++p) {
      const float low = v[0][p], high = v[1][p];
      v[0][p] = fmaf(low, turns.by[p].x, -high * turns.by[p].y);
      v[1][p] = fmaf(high, turns.by[p].x, low * turns.by[p].y);
    }
    Head head;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int side = i % 2, word = i / 2;
      head.sides[side].at[word] = kind == HeadKind::kValue
                                      ? raw.values.sides[side].at[word]
                                      : to_bf16_pair(v[side][2 * word], v[side][2 * word + 1]);
    }
    return head;
  }

  // Stores a head in 16 bits a value: in bf16, or in half precision to meet an FP8 cache.
  template <bool kHalves = false>
  static __device__ __forceinline__ void store(const Head& head, void* target) {
#pragma unroll
    for (int side = 0; side < 2 && holds(); ++side) {
      Side values = head.sides[side];
#pragma unroll
      for (int w = 0; w < kWords && kHalves; ++w)
        values.at[w] = to_half_pair(at(values, 2 * w), at(values, 2 * w + 1));
      values.store(static_cast<bf16*>(target) + column(side));
    }
  }

  // Stores a key or a value as the cache holds it.
  static __device__ __forceinline__ void store_cached(const Head& head, void* target, float scale) {
    if constexpr (kIs<typename C::Format, Bf16>) {
      store(head, target);
    } else {
      const float factor = reciprocal(scale);
#pragma unroll
      for (int side = 0; side < 2 && holds(); ++side) {
        Run<unsigned short, kWords> values;
#pragma unroll
        for (int w = 0; w < kWords; ++w)
          values.at[w] = to_fp8_pair(at(head.sides[side], 2 * w) * factor,
                                     at(head.sides[side], 2 * w + 1) * factor);
        values.store(static_cast<u8*>(target) + column(side));
      }
    }
  }

 private:
  static __device__ __forceinline__ int column(int side) {
    return side * kHalf + threadIdx.x % kLanes * kPairs;
  }
  static __device__ __forceinline__ bool holds() {
    return kLanes * kPairs == kHalf || column(0) < kHalf;
  }
  static __device__ __forceinline__ bool is_normed(HeadKind kind) {
    return (C::kQNorm && kind == HeadKind::kQuery) || (C::kKNorm && kind == HeadKind::kKey);
  }
  static __device__ __forceinline__ float at(const Side& side, int i) {
    return __uint_as_float(i % 2 ? side.at[i / 2] & 0xffff0000u : side.at[i / 2] << 16);
  }

  __device__ __forceinline__ void normalise(float (&v)[2][kPairs], const Head& gains,
                                            bool wanted) const {
    float squares = 0;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) squares += fmaf(v[0][p], v[0][p], v[1][p] * v[1][p]);
    const float inverse_rms =
        rsqrtf(fmaf(sum_over_lanes<kLanes>(squares), 1.f / C::kSize, recipe_.eps));
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      float& value = v[i % 2][i / 2];
      value = wanted ? value * inverse_rms * at(gains.sides[i % 2], i / 2) : value;
    }
  }

  const HeadRecipe recipe_;
};

}  // namespace graphpdl
