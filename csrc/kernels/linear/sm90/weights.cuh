// The producer warp of `linear`, which streams weights and their scales into the ring.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/pacing.cuh>
#include <graphpdl/linear/sm90/shape.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

template <class S>
class WeightStream {
 public:
  // Arrivals that fill a stage: one for the TMA boxes, and one for each lane that copies scales.
  static constexpr int kScaleLanes = S::kScaleRows ? least(32, 2 * S::kSlabScales) : 0;
  static constexpr int kArrivals = 1 + kScaleLanes;

  __device__ __forceinline__ WeightStream(typename S::Shared& shared, const LinearWork<S>& work,
                                          Parts<S, TensorMap> maps, Parts<S, float> scales,
                                          const Pacing& pacing)
      : shared_(shared), work_(work), maps_(maps), scales_(scales), pacing_(pacing) {}

  __device__ __forceinline__ void run() {
    const int stages = work_.stages();
    bool yielding = true;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      if (stage == pacing_.early) wait();
      if (yielding && stage >= pacing_.early_in_flight)
        yielding = stage < S::kStages && yield(stage);
      if (stage >= pacing_.in_flight) await(shared_.filled, stage - pacing_.in_flight);
      if (stages - stage <= pacing_.trigger_unissued) trigger();
      if constexpr (S::kRingWraps) run_ahead(stage, stages);
      if (stage >= S::kStages) await(shared_.emptied, stage - S::kStages);
      copy(stage);
      if (stage + 1 == least(stages, S::kStages)) end_prefetch();
    }
    if (pacing_.trigger_unissued >= 0) trigger();
    await_words();
  }

 private:
  struct Corner {
    int part, row, k_block;
  };

  // Where box `box` of slab `slab` of a stage starts in its part of the weight.
  __device__ __forceinline__ Corner corner(u32 stage, int slab, int box) const {
    const int tile = work_.first_tile + stage / S::kSteps;
    const int row_group = S::kRowGroups == 2 ? slab : 0;
    const int row =
        box % S::kHalves * S::kOutputs + tile * S::kTileOutputs + row_group * S::kBoxRows;
    const int part = S::part_of(box % S::kHalves, row);
    return {
        part, row - S::first_row(part),
        work_.first_k_block(stage % S::kSteps) + (slab - row_group) * S::kFold + box / S::kHalves};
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
        early_copy_box(shared_.ring[slot][slab] + box * S::kBoxRows * 128, *maps_[at.part], at.row,
                       at.k_block * 128, filled, evict_first_policy());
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

  // Rows and K-blocks past a part's end are zeros, and borrow the last scale.
  __device__ __forceinline__ void copy_scales(u32 stage, int slot) {
#pragma unroll
    for (int first = 0; first < 2 * S::kSlabScales; first += 32) {
      const u32 i = first + threadIdx.x % 32;
      const u32 slab = i / S::kSlabScales, row = i % S::kSlabScales * (64 / S::kSlabScales);
      const Corner at = corner(stage, slab, row / S::kBoxRows);
      const u32 down =
          u32(least(at.row + row % S::kBoxRows, S::rows_in(at.part) - 1)) / S::kScaleRows;
      early_copy_word(
          &shared_.weight_scales[slot][64 * slab + i % S::kSlabScales],
          scales_[at.part] + down * S::kScaleColumns + least(at.k_block, S::kScaleColumns - 1));
    }
  }

  // While the ring is full, keeps memory busy with later stages.
  __device__ __forceinline__ void run_ahead(int stage, int stages) {
    if (stage >= S::kStages) {
      const Barrier& emptied = shared_.emptied[stage % S::kStages];
      while (asked_ < least(stages, stage + pacing_.lead)) {
        const bool blocked = !__all_sync(~0u, emptied.has_passed(stage / S::kStages - 1));
        if ((blocked || asked_ > stage) && metronome_.is_due()) {
          metronome_.rest(pacing_.cycles);
          if (elect_one())
#pragma unroll
            for (int i = 0; i < 2 * S::kBoxes; ++i) {
              const Corner at = corner(asked_, i / S::kBoxes, i % S::kBoxes);
              early_prefetch_box(*maps_[at.part], at.row, at.k_block * 128, evict_first_policy());
            }
          __syncwarp();
          if (stages - asked_++ <= pacing_.trigger_unissued) trigger();
        }
        if (!blocked) break;
      }
    }
    if (stage == asked_) ++asked_, metronome_.rest(pacing_.cycles);
  }

  // Holds `stage` back while the kernel before needs the bandwidth; says whether it still does.
  __device__ __forceinline__ bool yield(int stage) const {
    while (!__all_sync(~0u, shared_.filled[stage - pacing_.early_in_flight].has_passed(0)))
      if (__all_sync(~0u, shared_.waited.has_passed(0))) return false;
    return true;
  }

  static __device__ __forceinline__ void await(const Barrier* ring, u32 stage) {
    ring[stage % S::kStages].await(stage / S::kStages);
  }

  typename S::Shared& shared_;
  const LinearWork<S>& work_;
  const Parts<S, TensorMap> maps_;
  const Parts<S, float> scales_;
  const Pacing& pacing_;
  int asked_ = 0;
  Metronome metronome_;
};

}  // namespace graphpdl
