// The CTA's rows of x, which travel through the ring beside the weights. Each thread copies a few
// vectors of eight columns, and later makes just those ready for the product.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/linear/portable/shape.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

template <class S>
class PortableOperand {
  using Operand = typename S::Operand;
  static constexpr int kVectors = S::kStageColumns / 8, kAtOnce = S::kThreads / kVectors;
  static constexpr int kRounds = ceil_div(S::kTokens, kAtOnce);
  static constexpr bool kShuffles = S::kWideBits == 0;

 public:
  static __device__ __forceinline__ void early_prefetch_gain(const bf16* gain,
                                                             const PortableWork<S>& work) {
    const int end = least(S::kColumns, work.first_column + S::kSplitColumns);
    for (int column = work.first_column + 32 * threadIdx.x; S::kNorm && column < end;
         column += 32 * S::kThreads)
      early_prefetch(gain + column);
  }

  __device__ __forceinline__ PortableOperand(PortableMemory<S>& memory, const PortableWork<S>& work)
      : memory_(memory), work_(work) {
    const u32 column = work.depth() * S::kStep;
    origin_ = settled(offset_of(work.lane / 4 % S::kTokens, column / 8 + work.lane % 4));
    own_offset_ = settled(offset_of(threadIdx.x / kVectors, own()));
  }

  // With kGathers it belongs after the wait.
  __device__ __forceinline__ void find_rows(const bf16* x, i64 stride, const int* sources) {
    for_each_token([&](int round, u32 token) {
      const int source = work_.source_of(token, sources);
      rows_[round] = x + source * stride + work_.first_column + 8 * own();
      has_row_[round] = source >= 0;
    });
  }

  __device__ __forceinline__ void copy_gain(const bf16* gain) const {
#pragma unroll 2
    for (int i = threadIdx.x; S::kNorm && i < S::kSplitColumns / 8; i += S::kThreads) {
      const int column = work_.first_column + 8 * i;
      copy_vector_or_zeros(memory_.gain + i, gain + column, !S::kRagged || column < S::kColumns);
    }
  }

  // What is past the last column or the last token becomes zero.
  __device__ __forceinline__ void copy(const Stage<S>& stage) const {
    const bool is_inside =
        !S::kRagged || work_.first_column + stage.column + 8 * own() < S::kColumns;
    for_each_token([&](int round, u32 token) {
      if (has(token))
        copy_vector_or_zeros(&at(stage, round), rows_[round] + stage.column,
                             has_row_[round] && is_inside);
    });
  }

  // Applies the gain to a stage that has landed, and rounds or shuffles it to meet the weights.
  __device__ __forceinline__ void prepare(const Stage<S>& stage) {
    if constexpr (!(S::kNorm || Operand::kScaled || kShuffles)) return;
    uint4 gains;
    if constexpr (S::kNorm) gains = memory_.gain[stage.column / 8 + own()];
    for_each_token([&](int round, u32 token) {
      uint4 v = has(token) ? at(stage, round) : uint4{};
      float values[8];
      widen(v, values);
      if (S::kNorm && stage.pair == 0)
        for (float value : values) squares_[round] = fmaf(value, value, squares_[round]);
      if constexpr (Operand::kScaled) {
        v = quantised(values, gains, stage, token);
      } else {
        if constexpr (S::kNorm)
          v = {times(v.x, gains.x), times(v.y, gains.y), times(v.z, gains.z), times(v.w, gains.w)};
        if constexpr (kShuffles) v = in_order_of_codes(v);
      }
      if (has(token)) at(stage, round) = v;
    });
  }

  // The lane's eight of a chunk of 32 columns in the warp's step, for product `n`.
  __device__ __forceinline__ uint4 fragment(const Stage<S>& stage, int chunk, int n) const {
    const u8* first = memory_.ring + ((stage.slot + origin_) ^ chunk % 2 * 64);
    return reinterpret_cast<const uint4*>(first)[8 * n * kVectors + chunk / 2 * 8];
  }

  // The scale of the lane's token `i` in product `n`, so many columns into the warp's step.
  __device__ __forceinline__ float scale(const Stage<S>& stage, int column, int n, int i) const {
    if constexpr (!Operand::kScaled) return 1;
    const float* first = scales(stage, work_.depth() * S::kStep) + work_.lane % 4 * 2 % S::kTokens;
    return first[column / 128 * S::kTokens + 8 * n + i];
  }

  __device__ __forceinline__ void report_squares() const {
    constexpr int kLanes = least(kVectors, 32);
    if constexpr (S::kNorm)
      for_each_token([&](int round, u32 token) {
        const float sum = sum_over_lanes<kLanes>(squares_[round]);
        if (has(token) && own() % kLanes == 0) memory_.squares[token][own() / kLanes] = sum;
      });
  }

 private:
  static __device__ __forceinline__ u32 times(u32 a, u32 b) {
    return multiply_add_pairs(a, b, kMinusZeros);
  }

  static __device__ __forceinline__ u32 own() { return threadIdx.x % kVectors; }

  static __device__ __forceinline__ bool has(u32 token) {
    return S::kTokens * kVectors >= 32 || token < S::kTokens;
  }

  // To FP8 and on to half precision, with a scale for the 128 columns of 16 lanes.
  __device__ __forceinline__ uint4 quantised(float (&values)[8], const uint4& gains,
                                             const Stage<S>& stage, u32 token) const {
    if constexpr (S::kNorm) {
      float factors[8];
      widen(gains, factors);
      for (int i = 0; i < 8; ++i) values[i] *= factors[i];
    }
    const float peak = fmaxf(max_over_lanes<16>(peak_of(values)), Operand::kSmallestPeak);
    if (has(token) && own() % 16 == 0) scales(stage, 8 * own())[token] = Operand::scale_for(peak);
    return Operand::unpack(Operand::pack(values, Operand::factor_for(peak)));
  }

  // Odd tokens swap their chunks, so that two tokens' fragments cover all banks.
  static __device__ __forceinline__ u32 offset_of(u32 token, u32 vector) {
    return S::kOperandAt + 16 * (token * kVectors + (vector ^ token % 2 * 4));
  }

  // The thread's own vector.
  __device__ __forceinline__ uint4& at(const Stage<S>& stage, int round) const {
    u8* first = memory_.ring + stage.slot + (own_offset_ ^ round * kAtOnce % 2 * 64);
    return reinterpret_cast<uint4*>(first)[round * S::kThreads];
  }

  __device__ __forceinline__ float* scales(const Stage<S>& stage, u32 column) const {
    u8* first = memory_.ring + stage.slot + S::kOperandScalesAt;
    return reinterpret_cast<float*>(first) + column / 128 * S::kTokens;
  }

  // Whole warps call the action.
  template <class Action>
  __device__ __forceinline__ void for_each_token(Action action) const {
    if (S::kTokens < kAtOnce && 32 * work_.warp >= S::kTokens * kVectors) return;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      action(round, round * kAtOnce + threadIdx.x / kVectors);
  }

  PortableMemory<S>& memory_;
  const PortableWork<S>& work_;
  u32 origin_, own_offset_;
  const bf16* rows_[kRounds];
  bool has_row_[kRounds];
  float squares_[kRounds] = {};
};

}  // namespace graphpdl
