// The epilogue of `linear`: a tile's split-K reduction, then norm, bias, activation and residual.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/linear/sm90/shape.cuh>

namespace graphpdl {

using PartialsBarrier = NamedBarrier<2, kMathThreads>;  // For the sums that stay in a CTA.

// The bias of the part that holds an output's row, to be indexed by the rows of the whole weight.
// It is null if that part has none.
template <class S>
__device__ __forceinline__ const bf16* bias_of(Parts<S, bf16> biases, int half, int output) {
  const int part = S::part_of(half, output);
  return S::kParts == 1 || biases[part] ? biases[part] - S::first_row(part) : nullptr;
}

// Sums travel in *quads*, as wgmma leaves them: two outputs that are 8 apart, by two tokens. Each
// CTA of the cluster owns an equal share of a tile's quads, and one thread finishes each.
template <class S>
class Epilogue {
  static constexpr int kOwnPairs = S::kTileOutputs / 2 / S::kOwners;  // Pairs of outputs.
  static constexpr int kAdjacent = least(4, S::kTokenPairs);  // Token pairs in adjacent lanes.
  static constexpr int kOwnQuads = kOwnPairs * S::kTokenPairs;
  static constexpr int kSources = S::kSplit * S::kStepSlabs * S::kFold;
  static constexpr int kRounds = ceil_div(kOwnQuads, kMathThreads);
  static constexpr int kRoundTokens = 2 * kMathThreads / kOwnPairs;
  static constexpr int kFinishingWarps = least(kMathWarps, ceil_div(kOwnQuads, 32));

 public:
  // Each finishing thread of CTA `rank`, and in a cluster each finishing warp of every owner.
  static __device__ __forceinline__ int read_arrivals(int rank) {
    return kFinishingWarps * (32 * owns(rank) + (S::kSplit > 1 ? S::kOwners : 0));
  }

  __device__ __forceinline__ Epilogue(typename S::Shared& shared, const LinearWork<S>& work,
                                      u32 warp, Parts<S, bf16> biases, Rows<const bf16> residual,
                                      Rows<bf16> y)
      : shared_(shared), work_(work), warp_(warp), biases_(biases) {
    const u32 own_pair = work.rank * kOwnPairs + threadIdx.x / kAdjacent % kOwnPairs;
    output_ = work.first_tile * S::kTileOutputs + own_pair / 8 * 16 + own_pair % 8;
    token_ =
        settled(2 * (threadIdx.x / kAdjacent / kOwnPairs * kAdjacent + threadIdx.x % kAdjacent));
    y_ = {settled(y.at(token_, output_)), y.stride};
    if constexpr (S::kResidual)
      residual_ = {settled(residual.at(token_, output_)), residual.stride};
    if constexpr (kSettlesBias) first_bias_ = settled(bias_of(biases, 0, output_));

    const u32 group = warp / 4, row = warp % 4 * 16, box = row / S::kBoxRows;
    const u32 row_group = S::kRowGroups == 2 ? group : 0;
    const u32 pair = (row_group * S::kBoxRows + row % S::kBoxRows) / 2 + threadIdx.x % 32 / 4;
    fold_ = box / S::kHalves;
    const u32 source = (work.rank * S::kStepSlabs + group - row_group) * S::kFold + fold_;
    owner_ = S::kSplit > 1 ? settled(pair / kOwnPairs) : 0;
    first_quad_ = settled((source * S::kHalves + box % S::kHalves) * kOwnQuads +
                          pair % kOwnPairs * kAdjacent);
  }

  // Starts the loads that `finish` needs, so that they are not on the path to the last store.
  __device__ __forceinline__ void prepare(int tile) {
    if (!owns()) return;
    addends_ = load_addends(tile, 0);
    __syncwarp();  // Or the compiler moves these loads down, behind those of the activations.
    if (S::kSplit > 1 && threadIdx.x == 0)
      shared_.partials_sent.arrive_expecting(sizeof(shared_.partials) / S::kSplit *
                                             (S::kSplit - 1));
  }

  // Hands this thread's sums to their owners, once those have finished the tile before.
  __device__ __forceinline__ void send_sums(int tile, const float (&sums)[S::kWidth / 2]) {
    if (tile > 0) shared_.partials_read.await(tile - 1);
    scatter(sums);
  }

  __device__ __forceinline__ void finish(int tile) {
    if (!owns() || warp_ >= kFinishingWarps) return;
    if constexpr (S::kLateNorm) shared_.rms_known.await(0);
    PartialsBarrier::sync();
    if constexpr (S::kSplit > 1) shared_.partials_sent.await(tile);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const Addends addends = addends_;
      if (round + 1 < kRounds) addends_ = load_addends(tile, round + 1);
      if (threadIdx.x < kOwnQuads) store(tile, round, addends);
    }
    if (tile + 1 == work_.tiles) return;
    shared_.partials_read.arrive();
    if constexpr (S::kSplit > 1) {
      __syncwarp();
      if (threadIdx.x % 32 < S::kSplit) shared_.partials_read.arrive_in_cta(threadIdx.x % 32);
    }
  }

 private:
  static constexpr bool kSettlesBias = S::kBias && S::kParts > 1 && S::kHalves == 1;
  static constexpr int kQuadTokens = least(2, S::kTokens);

  struct Addends {
    bf16 bias[S::kHalves][2], residual[2][2];
  };

  static __device__ __forceinline__ bool owns(int rank) {
    return S::kOwners == S::kSplit || rank < S::kOwners;
  }

  __device__ __forceinline__ bool owns() const { return owns(work_.rank); }

  // Whether y has the value that lies this far from the thread's first.
  __device__ __forceinline__ bool holds(int token, int output) const {
    return token_ + token < work_.tokens &&
           (S::kOutputs % S::kTileOutputs == 0 || output_ + output < S::kOutputs);
  }

  __device__ __forceinline__ Addends load_addends(int tile, int round) const {
    Addends addends{};
#pragma unroll
    for (int o = 0; o < 2; ++o) {
      const int output = tile * S::kTileOutputs + 8 * o, token = round * kRoundTokens;
#pragma unroll
      for (int half = 0; half < S::kHalves; ++half)
        if (S::kBias && holds(token, output)) {
          // Both of a thread's outputs lie in one box, and so in one part.
          const bf16* bias = kSettlesBias && tile == 0
                                 ? first_bias_
                                 : bias_of(biases_, half, output_ + tile * S::kTileOutputs);
          if (S::kParts == 1 || bias)
            addends.bias[half][o] = load_value(bias + half * S::kOutputs + output_ + output);
        }
#pragma unroll
      for (int t = 0; t < kQuadTokens; ++t)
        if (S::kResidual && holds(token + t, output))
          addends.residual[o][t] = load_value(residual_.at(token + t, output));
    }
    return addends;
  }

  // Sends each of this thread's quads to the CTA that owns it, through DSMEM if that is another.
  __device__ __forceinline__ void scatter(const float (&sums)[S::kWidth / 2]) {
    const u32 column_pair = threadIdx.x % 4;
    // Or the compiler would hold four quads' addresses through all the tiles, and spill.
    constexpr bool kCrowded = S::kClusterTiles > 1 && S::kTokens > 16;
    const u32 first_quad = kCrowded ? settled(first_quad_) : first_quad_;
    const auto put = [&](u32 token_pair, float4 quad) {
      float4* place = shared_.partials + first_quad +
                      token_pair / kAdjacent * kAdjacent * kOwnPairs + token_pair % kAdjacent;
      if (S::kSplit == 1 || owner_ == work_.rank)
        *place = quad;
      else
        send(place, owner_, quad, shared_.partials_sent);
    };
    if constexpr (S::kTokens == 1) {
      if (column_pair == fold_ / 2)
        put(0, fold_ % 2 ? float4{sums[1], 0, sums[3], 0} : float4{sums[0], 0, sums[2], 0});
    } else {
#pragma unroll
      for (int j = 0; j < S::kWidth / 8; ++j) {
        const u32 lane_pair = 4 * j + column_pair;
        if (lane_pair / S::kTokenPairs == fold_)
          put(lane_pair % S::kTokenPairs,
              {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
      }
    }
    if (owns() && warp_ >= kFinishingWarps) PartialsBarrier::arrive();
  }

  __device__ __forceinline__ void store(int tile, int round, const Addends& addends) const {
    float totals[S::kHalves][4];
#pragma unroll
    for (int i = 0; i < kSources * S::kHalves; ++i) {
      const float4 part = shared_.partials[i * kOwnQuads + round * kMathThreads + threadIdx.x];
      const float values[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int v = 0; v < 4; ++v)
        totals[i % S::kHalves][v] =
            i < S::kHalves ? values[v] : totals[i % S::kHalves][v] + values[v];
    }
#pragma unroll
    for (int t = 0; t < kQuadTokens; ++t) {
      const int token = round * kRoundTokens + t;
      const float norm = S::kLateNorm ? shared_.inverse_rms[token_ + token] : 1.f;
#pragma unroll
      for (int o = 0; o < 2; ++o) {
        const float value = finish_output<typename S::Activation, S::kBias, S::kResidual>(
            [&](int half) { return totals[half][2 * o + t] * norm; },
            [&](int half) { return addends.bias[half][o]; },
            [&] { return addends.residual[o][t]; });
        const int output = tile * S::kTileOutputs + 8 * o;
        if (holds(token, output)) store_value(y_.at(token, output), to_bf16(value));
      }
    }
  }

  typename S::Shared& shared_;
  const LinearWork<S>& work_;
  const u32 warp_;
  const Parts<S, bf16> biases_;
  // As a finisher: this thread's first value, and where that lies in the residual and in y.
  int output_, token_;
  const bf16* first_bias_ = nullptr;
  Rows<const bf16> residual_{};
  Rows<bf16> y_;
  Addends addends_{};
  // As a sender: the fold of this warp's rows, and where its quads go.
  u32 fold_, owner_, first_quad_;
};

}  // namespace graphpdl
