// How an adder of `latent_attend_wide` sums its half of a segment's latents.
#pragma once

#include <graphpdl/attention/sm90/mma.cuh>
#include <graphpdl/latent_attention/sm90/shape.cuh>

namespace graphpdl {

template <class S>
class Adder {
 public:
  __device__ __forceinline__ Adder(typename S::Shared& shared, int warpgroup)
      : shared_(shared),
        warpgroup_(warpgroup),
        values_(swizzled_columns<sizeof(StepSlice)>(shared.stages[0][first_slice()])) {}

  __device__ __forceinline__ void start() {
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

  // Afterwards the warpgroup may refill the step's stage.
  __device__ __forceinline__ void step(bool is_last) {
    shared_.weighed[at_.slot].await(at_.round);
    const float2 fades = shared_.fades[at_.slot][S::thread() / 4];
    if (__any_sync(~0u, fades.x != 1 || fades.y != 1)) scale_by(fades);
    Tile shares[kStepKeys / 16];
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
      const uint4 words = shared_.shares[at_.slot][i][S::thread()];
      shares[i] = {words.x, words.y, words.z, words.w};
    }
    pin(shares), pin(sums_);
    const Descriptor values = values_ + at_.slot * S::kStageChunks;
    begin_products();
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i)
#pragma unroll
      for (int slice = 0; slice < S::kAdderSlices; slice += 2)
        multiply_held<false, 2 * kSliceColumns, true, true>(
            sums_ + 32 * slice, shares[i],
            values + (slice * S::kSliceChunks + i * 16 * kSliceVectors));
    close_products();
    await_products<0>(), pin(sums_);
    if (is_last) scale_by(shared_.inverses[at_.slot][S::thread() / 4]);
    sync_if<128>(true, 1 + warpgroup_);
    at_.advance();
  }

  // After the segment's last step.
  __device__ __forceinline__ void store(u32* partials, int partial) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (S::head_of(row) >= S::kHeads) continue;
      u32* own = partials + S::partial_offset(partial, S::head_of(row));
#pragma unroll
      for (int slice = 0; slice < S::kAdderSlices; ++slice) {
        LaneWords words;
#pragma unroll
        for (int w = 0; w < 8; ++w) {
          const float* pair = sums_ + 32 * slice + 4 * w + 2 * row;
          words.at[w] = to_bf16_pair(pair[0], pair[1]);
        }
        words.store(own + (first_slice() + slice) * kSliceWords);
      }
    }
  }

 private:
  __device__ __forceinline__ int first_slice() const { return warpgroup_ * S::kAdderSlices; }

  __device__ __forceinline__ void scale_by(float2 factors) {
#pragma unroll
    for (int i = 0; i < 32 * S::kAdderSlices; ++i) sums_[i] *= i / 2 % 2 ? factors.y : factors.x;
  }

  typename S::Shared& shared_;
  const int warpgroup_;
  const Descriptor values_;
  RingCursor<S::kStages> at_;
  float sums_[32 * S::kAdderSlices];
};

}  // namespace graphpdl
