// How `linear` turns activations into wgmma's operand, and finds their norm.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/sm90/mma.cuh>
#include <graphpdl/linear/sm90/moments.cuh>
#include <graphpdl/linear/sm90/shape.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// A *team* of adjacent consumer threads takes one K-block of one token at a time, in vectors of
// eight values. A thread keeps to one token, so that its sum of squares stays in a register.
template <class S>
class OperandLoader {
 public:
  __device__ __forceinline__ OperandLoader(typename S::Shared& shared, const LinearWork<S>& work,
                                           Rows<const bf16> x, NormWeights norm)
      : shared_(shared),
        has_token_(token() < work.tokens),
        first_column_(work.first_k_block(0) * S::kKBlockColumns),
        end_column_(least(S::kColumns, work.first_k_block(S::kSteps) * S::kKBlockColumns)),
        norm_(norm),
        moments_(x, work.tokens) {
    const int column = first_column_ + k_block() * S::kKBlockColumns + 8 * member();
    const u32 slab = k_block() / S::kFold, lane = k_block() % S::kFold * S::kTokens + token();
    const u32 chunk = slab * 8 * S::kPitch + lane + member() / kChunkVectors * S::kPitch;
    x_ = settled(x.at(token(), column));
    gain_index_ = S::kNorm ? settled(k_block() * (S::kKBlockColumns / 8) + member()) : 0;
    columns_left_ = end_column_ - column;
    operand_byte_ = settled(16 * chunk + 8 * (member() % kChunkVectors));
    scale_index_ = settled(slab * S::kWidth + lane);
  }

  // Every token meets the same gains, so they are read once, into shared memory.
  __device__ __forceinline__ void load_gain(int panel) const {
    if constexpr (S::kNorm) {
#pragma unroll
      for (int first = 0; first < S::kPanelColumns / 8; first += kMathThreads) {
        const int i = first + threadIdx.x,
                  column = first_column_ + panel * S::kPanelColumns + 8 * i;
        if (i < S::kPanelColumns / 8)
          shared_.gain[i] = column < end_column_ ? early_load_vector(norm_.gain + column) : uint4{};
        if (S::kCentered && i < S::kPanelColumns / 8)
          shared_.gain[kBiasIndex + i] =
              norm_.bias && column < end_column_ ? early_load_vector(norm_.bias + column) : uint4{};
      }
      MathBarrier::sync();
    }
  }

  // Fills the operand with a panel. Every consumer thread calls it, and then meets MathBarrier.
  __device__ __forceinline__ void load(int panel, bool finds_moments) {
    const int first_column = panel * S::kPanelColumns;
    Vectors queue[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) queue[i] = fetch(i, first_column);
    if (S::kCentered && finds_moments) row_ = moments_.find(shared_, token(), norm_.eps);
#pragma unroll 1
    for (int round = 0; round < kRounds; round += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        convert(round + i, queue[i]);
        if constexpr (kRounds > kAhead) queue[i] = fetch(round + i + kAhead, first_column);
      }
    }
    publish_operand();
  }

  // Hands the squares of all the panels loaded so far to `find_inverse_rms`.
  __device__ __forceinline__ void report_squares() const {
    shared_.thread_squares[token() * (kMathThreads / S::kTokens) + k_block() * kTeam + member()] =
        squares_;
    shared_.squares_found.arrive();
  }

 private:
  using Operand = typename S::Operand;
  using Packed = typename Operand::Vector;
  static constexpr int kBiasIndex = S::kPanelColumns / 8;
  static constexpr int kPanelKBlocks = S::kPanelSlabs * S::kFold;
  static constexpr int kChunkVectors = 16 / sizeof(Packed);
  static constexpr int kTeam = S::kKBlockColumns / 8 / S::kVectors;
  static constexpr int kRoundKBlocks = kMathThreads / kTeam / S::kTokens;
  static constexpr int kRoundSlabs = kRoundKBlocks / S::kFold;
  static constexpr int kRounds = ceil_div(kPanelKBlocks, kRoundKBlocks);
  static constexpr bool kRagged =
      S::kSteps % S::kPanelSteps || S::kColumns % (S::kSplit * S::kStepKBlocks * S::kKBlockColumns);
  // Rounds fetched ahead: as many as the registers hold, beside the sums if those are in use,
  // and beside a LayerNorm's own loads.
  static constexpr int kSpareVectors =
      (S::kBallast ? 8 : 12) - (S::kPanels > 1 && S::kWidth == 32 ? 4 : 0) - (S::kCentered ? 4 : 0);
  static constexpr int kMostAhead = most(1, kSpareVectors / S::kVectors);
  static constexpr int kAhead = kRounds <= kMostAhead ? kRounds : 1 << log2(kMostAhead);
  static_assert(kRoundSlabs > 0 && kTeam >= kChunkVectors);

  struct Vectors {
    uint4 x[S::kVectors];
  };

  static __device__ __forceinline__ u32 member() { return threadIdx.x % kTeam; }
  static __device__ __forceinline__ u32 token() { return threadIdx.x / kTeam % S::kTokens; }
  static __device__ __forceinline__ u32 k_block() { return threadIdx.x / kTeam / S::kTokens; }
  static __device__ __forceinline__ bool in_panel(int round) {
    return round * kRoundKBlocks + (kPanelKBlocks % kRoundKBlocks ? k_block() : 0) < kPanelKBlocks;
  }

  __device__ __forceinline__ Vectors fetch(int round, int first_column) const {
    Vectors vectors{};
#pragma unroll
    for (int i = 0; i < S::kVectors; ++i) {
      const int column = first_column + round * kRoundKBlocks * S::kKBlockColumns + 8 * kTeam * i;
      if (has_token_ && in_panel(round) && (!kRagged || column < columns_left_))
        vectors.x[i] = load_vector(x_ + column);
    }
    return vectors;
  }

  // It ends in bf16, as a LayerNorm in a kernel of its own does.
  __device__ __forceinline__ void apply_layer_norm(float (&v)[8], const float (&gains)[8],
                                                   const uint4& bias) const {
    float biases[8];
    widen(bias, biases);
#pragma unroll
    for (int e = 0; e < 8; ++e)
      v[e] = fmaf((v[e] - row_.mean) * row_.inverse_deviation, gains[e], biases[e]);
    if constexpr (Operand::kScaled) widen(to_bf16(v), v);
  }

  __device__ __forceinline__ void convert(int round, const Vectors& vectors) {
    float values[S::kVectors][8], peaks[S::kVectors];
#pragma unroll
    for (int i = 0; i < S::kVectors; ++i) {
      float (&v)[8] = values[i];
      widen(vectors.x[i], v);
      if constexpr (S::kNorm) {
        float gains[8];
        const u32 at = gain_index_ + round * kRoundKBlocks * (S::kKBlockColumns / 8) + kTeam * i;
        widen(shared_.gain[in_panel(round) ? at : 0], gains);
        if constexpr (S::kCentered) {
          apply_layer_norm(v, gains, shared_.gain[kBiasIndex + (in_panel(round) ? at : 0)]);
        } else {
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            squares_ = fmaf(v[e], v[e], squares_);
            v[e] *= S::kGainOffset ? gains[e] + norm_.offset : gains[e];
          }
        }
      }
      peaks[i] = S::kNorm ? peak_of(v) : peak_of(vectors.x[i]);
    }
    const auto place = [&](int i) {
      const int chunk = (8 * round * kRoundSlabs + i * kTeam / kChunkVectors) * S::kPitch;
      return reinterpret_cast<Packed*>(reinterpret_cast<u8*>(shared_.operand + chunk) +
                                       operand_byte_);
    };
    if constexpr (Operand::kScaled) {
      float peak = Operand::kSmallestPeak;
#pragma unroll
      for (float part : peaks) peak = fmaxf(peak, part);
      peak = max_over_lanes<kTeam>(peak);
      if (!in_panel(round)) return;
      const float factor = Operand::factor_for(peak);
#pragma unroll
      for (int i = 0; i < S::kVectors; ++i) *place(i) = Operand::pack(values[i], factor);
      if (member() == 0)
        shared_.operand_scales[round * kRoundSlabs * S::kWidth + scale_index_] =
            Operand::scale_for(peak);
    } else if (in_panel(round)) {
#pragma unroll
      for (int i = 0; i < S::kVectors; ++i) *place(i) = Operand::pack(values[i]);
    }
  }

  typename S::Shared& shared_;
  const bool has_token_;
  const int first_column_, end_column_;  // Of the CTA's part of K.
  const NormWeights norm_;
  const MomentFinder<S> moments_;
  Moments row_{};
  // The rest are of this thread's first vector.
  const bf16* x_;
  int columns_left_;
  u32 gain_index_, operand_byte_, scale_index_;
  float squares_ = 0;
};

// One warp adds up the squares, across the cluster, while the others multiply.
template <class S>
__device__ __forceinline__ void find_inverse_rms(typename S::Shared& shared, int rank, float eps) {
  constexpr int kTeam = most(1, 32 / S::kTokens);  // Lanes that share a token.
  constexpr int kQuads = kMathThreads / S::kTokens / kTeam / 4;
  const int lane = threadIdx.x % 32;
  const auto publish = [&](int token, float squares) {
    shared.inverse_rms[token] = rsqrtf(squares * (1.f / S::kColumns) + eps);
  };
  if (S::kSplit > 1 && lane == 0)
    shared.squares_sent.arrive_expecting(S::kSplit * S::kTokens * sizeof(float));
  wait();  // Polling the mbarrier for all that time would slow the kernel before.
  shared.squares_found.await(0);
#pragma unroll
  for (int first = 0; first < S::kTokens * kTeam; first += 32) {
    const int token = (first + lane) / kTeam;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 quad =
          reinterpret_cast<const float4*>(shared.thread_squares)[(first + lane) * kQuads + i];
      squares += (quad.x + quad.y) + (quad.z + quad.w);
    }
    squares = sum_over_lanes<kTeam>(squares);
    if constexpr (S::kSplit == 1) {
      if (lane % kTeam == 0) publish(token, squares);
    } else {
      for (int peer = lane % kTeam; peer < S::kSplit; peer += kTeam)
        send(&shared.cta_squares[rank][token], peer, squares, shared.squares_sent);
    }
  }
  if constexpr (S::kSplit > 1) {
    shared.squares_sent.await(0);
    for (int token = lane; token < S::kTokens; token += 32) {
      float squares = 0;
#pragma unroll
      for (int peer = 0; peer < S::kSplit; ++peer) squares += shared.cta_squares[peer][token];
      publish(token, squares);
    }
  }
  shared.rms_known.arrive();
}

}  // namespace graphpdl
