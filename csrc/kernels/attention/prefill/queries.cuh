// How a thread of `attention_prefill` brings its two queries from qkv into the tensor cores'
// layout.
//
// Four adjacent lanes share them. Memory moves 16 bytes a lane, while an operand gives a lane two
// of every eight columns: so it has both sides of its RoPE pairs.
#pragma once

#include <graphpdl/attention/prefill/tiles.cuh>

namespace graphpdl {

// Each of four adjacent lanes has a row of a 4 × 4 matrix, and gets a column.
__device__ __forceinline__ uint4 transposed_over_lanes(uint4 row) {
  const auto trade = [](u32& a, u32& b, int gap) {
    const bool upper = threadIdx.x & gap;
    const u32 got = __shfl_xor_sync(~0u, upper ? a : b, gap);
    a = upper ? got : a, b = upper ? b : got;
  };
  trade(row.x, row.y, 1), trade(row.z, row.w, 1);
  trade(row.x, row.z, 2), trade(row.y, row.w, 2);
  return row;
}

template <class S>
class OwnQueries {
 public:
  static constexpr int kVectors = ceil_div(S::kColumns, 32);  // That a lane moves of each query.
  using Operand = Tile[S::kColumns / 16];

  int positions[2] = {-1, -1};

  // Which of a tile's queries they are: neighbours, which mostly share a row and its angles.
  static __device__ __forceinline__ int index(int query) {
    return S::first_own() + S::template in_part<32>(threadIdx.x) / 4 * 2 + query;
  }

  static __device__ __forceinline__ int column_of(int vector) {
    return 32 * vector + threadIdx.x % 4 * 8 + S::part() * S::kColumns;
  }
  static __device__ __forceinline__ bool holds(int vector) {
    return S::kSize % 32 == 0 || column_of(vector) < S::kSize;
  }

  // Starts the loads.
  __device__ __forceinline__ OwnQueries(const Queries<S>& queries, const Segment& segment) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      if (index(query) >= segment.tile.count) continue;
      const u32 number = segment.tile.first + index(query);
      positions[query] = queries.positions[number / S::kGroup];
      const bf16* source = queries.at(number, segment.kv_head);
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        if (holds(i)) vectors_[query][i] = load_vector(source + column_of(i));
    }
  }

  // Normalises and rotates them, and changes their sign if asked. Padding becomes zeros, or its
  // scores could move the peaks of the warp's other queries.
  __device__ __forceinline__ void finish(const HeadRecipe& recipe, bool negated,
                                         Operand& operand) const {
    const Maker maker(recipe);
    typename Maker::Raw raw{};
    typename Maker::Turns turns{};
    load_gains(recipe, raw.gains);
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      // The barrier keeps the compiler from holding the first query's gains, as floats.
      if (S::kRereadsGains && query > 0) __syncwarp(), load_gains(recipe, raw.gains);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint4 moved = transposed_over_lanes(vectors_[query][i]);
        const u32 words[4] = {moved.x, moved.y, moved.z, moved.w};
#pragma unroll
        for (int j = 0; j < least(4, 2 * kWords - 4 * i); ++j)
          word_of(raw.values, 4 * i + j) = words[j];
      }
#pragma unroll
      for (int p = 0; p < 2 * kTurnedWords && S::kRotates && (query == 0 || S::kGroup % 2); ++p)
        turns.by[p] = maker.turn_at(positions[query],
                                    S::kInterleaved ? own_column(2 * p) / 2 : own_column(p));
      auto head = maker.finish(raw, HeadKind::kQuery, turns);
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const u32 pair = positions[query] < 0 ? 0 : word_of(head, i) ^ (negated ? 0x80008000 : 0);
        operand[i / 2].quarters[i % 2 * 2 + query] =
            S::kWidens ? to_half_pair(__uint_as_float(pair << 16), __uint_as_float(pair & ~0xffffu))
                       : pair;
      }
    }
  }

 private:
  // Of each side.
  static constexpr int kWords = S::kColumns / 16, kTurnedWords = least(S::kTurnedPairs / 8, kWords);
  using Maker = HeadMaker<S, 2 * kWords, true>;
  static_assert(S::kParts == 1 ? Maker::kLanes == 4 : !S::kQNorm && !S::kRotates);

  static __device__ __forceinline__ int own_column(int i) {
    return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
  }
  // The columns that do not turn fill the ends of both sides.
  static __device__ __forceinline__ u32& word_of(typename Maker::Head& head, int i) {
    constexpr int kPaired = S::kInterleaved ? kWords : kTurnedWords;
    if (kPaired == kWords || i < 2 * kPaired) return head.sides[i / kPaired].at[i % kPaired];
    return head.sides[i % 2].at[i / 2];
  }

  static __device__ __forceinline__ void load_gains(const HeadRecipe& recipe,
                                                    typename Maker::Head& gains) {
#pragma unroll
    for (int i = 0; i < 2 * kWords && S::kQNorm; ++i)
      word_of(gains, i) = *reinterpret_cast<const u32*>(recipe.q_gain + own_column(2 * i));
  }

  uint4 vectors_[2][kVectors] = {};
};

}  // namespace graphpdl
