// How `latent_attend` cuts up its work, and the shared memory that its warps meet in.
//
// Rows are shared among *workers* as in attention/decode/shape.cuh. A worker has a CTA for each
// *team* of kHeadTiles × 16 heads, and goes through its segments in steps of 32 keys. A cache
// entry is both key and value, so each warp streams one slice of the columns and uses it twice.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>
#include <graphpdl/latent_attention/absorbed/slice.cuh>

namespace graphpdl {

template <class C>
struct AttendShape : C, Workspace<C> {
  static constexpr int kThreads = 32 * C::kWarps;
  // The threads that turn a tile of heads' scores into shares: each has two heads and two keys.
  static constexpr int kWeighers = 128;
  static_assert(C::kWarps >= Workspace<C>::kSlices && kThreads >= C::kHeadTiles * kWeighers);

  // What RowSchedule asks for. It weighs reading a Chunk against merging a Slice.
  using Position = Index<C::kWidePositions>;
  using WritePosition = int;
  using Chunk = bf16[kChunkKeys][C::kSize];
  using Slice = bf16[C::kRank];
  static constexpr int kCluster = 1;
  static constexpr bool kSplits = true, kWritesApart = false;

  // A lane's part of 16 heads' shares of 16 keys, which two threads write.
  union alignas(16) Shares {
    Tile tile;
    uint2 eights[2];
  };
  struct Shared {
    StepSlice rings[C::kWarps][C::kStages];
    float4 scores[C::kHeadTiles][Workspace<C>::kSlices][kWeighers];  // Over one slice each.
    Shares shares[C::kHeadTiles][kStepKeys / 16][32];
    float4 factors[C::kHeadTiles][8];  // Two heads' fades, and the inverses of their totals.
    int positions[C::kMostRows], starts[C::kMostRows + 1], bounds[kMostWorkers + 1];
    int share, first_row, last_row;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  static __device__ __forceinline__ int worker() { return blockIdx.y; }
  static __device__ __forceinline__ int workers() { return gridDim.y; }
  static __device__ __forceinline__ int first_head() { return blockIdx.x * C::kHeadTiles * 16; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
};

// How many of a segment's keys from `key` on its row attends to.
__device__ __forceinline__ int keys_left(const Segment& segment, int key) {
  return min(segment.end, segment.position + 1) - key;
}

}  // namespace graphpdl
