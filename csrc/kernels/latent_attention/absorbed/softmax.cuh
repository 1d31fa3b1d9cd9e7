// How a CTA of `latent_attend` runs an online softmax over a segment.
//
// Heads are the 16 rows of each product. A step has three phases, with a barrier between each two:
// every warp scores the keys over its slice; some threads add those scores up and weigh them; and
// every warp adds its slice of the keys, so weighted, to its sums. Scores are in units of log 2.
#pragma once

#include <graphpdl/latent_attention/absorbed/shape.cuh>

namespace graphpdl {

template <class S>
class SliceSoftmax {
  static constexpr int kTiles = S::kHeadTiles;

 public:
  __device__ __forceinline__ SliceSoftmax(typename S::Shared& shared, int warp)
      : shared_(shared), warp_(warp) {}

  // Starts loading a row's queries. A last team with too few heads repeats one.
  __device__ __forceinline__ void start(const u32* queries, int row) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const u32* query = queries + S::query_offset(row, least(head_of(i), S::kHeads - 1));
      LaneWords& words = queries_[i / 2][i % 2];
      words = LaneWords::load(query + least(warp_, S::kSlices - 1) * kSliceWords);
#pragma unroll
      for (int w = 0; w < 8 && S::kSize % kSliceColumns; ++w)
        if (warp_ * kSliceColumns + 8 * w >= S::kSize) words.at[w] = 0;
    }
#pragma unroll
    for (int i = 0; i < kTiles * 32; ++i) sums_[i / 32][i / 4 % 8][i % 4] = 0;
    peaks_[0] = peaks_[1] = kNoScore, totals_[0] = totals_[1] = 0;
  }

  __device__ __forceinline__ void score(u32 stage) const {
    if (S::kWarps > S::kSlices && warp_ >= S::kSlices) return;
    const u32 key = S::lane() % 8, own = (stage + 128 * key + S::lane() / 8 * 16) ^ 16 * key;
#pragma unroll
    for (int eight = 0; eight < kStepKeys / 8; ++eight) {
      float scores[kTiles][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Tile keys = load_tile((own ^ 64 * half) + 1024 * eight);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const auto& [top, bottom] = queries_[i / 2];
          const int w = 4 * half + i % 2 * 2;
          multiply_tile(scores[i / 2], {top.at[w], bottom.at[w], top.at[w + 1], bottom.at[w + 1]},
                        {keys.quarters[w % 4], keys.quarters[w % 4 + 1]});
        }
      }
      const int place = S::lane() / 4 * 16 + swizzled(eight, S::lane() / 4) * 4 + S::lane() % 4;
#pragma unroll
      for (int t = 0; t < kTiles; ++t)
        shared_.scores[t][warp_][place] = {scores[t][0], scores[t][1], scores[t][2], scores[t][3]};
    }
  }

  // Sixteen adjacent threads have all the step's keys, of which the first `count` are attended to.
  __device__ __forceinline__ void weigh(int count, bool is_last, float scale) {
    if (!weighs()) return;
    const int tile = warp_ / 4, place = threadIdx.x % S::kWeighers, head = place / 16;
    const int eight = swizzled(place / 4 % 4, head), quarter = place % 4;
    float scores[4] = {};
#pragma unroll
    for (const auto& slice : shared_.scores[tile]) {
      const float4 part = slice[place];
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = 8 * eight + 2 * quarter + i % 2 < count ? scores[i] * scale : kNoScore;
    float fades[2];
    u32 shares[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float highest = max_over_lanes<16>(fmaxf(scores[2 * i], scores[2 * i + 1]));
      const float peak = fmaxf(peaks_[i], highest);
      const float low = power_of_two(scores[2 * i] - peak);
      const float high = power_of_two(scores[2 * i + 1] - peak);
      fades[i] = power_of_two(peaks_[i] - peak), shares[i] = to_bf16_pair(low, high);
      peaks_[i] = peak, totals_[i] = fmaf(totals_[i], fades[i], low + high);
    }
    shared_.shares[tile][eight / 2][4 * head + quarter].eights[eight % 2] = {shares[0], shares[1]};
    if (is_last)
      totals_[0] = sum_over_lanes<16>(totals_[0]), totals_[1] = sum_over_lanes<16>(totals_[1]);
    if (place % 16 == 0)
      shared_.factors[tile][head] = {fades[0], fades[1], reciprocal(totals_[0]),
                                     reciprocal(totals_[1])};
  }

  __device__ __forceinline__ void add(u32 stage) {
    if (warp_ >= S::kLatentSlices) return;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const float4 factors = shared_.factors[t][S::lane() / 4];
#pragma unroll
      for (int i = 0; i < 32; ++i) sums_[t][i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
    }
    const u32 own = (stage + S::lane() % 16 * 128 + S::lane() / 16 * 16) ^ S::lane() % 8 * 16;
#pragma unroll
    for (int k = 0; k < kStepKeys / 16; ++k) {
      Tile shares[kTiles];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) shares[t] = shared_.shares[t][k][S::lane()].tile;
#pragma unroll
      for (int c = 0; c < kSliceColumns / 16; ++c) {
        const Tile values = load_tile_transposed((own ^ 32 * c) + 2048 * k);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i)
          multiply_tile(sums_[i / 2][2 * c + i % 2], shares[i / 2],
                        {values.quarters[i % 2 * 2], values.quarters[i % 2 * 2 + 1]});
      }
    }
  }

  // After the segment's last step.
  __device__ __forceinline__ void store(u32* partials, float* log_totals, int partial) const {
#pragma unroll
    for (int i = 0; i < 2 && weighs() && threadIdx.x % 16 == 0; ++i) {
      const int head = S::first_head() + warp_ / 4 * 16 + threadIdx.x / 16 % 8 + 8 * i;
      if (head < S::kHeads)
        log_totals[partial * S::kHeads + head] = peaks_[i] + __log2f(totals_[i]);
    }
    if (warp_ >= S::kLatentSlices) return;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float4 factors = shared_.factors[i / 2][S::lane() / 4];
      const float factor = i % 2 ? factors.w : factors.z;
      LaneWords words;
#pragma unroll
      for (int w = 0; w < 8; ++w) {
        const float* pair = sums_[i / 2][w] + i % 2 * 2;
        words.at[w] = to_bf16_pair(pair[0] * factor, pair[1] * factor);
      }
      if (head_of(i) < S::kHeads)
        words.store(partials + S::partial_offset(partial, head_of(i)) + warp_ * kSliceWords);
    }
  }

 private:
  // Of this lane's row in the products' `half`-th eight rows.
  static __device__ __forceinline__ int head_of(int half) {
    return S::first_head() + 8 * half + S::lane() / 4;
  }
  // Two heads' scores are stored at once, and would otherwise meet in the same banks.
  static __device__ __forceinline__ int swizzled(int eight, int head) { return eight ^ head % 2; }

  __device__ __forceinline__ bool weighs() const { return warp_ < kTiles * S::kWeighers / 32; }

  typename S::Shared& shared_;
  const int warp_;
  LaneWords queries_[kTiles][2];
  float sums_[kTiles][8][4];
  float peaks_[2], totals_[2];  // Of a weighing thread; the totals are of its own keys alone.
};

}  // namespace graphpdl
