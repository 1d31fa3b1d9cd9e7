// What the three launches of the absorbed form hand to each other.
//
// `latent_absorb` multiplies each head's query by its W_UK, so that it can meet the cache as that
// lies. `latent_attend` leaves a *partial* for each run of a row's keys: the mean of their latents,
// and the logarithm of their total share. `latent_project` multiplies those by W_UV, and merges
// them.
//
// Columns are cut into *slices* of 64, one for each warp. In the workspace a slice is ordered so
// that a lane gets the eight words which mma.sync wants from it in two loads, of whole sectors.
#pragma once

#include <graphpdl/attention/decode/shape.cuh>

namespace graphpdl {

constexpr int kSliceColumns = 64, kSliceWords = kSliceColumns / 2;

// Where a word of a query or of a partial lies, and also which word lies at a place.
__device__ __forceinline__ u32 place_of_word(u32 word) {
  return word / 16 * 16 + word % 4 * 4 + word % 16 / 4;
}

// A lane's words of a slice: word i has the columns from 8i + 2(lane % 4).
struct LaneWords {
  u32 at[8];

  static __device__ __forceinline__ LaneWords load(const u32* slice) {
    const uint4* own = reinterpret_cast<const uint4*>(slice) + threadIdx.x % 4;
    const uint4 low = __ldcg(own), high = __ldcg(own + 4);
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  __device__ __forceinline__ void store(u32* slice) const {
    uint4* own = reinterpret_cast<uint4*>(slice) + threadIdx.x % 4;
    own[0] = {at[0], at[1], at[2], at[3]}, own[4] = {at[4], at[5], at[6], at[7]};
  }
};

template <class C>
struct Workspace {
  static constexpr int kSlices = ceil_div(C::kSize, kSliceColumns);
  static constexpr int kLatentSlices = ceil_div(C::kRank, kSliceColumns);

  static __device__ __forceinline__ u32 query_offset(int row, int head) {
    return (row * C::kHeads + head) * kSlices * kSliceWords;
  }
  static __device__ __forceinline__ u32 partial_offset(int partial, int head) {
    return (partial * C::kHeads + head) * kLatentSlices * kSliceWords;
  }
};

}  // namespace graphpdl
