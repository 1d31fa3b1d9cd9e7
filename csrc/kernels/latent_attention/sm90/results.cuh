// How `latent_fused` multiplies its warps' partials by W_UV, and adds up the CTAs' products.
#pragma once

#include <graphpdl/latent_attention/sm90/shape.cuh>

namespace graphpdl {

// A warp holds a quarter of one head's rows of W_UV, over the CTA's slice. A lane has 16 adjacent
// columns of them, and takes the same ones of a partial.
template <class S>
class FusedResults {
  static constexpr int kTiles = S::kValueTiles;

 public:
  // While W_UK has the registers, the weights lie in the second stage of the warp's ring.
  __device__ __forceinline__ FusedResults(typename S::Shared& shared, const bf16* kv_up, int warp)
      : shared_(shared), warp_(warp) {
    const int row = S::head_of(warp) * (S::kNope + S::kValue) + S::kNope + first_value(warp);
    const bf16* own =
        kv_up + (row + eighth()) * S::kRank + S::rank() * kSliceColumns + 16 * quarter();
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i)
      parked(i) = early_load_vector(own + i / 2 * 8 * S::kRank + i % 2 * 8);
  }

  __device__ __forceinline__ void leave_ring() {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const uint4 words = parked(i);
      Tile* tiles = weights_[i / 4] + i % 2 * 2;
      const int lower = i / 2 % 2;
      tiles[0].quarters[lower] = words.x, tiles[0].quarters[2 + lower] = words.y;
      tiles[1].quarters[lower] = words.z, tiles[1].quarters[2 + lower] = words.w;
    }
  }

  // The eight warps' partials are the columns of the product. It goes to the CTA of this warp's
  // number. A row without keys gives zeros.
  __device__ __forceinline__ void send_product() const {
    const auto& partial = shared_.partials[warp_ / 4][eighth()];
    float peak = partial.peak;
#pragma unroll
    for (int gap = 4; gap < 32; gap *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
    const float fade = power_of_two(partial.peak - peak);
    float total = fade * partial.total;
#pragma unroll
    for (int gap = 4; gap < 32; gap *= 2) total += __shfl_xor_sync(~0u, total, gap);
    const float factor = total == 0 ? 0 : fade * reciprocal(total);
    float sums[kTiles][4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float4 v = reinterpret_cast<const float4*>(partial.values)[4 * quarter() + k];
      const uint2 latents{to_bf16_pair(v.x * factor, v.y * factor),
                          to_bf16_pair(v.z * factor, v.w * factor)};
#pragma unroll
      for (int t = 0; t < kTiles; ++t) multiply_tile(sums[t], weights_[t][k], latents);
    }
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const float2 rows{sum_over_lanes<4>(sums[t][0] + sums[t][1]),
                        sum_over_lanes<4>(sums[t][2] + sums[t][3])};
      if (quarter() == t)
        send(&shared_.results[S::rank()][8 * t + eighth()], warp_, rows, shared_.finished);
    }
  }

  // One warp calls it.
  __device__ __forceinline__ void store(bf16* y) const {
    if (S::lane() == 0) shared_.finished.arrive_expecting(sizeof(shared_.results));
    shared_.finished.await(0);
    if (S::lane() >= 8 * kTiles) return;
    float2 sum = {0, 0};
    for (const auto& parts : shared_.results)
      sum.x += parts[S::lane()].x, sum.y += parts[S::lane()].y;
    y += S::head_of(S::rank()) * S::kValue + first_value(S::rank()) + S::lane() / 8 * 8 + S::lane();
    y[0] = to_bf16(sum.x), y[8] = to_bf16(sum.y);
  }

 private:
  static __device__ __forceinline__ int eighth() { return S::lane() / 4; }
  static __device__ __forceinline__ int quarter() { return S::lane() % 4; }
  static __device__ __forceinline__ int first_value(int warp) { return warp % 4 * 16 * kTiles; }

  __device__ __forceinline__ uint4& parked(int i) const {
    return shared_.rings[warp_][1].latents[4 * i + S::lane() / 8][S::lane() % 8];
  }

  typename S::Shared& shared_;
  const int warp_;
  Tile weights_[kTiles][4];
};

}  // namespace graphpdl
