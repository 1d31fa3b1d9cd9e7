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

// Where a head begins in a row of qkv. Heads are numbered through the queries, keys and values.
template <class C>
__device__ __forceinline__ int column_of_head(int head) {
  constexpr int kQueries = C::kKvHeads * C::kGroup;
  if (C::kKEqualsV && head >= kQueries + C::kKvHeads) head -= C::kKvHeads;
  if (C::kGated) head += least(head, kQueries);
  return head * C::kSize;
}

// Cosines and sines that the caller gives, [rows, pairs], in float32 or bf16.
struct AngleStrides {
  i64 cos_row, cos_pair, sin_row, sin_pair;
};
struct GivenAngles {
  const void *cos, *sin;
  AngleStrides strides;
};

struct HeadRecipe {
  const bf16 *q_gain, *k_gain;
  float eps;
  const float* frequencies;  // The caller's table, or what `find_frequencies` left.
  float gain_offset;
  GivenAngles angles;
  float magnitude;  // Of computed cosines and sines.
};

// Where RoPE's frequencies are. Without a table, the CTA's last threads compute them into `room`,
// and a barrier must follow.
template <class C>
__device__ __forceinline__ const float* find_frequencies(const Rope& rope, const float* table,
                                                         float* room) {
  if constexpr (C::kRopeTable) return table;
  static_assert(C::kTurnedPairs <= 2 * C::kThreads);
  const int pair = C::kThreads - 1 - threadIdx.x, second = pair + C::kThreads;
  constexpr bool kComputes = C::kRotates && !C::kGivenPairs;
  if (kComputes && pair < C::kTurnedPairs) room[pair] = rope.frequency(pair, 2 * C::kTurnedPairs);
  if (kComputes && C::kTurnedPairs > C::kThreads && second < C::kTurnedPairs)
    room[second] = rope.frequency(second, 2 * C::kTurnedPairs);
  return room;
}

// A run of kLanes lanes makes one head. Each holds kPairs adjacent pairs of RoPE, as two *sides*
// of kPairs adjacent columns. NeoX's pairs have a value in each side; interleaved ones fill the
// first side, and then the second. With partial RoPE, the last lanes hold what does not turn.
// A caller that deals the pairs out to the lanes in turn says kDealt: each lane's last pairs then
// do not turn, and only `turn_at` and `finish` serve.
template <class C, int kPairs, bool kDealt = false>
class HeadMaker {
  static constexpr int kHalf = C::kSize / 2, kWords = kPairs / 2;
  static constexpr int kTurned = C::kTurnedPairs;
  static constexpr int kAngleBytes = C::kWideAngles ? 4 : 2;
  using Side = Run<u32, kWords>;
  using Piece = Run<u32, least(kWords, 4)>;  // Of a side, in one access.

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
  // Where this lane's given angles begin, and their bits.
  struct AngleSources {
    const u8 *cos, *sin;
  };
  struct RawTurns {
    uint2 by[kPairs];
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
      raw.values.sides[side] = load_side(head + column(side));
      if (has_gain(kind)) raw.gains.sides[side] = load_side(gain + column(side));
    }
    return raw;
  }

  __device__ __forceinline__ AngleSources angles_of(int row) const {
    const auto& [cos, sin, strides] = recipe_.angles;
    const int pair = first_pair() < kTurned ? first_pair() : 0;
    return {static_cast<const u8*>(cos) +
                (row * strides.cos_row + pair * strides.cos_pair) * kAngleBytes,
            static_cast<const u8*>(sin) +
                (row * strides.sin_row + pair * strides.sin_pair) * kAngleBytes};
  }

  __device__ __forceinline__ RawTurns load_turns(const AngleSources& sources) const {
    const auto bits = [](const u8* first, i64 offset) -> u32 {
      if constexpr (C::kWideAngles) return __ldcg(reinterpret_cast<const u32*>(first) + offset);
      return __ldcg(reinterpret_cast<const unsigned short*>(first) + offset);
    };
    const AngleStrides& strides = recipe_.angles.strides;
    RawTurns raw{};
#pragma unroll
    for (int p = 0; p < kPairs && C::kGivenPairs; ++p)
      raw.by[p] = {bits(sources.cos, p * strides.cos_pair),
                   bits(sources.sin, p * strides.sin_pair)};
    return raw;
  }

  // The given angles if there are any, and else those of the position.
  template <class Position>
  __device__ __forceinline__ Turns turns_at(Position position, const RawTurns& given) const {
    const auto widened = [](u32 bits) { return __uint_as_float(bits << (32 - 8 * kAngleBytes)); };
    Turns turns{};
#pragma unroll
    for (int p = 0; p < kPairs && C::kRotates; ++p)
      turns.by[p] = C::kGivenPairs ? float2{widened(given.by[p].x), widened(given.by[p].y)}
                                   : turn_at(position, holds_turned() ? first_pair() + p : 0);
    return turns;
  }

  template <class Position>
  __device__ __forceinline__ float2 turn_at(Position position, int pair) const {
    const float2 by = turn(position * recipe_.frequencies[pair]);
    return C::kMagnifies ? float2{by.x * recipe_.magnitude, by.y * recipe_.magnitude} : by;
  }

  // The whole warp calls it.
  __device__ __forceinline__ Head finish(const Raw& raw, HeadKind kind, const Turns& turns) const {
    float v[2][kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) v[i % 2][i / 2] = at(raw.values.sides[i % 2], i / 2);
    const bool norms_value = C::kVNorm && kind == HeadKind::kValue;
    if constexpr (C::kQNorm || C::kKNorm || C::kVNorm)
      normalise(v, raw.gains, has_gain(kind), norms_value);
#pragma unroll
    for (int p = 0; p < kPairs && C::kRotates; ++p) {
      if (kTurned < kHalf && (kDealt ? p * kLanes : first_pair()) >= kTurned) continue;
      if (norms_value) continue;
      float& first = C::kInterleaved ? v[p / kWords][p % kWords * 2] : v[0][p];
      float& second = C::kInterleaved ? v[p / kWords][p % kWords * 2 + 1] : v[1][p];
      const float low = first, high = second;
      first = fmaf(low, turns.by[p].x, -high * turns.by[p].y);
      second = fmaf(high, turns.by[p].x, low * turns.by[p].y);
    }
    Head head;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int side = i % 2, word = i / 2;
      head.sides[side].at[word] = !C::kVNorm && kind == HeadKind::kValue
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
      store_side(values, static_cast<bf16*>(target) + column(side));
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
  static __device__ __forceinline__ int first_pair() { return threadIdx.x % kLanes * kPairs; }
  static __device__ __forceinline__ int column(int side) {
    if (C::kInterleaved) return 2 * first_pair() + side * kPairs;
    if (kTurned < kHalf && first_pair() >= kTurned)
      return kTurned + side * (kHalf - kTurned) + first_pair();
    return side * kTurned + threadIdx.x % kLanes * kPairs;
  }
  static __device__ __forceinline__ bool holds() {
    return kLanes * kPairs == kHalf || first_pair() < kHalf;
  }
  static __device__ __forceinline__ bool holds_turned() {
    return kTurned < kHalf ? first_pair() < kTurned : holds();
  }
  static __device__ __forceinline__ bool has_gain(HeadKind kind) {
    return (C::kQNorm && kind == HeadKind::kQuery) || (C::kKNorm && kind == HeadKind::kKey);
  }
  static __device__ __forceinline__ float at(const Side& side, int i) {
    return __uint_as_float(i % 2 ? side.at[i / 2] & 0xffff0000u : side.at[i / 2] << 16);
  }

  static __device__ __forceinline__ Side load_side(const bf16* source) {
    if constexpr (kWords == 8) {
      const Piece a = Piece::load(source), b = Piece::load(source + 8);
      return {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
    } else {
      return Side::load(source);
    }
  }
  static __device__ __forceinline__ void store_side(const Side& side, bf16* target) {
    if constexpr (kWords == 8) {
      Piece{side.at[0], side.at[1], side.at[2], side.at[3]}.store(target);
      Piece{side.at[4], side.at[5], side.at[6], side.at[7]}.store(target + 8);
    } else {
      side.store(target);
    }
  }

  __device__ __forceinline__ float gain_at(const Side& side, int i) const {
    return C::kOffsetsGains ? recipe_.gain_offset + at(side, i) : at(side, i);
  }

  __device__ __forceinline__ void normalise(float (&v)[2][kPairs], const Head& gains,
                                            bool with_gain, bool without) const {
    float squares = 0;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) squares += fmaf(v[0][p], v[0][p], v[1][p] * v[1][p]);
    const float inverse_rms =
        rsqrtf(fmaf(sum_over_lanes<kLanes>(squares), 1.f / C::kSize, recipe_.eps));
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      float& value = v[i % 2][i / 2];
      value = with_gain ? value * inverse_rms * gain_at(gains.sides[i % 2], i / 2) : value;
      if (without) value *= inverse_rms;
    }
  }

  const HeadRecipe recipe_;
};

}  // namespace graphpdl
