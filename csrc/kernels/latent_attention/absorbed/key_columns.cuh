// How a CTA multiplies queries by a slice of W_UK, which it reads early if that is a Weight.
#pragma once

#include <graphpdl/common/warp_mma.cuh>
#include <graphpdl/latent_attention/absorbed/workspace.cuh>

namespace graphpdl {

constexpr int kAbsorbedRows = 32;

// One head's queries of kAbsorbedRows rows, without their RoPE columns. All four warps read them.
template <class C>
struct TurnQueries {
  static constexpr int kVectors = C::kNope / 8;
  uint4 rows[kAbsorbedRows][kVectors + 1];  // Padded, to spread rows over the banks.

  // The CTA copies the first `count`. `head_of(i)` is null for padding, which becomes zeros.
  template <class HeadOf>
  __device__ __forceinline__ void load(int count, const bf16* any, HeadOf head_of) {
#pragma unroll
    for (int first = 0; first < kAbsorbedRows * kVectors; first += 128) {
      const u32 at = first + threadIdx.x, row = at / kVectors, vector = at % kVectors;
      if (row >= count) break;
      const bf16* head = head_of(row);
      copy_vector_or_zeros(&rows[row][vector], head ? head + 8 * vector : any, head != nullptr);
    }
    close_copies(), await_copies<0>();
  }

  // Of 16 rows from `first`.
  __device__ __forceinline__ Tile tile(int first, int number) const {
    return load_tile(
        shared_address(&rows[first + threadIdx.x % 16][2 * number + threadIdx.x / 16 % 2]));
  }
};

// A warp's 16 columns of the slice: those of eight adjacent places in the workspace. They are two
// operands, the even columns and the odd ones.
template <class C>
class KeyColumns {
  static constexpr int kTiles = C::kNope / 16;

 public:
  __device__ __forceinline__ KeyColumns(const bf16* kv_up, int head, int slice)
      : first_place_(slice * kSliceWords + threadIdx.x / 32 * 8) {
    const int word = place_of_word(first_place_ + threadIdx.x % 32 / 4);
    const bf16* own = kv_up + (head * (C::kNope + C::kValue) + quarter() * 2) * C::kRank +
                      (is_inside(word) ? 2 * word : 0);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      u32 rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i] = load_pair(own + (16 * t + i / 2 * 8 + i % 2) * C::kRank);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const u32 halves = odd ? 0x7632 : 0x5410;
        weights_[t][odd] = {__byte_perm(rows[0], rows[1], halves),
                            __byte_perm(rows[2], rows[3], halves)};
      }
    }
  }

  // For 16 rows from `first`, it calls `store(row, place in its query, two words)`.
  template <class Store>
  __device__ __forceinline__ void multiply(const TurnQueries<C>& queries, int first,
                                           Store store) const {
    float sums[2][4] = {};
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const Tile tile = queries.tile(first, t);
      multiply_tile(sums[0], tile, weights_[t][0]), multiply_tile(sums[1], tile, weights_[t][1]);
    }
    const int place = first_place_ + 2 * quarter();
    if (!is_inside(place_of_word(place))) return;
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      store(first + threadIdx.x % 32 / 4 + 4 * i, place,
            uint2{to_bf16_pair(sums[0][i], sums[1][i]),
                  to_bf16_pair(sums[0][i + 1], sums[1][i + 1])});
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

  const int first_place_;
  uint2 weights_[kTiles][2];
};

}  // namespace graphpdl
