// How a warp of `attention` runs over its chunks with an online softmax, and how results merge.
#pragma once

#include <graphpdl/attention/pages.cuh>
#include <graphpdl/common/warp_mma.cuh>

namespace graphpdl {

// Keys are the 16 rows of each product and query heads its 8 columns. Scores are in units of
// log 2. The row's own key and value come from shared memory, never from the cache.
template <class S>
class ChunkWalker {
  using Id = typename S::PageId;
  static constexpr int kTiles = S::kSize / 16, kVectors = S::kSize / 8;

 public:
  // Rounds that L2 runs ahead: enough to cover memory's latency with every SM at work.
  static constexpr int kAhead = 3;

  __device__ __forceinline__ ChunkWalker(typename S::Shared& shared, const Pages<S>& pages, int row,
                                         int warp, int first_chunk)
      : shared_(shared),
        own_(shared.warps[warp]),
        pages_(pages),
        row_(row),
        first_chunk_(first_chunk) {}

  __device__ __forceinline__ void prefetch_by_guess() const {
#pragma unroll
    for (int round = 0; round < kAhead; ++round)
      pages_.prefetch_by_guess(row_, first_chunk_ + round * S::kChunkStride);
  }

  // The page of this lane's key in the first chunk, which does not depend on the position.
  __device__ __forceinline__ Id first_page() const {
    return pages_.page_of(row_, key_in(first_chunk_));
  }

  __device__ __forceinline__ void start(Id page, int position) const {
    copy_chunk(own_.keys, pages_.keys, page, first_chunk_, position);
    copy_chunk(own_.values, pages_.values, page, first_chunk_, position);
  }

  // Follows `start`, once the row's heads are in shared memory. It leaves the warp's partials.
  __device__ __forceinline__ void run(int position, float scale) {
    uint2 queries[kTiles];
    const u32* query =
        reinterpret_cast<const u32*>(shared_.heads[least(lane() / 4, S::kCtaHeads - 1)]);
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      queries[t] = {query[8 * t + lane() % 4], query[8 * t + 4 + lane() % 4]};

#pragma unroll 1
    for (int chunk = first_chunk_; chunk * kChunkKeys <= position; chunk += S::kChunkStride) {
      const int next = chunk + S::kChunkStride, far = key_in(chunk + kAhead * S::kChunkStride);
      const Id next_page = key_in(next) < position ? pages_.page_of(row_, key_in(next)) : 0;
      const Id far_page = far < position ? pages_.page_of(row_, far) : 0;
      const int own_key = position - chunk * kChunkKeys;

      await_copies<1>();
      const uint2 shares = weigh_keys(queries, own_key, scale);
      await_copies<0>();
      add_values(shares, own_key);
      if (next * kChunkKeys > position) break;
      copy_chunk(own_.keys, pages_.keys, next_page, next, position);
      copy_chunk(own_.values, pages_.values, next_page, next, position);
      if (far < position) pages_.prefetch(far_page, far, lane() / kChunkKeys);
    }
    write_partials();
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int key_in(int chunk) {
    return chunk * kChunkKeys + lane() % kChunkKeys;
  }

  // Starts to copy a chunk's keys or values from before `position`, as one group of copies.
  __device__ __forceinline__ void copy_chunk(typename S::Head* target, const uint4* cache, Id page,
                                             int chunk, int position) const {
    const u32 slot = pages_.slot_in(page, key_in(chunk));
#pragma unroll
    for (int first = 0; first < kChunkKeys * kVectors; first += 32) {
      const u32 key = u32(first + lane()) / kVectors, vector = u32(first + lane()) % kVectors;
      const uint4* source = cache + (__shfl_sync(~0u, slot, key) + vector);
      if (chunk * kChunkKeys + int(key) < position) copy_vector(target[key] + 8 * vector, source);
    }
    close_copies();
  }

  // Keys past the row's own also read its own, which is finite where the cache may not be.
  __device__ __forceinline__ const bf16* source_of(int key, int own_key,
                                                   const typename S::Head* chunk,
                                                   int own_head) const {
    return key < own_key ? chunk[key] : shared_.heads[own_head];
  }

  // Each key's share, scaled to the new peak, in the form that `add_values` multiplies by.
  __device__ __forceinline__ uint2 weigh_keys(const uint2 (&queries)[kTiles], int own_key,
                                              float scale) {
    const bf16* keys = source_of(lane() % 16, own_key, own_.keys, S::kCtaHeads) + lane() / 16 * 8;
    float halves[2][4] = {}, scores[4];
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      multiply_tile(halves[t % 2], load_tile(keys + 16 * t), queries[t]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] =
          lane() / 4 + i / 2 * 8 <= own_key ? (halves[0][i] + halves[1][i]) * scale : kNoScore;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float peak = fmaxf(peaks_[head], fmaxf(scores[head], scores[2 + head]));
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, gap));
      const float fade = power_of_two(peaks_[head] - peak);
      peaks_[head] = peak;
      scores[head] = power_of_two(scores[head] - peak);
      scores[2 + head] = power_of_two(scores[2 + head] - peak);
      totals_[head] = totals_[head] * fade + (scores[head] + scores[2 + head]);
#pragma unroll
      for (auto& tile : sums_) tile[head] *= fade, tile[2 + head] *= fade;
    }
    return {transposed(to_bf16_pair(scores[0], scores[1])),
            transposed(to_bf16_pair(scores[2], scores[3]))};
  }

  __device__ __forceinline__ void add_values(uint2 shares, int own_key) {
    const int key = lane() % 8 + lane() / 16 * 8;
    const bf16* values =
        source_of(key, own_key, own_.values, S::kCtaHeads + 1) + lane() / 8 % 2 * 8;
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
      multiply_tile(sums_[t], load_tile_transposed(values + 16 * t), shares);
    __syncwarp();
  }

  __device__ __forceinline__ void write_partials() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float total = totals_[i];
#pragma unroll
      for (int gap = 4; gap < 32; gap *= 2) total += __shfl_xor_sync(~0u, total, gap);
      const int head = lane() % 4 * 2 + i;
      if (head >= S::kCtaHeads) continue;
      auto& partial = own_.partials[head];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        partial.values[16 * t + lane() / 4] = sums_[t][i];
        partial.values[16 * t + 8 + lane() / 4] = sums_[t][2 + i];
      }
      if (lane() < 4) partial.peak = peaks_[i], partial.total = total;
    }
  }

  typename S::Shared& shared_;
  typename S::WarpShared& own_;
  const Pages<S>& pages_;
  const int row_, first_chunk_;
  float sums_[kTiles][4] = {}, peaks_[2] = {kNoScore, kNoScore}, totals_[2] = {};
};

// Four of a head's values, merged from several partials.
struct Merged {
  float4 values;
  float peak, total;
};

// Merges the first `count` of up to kMost partials, in order.
template <int kMost, class PartialAt>
__device__ __forceinline__ Merged merge(PartialAt partial_at, int count, int column) {
  Merged merged{{0, 0, 0, 0}, kNoScore, 0};
#pragma unroll
  for (int i = 0; i < kMost; ++i)
    merged.peak = fmaxf(merged.peak, i < count ? partial_at(i).peak : kNoScore);
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    // An unused place repeats the first with no weight, which keeps the loop free of branches.
    const auto& partial = partial_at(i < count ? i : 0);
    const float fade = i < count ? power_of_two(partial.peak - merged.peak) : 0;
    const float4 part = *reinterpret_cast<const float4*>(partial.values + column);
    merged.values.x += fade * part.x, merged.values.y += fade * part.y;
    merged.values.z += fade * part.z, merged.values.w += fade * part.w;
    merged.total += fade * partial.total;
  }
  return merged;
}

}  // namespace graphpdl
