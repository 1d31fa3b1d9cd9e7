// moe_router's results for many tokens, on the tensor cores.
//
// A CTA takes kTokenTiles × 8 tokens and kExpertTiles × 16 experts, and its warps split K, which
// they load a *batch* of steps at a time. Before its wait it reads the first batch of `router` and
// `gain`, if `early` says that they are Weights.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/warp_mma.cuh>
#include <graphpdl/moe/scoring.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Four lanes load 32 columns of a row. Both operands take their columns in the same order, so it
// need not be mma.sync's own.
template <class C>
class LogitTile {
 public:
  static constexpr int kTokens = 8 * C::kTokenTiles, kExperts = 16 * C::kExpertTiles;
  static constexpr int kThreads = 32 * C::kWarps;

  struct Shared {
    float squares[C::kWarps][kTokens];
    float sums[C::kWarps][kTokens][kExperts + 4];  // Padded, to spread stores over the banks.
  };

  __device__ __forceinline__ LogitTile(Shared& shared, const bf16* x, i64 x_stride, int tokens)
      : shared_(shared), x_(x), x_stride_(x_stride), tokens_(tokens) {}

  __device__ __forceinline__ void load_weights(const bf16* router, const bf16* gain, int first) {
#pragma unroll
    for (int i = 0; i < C::kBatch; ++i) {
      const auto vector_of = [&](const bf16* start) {
        return inside(first + i) ? early_load_vector(start + column(first + i)) : uint4{};
      };
      if constexpr (C::kNorm) batch_[i].gain = vector_of(gain);
#pragma unroll
      for (int j = 0; j < 2 * C::kExpertTiles; ++j) {
        const int expert = least(first_expert() + 8 * j + row(), C::kExperts - 1);
        batch_[i].router[j / 2][j % 2] = vector_of(router + expert * C::kHidden);
      }
    }
  }

  __device__ __forceinline__ void load_x(int first) {
#pragma unroll
    for (int i = 0; i < C::kBatch; ++i)
#pragma unroll
      for (int t = 0; t < C::kTokenTiles; ++t) batch_[i].x[t] = load(row_of_x(t), first + i);
  }

  __device__ __forceinline__ void find_inverse_rms(float eps) {
    float squares[C::kTokenTiles] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int t = 0; t < C::kTokenTiles; ++t) {
        float values[8];
        widen(step < C::kBatch ? batch_[step % C::kBatch].x[t] : load(row_of_x(t), step), values);
#pragma unroll
        for (float value : values) squares[t] = fmaf(value, value, squares[t]);
      }
    }
#pragma unroll
    for (int t = 0; t < C::kTokenTiles; ++t) {
      const float sum = sum_over_lanes<4>(squares[t]);
      if (threadIdx.x % 4 == 0) shared_.squares[warp()][8 * t + row()] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < C::kTokenTiles; ++t) {
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : shared_.squares) sum += of_warp[8 * t + row()];
      inverse_rms_[t] = rsqrtf(sum * (1.f / C::kHidden) + eps);
    }
  }

  __device__ __forceinline__ void multiply(const bf16* router, const bf16* gain,
                                           const bf16* experts_gain, bf16* normed) {
#pragma unroll 1
    for (int first = 0; first < kSteps; first += C::kBatch) {
      if (first > 0) load_weights(router, gain, first), load_x(first);
#pragma unroll
      for (int i = 0; i < C::kBatch; ++i) {
        if constexpr (C::kNorm) normalise(batch_[i], experts_gain, normed, first + i);
        add(batch_[i]);
      }
    }
  }

  __device__ __forceinline__ void store(float* logits, float scale, const float* bias) const {
#pragma unroll
    for (int t = 0; t < C::kTokenTiles; ++t)
#pragma unroll
      for (int e = 0; e < C::kExpertTiles; ++e)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          shared_.sums[warp()][8 * t + threadIdx.x % 4 * 2 + i % 2][16 * e + i / 2 * 8 + row()] =
              sums_[t][e][i];
    __syncthreads();
    for (int at = threadIdx.x; at < kTokens * kExperts; at += kThreads) {
      const i64 token = first_token() + at / kExperts, expert = first_expert() + at % kExperts;
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : shared_.sums) sum += of_warp[at / kExperts][at % kExperts];
      if (token < tokens_ && expert < C::kExperts)
        logits[token * C::kExperts + expert] =
            finish_logit<C>(sum, scale, C::kBias ? __ldcg(bias + expert) : 0);
    }
  }

 private:
  // Of 32 columns, for each warp.
  static constexpr int kSteps = C::kBatch * ceil_div(C::kHidden, 32 * C::kWarps * C::kBatch);

  struct Operands {
    uint4 x[C::kTokenTiles], gain, router[C::kExpertTiles][2];
  };

  static __device__ __forceinline__ int warp() { return threadIdx.x / 32; }
  static __device__ __forceinline__ int row() { return threadIdx.x % 32 / 4; }
  static __device__ __forceinline__ int first_token() { return blockIdx.x * kTokens; }
  static __device__ __forceinline__ int first_expert() { return blockIdx.y * kExperts; }
  static __device__ __forceinline__ int token(int t) { return first_token() + 8 * t + row(); }
  static __device__ __forceinline__ int column(int step) {
    return (warp() * kSteps + step) * 32 + threadIdx.x % 4 * 8;
  }
  static __device__ __forceinline__ bool inside(int step) {
    return C::kWarps * kSteps * 32 == C::kHidden || column(step) < C::kHidden;
  }
  static __device__ __forceinline__ uint4 load(const bf16* start, int step) {
    return inside(step) ? load_vector(start + column(step)) : uint4{};
  }

  __device__ __forceinline__ const bf16* row_of_x(int t) const {
    return x_ + least(token(t), tokens_ - 1) * x_stride_;
  }

  __device__ __forceinline__ void normalise(Operands& operands, const bf16* experts_gain,
                                            bf16* normed, int step) const {
    float factors[8];
    widen(operands.gain, factors);
#pragma unroll
    for (int t = 0; t < C::kTokenTiles; ++t) {
      float values[8];
      widen(operands.x[t], values);
      uint4 for_experts;
      if constexpr (C::kOwnNorm)
        for_experts = normalised(values, inverse_rms_[t], load(experts_gain, step));
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = values[i] * inverse_rms_[t] * factors[i];
      operands.x[t] = inside(step) ? to_bf16(values) : uint4{};
      store_if(blockIdx.y == 0 && token(t) < tokens_ && inside(step),
               normed + i64{token(t)} * C::kHidden + column(step),
               C::kOwnNorm ? for_experts : operands.x[t]);
    }
  }

  __device__ __forceinline__ void add(const Operands& operands) {
#pragma unroll
    for (int e = 0; e < C::kExpertTiles; ++e) {
      const uint4 top = operands.router[e][0], bottom = operands.router[e][1];
#pragma unroll
      for (int t = 0; t < C::kTokenTiles; ++t) {
        const uint4 x = operands.x[t];
        multiply_tile(sums_[t][e], {{top.x, bottom.x, top.y, bottom.y}}, {x.x, x.y});
        multiply_tile(sums_[t][e], {{top.z, bottom.z, top.w, bottom.w}}, {x.z, x.w});
      }
    }
  }

  Shared& shared_;
  const bf16* x_;
  const i64 x_stride_;
  const int tokens_;
  Operands batch_[C::kBatch];
  float inverse_rms_[C::kTokenTiles];
  float sums_[C::kTokenTiles][C::kExpertTiles][4] = {};
};

template <class C>
__global__ void __launch_bounds__(32 * C::kWarps)
    moe_logits(const bf16* x, i64 x_stride, int tokens, const bf16* router, const bf16* gain,
               float eps, bf16* normed, float* logits, int early, int triggers,
               const bf16* experts_gain, float scale, const float* bias) {
  __shared__ typename LogitTile<C>::Shared shared;
  LogitTile<C> tile(shared, x, x_stride, tokens);
  if (triggers) trigger();
  if (!early) wait();
  tile.load_weights(router, gain, 0);
  __syncwarp();  // Keeps the loads above the wait.
  wait();
  tile.load_x(0);
  if constexpr (C::kNorm) tile.find_inverse_rms(eps);
  tile.multiply(router, gain, experts_gain, normed);
  tile.store(logits, scale, bias);
}

}  // namespace graphpdl
