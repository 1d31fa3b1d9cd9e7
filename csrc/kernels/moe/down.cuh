// y[token] = residual[token] + Σ weights[pair] × (inner[pair] × down[expert]ᵀ + biases[expert]),
// for a few tokens.
//
// A CTA owns 16 columns of y. Before its wait it reads `ids`, which may be stale, as a guess at
// which parts of the Weight `down` to copy. It reads them again after the wait, and if the guess
// was wrong it does all its work over before it stores anything. Behind moe_gate_up, which
// triggers only after it has stored the ids, the guess is right in practice.
#pragma once

#include <graphpdl/moe/stream.cuh>

namespace graphpdl {

template <class C>
struct DownMemory {
  ExpertMemory<C> experts;
  float weights[Schedule<C>::kPairs];
};

// Calls `visit(round, item)` for each of the thread's share of kCount items.
template <int kThreads, int kCount, class Visit>
__device__ __forceinline__ void for_own(Visit visit) {
#pragma unroll
  for (int round = 0; round < ceil_div(kCount, kThreads); ++round)
    if (const int item = round * kThreads + threadIdx.x; item < kCount) visit(round, item);
}

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    moe_down(const __grid_constant__ TensorMap down, const float* scales, const bf16* inner,
             int tokens, const void* ids, const float* weights, const bf16* residual,
             i64 residual_stride, bf16* y, i64 y_stride, const ExpertPacing pacing,
             const bf16* biases) {
  constexpr int kThreads = 32 * C::kWarps;
  constexpr int kPairs = Schedule<C>::kPairs, kOutputs = C::kTokens * kChunkRows;
  static_assert(sizeof(DownMemory<C>) <= C::kSharedBytes && C::kCtas == ExpertStream<C>::kTiles);
  extern __shared__ __align__(1024) u8 shared[];
  auto& memory = *reinterpret_cast<DownMemory<C>*>(shared);
  Schedule<C>& schedule = memory.experts.schedule;
  ExpertStream<C> stream(memory.experts, down, scales);
  const int pairs = tokens * C::kTopK, first_column = blockIdx.x * kChunkRows;

  if (pacing.most_early == 0) wait();
  for_own<kThreads, kPairs>([&](int, int pair) {
    schedule.enter(pair, pair < pairs ? early_guess_id<C::kWideIds>(ids, pair) : -1);
  });
  schedule.arrange();
  stream.prefetch_scales();
  stream.prefetch_biases(biases);
  stream.start_early(pacing);
  if (stream.trigger_point(pacing) < 0) trigger();
  wait();

  // These stay in registers until the stream has run, so that nothing waits for their loads.
  int experts[ceil_div(kPairs, kThreads)];
  float shares[ceil_div(kPairs, kThreads)];
  bf16 addends[ceil_div(kOutputs, kThreads)] = {};
  for_own<kThreads, kPairs>([&](int round, int pair) {
    experts[round] = pair < pairs ? load_id<C::kWideIds>(ids, pair) : -1;
    shares[round] = pair < pairs ? __ldcg(weights + pair) : 0;
  });
  for_own<kThreads, kOutputs>([&](int round, int output) {
    const int token = output / kChunkRows, column = first_column + output % kChunkRows;
    if (residual && token < tokens)
      addends[round] = load_value(residual + token * residual_stride + column);
  });

  while (true) {
    stream.template run<1>(inner, C::kColumns, pacing);
    bool wrong = false;
    for_own<kThreads, kPairs>([&](int round, int pair) {
      wrong |= !schedule.holds(pair, experts[round]);
      memory.weights[pair] = shares[round];
    });
    if (!__syncthreads_or(wrong)) break;
    for_own<kThreads, kPairs>([&](int round, int pair) { schedule.enter(pair, experts[round]); });
    schedule.arrange();
  }

  for_own<kThreads, kOutputs>([&](int round, int output) {
    const int token = output / kChunkRows, row = output % kChunkRows;
    if (token >= tokens) return;
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < C::kTopK; ++rank) {
      const int pair = token * C::kTopK + rank;
      const float weight = memory.weights[pair];
      float result = stream.total(pair, row);
      if constexpr (C::kHasBias) {
        const i64 expert = least(schedule.expert_of(pair), C::kExperts - 1);
        result += widen(load_value(biases + expert * C::kRows + first_column + row));
      }
      const float term = weight * result;
      sum += schedule.has_expert(pair) ? term : 0;
    }
    store_value(y + token * y_stride + first_column + row, to_bf16(sum + widen(addends[round])));
  });
}

}  // namespace graphpdl
