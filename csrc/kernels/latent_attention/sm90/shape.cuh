// The warps and the shared memory of Hopper's `latent_attend_wide`, whose teams are of 64 heads.
//
// No warpgroup has registers for both the queries and the sums. So one, the *scorer*, holds the
// queries and turns each step's keys into shares. Two *adders* each hold half of the sums, and load
// the slices that they add. They share the loading of the last slice, which is the RoPE key.
#pragma once

#include <graphpdl/latent_attention/absorbed/shape.cuh>

namespace graphpdl {

template <class C>
struct WideShape : WorkerShape<C> {
  static constexpr int kAdderWarps = 8, kAdderSlices = 4;
  static constexpr int kHeldSlices = 7;  // Of the queries. The rest lie in shared memory.
  static_assert(C::kRank == kAdderWarps * kSliceColumns && C::kRope == kSliceColumns);
  static_assert(C::kHeadTiles == 4 && C::kWarps == kAdderWarps + 4 && !C::kOneRow);

  // What Softmax asks for.
  static constexpr int kKeys = kStepKeys;
  static constexpr bool kCapped = false, kWindowed = false, kWidens = false;

  // A stage is not scored again until both adders have refilled it, which also frees its shares.
  struct Shared {
    StepSlice stages[C::kStages][kAdderWarps + 1];
    uint4 queries[kAdderWarps + 1 - kHeldSlices][64][kSliceVectors];  // Swizzled as keys are.
    uint4 shares[C::kStages][kStepKeys / 16][128];                    // Each thread's Tiles.
    float2 fades[C::kStages][32];                                     // Of two heads,
    float2 inverses[C::kStages][32];  // and of their totals after a segment.
    Barrier landed[C::kStages], weighed[C::kStages];
    int positions[C::kMostRows], starts[C::kMostRows + 1], bounds[kMostWorkers + 1];
    int share, first_row, last_row;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);
  static constexpr int kSliceChunks = sizeof(StepSlice) / 16;  // As a Descriptor counts.
  static constexpr int kStageChunks = (kAdderWarps + 1) * kSliceChunks;

  // An adder warp's part of the CTA's ring.
  class Ring {
   public:
    __device__ __forceinline__ Ring(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

    __device__ __forceinline__ void fill(int stage, const uint4* cache, u32 slot, int count) const {
      if (!count) return;
      auto& slices = shared_.stages[stage];
      copy_slice<C::kStreams>(shared_address(slices[warp_]), cache, slot + warp_ * kSliceVectors,
                              count, true);
      const int key = threadIdx.x / 8, vector = threadIdx.x % 8;
      copy_vector_or_zeros(&slices[kAdderWarps][key][vector ^ key % 8],
                           cache + (__shfl_sync(~0u, slot, key) + C::kRank / 8 + vector),
                           key < count);
      arrive_after_words(shared_.landed[stage]);
    }

   private:
    Shared& shared_;
    const int warp_;
  };

  // In its warpgroup.
  static __device__ __forceinline__ int thread() { return threadIdx.x % 128; }
  // Of the two rows of a product that this thread holds.
  static __device__ __forceinline__ int head_of(int row) {
    return WorkerShape<C>::first_head() + thread() / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
  }
};

}  // namespace graphpdl
