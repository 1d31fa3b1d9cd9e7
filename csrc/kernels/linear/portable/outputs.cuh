// From a CTA's sums to its outputs. In split-K, the last CTA to finish adds up all parts in order.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/epilogue.cuh>
#include <graphpdl/common/ticket.cuh>
#include <graphpdl/linear/portable/shape.cuh>

namespace graphpdl {

// An *item* is one pair of rows for one token. A thread takes a batch of them at a time, so that
// their loads are in flight together.
template <class S>
class PortableOutputs {
  using AllWarps = NamedBarrier<1, S::kThreads>;
  static constexpr int kItems = S::kTokens * S::kPairs, kRounds = ceil_div(kItems, S::kThreads);
  static constexpr int kBatch = least(kRounds, S::kRegisters > 128 ? 8 : 4);
  static constexpr int kPartSize = kItems + S::kTokens;  // The squares follow the items.

 public:
  // Whether a thread has so few items that their biases and residuals can wait in registers.
  static constexpr bool kLoadsAhead = kRounds == 1;

  __device__ __forceinline__ PortableOutputs(PortableMemory<S>& memory, const PortableWork<S>& work,
                                             const bf16* bias, const bf16* residual, i64 stride)
      : memory_(memory), work_(work), bias_(bias), residual_(residual), stride_(stride) {}

  __device__ __forceinline__ void load_addends(u32 first = 0) {
    for_each_item(first, [&](int k, u32 token, int pair) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (pair >= work_.pairs(half)) continue;
        const int row = work_.row_of(half, pair);
        if constexpr (S::kBias) biases_[k][half] = load_value(bias_ + row);
        if (S::kResidual && (half == 0 || !S::kGated))
          residuals_[k][half] = load_value(residual_ + (work_.first_token + token) * stride_ + row);
      }
    });
  }

  __device__ __forceinline__ u32 number() const {
    return work_.block * PortableWork<S>::kRowCtas + work_.row_cta;
  }

  // Stores this CTA's part, and says whether all parts have now been stored.
  __device__ __forceinline__ bool is_last(float2* parts, const Ticket& ticket) const {
    float2* own = parts + (i64{number()} * S::kSplits + work_.split) * kPartSize;
#pragma unroll 1
    for (u32 first = 0; first < kItems; first += kBatch * S::kThreads)
      for_each_item(first, [&](int, u32 token, int pair) {
        own[token * S::kPairs + pair] = own_sums(token, pair);
      });
    if (S::kNorm && threadIdx.x < S::kTokens)
      own[kItems + threadIdx.x] = {own_squares(threadIdx.x)};
    AllWarps::sync();
    if (threadIdx.x == 0) memory_.is_last = ticket.is_last_of(S::kSplits);
    AllWarps::sync();
    return memory_.is_last;
  }

  // It follows `load_addends()`.
  __device__ __forceinline__ void store(const float2* parts, bf16* y, i64 stride, float eps) {
    parts += i64{number()} * S::kSplits * kPartSize;
#pragma unroll 1
    for (u32 first = 0; first < kItems; first += kBatch * S::kThreads) {
      if (first) load_addends(first);
      float2 sums[kBatch];
      float squares[kBatch];
      for_each_item(first, [&](int k, u32 token, int pair) {
        const bool is_split = S::kSplits > 1;
        sums[k] = is_split ? total(parts + token * S::kPairs + pair) : own_sums(token, pair);
        if (S::kNorm) squares[k] = is_split ? total(parts + kItems + token).x : own_squares(token);
      });
      for_each_item(first, [&](int k, u32 token, int pair) {
        const float factor = S::kNorm ? rsqrtf(squares[k] / S::kColumns + eps) : 1;
#pragma unroll
        for (int own = 0; own < (S::kGated ? 1 : 2); ++own) {
          const float value = finish_output<typename S::Activation, S::kBias, S::kResidual>(
              [&](int half) { return (own + half ? sums[k].y : sums[k].x) * factor; },
              [&](int half) { return biases_[k][own + half]; }, [&] { return residuals_[k][own]; });
          if (pair < work_.pairs(own))
            store_value(y + (work_.first_token + token) * stride + work_.row_of(own, pair),
                        to_bf16(value));
        }
      });
    }
  }

 private:
  template <class Action>
  __device__ __forceinline__ void for_each_item(u32 first, Action action) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const u32 item = first + k * S::kThreads + threadIdx.x;
      if (item < work_.tokens * S::kPairs) action(k, item / S::kPairs, item % S::kPairs);
    }
  }

  __device__ __forceinline__ float2 own_sums(u32 token, int pair) const {
    float2 sums = memory_.sums()[0][token][pair];
#pragma unroll
    for (int warp = 1; warp < S::kDepthWarps; ++warp) add(sums, memory_.sums()[warp][token][pair]);
    if constexpr (S::kHasExceptions) add(sums, memory_.exceptions[token][pair]);
    return sums;
  }

  __device__ __forceinline__ float own_squares(u32 token) const {
    float sum = 0;
    for (float part : memory_.squares[token]) sum += part;
    return sum;
  }

  static __device__ __forceinline__ float2 total(const float2* first) {
    float2 sums = {};
#pragma unroll 8
    for (int split = 0; split < S::kSplits; ++split) add(sums, __ldcg(first + split * kPartSize));
    return sums;
  }

  static __device__ __forceinline__ void add(float2& sums, float2 more) {
    sums.x += more.x, sums.y += more.y;
  }

  PortableMemory<S>& memory_;
  const PortableWork<S>& work_;
  const bf16 *bias_, *residual_;
  const i64 stride_;
  bf16 biases_[kBatch][2] = {}, residuals_[kBatch][2] = {};
};

}  // namespace graphpdl
