// Reductions over the cluster that holds a row. Every thread takes part and gets the same bits.
// In the portable kernel a row has one CTA, which needs none of a cluster's instructions.
#pragma once

#include <graphpdl/sample/row.cuh>

namespace graphpdl {

// A candidate token. A row in which nothing beats the default gives id 0.
struct Choice {
  float score = minus_infinity();
  int column = 0;
  float logit = minus_infinity();

  __device__ __forceinline__ void consider(const Choice& other) {
    if (other.score > score || (other.score == score && other.column < column)) *this = other;
  }
};

// No value is NaN.
__device__ __forceinline__ float largest_of_warp(float value) {
  // Maps floats to integers in the same order, and back.
  const auto flip = [](int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  return __int_as_float(flip(__reduce_max_sync(~0u, flip(__float_as_int(value)))));
}

// The highest score, at its lowest column.
template <bool kWithLogit>
__device__ __forceinline__ Choice best_of_warp(const Choice& choice) {
  Choice best = {largest_of_warp(choice.score)};
  const u32 column = choice.score == best.score ? choice.column : ~0u;
  best.column = __reduce_min_sync(~0u, column);
  if constexpr (kWithLogit)
    best.logit = __uint_as_float(
        __reduce_max_sync(~0u, column == best.column ? __float_as_uint(choice.logit) : 0u));
  return best;
}

// Shares out the numbers below kCount among a CTA's threads, in whole warps.
template <class C, int kCount, class Visit>
__device__ __forceinline__ void share_out(Visit visit) {
  __builtin_assume(threadIdx.x < C::kThreads);
#pragma unroll
  for (u32 first = 0; first < kCount; first += C::kThreads)
    if (first + threadIdx.x < kCount) visit(first + threadIdx.x);
}

// Parts go straight to every CTA. Two trays in turn are enough: a warp can start round n + 2 only
// once all have sent round n + 1, and so have read round n.
template <class C>
class Cluster {
  static constexpr int kWarps = C::kCtas * C::kThreads / 32;
  static constexpr bool kAlone = C::kCtas == 1;

 public:
  static constexpr int kCopies = 8, kCounters = 32 * kCopies;
  static_assert(kAlone || C::kCtas == kCopies, "each CTA is sent one copy of a count");

  struct Mailbox {
    float4 trays[2][most(kWarps * C::kSums, kCounters / 4)];
    Barrier full[2];
  };

  __device__ __forceinline__ Cluster(Mailbox& mailbox, int rank) : mailbox_(mailbox), rank_(rank) {
    if (!kAlone && threadIdx.x == 0) {
      for (Barrier& full : mailbox.full) full.init(1);
      publish_barriers();
    }
    __syncthreads();
    if (!kAlone) arrive_at_cluster();
  }

  // Comes before the first reduction, and after the loads, which hide it.
  __device__ __forceinline__ void join() {
    if (!kAlone) await_cluster();
  }

  __device__ __forceinline__ Choice best(Choice choice) {
    choice = best_of_warp<C::kTopP>(choice);
    exchange(
        {{choice.score, __int_as_float(choice.column), choice.logit}},
        [&](const float4& part) { choice.consider({part.x, __float_as_int(part.y), part.z}); });
    return best_of_warp<C::kTopP>(choice);
  }

  // The lowest of the warps' x, and the highest of their y.
  __device__ __forceinline__ float2 extremes(float2 range) {
    exchange({{range.x, range.y}},
             [&](const float4& part) { range = {fminf(range.x, part.x), fmaxf(range.y, part.y)}; });
    return {-largest_of_warp(-range.x), largest_of_warp(range.y)};
  }

  __device__ __forceinline__ float sum(float value) {
    float total = 0;
    exchange({{sum_over_lanes<32>(value)}}, [&](const float4& part) { total += part.x; });
    return sum_over_lanes<32>(total);
  }

  // Adds in the order of a cluster with kSums times the threads, each of which has one pair.
  __device__ __forceinline__ float2 sum(const float2 (&pairs)[C::kSums]) {
    float4 parts[C::kSums];
#pragma unroll
    for (int i = 0; i < C::kSums; ++i)
      parts[i] = {sum_over_lanes<32>(pairs[i].x), sum_over_lanes<32>(pairs[i].y)};
    float2 total = {};
    exchange(parts, [&](const float4& part) { total.x += part.x, total.y += part.y; });
    return {sum_over_lanes<32>(total.x), sum_over_lanes<32>(total.y)};
  }

  // Lane l gets the sum over the CTAs of their count l, which `count(i)` gives for each of the
  // kCopies adjacent threads with i / kCopies == l. It starts with a barrier of the CTA.
  template <class Count>
  __device__ __forceinline__ int count_by_lane(Count count) {
    __syncthreads();  // Stands in, too, for the parts of warps that have none to send.
    float* tray = reinterpret_cast<float*>(open(kCounters * sizeof(float)));
    share_out<C, kCounters>([&](u32 i) {
      post(tray + 32 * rank_ + i / kCopies, i % kCopies, __int_as_float(count(i)));
    });
    close();
    int total = 0;
#pragma unroll
    for (int i = 0; i < 32 * C::kCtas; i += 32) total += __float_as_int(tray[i + threadIdx.x % 32]);
    return total;
  }

 private:
  // Sends the warp's parts, and shares out the parts of all warps among its lanes.
  template <int kEach, class Take>
  __device__ __forceinline__ void exchange(const float4 (&parts)[kEach], Take take) {
    constexpr int kParts = kEach * kWarps;
    const int lane = threadIdx.x % 32, warp = (rank_ * C::kThreads + threadIdx.x) / 32;
    float4* tray = open(kParts * sizeof(float4));
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (lane < C::kCtas) post(tray + i * kWarps + warp, lane, parts[i]);
    close();
#pragma unroll
    for (int i = 0; i < kParts; i += 32)
      if (i + lane < kParts) take(tray[i + lane]);
  }

  // To CTA `rank`, if there is one.
  template <class T>
  __device__ __forceinline__ void post(T* place, int rank, T value) {
    if constexpr (!kAlone)
      send(place, rank, value, full());
    else if (rank == 0)
      *place = value;
  }

  __device__ __forceinline__ Barrier& full() { return mailbox_.full[round_ % 2]; }

  __device__ __forceinline__ float4* open(int bytes) {
    if (!kAlone && threadIdx.x == 0) full().arrive_expecting(bytes);
    return mailbox_.trays[round_ % 2];
  }

  __device__ __forceinline__ void close() {
    if constexpr (kAlone)
      __syncthreads();
    else
      full().await(round_ / 2);
    ++round_;
  }

  Mailbox& mailbox_;
  int rank_;
  u32 round_ = 0;
};

}  // namespace graphpdl
