// The two warps of `gemm` that fill the ring: one with weights and one with tokens.
//
// Whatever lies past the end of a matrix arrives as zeros, and borrows the last scale.
#pragma once

#include <graphpdl/gemm_schedule.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Before the wait, `loaded` stages of weights go to the ring, and `fetched` more to L2.
struct GemmPacing {
  int loaded, fetched;
  float overlap_ratio;
};

template <class S>
class WeightLoader {
 public:
  static constexpr int kArrivals = 1 + S::kScaleLanes;

  __device__ __forceinline__ WeightLoader(typename S::Shared& shared, const TensorMap& map,
                                          const ScaleGrid& scales)
      : shared_(shared), map_(map), scales_(scales) {}

  // It triggers as it asks for its last stage, or sooner at a lower ratio.
  __device__ __forceinline__ void run(Schedule<S> schedule, const GemmPacing& pacing) {
    const float ratio = pacing.overlap_ratio;
    if (ratio == 0) trigger();
    if constexpr (S::kGrouping) wait();
    const int trigger_stage = ratio > 0 && ratio < 1 ? ratio * schedule.count() * S::kSteps : -1;

    RingCursor<S::kStages> at, oldest;
    int stage = 0;
    for (Tile tile; schedule.next(tile);) {
#pragma unroll 1
      for (int step = 0; step < S::kSteps; ++step, ++stage, at.advance()) {
        if (!S::kGrouping && stage == pacing.loaded) {
          prefetch(tile, step, least(S::kSteps, step + pacing.fetched));
          wait();
        }
        if (stage == trigger_stage) trigger();
        if (S::kInFlight < S::kStages && stage >= S::kInFlight) {
          if (stage >= pacing.loaded) shared_.filled[oldest.slot].await(oldest.round);
          oldest.advance();
        }
        shared_.emptied[at.slot].await(at.round - 1);
        copy(tile, step, at.slot);
      }
    }
    if (ratio > 0) trigger();
    await_words();
    if constexpr (S::kPaired)  // The partner's last arrivals must find this block still here.
      for (int i = 0; i < S::kStages; ++i, at.advance()) shared_.emptied[at.slot].await(at.round - 1);
  }

 private:
  static __device__ __forceinline__ u64 policy() {
    return S::kEvictFirst ? evict_first_policy() : evict_normal_policy();
  }

  static __device__ __forceinline__ int box_row(const Tile& tile, int box) {
    return tile.group * S::kRows + S::weight_row(tile.across, box * S::kBoxRows);
  }

  __device__ __forceinline__ void prefetch(const Tile& tile, int step, int end) {
    if (elect_one())
      for (int block = S::first_block(step); block < S::first_block(end); ++block)
        for (int box = 0; box < S::kBoxes; ++box)
          if (!S::kPaired || box == S::rank())
            early_prefetch_box(map_, box_row(tile, box), 128 * block, policy());
    __syncwarp();
  }

  __device__ __forceinline__ void copy(const Tile& tile, int step, u32 slot) {
    Barrier& filled = shared_.filled[slot];
    if (elect_one()) {
      filled.arrive_expecting(sizeof(shared_.weights[slot]));
#pragma unroll
      for (int i = 0; i < S::kBoxes * S::kDepth; ++i) {
        const int box = i / S::kDepth, level = i % S::kDepth;
        const int row = box_row(tile, box), byte = 128 * (S::first_block(step) + level);
        u8* target = shared_.weights[slot][level] + box * S::kBoxRows * 128;
        if (!S::kPaired || !tile.shares_weights)
          early_copy_box(target, map_, row, byte, filled, policy());
        else if (box == S::rank())
          early_copy_box_to_pair(target, map_, row, byte, filled, policy());
      }
    }
    if constexpr (S::kBlockScales) {
      if (threadIdx.x % 32 < S::kScaleLanes) {
        copy_scales(tile, step, slot);
        arrive_after_words(filled);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy_scales(const Tile& tile, int step, u32 slot) {
#pragma unroll 1
    for (u32 i = threadIdx.x % 32; i < S::kDepth * S::kRuns; i += 32) {
      const u32 level = i / S::kRuns, run = i % S::kRuns;
      const u32 row = least(S::weight_row(tile.across, run * S::kScaleRun), S::kRows - 1);
      const i64 block = least(S::first_block(step) + level, S::kBlocks - 1);
      early_copy_word(&shared_.weight_scales[slot][level][run],
                      scales_.at(tile.group, row / S::kScaleRows) + block * scales_.block_stride);
    }
  }

  typename S::Shared& shared_;
  const TensorMap& map_;
  const ScaleGrid& scales_;
};

template <class S>
constexpr int kTokenArrivals = S::kFp8 ? 1 + 32 : 1;

template <class S>
__device__ __forceinline__ void load_tokens(typename S::Shared& shared, Schedule<S> schedule,
                                            const TensorMap& map, const ScaleGrid& scales) {
  const int lane = threadIdx.x % 32;
  RingCursor<S::kStages> at;
  for (Tile tile; schedule.next(tile);) {
    const float* sources[S::kHeight / 32];
#pragma unroll
    for (int i = 0; i < S::kHeight / 32; ++i)
      sources[i] = scales.at(tile.group, most(0, least(tile.first + 32 * i + lane, tile.end - 1)));
#pragma unroll 1
    for (int step = 0; step < S::kSteps; ++step, at.advance()) {
      Barrier& filled = shared.filled[at.slot];
      shared.emptied[at.slot].await(at.round - 1);
      if (elect_one()) {
        filled.arrive_expecting(sizeof(shared.tokens[at.slot]));
#pragma unroll
        for (int level = 0; level < S::kDepth; ++level)
          copy_box(shared.tokens[at.slot][level], map, schedule.row_of(tile),
                   128 * (S::first_block(step) + level), filled);
      }
      __syncwarp();
      if constexpr (S::kFp8) {
#pragma unroll
        for (int level = 0; level < S::kDepth; ++level) {
          const i64 block = least(S::first_block(step) + level, S::kBlocks - 1);
#pragma unroll
          for (int i = 0; i < S::kHeight / 32; ++i)
            copy_word(&shared.token_scales[at.slot][level][32 * i + lane],
                      sources[i] + block * scales.block_stride);
        }
        arrive_after_words(filled);
      }
    }
  }
  await_words();
}

}  // namespace graphpdl
