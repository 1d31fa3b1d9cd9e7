// How a warp of the portable `attention_prefill` attends over a segment, as in FlashAttention-2.
// Its 16 queries, their shares and their sums stay in registers.
#pragma once

#include <graphpdl/attention/prefill/results.cuh>
#include <graphpdl/attention/prefill/shape.cuh>

namespace graphpdl {

template <class S>
class WarpAttention {
 public:
  __device__ __forceinline__ explicit WarpAttention(const PrefillTerms<S>& terms) : terms_(terms) {}

  __device__ __forceinline__ void start(const Segment& segment) {
    const Own own(terms_.queries, segment);
    const float scale = terms_.scale * terms_.key_scale.of(segment.kv_head);
    own.finish(terms_.recipe, scale < 0, queries_);  // So that the largest score has the peak.
    softmax_.start(own.positions, terms_.window, fabsf(scale) + 1e-30f, terms_.soft_cap);
    for (float& sum : sums_) sum = 0;
  }

  __device__ __forceinline__ void add(const typename S::Step& step, int first_key,
                                      const PairMeeting& meeting) {
    Scores scores = {};
    score(step.keys + S::part() * S::kKeys, scores);
    if constexpr (S::kParts > 1) meeting.add_up(scores);
    softmax_.finish_scores(scores, first_key);
    fade_sums(softmax_.raise_peaks(scores));
    Shares shares;
    softmax_.find_shares(scores, shares);
    softmax_.end_step();
    add_values(step.values + S::part() * S::kKeys, shares);
  }

  __device__ __forceinline__ void store(Segment segment) const {
    Results<S>(terms_, softmax_, sums_).store(segment, terms_.value_scale.of(segment.kv_head));
  }

 private:
  using Own = OwnQueries<S>;
  using Operands = typename S::Operands;
  using Head = typename Operands::Head;
  using Scores = typename Softmax<S>::Scores;
  using Shares = typename Softmax<S>::Shares;
  static constexpr int kKeyTiles = S::kKeys / 16, kColumnTiles = S::kColumns / 16;

  // This lane's row for ldmatrix of a tile of 16 keys by 16 columns. Two quarters in a row are one
  // operand: eight keys for the scores, or eight columns for the sums.
  template <bool kOfValues>
  static __device__ __forceinline__ u32 row_of(const Head* heads, int key_tile, int column_tile) {
    const u32 inner = S::lane() / 8 % 2, outer = S::lane() / 16;
    const u32 key = S::lane() % 8 + 8 * (kOfValues ? inner : outer);
    const u32 vector = kOfValues ? outer : inner;
    const u32 own = (key * sizeof(Head) + 16 * vector) ^ Operands::swizzle(key);
    return shared_address(heads + 16 * key_tile) + Operands::further(own, 32 * column_tile);
  }

  // Adds a × b to this lane's eight sums of 16 columns.
  static __device__ __forceinline__ void multiply(float* sums, const Tile& a, const Tile& b) {
    auto* halves = reinterpret_cast<float (*)[4]>(sums);
    S::Format::multiply(halves[0], a, {b.quarters[0], b.quarters[1]});
    S::Format::multiply(halves[1], a, {b.quarters[2], b.quarters[3]});
  }

  __device__ __forceinline__ void score(const Head* keys, Scores& scores) const {
#pragma unroll
    for (int c = 0; c < kColumnTiles; ++c) {
#pragma unroll
      for (int k = 0; k < kKeyTiles; ++k)
        multiply(scores + 8 * k, queries_[c], load_tile(row_of<false>(keys, k, c)));
    }
  }

  // After the first steps a peak seldom rises.
  __device__ __forceinline__ void fade_sums(float2 decays) {
    if (!__any_sync(~0u, decays.x < 1 || decays.y < 1)) return;
#pragma unroll
    for (int i = 0; i < S::kColumns / 2; ++i) sums_[i] *= i / 2 % 2 ? decays.y : decays.x;
  }

  __device__ __forceinline__ void add_values(const Head* values, const Shares& shares) {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) {
#pragma unroll
      for (int c = 0; c < kColumnTiles; ++c)
        multiply(sums_ + 8 * c, shares[k], load_tile_transposed(row_of<true>(values, k, c)));
    }
  }

  const PrefillTerms<S>& terms_;
  typename Own::Operand queries_;
  Softmax<S> softmax_;
  float sums_[16 * Own::kVectors];
};

}  // namespace graphpdl
