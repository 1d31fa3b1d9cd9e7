// The prefetch of a dense `gemm`'s weights into L2, which a store warp runs in its spare time.
//
// The ring stands full while the CTA waits for its tokens, and later whenever the tensor cores are
// behind. The prefetch goes on at memory's pace, and the ring then catches up from L2.
#pragma once

#include <graphpdl/gemm/sm90/schedule.cuh>

namespace graphpdl {

template <class S>
class WeightPrefetcher {
 public:
  __device__ __forceinline__ WeightPrefetcher(typename S::Shared& shared, const TensorMap& map,
                                              Schedule<S> schedule, const GemmPacing& pacing)
      : shared_(shared), map_(map), schedule_(schedule), pacing_(pacing), stage_(pacing.fetched) {}

  // Goes through the next tile. Of the tiles that share weights, only the top one asks for them.
  __device__ __forceinline__ void take_tile() {
    CtaTile tile;
    if (stage_ >= pacing_.reach || !schedule_.next(tile)) return;
    const int first = tile_end_;
    tile_end_ += S::kSteps;
    if (tile.first < S::kHeight * S::kPair) {
      while (stage_ < least(tile_end_, pacing_.reach))
        if (is_time()) prefetch(tile, stage_ - first), stage_ += kRunSteps;
    }
    stage_ = most(stage_, tile_end_);
  }

 private:
  static constexpr int kRunSteps = 2 / S::kDepth;  // Memory prefers runs of 256 bytes.

  // Skips what the ring has asked for itself, and stays within `lead` stages of that.
  __device__ __forceinline__ bool is_time() {
    if (metronome_.is_due()) {
      const int issued = shared_.issued.read();
      if (stage_ >= issued && stage_ < issued + pacing_.lead) {
        metronome_.keep_time(kRunSteps * pacing_.cycles);
        return true;
      }
      stage_ = most(stage_, issued);
      metronome_.rest(pacing_.cycles / 2);
    }
    __nanosleep(40);
    return false;
  }

  __device__ __forceinline__ void prefetch(const CtaTile& tile, int step) const {
    if (elect_one()) {
#pragma unroll
      for (int i = 0; i < 2 * S::kBoxes; ++i)
        if (const int box = i / 2; !S::kPaired || box == S::rank())
          early_prefetch_box(map_, S::weight_row(tile.across, box * S::kBoxRows),
                             128 * (S::first_k_block(step) + i % 2), S::weight_policy());
    }
    __syncwarp();
  }

  typename S::Shared& shared_;
  const TensorMap& map_;
  Schedule<S> schedule_;
  const GemmPacing& pacing_;
  int stage_, tile_end_ = 0;
  Metronome metronome_;
};

}  // namespace graphpdl
