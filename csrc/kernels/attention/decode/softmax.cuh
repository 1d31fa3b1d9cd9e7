// How a warp of decode attention runs an online softmax over its chunks of one row.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>

namespace graphpdl {

// Keys are the 16 rows of each product and query heads its 8 columns. Scores are in units of
// log 2. An FP8 cache is widened to half precision, in an order of columns that suits ldmatrix.
template <class S>
class OnlineSoftmax {
  using Format = typename S::Format;
  static constexpr int kTiles = S::kColumns / 16;
  // Shares go up to 2⁸ in half precision, whose small numbers would otherwise lose bits.
  static constexpr float kHeadroom = S::kFp8 ? 8 : 0;
  // A peak follows the scores only once one is this far above it, which spares most rescaling.
  static constexpr float kMostExcess = 14;

 public:
  struct Scores {
    float at[4];
  };

  // The row's heads must be in shared memory.
  __device__ __forceinline__ OnlineSoftmax(const typename S::Shared& shared, const Segment& segment)
      : shared_(shared), segment_(segment) {
    const u32* query = reinterpret_cast<const u32*>(
        shared.queries[least(S::lane() / 4, S::kCtaHeads - 1)] + S::part() * S::kColumns);
    const int quarter = S::lane() % 4;
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      queries_[t] = S::kFp8 ? reinterpret_cast<const uint2*>(query)[4 * t + quarter]
                            : uint2{query[8 * t + quarter], query[8 * t + 4 + quarter]};
  }

  // Which key is the row's own, if that is not the last.
  __device__ __forceinline__ void place_own(int key) { own_key_ = key; }

  // The mask's bits for the next chunk, whose hidden values are zeros. Until a key is seen, hidden
  // ones get shares of 1. The first peak fades those to nothing, and without one they give zeros.
  __device__ __forceinline__ void show(u32 keys) { shown_ = keys; }

  __device__ __forceinline__ Scores score(const typename S::Chunk& chunk, int first_key) const {
    const u32 keys = address_of(chunk.keys, 0, first_key, S::lane() % 16, S::lane() / 16);
    float halves[2][4] = {};
    Tile loaded;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (!S::kFp8 || t % 2 == 0) loaded = load_tile(of_tile(keys, t));
      Format::multiply(halves[t % 2], S::kFp8 ? widened_keys(loaded, t % 2) : loaded, queries_[t]);
    }
    __syncwarp();
    return {halves[0][0] + halves[1][0], halves[0][1] + halves[1][1], halves[0][2] + halves[1][2],
            halves[0][3] + halves[1][3]};
  }

  // Each key's share, scaled to the peak, in the form that `add_values` multiplies by. With a soft
  // cap, `scale` leads into its tanh.
  __device__ __forceinline__ uint2 weigh(Scores raw, int first_key, float scale, float soft_cap) {
    u32 seen = segment_.keys_before(segment_.position + 1, first_key) >> S::lane() / 4;
    if constexpr (S::kMasked) seen &= shown_ >> S::lane() / 4;
    float (&scores)[4] = raw.at;
    if constexpr (S::kCapped) {
      for (float& score : scores) score = tanhf(score * scale);
      scale = soft_cap;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = seen >> i / 2 * 8 & 1 ? scores[i] * scale : kNoScore;
    const float highest[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (__any_sync(~0u, fmaxf(highest[0] - peaks_[0], highest[1] - peaks_[1]) > kMostExcess))
      raise_peaks(highest);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = power_of_two(scores[i] - peaks_[i % 2]);
    totals_[0] += scores[0] + scores[2], totals_[1] += scores[1] + scores[3];
    const auto pair = [](float a, float b) {
      return transposed(S::kFp8 ? to_half_pair(a, b) : to_bf16_pair(a, b));
    };
    return {pair(scores[0], scores[1]), pair(scores[2], scores[3])};
  }

  __device__ __forceinline__ void add_values(const typename S::Chunk& chunk, int first_key,
                                             uint2 shares) {
    const int key = S::lane() % 8 + S::lane() / 16 * 8;
    const u32 values = address_of(chunk.values, 1, first_key, key, S::lane() / 8 % 2);
    Tile loaded;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (!S::kFp8 || t % 2 == 0) loaded = load_tile_transposed(of_tile(values, t));
      Format::multiply(sums_[t], S::kFp8 ? widened_values(loaded, t % 2) : loaded, shares);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void write(typename S::Partials& partials) const {
    const int column = S::lane() / 4 * (S::kFp8 ? 2 : 1) + S::part() * S::kColumns;
    const int apart = S::kFp8 ? 1 : 8;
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
      if (S::lane() < 4 && S::part() == 0) partial.peak = peaks_[i], partial.total = total;
    }
  }

 private:
  __device__ __forceinline__ void raise_peaks(const float (&highest)[2]) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float peak = highest[head];
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
      peak = fmaxf(peaks_[head], peak - kHeadroom);
      const float fade = power_of_two(peaks_[head] - peak);
      peaks_[head] = peak, totals_[head] *= fade;
#pragma unroll
      for (auto& tile : sums_) tile[head] *= fade, tile[2 + head] *= fade;
    }
  }

  // Of the first or second vector of a key or a value. The row's own is not in the chunk.
  __device__ __forceinline__ u32 address_of(const typename S::Head* cached, int own, int first_key,
                                            int key, int vector) const {
    if (S::kWrites && first_key + key == (S::kWritesApart ? own_key_ : segment_.position) &&
        (!S::kMasked || shown_ >> key & 1))
      return shared_address(shared_.own[own * S::kParts + S::part()] + vector);
    return shared_address(cached[key] + vector) ^ S::swizzle(key);
  }

  // The same vector of tile t, which takes 32 bytes of a head, or 16 in FP8.
  static __device__ __forceinline__ u32 of_tile(u32 address, int t) {
    return S::further(address, t * (S::kFp8 ? 16 : 32));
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
  int own_key_;
  u32 shown_;
};

}  // namespace graphpdl
