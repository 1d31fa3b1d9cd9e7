// How one warp turns a token's logits into its top-k experts. ops/moe/routing.py states the rule.
#pragma once

#include <graphpdl/moe/scoring.cuh>

namespace graphpdl {

template <class C>
class Ranking {
 public:
  Ranking() = default;

  // Starts to load a token's logits.
  __device__ __forceinline__ explicit Ranking(const float* logits) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) scores_[i] = __ldcg(logits + least(expert(i), C::kRanked - 1));
  }

  // Lane r gets the token's r-th choice, as an index into the experts that are held here, which is
  // out of range for any other. `bias` matters only with C::kBias.
  __device__ __forceinline__ int choose(const float* bias) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = least(expert(i), C::kRanked - 1);
      const float logit = finite(scores_[i]);
      scores_[i] = C::kSigmoid ? sigmoid(logit) : logit;
      const float merit = C::kBias ? finite(scores_[i] + __ldcg(bias + at)) : scores_[i];
      keys_[i] = exists(i) ? key_of(merit) : kGone;
    }
    if constexpr (C::kTopGroups < C::kGroups) keep_best_groups();
#pragma unroll
    for (int rank = 0; rank < C::kTopK; ++rank) {
      const int best = take_best(keys_).index;
      if (lane() == rank) chosen_ = best;
    }
    return chosen_ - C::kFirstExpert;
  }

  // That choice's weight. The whole warp calls it. `expert_scales` needs C::kScalesExperts.
  __device__ __forceinline__ float weight(float scale, const float* expert_scales) const {
    if constexpr (C::kScalesExperts) scale *= __ldcg(expert_scales + chosen_);
    float weight = 0, all = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const float score = __shfl_sync(~0u, scores_[i], chosen_ % 32);
      if (chosen_ / 32 == i) weight = score;
    }
    if constexpr (!C::kSigmoid) {
      const float largest = __shfl_sync(~0u, weight, 0);
      weight = expf(weight - largest);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) all += exists(i) ? expf(scores_[i] - largest) : 0;
    }
    if constexpr (C::kRenormalize)
      weight /= sum_over_lanes<32>(lane() < C::kTopK ? weight : 0) + 1e-20f;
    else if constexpr (!C::kSigmoid)
      weight /= sum_over_lanes<32>(all);
    return weight * scale;
  }

 private:
  static constexpr int kHeld = ceil_div(C::kRanked, 32);
  static constexpr u32 kGone = 0;  // Below the key of any number.

  struct Best {
    u32 key;
    int index;
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int expert(int i) { return 32 * i + lane(); }
  static __device__ __forceinline__ bool exists(int i) { return expert(i) < C::kRanked; }

  // NaN becomes the lowest number.
  static __device__ __forceinline__ float finite(float value) {
    constexpr float kLargest = 3.402823466e38f;
    return fminf(fmaxf(value, -kLargest), kLargest);
  }

  // Integers in the order of the floats. Adding zero makes its two signs one.
  static __device__ __forceinline__ u32 key_of(float value) {
    const u32 bits = __float_as_uint(value + 0.f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }

  static __device__ __forceinline__ float value_of(u32 key) {
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
  }

  // Removes the warp's largest key: of equal ones, the one with the lowest index.
  template <int kCount>
  static __device__ __forceinline__ Best take_best(u32 (&keys)[kCount]) {
    Best own{keys[0], expert(0)};
#pragma unroll
    for (int i = 1; i < kCount; ++i)
      if (keys[i] > own.key) own = {keys[i], expert(i)};
    const u32 key = __reduce_max_sync(~0u, own.key);
    const int index = __reduce_min_sync(~0u, own.key == key ? u32(own.index) : ~0u);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (expert(i) == index) keys[i] = kGone;
    return {key, index};
  }

  // A group is worth the sum of its two best experts. Each step is taken for all groups before the
  // next, so that their reductions overlap.
  __device__ __forceinline__ void keep_best_groups() {
    constexpr u32 kMembers = C::kRanked / C::kGroups;
    u32 own[C::kGroups][2] = {}, best[C::kGroups], worths[C::kGroups];
    u32 worth = kGone;  // Lane g ranks group g.
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
#pragma unroll
      for (int i = group * kMembers / 32; 32 * i < (group + 1) * kMembers; ++i) {
        const bool belongs = kMembers % 32 == 0 || expert(i) / kMembers == group;
        const u32 key = belongs ? keys_[i] : kGone;
        own[group][1] = max(own[group][1], min(own[group][0], key));
        own[group][0] = max(own[group][0], key);
      }
      best[group] = __reduce_max_sync(~0u, own[group][0]);
    }
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      const bool holds_best = own[group][0] == best[group];
      const u32 holders = __ballot_sync(~0u, holds_best);
      const bool is_first = holds_best && !(holders & ((1u << lane()) - 1));
      const u32 second = __reduce_max_sync(~0u, is_first ? own[group][1] : own[group][0]);
      worths[group] = key_of(value_of(best[group]) + value_of(second));
      // A comparison of lane and group would become an index, into local memory.
      worth += worths[group] * (__brev(1u << lane()) >> (31 - group) & 1);
    }
    u32 betters = 0;
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group)
      betters += worths[group] > worth || (worths[group] == worth && group < lane());
    const u32 kept = __ballot_sync(~0u, betters < C::kTopGroups);
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (exists(i) && !(kept >> expert(i) / kMembers & 1)) keys_[i] = kGone;
  }

  float scores_[kHeld];  // With softmax, the logits.
  u32 keys_[kHeld] = {};
  int chosen_ = 0;
};

}  // namespace graphpdl
