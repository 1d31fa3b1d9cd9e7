// inner[token][rank] = activation(x[token] × gate_up[expert]ᵀ + biases[expert]), and shared_inner
// likewise, times the sigmoid of x[token] · shared_router with kWeighsShared.
//
// With kRouted each CTA's clerk finds the top-k from `logits` while the other warps take the shared
// expert, and the first CTA's writes it to `ids` and `weights`. Without, it reads `ids`.
// Before its wait the kernel copies the first of the shared expert's weights to shared memory.
#pragma once

#include <graphpdl/moe/gemv/stream.cuh>
#include <graphpdl/moe/routing.cuh>

namespace graphpdl {

// By the clerk.
template <class C>
__device__ __forceinline__ void fetch_biases(GemvMemory<C>& memory, const Runs<C>& runs,
                                             const bf16* biases) {
  using M = typename C::Stack;
  constexpr int kRunItems = M::kHalves * M::kCtaOutputs;
#pragma unroll 4
  for (int first = 0; first < runs.count() * kRunItems; first += 32) {
    const u32 item = first + threadIdx.x % 32, run = item / kRunItems;
    const u32 half = item / M::kCtaOutputs % M::kHalves, output = item % M::kCtaOutputs;
    const u32 row = half * M::kOutputs + least(M::first_output() + output, M::kOutputs - 1);
    const u64 expert = runs.expert(run);
    if (run < runs.count())
      memory.biases[run][half][output] = load_value(biases + expert * M::kRows + row);
  }
}

template <int kColumns>
__device__ __forceinline__ float dot_by_warp(const bf16* a, const bf16* b) {
  float sum = 0;
#pragma unroll 4
  for (int column = threadIdx.x % 32 * 8; column < kColumns; column += 32 * 8) {
    Span<8> left, right;
    left.load(a + column), right.load(b + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(left.values[i], right.values[i], sum);
  }
  return sum_over_lanes<32>(sum);
}

template <class C>
__device__ __forceinline__ void store_inner(const GemvMemory<C>& memory, const Runs<C>& runs,
                                            bf16* inner, bf16* shared_inner) {
  using M = typename C::Stack;
  using Shared = typename C::Shared;
  constexpr int kThreads = 32 * C::kWarps + 32;
#pragma unroll 1
  for (int first = threadIdx.x & ~31; first < runs.count() * M::kCtaOutputs; first += kThreads) {
    const u32 item = first + threadIdx.x % 32, run = item / M::kCtaOutputs;
    const u32 output = item % M::kCtaOutputs, rank = runs.rank(run);
    if (run >= runs.count() || M::first_output() + output >= M::kOutputs) continue;
    const float value = finish_output<typename M::Activation, M::kBias>(
        [&](int half) { return memory.sums.total(run, output, half); },
        [&](int half) { return memory.biases[run][half][output]; });
    store_value(inner + rank * M::kOutputs + M::first_output() + output, to_bf16(value));
  }
  if constexpr (C::kHasShared) {
    const int count = least(Shared::kCtaOutputs, Shared::kOutputs - Shared::first_output());
#pragma unroll 1
    for (int output = kThreads - 1 - threadIdx.x; output < count; output += kThreads) {
      const float value = finish_output<typename M::Activation, false>(
          [&](int half) { return memory.shared_sums.total(0, output, half); },
          [](int) { return bf16{}; });
      store_value(shared_inner + Shared::first_output() + output,
                  to_bf16(C::kWeighsShared ? value * memory.weights[0] : value));
    }
  }
}

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    moe_gemv_gate_up(const u8* values, const void* scales, const u8* zeros, const bf16* biases,
                     const u8* shared_values, const void* shared_scales, const u8* shared_zeros,
                     const bf16* shared_router, const bf16* x, i64 x_stride, const float* logits,
                     const float* bias, float scale, const float* expert_scales, void* ids,
                     float* weights, bf16* inner, bf16* shared_inner, const GemvPacing pacing) {
  static_assert(sizeof(GemvMemory<C>) <= C::kSharedBytes);
  extern __shared__ __align__(1024) u8 shared[];
  auto& memory = *reinterpret_cast<GemvMemory<C>*>(shared);
  const u32 warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, token = blockIdx.y;
  const GemvTensors stack{values, scales, zeros},
      common{shared_values, shared_scales, shared_zeros};
  memory.clear_blank();
  const bool is_clerk = warp == C::kWarps, is_choice = lane < C::kTopK;
  const u32 pair = token * C::kTopK + lane;
  x += token * x_stride;

  Ranking<C> ranking;
  if (is_clerk) {
    for (int i = 8 * lane; i < C::kRanked; i += 8 * 32) {
      if constexpr (C::kBias) early_prefetch(bias + i);
      if constexpr (C::kScalesExperts) early_prefetch(expert_scales + i);
    }
    wait();
    if constexpr (C::kRouted) {
      ranking = Ranking<C>(logits + token * C::kRanked);
      const int expert = memory.ids[lane] = ranking.choose(bias);
      if (blockIdx.x == 0 && is_choice) static_cast<int*>(ids)[pair] = expert;
    } else {
      memory.ids[lane] = is_choice ? load_id<C::kWideIds>(ids, pair) : -1;
    }
  } else {
    const Runs<C> none(-1);
    GemvStream<C, true, false> stream(memory, warp, none, stack, common);
    if constexpr (C::kHasShared) stream.start(pacing.early_tasks);
    wait();
    const auto row = [&](int) { return x; };
    memory.operand.template fill<C::kWarps>(1, row);
    if constexpr (GemvMemory<C>::kSharedHasOperand)
      memory.own_operand.template fill<C::kWarps>(1, row);
    if constexpr (C::kHasShared) {
      StreamingWarps<C>::sync();
      stream.run(pacing);
    }
  }
  WorkingWarps<C>::sync();  // A barrier of the whole CTA must be one instruction for all its warps.

  const Runs<C> runs(memory.ids[lane]);
  if (is_clerk) {
    if (C::kRouted && blockIdx.x == 0) {
      const float weight = ranking.weight(scale, expert_scales);
      if (is_choice) weights[pair] = weight;
    }
    if constexpr (C::Stack::kBias) fetch_biases(memory, runs, biases);
    if constexpr (C::kWeighsShared) {
      const float weight = sigmoid(dot_by_warp<C::Shared::kColumns>(x, shared_router));
      if (lane == 0) memory.weights[0] = weight;
    }
  } else {
    GemvStream<C, false, true> stream(memory, warp, runs, stack, common);
    stream.start();
    stream.run(pacing);
  }
  WorkingWarps<C>::sync();
  store_inner(memory, runs, inner + token * (C::kTopK * C::Stack::kOutputs),
              shared_inner + token * C::Shared::kOutputs);
}

}  // namespace graphpdl
