// Expert prefetching for one token. Memory stands idle from attention until the router has ended,
// so the first CTAs of moe_router forecast the choice from an earlier state of x, and bring the
// likeliest experts' gate_up into L2.
//
// All of it comes before the wait. It reads the Weights `router` and `gain`, and `earlier`, which
// may be stale and only steers the prefetch. Each cluster makes the whole forecast for itself: a
// CTA finds an eighth of the logits, and sends them to all eight.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/moe/routing.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// These change time and never values. In a *round* each CTA prefetches one piece.
struct ForecastPlan {
  const u8* gate_up;
  i64 expert_bytes;
  int first_expert, experts;  // Those that `gate_up` holds.
  int ctas, piece_bytes;
  int rounds;       // At most,
  int late_rounds;  // of which these may follow the wait. Too many delay the kernel's end.
  int cycles;       // Between rounds. A long queue would hold up the kernels that are running.
};

__device__ __forceinline__ uint4 early_guess_vector(const bf16* source) {
  return __ldcg(reinterpret_cast<const uint4*>(source));
}

// A CTA has C::kThreads threads for the logits, and one more warp that only watches for the wait.
template <class C>
class Forecast {
 public:
  __device__ __forceinline__ void run(const bf16* earlier, const bf16* router, const bf16* gain,
                                      const ForecastPlan& plan) {
    if (threadIdx.x == 0) {
      logits_sent_.init(1);
      waited_.init(32);
      publish_barriers();
      logits_sent_.arrive_expecting(sizeof(logits_));
    }
    __syncthreads();
    arrive_at_cluster();
    if (threadIdx.x >= C::kThreads) {
      wait();
      waited_.arrive();
      return await_cluster();
    }
    multiply(earlier, router, gain);
    NamedBarrier<1, C::kThreads>::sync();
    await_cluster();
    send_logits();
    if (threadIdx.x >= 32) return;
    logits_sent_.await(0);
    if (is_late()) return;
    Ranking<PlainTopK> ranking([&](int expert) { return logits_[expert]; });
    prefetch(ranking.choose(nullptr) - plan.first_expert, plan);
  }

 private:
  static constexpr int kCluster = 8;
  static constexpr int kShare = ceil_div(C::kExperts, kCluster);  // Of the experts, for a CTA.
  // Rows in flight.
  static constexpr int kBatch = least(kShare, C::kBatch);

  // The norm's factor, softmax and sigmoid all keep the order of the logits.
  struct PlainTopK {
    static constexpr int kRanked = C::kExperts, kTopK = C::kForecastRanks, kFirstExpert = 0;
    static constexpr int kSigmoid = 0, kBias = 0, kGroups = 1, kTopGroups = 1;
  };

  __device__ __forceinline__ bool is_late() const { return __any_sync(~0u, waited_.has_passed(0)); }
  static __device__ __forceinline__ int first_expert() { return blockIdx.x % kCluster * kShare; }

  // Once the wait has returned a forecast is of no use, and the sums are left at zero.
  __device__ __forceinline__ void multiply(const bf16* earlier, const bf16* router,
                                           const bf16* gain) {
#pragma unroll 1
    for (int first = 0; first < kShare; first += kBatch) {
      float sums[kBatch] = {};
      const int end = is_late() ? 0 : C::kHidden;
#pragma unroll 1
      for (int column = 8 * threadIdx.x; column < end; column += 8 * C::kThreads) {
        uint4 rows[kBatch];
#pragma unroll
        for (int e = 0; e < kBatch; ++e) {
          const int expert = least(first_expert() + first + e, C::kExperts - 1);
          rows[e] = early_load_vector(router + expert * C::kHidden + column);
        }
        float values[8], factors[8];
        widen(early_guess_vector(earlier + column), values);
        if constexpr (C::kNorm) {
          widen(early_load_vector(gain + column), factors);
#pragma unroll
          for (int i = 0; i < 8; ++i) values[i] *= factors[i];
        }
#pragma unroll
        for (int e = 0; e < kBatch; ++e) {
          widen(rows[e], factors);
#pragma unroll
          for (int i = 0; i < 8; ++i) sums[e] = fmaf(values[i], factors[i], sums[e]);
        }
      }
#pragma unroll
      for (int e = 0; e < kBatch; ++e) {
        const float sum = sum_over_lanes<32>(sums[e]);
        if (threadIdx.x % 32 == 0 && first + e < kShare)
          of_warp_[first + e][threadIdx.x / 32] = sum;
      }
    }
  }

  __device__ __forceinline__ void send_logits() {
    for (int i = threadIdx.x; i < kCluster * kShare; i += C::kThreads) {
      float sum = 0;
#pragma unroll
      for (float part : of_warp_[i / kCluster]) sum += part;
      send(logits_ + first_expert() + i / kCluster, i % kCluster, sum, logits_sent_);
    }
  }

  // Lane r has the expert of rank r. One that is not held here is passed over.
  __device__ __forceinline__ void prefetch(int ranked, const ForecastPlan& plan) const {
    int rounds = plan.rounds;
    u32 due = clock();
#pragma unroll 1
    for (int rank = 0; rank < C::kForecastRanks; ++rank) {
      const int expert = __shfl_sync(~0u, ranked, rank);
      if (u32(expert) >= plan.experts) continue;
      const u8* matrix = plan.gate_up + expert * plan.expert_bytes;
#pragma unroll 1
      for (i64 at = blockIdx.x * plan.piece_bytes; at < plan.expert_bytes;
           at += plan.ctas * plan.piece_bytes, due += plan.cycles) {
        bool late;
        do late = waited_.has_passed(0);
        while (!late && int(u32(clock()) - due) < 0);
        if (__any_sync(~0u, late)) rounds = least(rounds, plan.late_rounds);
        if (rounds-- == 0) return;
        const int bytes = min(i64{plan.piece_bytes}, plan.expert_bytes - at);
        if (elect_one()) early_prefetch_bytes(matrix + at, bytes, evict_normal_policy());
      }
    }
  }

  float of_warp_[kShare][C::kThreads / 32];
  float logits_[kCluster * kShare];
  Barrier logits_sent_, waited_;
};

}  // namespace graphpdl
