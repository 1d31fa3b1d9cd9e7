// How a warp multiplies queries by W_UK, which it reads before the wait if that is a Weight.
#pragma once

#include <graphpdl/common/warp_mma.cuh>
#include <graphpdl/latent_attention/absorbed/workspace.cuh>

namespace graphpdl {

// A warp's 16 columns of a slice of W_UK: every fourth word, since those are adjacent in the
// workspace. They are two operands, the even columns and the odd ones. Of each 16 rows a lane has
// four adjacent ones, and so it reads the same four columns of a query.
template <class C>
class KeyColumns {
  static constexpr int kTiles = C::kNope / 16;

 public:
  __device__ __forceinline__ KeyColumns(const bf16* kv_up, int head, int slice)
      : head_(head), first_word_(slice * kSliceWords + threadIdx.x / 32) {
    const int word = first_word_ + threadIdx.x % 32 / 4 * 4;
    const bf16* own = kv_up + (head * (C::kNope + C::kValue) + quarter() * 4) * C::kRank +
                      (is_inside(word) ? 2 * word : 0);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      u32 rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i] = load_pair(own + (16 * t + i) * C::kRank);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const u32 halves = odd ? 0x7632 : 0x5410;
        weights_[t][odd] = {__byte_perm(rows[0], rows[1], halves),
                            __byte_perm(rows[2], rows[3], halves)};
      }
    }
  }

  // This lane's part of 16 rows' queries.
  struct Queries {
    uint2 halves[2][kTiles];
  };

  // `rows` are those of q for the product's rows lane / 4 and that + 8, or -1 for none.
  __device__ __forceinline__ Queries load(const bf16* q, i64 q_stride, int2 rows) const {
    Queries queries;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half ? rows.y : rows.x;
      const auto* head =
          reinterpret_cast<const uint2*>(q + row * q_stride + head_ * (C::kNope + C::kRope));
#pragma unroll
      for (int t = 0; t < kTiles; ++t)
        queries.halves[half][t] = row < 0 ? uint2{} : __ldcg(head + 4 * t + quarter());
    }
    return queries;
  }

  // Calls `store(row of the product, place in its query, two words)`.
  template <class Store>
  __device__ __forceinline__ void multiply(const Queries& queries, Store store) const {
    float sums[2][4] = {};
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const uint2 top = queries.halves[0][t], bottom = queries.halves[1][t];
      const Tile tile{top.x, bottom.x, top.y, bottom.y};
      multiply_tile(sums[0], tile, weights_[t][0]), multiply_tile(sums[1], tile, weights_[t][1]);
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      if (const int word = first_word_ + 8 * quarter(); is_inside(word))
        store(threadIdx.x % 32 / 4 + 4 * i, place_of_word(word),
              uint2{to_bf16_pair(sums[0][i], sums[1][i]), to_bf16_pair(sums[0][i + 1], sums[1][i + 1])});
  }

 private:
  static __device__ __forceinline__ int quarter() { return threadIdx.x % 4; }
  static __device__ __forceinline__ bool is_inside(int word) {
    return C::kRank % kSliceColumns == 0 || 2 * word < C::kRank;
  }

  static __device__ __forceinline__ u32 load_pair(const bf16* pair) {
    const u32* word = reinterpret_cast<const u32*>(pair);
    return C::kEarly ? early_load(word) : __ldcg(word);
  }

  const int head_, first_word_;
  uint2 weights_[kTiles][2];
};

}  // namespace graphpdl
