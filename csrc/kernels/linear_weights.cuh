// The warp of `linear` that streams weights and their scales into the ring.
#pragma once

#include <graphpdl/copy.cuh>
#include <graphpdl/linear_shape.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

template <class S>
class WeightStream {
 public:
  // Arrivals that fill a stage: one for the boxes, and one for each lane that copies scales.
  static constexpr int kScaleLanes = S::kScaleRows ? least(32, 2 * S::kSlabScales) : 0;
  static constexpr int kArrivals = 1 + kScaleLanes;

  __device__ __forceinline__ WeightStream(typename S::Shared& shared, const LinearWork<S>& work,
                                          const TensorMap& map, const float* scales,
                                          const Pacing& pacing)
      : shared_(shared), work_(work), map_(map), scales_(scales), pacing_(pacing) {}

  __device__ __forceinline__ void run() {
    const Pacing& pacing = pacing_;
    const int stages = work_.stages();
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      if (stage == pacing_.early) wait();
      const int in_flight = stage < S::kStages ? pacing_.early_in_flight : pacing_.in_flight;
      if (stage >= in_flight) await(shared_.filled, stage - in_flight, stage, prefetched_ > stage);
      if (stages - stage <= pacing_.trigger_unasked) trigger();
      if (stage >= S::kStages) await(shared_.emptied, stage - S::kStages, stage, true);
      copy(stage);
      if (stage == 0) STAMP(8);
      if (stage == least(stages, S::kStages) - 1) STAMP(9);
      if (prefetched_ <= stage) prefetched_ = stage + 1, last_fetch_ = clock();
    }
    if (pacing_.trigger_unasked >= 0) trigger();
    STAMP(10);
    await_words();
  }

 private:
  struct Corner {
    int row, block;
  };

  // Where box `box` of slab `slab` of a stage starts in the weight.
  __device__ __forceinline__ Corner corner(u32 stage, int slab, int box) const {
    const int tile = work_.first_tile + stage / S::kSteps;
    const int row_group = S::kRowGroups == 2 ? slab : 0;
    return {box % S::kHalves * S::kOutputs + tile * S::kTileOutputs + row_group * S::kBoxRows,
            work_.first_block(stage % S::kSteps) + (slab - row_group) * S::kFold + box / S::kHalves};
  }

  __device__ __forceinline__ void copy(u32 stage) {
    const int slot = stage % S::kStages;
    Barrier& filled = shared_.filled[slot];
    if (elect_one()) {
      filled.arrive_expecting(2 * kSlabBytes);
#pragma unroll
      for (int i = 0; i < 2 * S::kBoxes; ++i) {
        const int slab = i / S::kBoxes, box = i % S::kBoxes;
        const Corner at = corner(stage, slab, box);
        early_copy_box(shared_.ring[slot][slab] + box * S::kBoxRows * 128, map_, at.row,
                       at.block * 128, filled, evict_first_policy());
      }
    }
    if constexpr (kScaleLanes > 0) {
      if (threadIdx.x % 32 < kScaleLanes) {
        copy_scales(stage, slot);
        arrive_after_words(filled);
      }
      __syncwarp();
    }
  }

  // Rows and blocks past the weight's end are zeros, and borrow the last scale.
  __device__ __forceinline__ void copy_scales(u32 stage, int slot) {
#pragma unroll
    for (int first = 0; first < 2 * S::kSlabScales; first += 32) {
      const u32 i = first + threadIdx.x % 32;
      const u32 slab = i / S::kSlabScales, row = i % S::kSlabScales * (64 / S::kSlabScales);
      const Corner at = corner(stage, slab, row / S::kBoxRows);
      const u32 down = u32(least(at.row + row % S::kBoxRows, S::kRows - 1)) / S::kScaleRows;
      early_copy_word(&shared_.weight_scales[slot][64 * slab + i % S::kSlabScales],
                      scales_ + down * S::kScaleColumns + least(at.block, S::kScaleColumns - 1));
    }
  }

  // Waits for the barrier of `stage`. Meanwhile, with `run_ahead`, it keeps memory busy by sending
  // the stages from `next` on to L2. Nothing reports their arrival, so the clock paces them.
  __device__ __forceinline__ void await(const Barrier* ring, u32 stage, int next, bool run_ahead) {
    const Barrier& barrier = ring[stage % S::kStages];
    const int phase = stage / S::kStages;
    if constexpr (S::kRingWraps) {
      int limit = least(work_.stages(), next + pacing_.run_ahead);
      // Once a stage has been emptied, the math warps have passed the wait.
      if (next <= S::kStages && next < pacing_.early) limit = least(limit, pacing_.early);
      while (run_ahead && prefetched_ < limit) {
        const u32 now = clock();
        if (now - last_fetch_ >= pacing_.cycles_per_stage) {
          prefetch(prefetched_++);
          last_fetch_ = now;
        }
        if (__all_sync(~0u, barrier.has_passed(phase))) return;
      }
    }
    barrier.await(phase);
  }

  __device__ __forceinline__ void prefetch(u32 stage) {
    if (!elect_one()) return;
#pragma unroll
    for (int i = 0; i < 2 * S::kBoxes; ++i) {
      const Corner at = corner(stage, i / S::kBoxes, i % S::kBoxes);
      early_prefetch_box(map_, at.row, at.block * 128);
    }
  }

  static __device__ __forceinline__ u32 clock() { return uniform(::clock()); }

  typename S::Shared& shared_;
  const LinearWork<S>& work_;
  const TensorMap& map_;
  const float* scales_;
  const Pacing& pacing_;
  int prefetched_ = 0;  // Stages asked of memory so far, for the ring or for L2.
  u32 last_fetch_ = 0;
};

}  // namespace graphpdl
