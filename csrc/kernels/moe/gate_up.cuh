// inner[pair] = activation(x[token] × gate_up[expert]ᵀ + biases[expert]), for a few tokens.
//
// With kRouted every CTA finds the top-k from `logits`, and the first also writes it to `ids`
// and `weights`. Without, it reads `ids`. Before its wait it only prefetches `bias` into L2.
#pragma once

#include <graphpdl/moe/routing.cuh>
#include <graphpdl/moe/stream.cuh>

namespace graphpdl {

// A warp takes one token at a time, while the next one's logits are on their way.
template <class C>
__device__ __forceinline__ void route(Schedule<C>& schedule, int tokens, const float* logits,
                                      const float* bias, float scale, const float* expert_scales,
                                      int* ids, float* weights) {
  const int warp = threadIdx.x / 32, rank = threadIdx.x % 32;
  const auto load = [&](int token) {
    return Ranking<C>(logits + least(token, tokens - 1) * C::kRanked);
  };
  if (warp >= C::kTokens) return;
  Ranking<C> next = load(warp);
#pragma unroll 1
  for (int token = warp; token < C::kTokens; token += C::kWarps) {
    Ranking<C> ranking = next;
    if constexpr (C::kTokens > C::kWarps) next = load(token + C::kWarps);
    const int pair = token * C::kTopK + rank, expert = ranking.choose(bias);
    if (rank < C::kTopK) schedule.enter(pair, token < tokens ? expert : -1);
    if (blockIdx.x == 0 && token < tokens) {
      const float weight = ranking.weight(scale, expert_scales);
      if (rank < C::kTopK) ids[pair] = expert, weights[pair] = weight;
    }
  }
}

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    moe_gate_up(const __grid_constant__ TensorMap gate_up, const float* scales, const bf16* x,
                i64 x_stride, int tokens, const float* logits, const float* bias, float scale,
                void* ids, float* weights, bf16* inner, const ExpertPacing pacing,
                const float* expert_scales, const bf16* biases) {
  static_assert(sizeof(ExpertMemory<C>) <= C::kSharedBytes);
  extern __shared__ __align__(1024) u8 shared[];
  auto& memory = *reinterpret_cast<ExpertMemory<C>*>(shared);
  Schedule<C>& schedule = memory.schedule;
  ExpertStream<C> stream(memory, gate_up, scales);
  if (C::kBias && 8 * threadIdx.x < C::kRanked) early_prefetch(bias + 8 * threadIdx.x);
  wait();

  if constexpr (C::kRouted) {
    route(schedule, tokens, logits, bias, scale, expert_scales, static_cast<int*>(ids), weights);
  } else {
    for (int pair = threadIdx.x; pair < Schedule<C>::kPairs; pair += 32 * C::kWarps)
      schedule.enter(pair, pair < tokens * C::kTopK ? load_id<C::kWideIds>(ids, pair) : -1);
  }
  schedule.arrange();
  stream.prefetch_scales();
  stream.prefetch_biases(biases);
  stream.template run<C::kTopK>(x, x_stride, pacing);
  __syncthreads();

  constexpr int kHalves = C::Activation::kHalves, kUnitOutputs = kChunkRows / kHalves;
  constexpr int kUnitsAtOnce = 32 * C::kWarps / kUnitOutputs;
  const int output = threadIdx.x % kUnitOutputs;
#pragma unroll 1
  for (int index = threadIdx.x / kUnitOutputs; index < stream.units(); index += kUnitsAtOnce) {
    const auto unit = stream.unit(index);
#pragma unroll 1
    for (int place = unit.start; place < unit.end; ++place) {
      const int pair = schedule.pair_at(place);
      const float value = finish_output<typename C::Activation, C::kHasBias>(
          [&](int half) { return stream.total(pair, half * kUnitOutputs + output); },
          [&](int half) {
            const int row = half * (C::kRows / 2) + kUnitOutputs * unit.tile + output;
            return load_value(biases + i64{schedule.expert_at(place)} * C::kRows + row);
          });
      store_value(inner + pair * (C::kRows / kHalves) + kUnitOutputs * unit.tile + output,
                  to_bf16(value));
    }
  }
}

}  // namespace graphpdl
