// How the scorer of `latent_attend_wide` runs an online softmax over a segment.
#pragma once

#include <graphpdl/attention/prefill/softmax.cuh>
#include <graphpdl/attention/sm90/mma.cuh>
#include <graphpdl/latent_attention/sm90/shape.cuh>

namespace graphpdl {

template <class S>
class Scorer {
 public:
  __device__ __forceinline__ explicit Scorer(typename S::Shared& shared)
      : shared_(shared),
        keys_(swizzled_rows(shared.stages)),
        stored_(swizzled_rows(shared.queries)) {}

  // A last team with too few heads repeats one.
  __device__ __forceinline__ void start(const u32* queries, const Segment& segment, float scale) {
    sync_if<128>(true, 3);
    const auto load = [&](int row, int slice) {
      const int head = least(S::head_of(row), S::kHeads - 1);
      return LaneWords::load(queries + S::query_offset(segment.row, head) + slice * kSliceWords);
    };
#pragma unroll
    for (int i = 2 * S::kHeldSlices; i < 2 * S::kSlices; ++i)
      put(load(i % 2, i / 2), i % 2, i / 2 - S::kHeldSlices);
#pragma unroll
    for (int i = 0; i < 2 * S::kHeldSlices; ++i) {
      // All loads at once would spill.
      if (i == 8) publish_operand(), sync_if<128>(true, 3);
      const LaneWords words = load(i % 2, i / 2);
#pragma unroll
      for (int w = 0; w < 8; ++w)
        queries_[i / 2 * 4 + w / 2].quarters[w % 2 * 2 + i % 2] = words.at[w];
    }
    const int last = keys_left(segment, 0) - 1;
    softmax_.start({last, last}, S::kNoWindow, scale + 1e-30f, 0);
    pin(queries_);
  }

  __device__ __forceinline__ void step(int key, bool is_last) {
    typename Softmax<S>::Scores scores;
    score(scores);
    softmax_.finish_scores(scores, key);
    const float2 fades = softmax_.raise_peaks(scores);
    typename Softmax<S>::Shares shares;
    softmax_.find_shares(scores, shares);
    softmax_.end_step();
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
      const u32* words = shares[i].quarters;
      shared_.shares[at_.slot][i][S::thread()] = {words[0], words[1], words[2], words[3]};
    }
    if (S::lane() % 4 == 0) shared_.fades[at_.slot][S::thread() / 4] = fades;
    if (is_last) {
      for (float& total : softmax_.totals) total = sum_over_lanes<4>(total);
      if (S::lane() % 4 == 0)
        shared_.inverses[at_.slot][S::thread() / 4] = {reciprocal(softmax_.totals[0]),
                                                       reciprocal(softmax_.totals[1])};
    }
    shared_.weighed[at_.slot].arrive();
    at_.advance();
  }

  // After the segment's last step.
  __device__ __forceinline__ void store(float* log_totals, int partial) const {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (S::lane() % 4 == 0 && S::head_of(row) < S::kHeads)
        log_totals[partial * S::kHeads + S::head_of(row)] =
            softmax_.peaks[row] + __log2f(softmax_.totals[row]);
  }

 private:
  static constexpr int kTiles = 4 * S::kHeldSlices;

  __device__ __forceinline__ void put(const LaneWords& words, int row, int slice) const {
    uint4* vectors = shared_.queries[slice][S::head_of(row) - S::first_head()];
#pragma unroll
    for (int w = 0; w < 8; ++w)
      reinterpret_cast<u32*>(vectors + (w ^ S::lane() / 4))[S::lane() % 4] = words.at[w];
  }

  // Where tile `i` of a row lies, as a Descriptor counts, if a slice has kRows rows.
  template <int kRows>
  static __device__ __forceinline__ int chunk_of(int i) {
    return i / 4 * kRows * kSliceVectors + i % 4 * 2;
  }

  __device__ __forceinline__ void score(typename Softmax<S>::Scores& scores) const {
    const Descriptor keys = keys_ + at_.slot * S::kStageChunks;
    shared_.landed[at_.slot].await(at_.round);
    publish_operand();  // For the adders' products too, which follow `weighed`.
    begin_products();
    multiply_held<false, kStepKeys, false, false>(scores, queries_[0], keys);
#pragma unroll
    for (int i = 1; i < kTiles; ++i)
      multiply_held<false, kStepKeys, false, true>(scores, queries_[i],
                                                   keys + chunk_of<kStepKeys>(i));
#pragma unroll
    for (int i = kTiles; i < S::kSize / 16; ++i)
      multiply_stored<false, kStepKeys, true>(scores, stored_ + chunk_of<64>(i - kTiles),
                                              keys + chunk_of<kStepKeys>(i));
    close_products();
    await_products<0>(), pin(scores);
  }

  typename S::Shared& shared_;
  const Descriptor keys_, stored_;
  RingCursor<S::kStages> at_;
  Tile queries_[kTiles];
  Softmax<S> softmax_;
};

}  // namespace graphpdl
