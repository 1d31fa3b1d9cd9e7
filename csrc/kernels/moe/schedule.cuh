// Which experts a few tokens chose. Every CTA works it out for itself, in shared memory.
//
// A *pair* is one choice of one token, numbered token × top-k + rank. A *run* is the pairs that
// chose one expert, whose weights are read once for them all.
#pragma once

#include <graphpdl/common/span.cuh>

namespace graphpdl {

// An id of either width as an int, which is out of range if the id is.
template <bool kWide>
__device__ __forceinline__ int load_id(const void* ids, int pair) {
  const i64 id = load_index<kWide>(ids, pair);
  return id == int(id) ? id : -1;
}

// Of an int64 id, the low half is enough for a guess.
template <bool kWide>
__device__ __forceinline__ int early_guess_id(const void* ids, int pair) {
  return __ldcg(static_cast<const int*>(ids) + (kWide ? 2 * pair : pair));
}

template <class C>
class Schedule {
 public:
  static constexpr int kPairs = C::kTokens * C::kTopK;

  // Every pair below kPairs is entered once, by any thread. An id out of range means none.
  __device__ __forceinline__ void enter(int pair, int expert) {
    keys_[pair] = key_of(pair, expert);
  }

  __device__ __forceinline__ bool holds(int pair, int expert) const {
    return keys_[pair] == key_of(pair, expert);
  }

  // The whole CTA calls it, once the pairs are entered.
  __device__ __forceinline__ void arrange() {
    if constexpr (kSorts) {
      __syncthreads();
      sort();
      __syncthreads();
    }
    // One token's pairs are entered by the first warp.
    if (threadIdx.x < 32) find_runs();
    __syncthreads();
  }

  __device__ __forceinline__ bool has_expert(int pair) const { return names_expert(keys_[pair]); }
  __device__ __forceinline__ int expert_of(int pair) const { return keys_[pair] >> kPairBits; }

  // Run r holds the places from start(r) up to start(r + 1).
  __device__ __forceinline__ int runs() const { return runs_; }
  __device__ __forceinline__ int start(int run) const { return kSorts ? starts_[run] : run; }
  __device__ __forceinline__ int pair_at(int place) const {
    return sorted_[place] % (1 << kPairBits);
  }
  __device__ __forceinline__ int expert_at(int place) const { return sorted_[place] >> kPairBits; }

 private:
  static constexpr bool kSorts = C::kTokens > 1;  // One token's experts each make their own run.
  static constexpr int kPairBits = 10;
  static constexpr u32 kNone = ~0u >> kPairBits;
  static_assert(kPairs <= 1 << kPairBits && C::kExperts <= kNone);

  static __device__ __forceinline__ u32 key_of(int pair, u32 expert) {
    return (expert < C::kExperts ? expert : kNone) << kPairBits | pair;
  }

  static __device__ __forceinline__ bool names_expert(u32 key) { return key >> kPairBits != kNone; }

  // Keys differ, so a key's place is the number of smaller ones.
  __device__ __forceinline__ void sort() {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < kPairs; pair += 32 * C::kWarps) {
      const u32 key = keys_[pair];
      int place = 0;
#pragma unroll 32
      for (int other = 0; other < kPairs; ++other) place += keys_[other] < key;
      sorted_[place] = key;
    }
  }

  __device__ __forceinline__ void find_runs() {
    const u32 lanes_before = (1u << threadIdx.x) - 1;
    int runs = 0, pairs = 0;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPairs; first += 32) {
      const int place = first + threadIdx.x;
      const u32 key = place < kPairs ? (kSorts ? sorted_ : keys_)[place] : ~0u;
      const bool opens =
          names_expert(key) && (!kSorts || place == 0 || expert_at(place - 1) != key >> kPairBits);
      const u32 openers = __ballot_sync(~0u, opens);
      const int run = runs + __popc(openers & lanes_before);
      if (opens && kSorts) starts_[run] = place;
      if (opens && !kSorts) sorted_[run] = key;
      runs += __popc(openers);
      if (kSorts) pairs += __popc(__ballot_sync(~0u, names_expert(key)));
    }
    if (threadIdx.x == 0) runs_ = runs, starts_[runs] = pairs;
  }

  alignas(16) u32 keys_[kPairs];  // The expert, and then the pair.
  u32 sorted_[kPairs];
  int starts_[kPairs + 1], runs_;
};

}  // namespace graphpdl
