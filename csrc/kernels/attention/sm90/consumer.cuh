// What a consumer warpgroup of `attention_prefill` does with the rings.
//
// Its shares and sums stay in registers, and so do queries that fit. It starts a step's scores
// together with the last step's sums, and does the softmax while the other warpgroup's products
// run: the two take turns at the tensor cores (ping-pong). Two that share a head's parts keep in
// step instead.
#pragma once

#include <graphpdl/attention/prefill/results.cuh>
#include <graphpdl/attention/sm90/mma.cuh>
#include <graphpdl/attention/sm90/shape.cuh>

namespace graphpdl {

template <class S>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(typename S::Shared& shared, const PrefillTerms<S>& terms,
                                      int warpgroup)
      : shared_(shared),
        terms_(terms),
        warpgroup_(warpgroup),
        keys_(swizzled_rows(shared.operands[kKeyRing][0][first_panel()])),
        values_(swizzled_columns<S::kPanelBytes>(shared.operands[kValueRing][0][first_panel()])) {}

  // A segment's queries are on their way while the segment before is finished.
  __device__ __forceinline__ void run(Segments<S> segments) {
    pass_turn(warpgroup_ == 1);
    Segment last;
    for (bool unfinished = false;;) {
      Segment segment{};
      const bool more = segments.next(segment);
      if (kFinishesFirst && unfinished) finish(last);
      const Own own(terms_.queries, segment);
      const float scale = terms_.scale * terms_.key_scale.of(segment.kv_head);
      if (!kFinishesFirst && unfinished) finish(last);
      if (!more) break;
      unfinished =
          uniform(segment.tile.count > S::first_own() + (S::kParts > 1 ? 0 : 64 * warpgroup_));
      unfinished ? attend(segment, own, scale) : sit_out(uniform(segment.tile.steps));
      last = segment;
    }
    await_turn(warpgroup_ == 0);
  }

 private:
  using Scores = typename Softmax<S>::Scores;
  using Own = OwnQueries<S>;
  static constexpr int kTiles = Softmax<S>::kTiles, kHalf = kTiles / 2;
  static constexpr int kStageChunks = S::kPanels * S::kPanelBytes / 16;
  static constexpr int kOwnPanels = S::kOwnPanels, kSumWidth = kOwnPanels % 2 ? 64 : 128;

  static constexpr bool kFinishesFirst =
      S::kStoresQueries && (S::kGated || S::kWidens);  // To spare registers.
  static constexpr int kTurnBarrier = 1, kQueryBarrier = 3, kPairBarrier = 5;  // The first ids.

  __device__ __forceinline__ int first_panel() const {
    return S::kParts > 1 ? warpgroup_ * kOwnPanels : 0;
  }

  // Hands the queries to wgmma, in registers or in shared memory.
  __device__ __forceinline__ void hand_over(typename Own::Operand& queries) {
    if constexpr (S::kStoresQueries) {
      const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
      auto* panels = shared_.queries[warpgroup_];
      sync_if<128>(true, kQueryBarrier + warpgroup_);
#pragma unroll
      for (int i = 0; i < S::kColumns / 4; ++i) {
        const int vector = i / 2, lower = i % 2;
        u8* to = panels[vector / 8] + (row + 8 * lower) * 128 + (vector % 8 ^ lane / 4) * 16;
        reinterpret_cast<u32*>(to)[lane % 4] = queries[i / 4].quarters[i % 4];
      }
      publish_operand();
      sync_if<128>(true, kQueryBarrier + warpgroup_);
      stored_queries_ = swizzled_rows(panels);
    } else {
      pin(queries);
    }
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, int first_key) const {
    if constexpr (S::kParts > 1) {
      const u32 warp = threadIdx.x / 32;
      auto* rooms = shared_.meetings;
      PairMeeting{rooms[warp], rooms[warp ^ S::kPartWarps], kPairBarrier + S::in_part(warp)}.add_up(
          scores);
    }
    softmax_.finish_scores(scores, first_key);
  }

  // Each warpgroup waits at a named barrier of its own.
  __device__ __forceinline__ void await_turn(bool wanted) const {
    sync_if<S::kConsumers>(wanted, kTurnBarrier + warpgroup_);
  }
  __device__ __forceinline__ void pass_turn(bool wanted) const {
    arrive_if<S::kConsumers>(wanted, kTurnBarrier + 1 - warpgroup_);
  }

  __device__ __forceinline__ void await_stage(int ring) const {
    shared_.filled[ring][at_[ring].slot].await(at_[ring].round);
  }
  __device__ __forceinline__ void release(int ring) {
    shared_.emptied[ring][at_[ring].slot].arrive();
    at_[ring].advance();
  }

  __device__ __forceinline__ void start_scores(Scores& scores,
                                               const typename Own::Operand& queries) const {
    const Descriptor keys = keys_ + at_[kKeyRing].slot * kStageChunks;
    begin_products();
    score_tile<false>(scores, queries, keys, 0);
#pragma unroll
    for (int i = 1; i < S::kColumns / 16; ++i) score_tile<true>(scores, queries, keys, i);
    close_products();
  }

  // Over 16 columns.
  template <bool kAdd>
  __device__ __forceinline__ void score_tile(Scores& scores, const typename Own::Operand& queries,
                                             Descriptor keys, int tile) const {
    const auto chunks = [=](int panel_bytes) { return tile / 4 * panel_bytes / 16 + tile % 4 * 2; };
    keys = keys + chunks(S::kPanelBytes);
    if constexpr (S::kStoresQueries)
      multiply_stored<S::kWidens, S::kKeys, kAdd>(
          scores, stored_queries_ + chunks(S::kQueryPanelBytes), keys);
    else
      multiply_held<S::kWidens, S::kKeys, false, kAdd>(scores, queries[tile], keys);
  }

  // Adds the values of the step before, for its tiles of shares from kBegin and before kEnd.
  template <int kBegin, int kEnd>
  __device__ __forceinline__ void start_sums() {
    const Descriptor values = values_ + at_[kValueRing].slot * kStageChunks;
    begin_products();
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i)
#pragma unroll
      for (int panel = 0; panel < kOwnPanels; panel += kSumWidth / 64)
        multiply_held<S::kWidens, kSumWidth, true, true>(
            sums_ + 32 * panel, shares_[i], values + (panel * S::kPanelBytes + i * 16 * 128) / 16);
    close_products();
  }

  // All of a segment but its last step's sums.
  __device__ __forceinline__ void attend(const Segment& segment, const Own& own, float scale) {
    const bool takes_turns = S::kParts == 1 && uniform(segment.tile.count > S::first_own() + 64);
    typename Own::Operand queries;
    own.finish(terms_.recipe, scale < 0, queries);  // So that the largest score has the peak.
    hand_over(queries);
    int key = uniform(segment.tile.first_step) * S::kKeys;
    const int last_key = key + (uniform(segment.tile.steps) - 1) * S::kKeys;

    Scores scores;
    await_stage(kKeyRing);
    start_scores(scores, queries);
    softmax_.start(own.positions, terms_.window, fabsf(scale) + 1e-30f, terms_.soft_cap);
    for (float& sum : sums_) sum = 0;
    await_products<0>(), pin(scores);
    release(kKeyRing);
    finish_scores(scores, key);
    softmax_.raise_peaks(scores);
    softmax_.find_shares(scores, shares_);
    softmax_.end_step();
    pin(shares_), pin(sums_);
    if (key == last_key) return;
    await_stage(kKeyRing);
#pragma unroll 1
    do {
      key += S::kKeys;
      step(queries, key, key == last_key, takes_turns);
    } while (key != last_key);
  }

  // The sums run in two halves, so that the first half's shares can be replaced during the second.
  __device__ __forceinline__ void step(const typename Own::Operand& queries, int key, bool is_last,
                                       bool takes_turns) {
    Scores scores;
    await_turn(takes_turns);
    start_scores(scores, queries);
    await_stage(kValueRing);
    start_sums<0, kHalf>();
    pass_turn(takes_turns);
    start_sums<kHalf, kTiles>();
    await_products<1>(), pin(scores);
    release(kKeyRing);
    finish_scores(scores, key);
    softmax_.template find_shares<0, kHalf>(scores, shares_);
    // The branch also keeps ptxas from moving the next wait up, ahead of those shares.
    if (!is_last) await_stage(kKeyRing);
    await_products<0>(), pin(sums_), pin(scores);
    release(kValueRing);
    softmax_.template find_shares<kHalf, kTiles>(scores, shares_);
    if (!softmax_.shares_fit()) {
      const float2 decays = softmax_.raise_peaks(scores);
#pragma unroll
      for (int i = 0; i < 32 * kOwnPanels; ++i) sums_[i] *= i / 2 % 2 ? decays.y : decays.x;
      softmax_.find_shares(scores, shares_);
    }
    softmax_.end_step();
    pin(shares_), pin(sums_);
  }

  // For a tile whose queries are all the other warpgroup's.
  __device__ __forceinline__ void sit_out(int steps) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i)
      await_stage(kKeyRing), release(kKeyRing), await_stage(kValueRing), release(kValueRing);
  }

  __device__ __forceinline__ void finish(const Segment& segment) {
    const float v_scale = terms_.value_scale.of(segment.kv_head);
    await_stage(kValueRing);
    start_sums<0, kTiles>();
    await_products<0>(), pin(sums_);
    release(kValueRing);
    Results<S>(terms_, softmax_, sums_).store(segment, v_scale);
  }

  typename S::Shared& shared_;
  const PrefillTerms<S>& terms_;
  const int warpgroup_;
  const Descriptor keys_, values_;
  RingCursor<S::kStages> at_[2];  // The keys and the values that are next.
  Softmax<S> softmax_;
  typename Softmax<S>::Shares shares_;
  float sums_[32 * kOwnPanels];
  [[no_unique_address]] Maybe<S::kStoresQueries, Descriptor> stored_queries_;
};

}  // namespace graphpdl
