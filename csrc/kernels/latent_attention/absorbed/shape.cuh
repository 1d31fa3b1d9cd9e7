// How `latent_attend` cuts up its work.
//
// Rows are shared among *workers* as in attention/decode/shape.cuh. A worker has a CTA for each
// *team* of kHeadTiles × 16 heads, and goes through its segments in steps of 32 keys. A cache
// entry is both key and value, so each warp streams one slice of the columns, which is used twice.
#pragma once

#include <graphpdl/latent_attention/absorbed/schedule.cuh>

namespace graphpdl {

template <class C>
struct WorkerShape : C, Workspace<C> {
  static constexpr int kThreads = 32 * C::kWarps;

  // What RowSchedule asks for. It weighs reading a Chunk against merging a Slice.
  using Position = Index<C::kWidePositions>;
  using WritePosition = int;
  using Chunk = bf16[kChunkKeys][C::kSize];
  using Slice = bf16[C::kRank];
  static constexpr int kCluster = 1, kNoWindow = 1 << 30;
  static constexpr bool kSplits = true, kWritesApart = false;

  static __device__ __forceinline__ int worker() { return blockIdx.y; }
  static __device__ __forceinline__ int workers() { return gridDim.y; }
  static __device__ __forceinline__ int first_head() { return blockIdx.x * C::kHeadTiles * 16; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
};

// With the shared memory that the warps of the portable kernel meet in.
template <class C>
struct AttendShape : WorkerShape<C> {
  // The threads that turn a tile of heads' scores into shares: each has two heads and two keys.
  static constexpr int kWeighers = 128;
  static_assert(C::kWarps >= Workspace<C>::kSlices && 32 * C::kWarps >= C::kHeadTiles * kWeighers);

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

  // A warp's own ring. Each step is one group of copies, also past the last.
  class Ring {
   public:
    __device__ __forceinline__ Ring(Shared& shared, int warp)
        : address_(shared_address(shared.rings[warp])), warp_(warp) {}

    __device__ __forceinline__ void fill(int stage, const uint4* cache, u32 slot, int count) const {
      const int column = warp_ * kSliceColumns + threadIdx.x % 8 * 8;
      if (count)
        copy_slice<C::kStreams>(address_of(stage), cache, slot + warp_ * kSliceVectors, count,
                                C::kWarps * kSliceColumns == C::kSize || column < C::kSize);
      close_copies();
    }

    // The shared address of the oldest step, once it has landed.
    __device__ __forceinline__ u32 await(int stage) const {
      await_copies<C::kStages - 1>();
      return address_of(stage);
    }

   private:
    __device__ __forceinline__ u32 address_of(int stage) const {
      return address_ + stage * sizeof(StepSlice);
    }

    const u32 address_;
    const int warp_;
  };
};

}  // namespace graphpdl
