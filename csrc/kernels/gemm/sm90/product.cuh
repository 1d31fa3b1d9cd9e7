// What a consumer warp of `gemm` does with the ring. common/sm90/mma.cuh lays out its sums.
//
// A piece is one K-block by one of the kPasses parts of a tile's width. FP8 pieces are
// summed apart, since each has its own scales and would lose bits over a longer stretch. kBuffers
// pieces are in flight at once, so that the tensor cores work while the oldest is being added.
// They drain after every kBurst stages: if any is in flight as a loop goes round, ptxas makes each
// wgmma wait for the one before.
#pragma once

#include <graphpdl/gemm/sm90/mma.cuh>
#include <graphpdl/gemm/sm90/shape.cuh>

namespace graphpdl {

template <class S>
class TileProduct {
 public:
  // Arrivals that empty a stage: each thread of this CTA, and each warp of its partner.
  static constexpr int kArrivals = S::kStrips * (32 + S::kPaired);

  __device__ __forceinline__ TileProduct(typename S::Shared& shared, int strip)
      : shared_(shared),
        tokens_(swizzled_rows(shared.tokens[0][0] + strip / 4 * 64 * 128)),
        weights_(swizzled_rows(shared.weights)),
        row_(16 * strip + threadIdx.x % 32 / 4) {}

  // Multiplies the next tile's stages, and hands their slots back.
  __device__ __forceinline__ void find_sums(float (&sums)[S::kWidth / 2]) {
    Held held;
    for (float& sum : held.sums) sum = 0;
#pragma unroll 1
    for (int burst = 0; burst < S::kSteps / S::kBurst; ++burst)
      held = add_pieces<S::kBurst * kStagePieces>(held);
    held = add_pieces<S::kSteps % S::kBurst * kStagePieces>(held);
    pin(held.sums);
#pragma unroll
    for (int i = 0; i < S::kWidth / 2; ++i) sums[i] = held.sums[i];
  }

 private:
  static constexpr int kPassWidth = S::kWidth / S::kPasses, kPassSums = kPassWidth / 2;
  static constexpr int kStagePieces = S::kDepth * S::kPasses, kAhead = S::kBuffers - 1;
  static constexpr int kScales = S::kScaleRun == 1 ? S::kWidth / 4 : S::kRuns;

  struct Scales {
    float tokens[2], weights[kScales];
  };

  // Passed by value, since NVRTC keeps an array with very many uses in memory.
  struct Held {
    float sums[S::kWidth / 2];
    float partials[S::kBuffers][kPassSums];
    Scales scales[S::kBuffers];
  };

  // Each turn starts one piece and finishes the one kAhead before it.
  template <int kPieces, int kTurn = 0>
  __device__ __forceinline__ Held add_pieces(Held held) {
    if constexpr (kTurn < kPieces) start<kTurn>(held);
    if constexpr (constexpr int kPiece = kTurn - kAhead; kPiece >= 0 && kPiece < kPieces) {
      await_products<least(kAhead, kPieces - 1 - kPiece)>();
      if constexpr ((kPiece + 1) % kStagePieces == 0) release();
      if constexpr (S::kScaled) add_scaled<kPiece>(held);
    }
    if constexpr (kTurn + 1 < kPieces + kAhead)
      return add_pieces<kPieces, kTurn + 1>(held);
    else
      return held;
  }

  template <int kPiece>
  __device__ __forceinline__ void start(Held& held) {
    constexpr int kPass = kPiece % S::kPasses, kLevel = kPiece % kStagePieces / S::kPasses;
    if constexpr (kPiece % kStagePieces == 0) shared_.filled[newest_.slot].await(newest_.round);
    if constexpr (S::kScaled && kPass == 0)
      read_scales(kLevel, held.scales[kPiece / S::kPasses % S::kBuffers]);
    const u32 k_block = newest_.slot * S::kDepth + kLevel;
    const Descriptor a = tokens_ + k_block * S::kHeight * 8;
    const Descriptor b = weights_ + (k_block * S::kWidth + kPass * kPassWidth) * 8;
    float* target =
        S::kScaled ? held.partials[kPiece % S::kBuffers] : held.sums + kPass * kPassSums;
    begin_products();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      multiply_wide<typename S::Format, kPassWidth>(target, a + 2 * i, b + 2 * i,
                                                    !S::kScaled || i > 0);
    close_products();
    if constexpr ((kPiece + 1) % kStagePieces == 0) newest_.advance();
  }

  __device__ __forceinline__ void read_scales(int level, Scales& scales) const {
    for (int i = 0; i < 2; ++i)
      scales.tokens[i] = shared_.token_scales[newest_.slot][level][row_ + 8 * i];
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const int run = S::kScaleRun == 1 ? i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2 : i;
      scales.weights[i] = S::kBlockScales ? shared_.weight_scales[newest_.slot][level][run] : 1.f;
    }
  }

  template <int kPiece>
  static __device__ __forceinline__ void add_scaled(Held& held) {
    auto& partial = held.partials[kPiece % S::kBuffers];
    const Scales& scales = held.scales[kPiece / S::kPasses % S::kBuffers];
    pin(partial);
#pragma unroll
    for (int i = 0; i < kPassSums; ++i) {
      const int at = kPiece % S::kPasses * kPassSums + i;
      const int run = S::kScaleRun == 1 ? at / 4 * 2 + at % 2 : at / 4 * 8 / S::kScaleRun;
      const float scale = scales.tokens[at / 2 % 2] * scales.weights[run];
      held.sums[at] = fmaf(partial[i], scale, held.sums[at]);
    }
    pin(held.sums);
  }

  __device__ __forceinline__ void release() {
    Barrier& emptied = shared_.emptied[oldest_.slot];
    emptied.arrive();
    if constexpr (S::kPaired) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) emptied.arrive_in_cta(1 - S::rank());
    }
    oldest_.advance();
  }

  typename S::Shared& shared_;
  const Descriptor tokens_, weights_;
  const int row_;
  RingCursor<S::kStages> newest_, oldest_;
};

}  // namespace graphpdl
