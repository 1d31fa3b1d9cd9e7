// How a warp of decode attention runs an online softmax over its chunks of one row.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>

namespace graphpdl {

// Keys are the 16 rows of each product and query heads its 8 columns. Scores are in units of
// log 2. An FP8 cache is widened to half precision, in an order of columns that suits ldmatrix.
template <class S>
class OnlineSoftmax {
  using Format = typename S::Format;
  static constexpr int kTiles = S::kSize / 16;
  // Shares go up to 2⁸ in half precision, whose small numbers would otherwise lose bits.
  static constexpr float kHeadroom = S::kFp8 ? 8 : 0;

 public:
  struct Scores {
    float at[4];
  };

  // The row's heads must be in shared memory.
  __device__ __forceinline__ OnlineSoftmax(const typename S::Shared& shared, const Segment& segment)
      : shared_(shared), segment_(segment) {
    const u32* query =
        reinterpret_cast<const u32*>(shared.queries[least(S::lane() / 4, S::kCtaHeads - 1)]);
    const int quarter = S::lane() % 4;
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      queries_[t] = S::kFp8 ? reinterpret_cast<const uint2*>(query)[4 * t + quarter]
                            : uint2{query[8 * t + quarter], query[8 * t + 4 + quarter]};
  }

  __device__ __forceinline__ Scores score(const typename S::Chunk& chunk, int first_key) const {
    const bf16* keys = head_of(chunk.keys, 0, first_key, S::lane() % 16) + S::lane() / 16 * 8;
    float halves[2][4] = {};
    Tile loaded;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (!S::kFp8 || t % 2 == 0) loaded = load_tile(keys + (S::kFp8 ? 8 : 16) * t);
      Format::multiply(halves[t % 2], S::kFp8 ? widened_keys(loaded, t % 2) : loaded, queries_[t]);
    }
    __syncwarp();
    return {halves[0][0] + halves[1][0], halves[0][1] + halves[1][1], halves[0][2] + halves[1][2],
            halves[0][3] + halves[1][3]};
  }

  // Each key's share, scaled to the new peak, in the form that `add_values` multiplies by.
  __device__ __forceinline__ uint2 weigh(Scores raw, int first_key, float scale) {
    const u32 seen = segment_.keys_before(segment_.position + 1, first_key) >> S::lane() / 4;
    float(&scores)[4] = raw.at;
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = seen >> i / 2 * 8 & 1 ? scores[i] * scale : kNoScore;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float peak = fmaxf(scores[head], scores[2 + head]);
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
      peak = fmaxf(peaks_[head], peak - kHeadroom);
      const float fade = power_of_two(peaks_[head] - peak);
      peaks_[head] = peak;
      scores[head] = power_of_two(scores[head] - peak);
      scores[2 + head] = power_of_two(scores[2 + head] - peak);
      totals_[head] = totals_[head] * fade + (scores[head] + scores[2 + head]);
#pragma unroll
      for (auto& tile : sums_) tile[head] *= fade, tile[2 + head] *= fade;
    }
    const auto pair = [](float a, float b) {
      return transposed(S::kFp8 ? to_half_pair(a, b) : to_bf16_pair(a, b));
    };
    return {pair(scores[0], scores[1]), pair(scores[2], scores[3])};
  }

  __device__ __forceinline__ void add_values(const typename S::Chunk& chunk, int first_key,
                                             uint2 shares) {
    const int key = S::lane() % 8 + S::lane() / 16 * 8;
    const bf16* values = head_of(chunk.values, 1, first_key, key) + S::lane() / 8 % 2 * 8;
    Tile loaded;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (!S::kFp8 || t % 2 == 0) loaded = load_tile_transposed(values + (S::kFp8 ? 8 : 16) * t);
      Format::multiply(sums_[t], S::kFp8 ? widened_values(loaded, t % 2) : loaded, shares);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void write(typename S::Partials& partials) const {
    const int column = S::lane() / 4 * (S::kFp8 ? 2 : 1), apart = S::kFp8 ? 1 : 8;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float total = totals_[i];
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) total += __shfl_xor_sync(~0u, total, gap);
      const int head = S::lane() % 4 * 2 + i;
      if (head >= S::kCtaHeads) continue;
      auto& partial = partials[head];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        partial.values[16 * t + column] = sums_[t][i];
        partial.values[16 * t + column + apart] = sums_[t][2 + i];
      }
      if (S::lane() < 4) partial.peak = peaks_[i], partial.total = total;
    }
  }

 private:
  __device__ __forceinline__ const bf16* head_of(const typename S::Head* cached, int own,
                                                 int first_key, int key) const {
    const bool is_own = S::kWrites && first_key + key == segment_.position;
    return reinterpret_cast<const bf16*>(is_own ? shared_.own[own] : cached[key]);
  }

  // `bytes` holds two tiles of FP8. A lane's four adjacent columns stand for mma's two pairs.
  static __device__ __forceinline__ Tile widened_keys(const Tile& bytes, int which) {
    const uint2 top = fp8_to_halves(bytes.quarters[2 * which]);
    const uint2 bottom = fp8_to_halves(bytes.quarters[2 * which + 1]);
    return {top.x, bottom.x, top.y, bottom.y};
  }

  // A lane has two columns of two keys. The even columns become rows 0 to 7, and the odd the rest.
  static __device__ __forceinline__ Tile widened_values(const Tile& bytes, int which) {
    const uint2 left = fp8_to_halves(__byte_perm(bytes.quarters[which], 0, 0x3120));
    const uint2 right = fp8_to_halves(__byte_perm(bytes.quarters[2 + which], 0, 0x3120));
    return {left.x, left.y, right.x, right.y};
  }

  const typename S::Shared& shared_;
  const Segment segment_;
  uint2 queries_[kTiles];
  float sums_[kTiles][4] = {}, peaks_[2] = {kNoScore, kNoScore}, totals_[2] = {};
};

}  // namespace graphpdl
