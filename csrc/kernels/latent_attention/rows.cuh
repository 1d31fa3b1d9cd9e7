// What a CTA of `latent_attention` does for one row: RoPE, the latent's norm and the cache write.
//
// A token's entry in the cache has kSize values: a latent of kRank, and a key of kRope that all
// heads share. C has the constants of `Shape` in ops/latent_attention/call.py.
#pragma once

#include <graphpdl/attention/heads.cuh>

namespace graphpdl {

constexpr int kRowThreads = 128;

// A run of kLanes threads rotates kRope columns. Each holds two pairs, in two words.
template <class C>
class Rotation {
  static constexpr int kHolders = C::kRope / 4;

 public:
  static constexpr int kLanes = 1 << log2(2 * kHolders - 1);

  // It only prefetches, so it may come before the wait.
  __device__ __forceinline__ Rotation(const Rope& rope, const float* table, float magnitude)
      : table_(table + first_pair()), magnitude_(magnitude) {
    if constexpr (C::kRopeTable) early_prefetch(table_);
#pragma unroll
    for (int i = 0; i < 2 && !C::kRopeTable; ++i)
      frequencies_[i] = settled(rope.frequency(first_pair() + i, C::kRope));
  }

  __device__ __forceinline__ void load_frequencies() {
#pragma unroll
    for (int i = 0; i < 2 && C::kRopeTable; ++i) frequencies_[i] = __ldcg(table_ + i);
  }

  __device__ __forceinline__ void aim(int position) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 unit = turn(position * frequencies_[i]);
      turns_[i] = {unit.x * magnitude_, unit.y * magnitude_};
    }
  }

  static __device__ __forceinline__ uint2 load(const bf16* columns) {
    const u32* words = reinterpret_cast<const u32*>(columns);
    return {__ldcg(words + word(0)), __ldcg(words + word(1))};
  }

  // Rotates what `load` gave, and calls `store(word's number, word)`.
  template <class Store>
  __device__ __forceinline__ void finish(uint2 words, Store store) const {
    float v[4] = {__uint_as_float(words.x << 16), __uint_as_float(words.x & 0xffff0000u),
                  __uint_as_float(words.y << 16), __uint_as_float(words.y & 0xffff0000u)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float& first = v[C::kInterleaved ? 2 * i : i];
      float& second = v[C::kInterleaved ? 2 * i + 1 : 2 + i];
      const float low = first, high = second;
      first = fmaf(low, turns_[i].x, -high * turns_[i].y);
      second = fmaf(high, turns_[i].x, low * turns_[i].y);
    }
    if (threadIdx.x % kLanes >= kHolders) return;
    store(word(0), to_bf16_pair(v[0], v[1]));
    store(word(1), to_bf16_pair(v[2], v[3]));
  }

 private:
  static __device__ __forceinline__ int first_pair() {
    return 2 * least(threadIdx.x % kLanes, kHolders - 1);
  }
  static __device__ __forceinline__ int word(int side) {
    return C::kInterleaved ? first_pair() + side : first_pair() / 2 + side * kHolders;
  }

  const float* const table_;
  const float magnitude_;
  float frequencies_[2];
  float2 turns_[2];
};

// The columns of a row's queries that RoPE turns.
template <class C>
class TurnedQueries {
  static constexpr int kAtOnce = kRowThreads / Rotation<C>::kLanes;
  static constexpr int kBatch = least(ceil_div(C::kHeads, kAtOnce), 8);  // Loads in flight.

 public:
  // Starts the first loads.
  __device__ __forceinline__ explicit TurnedQueries(const bf16* row) : row_(row) { load(0); }

  // Calls `store(head, word's number, word)`.
  template <class Store>
  __device__ __forceinline__ void finish(const Rotation<C>& rotation, Store store) {
#pragma unroll 1
    for (int first = 0; first < C::kHeads; first += kBatch * kAtOnce) {
      if (first > 0) load(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (const int head = head_of(first, i); head < C::kHeads)
          rotation.finish(words_[i], [&](int number, u32 word) { store(head, number, word); });
    }
  }

 private:
  static __device__ __forceinline__ int head_of(int first, int i) {
    return first + i * kAtOnce + threadIdx.x / Rotation<C>::kLanes;
  }

  __device__ __forceinline__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int head = least(head_of(first, i), C::kHeads - 1);
      words_[i] = Rotation<C>::load(row_ + head * (C::kNope + C::kRope) + C::kNope);
    }
  }

  const bf16* const row_;
  uint2 words_[kBatch];
};

// A row of `kv`, on its way into the cache. One warp holds it.
template <class C>
class CacheEntry {
  static constexpr int kVectors = ceil_div(C::kRank, 8 * 32);

 public:
  static __device__ __forceinline__ void prefetch(const bf16* gain) {
    if (C::kNormed && 16 * threadIdx.x < C::kRank) early_prefetch(gain + 16 * threadIdx.x);
  }

  // Starts the loads.
  __device__ __forceinline__ CacheEntry(const bf16* row, const bf16* gain)
      : key_(Rotation<C>::load(row + C::kRank)) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (holds(i)) latent_[i] = load_vector(row + 8 * vector(i));
      if (holds(i) && C::kNormed) gain_[i] = load_vector(gain + 8 * vector(i));
    }
  }

  __device__ __forceinline__ void write(const Pages<C>& pages, int table, int position,
                                        const Rotation<C>& rotation, float eps) {
    const auto page = pages.page_of(table, position);
    normalise(eps);
    if (pages.holds(page)) store(pages.keys + pages.slot_in(page, position, 0), rotation);
  }

 private:
  __device__ __forceinline__ void normalise(float eps) {
    if constexpr (!C::kNormed) return;
    float values[8], gains[8], squares = 0;
#pragma unroll
    for (const uint4& part : latent_) {
      widen(part, values);
      for (float value : values) squares = fmaf(value, value, squares);
    }
    const float factor = rsqrtf(fmaf(sum_over_lanes<32>(squares), 1.f / C::kRank, eps));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      widen(latent_[i], values), widen(gain_[i], gains);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = values[j] * factor * gains[j];
      latent_[i] = to_bf16(values);
    }
  }

  __device__ __forceinline__ void store(uint4* entry, const Rotation<C>& rotation) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      if (holds(i)) entry[vector(i)] = latent_[i];
    u32* key = reinterpret_cast<u32*>(entry) + C::kRank / 2;
    if (threadIdx.x % 32 < Rotation<C>::kLanes)
      rotation.finish(key_, [&](int number, u32 word) { key[number] = word; });
  }

  static __device__ __forceinline__ int vector(int i) { return 32 * i + threadIdx.x % 32; }
  static __device__ __forceinline__ bool holds(int i) { return vector(i) < C::kRank / 8; }

  const uint2 key_;
  uint4 latent_[kVectors] = {}, gain_[kVectors] = {};
};

// The CTA copies kColumns of each of kCount heads or tokens, from `from(i)` to `to(i)` unless that
// is null.
template <int kCount, int kColumns, int kThreads, class To, class From>
__device__ __forceinline__ void copy_columns(To to, From from) {
  constexpr int kVectors = kColumns / 8, kAll = kCount * kVectors;
  constexpr int kBatch = least(ceil_div(kAll, kThreads), 4);
#pragma unroll 1
  for (u32 first = threadIdx.x; first < kAll; first += kBatch * kThreads) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const u32 i = least(first + b * kThreads, kAll - 1);
      vectors[b] = load_vector(from(i / kVectors) + i % kVectors * 8);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const u32 i = first + b * kThreads;
      if (bf16* target = i < kAll ? to(i / kVectors) : nullptr)
        reinterpret_cast<uint4*>(target)[i % kVectors] = vectors[b];
    }
  }
}

}  // namespace graphpdl
