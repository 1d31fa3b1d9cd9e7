// The top-k routing of many tokens, one in each warp. It touches nothing before its wait.
#pragma once

#include <graphpdl/moe/routing.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

template <class C>
__global__ void moe_choose(const float* logits, const float* bias, float scale, int tokens,
                           int* ids, float* weights, int triggers, const float* expert_scales) {
  const i64 token = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int rank = threadIdx.x % 32;
  if (triggers) trigger();
  wait();
  if (token >= tokens) return;
  Ranking<C> ranking(logits + token * C::kRanked);
  const int expert = ranking.choose(bias);
  const float weight = ranking.weight(scale, expert_scales);
  if (rank >= C::kTopK) return;
  ids[token * C::kTopK + rank] = expert;
  weights[token * C::kTopK + rank] = weight;
}

}  // namespace graphpdl
