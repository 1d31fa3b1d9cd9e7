// How `latent_fused` cuts up the absorbed form for one row, and its shared memory.
//
// A cluster takes two heads. Each of its eight CTAs takes one slice of the latent, and eight of the
// RoPE key's columns: in W_UK, in every key, and in W_UV. A CTA's warps take the steps in turn. So
// the CTAs have to add up only the scores and the results, which they do through DSMEM.
#pragma once

#include <graphpdl/latent_attention/absorbed/slice.cuh>

namespace graphpdl {

template <class C>
struct FusedShape : C {
  static constexpr int kCluster = 8, kWarps = 8, kStages = 2, kRoundKeys = kWarps * kStepKeys;
  static constexpr int kValueTiles = C::kValue / 64;  // Of 16 rows of W_UV, for each warp.
  static_assert(C::kRank == kCluster * kSliceColumns && C::kRope == kCluster * 8);

  struct Stage {
    StepSlice latents;
    uint4 turned[kStepKeys];
  };
  // A warp's attention over its keys for one head, not yet divided by its total.
  struct alignas(16) Partial {
    float values[kSliceColumns], peak, total;
  };
  struct Shared {
    Stage rings[kWarps][kStages];
    uint4 own[C::kSize / 8];                 // The row's entry, which is not in the cache yet.
    float4 scores[kWarps][2][kCluster][16];  // Two steps' from each CTA: two keys by two heads.
    Partial partials[2][kWarps];
    float2 results[kCluster][kValueTiles * 8];  // Of the warps whose number is this CTA's rank.
    u32 absorbed[2][kSliceWords + 4], turned[2][C::kRope / 2 + 4];  // The queries.
    Barrier scored[kWarps][2], finished;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  static __device__ __forceinline__ int rank() { return blockIdx.x; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  // The head whose weights a warp holds.
  static __device__ __forceinline__ int head_of(int warp) { return 2 * blockIdx.y + warp / 4; }
};

}  // namespace graphpdl
