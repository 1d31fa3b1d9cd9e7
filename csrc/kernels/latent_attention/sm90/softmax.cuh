// How a warp of `latent_fused` runs an online softmax, in step with that warp of the other CTAs.
//
// Keys are the 16 rows of each product, and its columns are the two heads, four times over. Scores
// are in units of log 2. All CTAs add them in one order, and so find the same shares.
#pragma once

#include <graphpdl/latent_attention/sm90/shape.cuh>

namespace graphpdl {

template <class S>
class ClusterSoftmax {
  using Stage = typename S::Stage;

 public:
  // The queries and the row's own entry must be in shared memory.
  __device__ __forceinline__ ClusterSoftmax(typename S::Shared& shared, int warp)
      : shared_(shared), warp_(warp) {
    const u32* absorbed = shared.absorbed[eighth() % 2] + quarter();
#pragma unroll
    for (int t = 0; t < 4; ++t) queries_[t] = {absorbed[8 * t], absorbed[8 * t + 4]};
    turned_ = shared.turned[eighth() % 2][4 * S::rank() + quarter()];
  }

  // `own` is the row's position, counted from the step's first key. A CTA can be only one step
  // ahead of another, whose scores it needs, so two places for them are enough.
  __device__ __forceinline__ void add(const Stage& stage, u32 step, int own, float scale) {
    send_scores(stage, step % 2, own);
    Barrier& scored = shared_.scored[warp_][step % 2];
    if (S::lane() == 0) scored.arrive_expecting(sizeof(shared_.scores[0][0]));
    scored.await(step / 2);
    uint2 shares[2];
    weigh(step % 2, own, scale, shares);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 16 * half + S::lane() % 8 + S::lane() / 16 * 8;
      const u32 values = address_of(stage, key, own, S::lane() / 8 % 2);
#pragma unroll
      for (int t = 0; t < 4; ++t)
        multiply_tile(sums_[t], load_tile_transposed(values ^ 32 * t), shares[half]);
    }
  }

  __device__ __forceinline__ void write() const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float total = totals_[head];
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) total += __shfl_xor_sync(~0u, total, gap);
      auto& partial = shared_.partials[head][warp_];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (quarter() == 0) partial.values[8 * i + eighth()] = sums_[i / 2][i % 2 * 2 + head];
      if (S::lane() == 0) partial.peak = peaks_[head], partial.total = total;
    }
  }

 private:
  static __device__ __forceinline__ int eighth() { return S::lane() / 4; }
  static __device__ __forceinline__ int quarter() { return S::lane() % 4; }

  __device__ __forceinline__ u32 address_of(const Stage& stage, int key, int own,
                                            int vector) const {
    if (key == own) return shared_address(shared_.own + 8 * S::rank() + vector);
    return shared_address(stage.latents[key] + vector) ^ key % 8 * 16;
  }

  // Four lanes have the same scores, and each sends them to two CTAs.
  __device__ __forceinline__ void send_scores(const Stage& stage, int place, int own) const {
    const Tile turned = load_tile(shared_address(
        S::lane() == own ? shared_.own + S::kRank / 8 + S::rank() : stage.turned + S::lane()));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 keys = address_of(stage, 16 * half + S::lane() % 16, own, S::lane() / 16);
      float scores[4] = {};
      multiply_tile(scores, {turned.quarters[2 * half], turned.quarters[2 * half + 1], 0, 0},
                    {turned_, 0});
#pragma unroll
      for (int t = 0; t < 4; ++t) multiply_tile(scores, load_tile(keys ^ 32 * t), queries_[t]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        send(&shared_.scores[warp_][place][S::rank()][8 * half + eighth()], 2 * quarter() + i,
             {scores[0], scores[1], scores[2], scores[3]}, shared_.scored[warp_][place]);
    }
  }

  // Score i is of head i % 2 and key 8 × (i / 2) + eighth.
  __device__ __forceinline__ void weigh(int place, int own, float scale, uint2 (&shares)[2]) {
    float scores[8] = {};
#pragma unroll
    for (int i = 0; i < 2 * S::kCluster; ++i) {
      const float4 part = shared_.scores[warp_][place][i / 2][i % 2 * 8 + eighth()];
      float* sums = scores + i % 2 * 4;
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scores[i] = i / 2 * 8 + eighth() <= own ? scores[i] * scale : kNoScore;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float peak = peaks_[head];
#pragma unroll
      for (int i = head; i < 8; i += 2) peak = fmaxf(peak, scores[i]);
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
      const float fade = power_of_two(peaks_[head] - peak);
      peaks_[head] = peak, totals_[head] *= fade;
#pragma unroll
      for (auto& tile : sums_) tile[head] *= fade, tile[2 + head] *= fade;
#pragma unroll
      for (int i = head; i < 8; i += 2) totals_[head] += scores[i] = power_of_two(scores[i] - peak);
    }
    const auto pair = [&](int i) { return transposed(to_bf16_pair(scores[i], scores[i + 1])); };
    shares[0] = {pair(0), pair(2)}, shares[1] = {pair(4), pair(6)};
  }

  typename S::Shared& shared_;
  const int warp_;
  uint2 queries_[4];
  u32 turned_;
  float sums_[4][4] = {}, peaks_[2] = {kNoScore, kNoScore}, totals_[2] = {};
};

}  // namespace graphpdl
