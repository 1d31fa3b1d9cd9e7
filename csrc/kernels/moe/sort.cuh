// Lays many tokens' choices out by expert, as moe_experts and the grouped GEMM want them.
//
// Each expert's rows start on a multiple of kAlignment and keep the order of `ids`. For each row,
// `groups` gets its expert and `sources` its token, or -1. For each choice, `places` gets its row,
// or -1. CTA e lays out expert e. It touches nothing before its wait.
#pragma once

#include <graphpdl/common/span.cuh>
#include <graphpdl/moe/progress.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(32 * C::kWarps)
    moe_sort(const void* ids, int pairs, int rows, int* groups, int* sources, int* places,
             Progress* progress, int triggers) {
  constexpr int kThreads = 32 * C::kWarps;
  __shared__ int counts[C::kExperts], warp_counts[C::kWarps];
  const int expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto padded = [](int count) { return ceil_div(count, C::kAlignment) * C::kAlignment; };
  if (triggers) trigger();
  for (int i = threadIdx.x; i < C::kExperts; i += kThreads) counts[i] = 0;
  __syncthreads();
  wait();

  // Each warp takes one stretch of the choices: first to count them, and then to place them.
  const int stretch = 32 * ceil_div(pairs, kThreads);
  const int begin = warp * stretch, end = least(pairs, begin + stretch);
  int own = 0;
#pragma unroll 4
  for (int pair = begin + lane; pair < end; pair += 32) {
    const i64 id = load_index<C::kWideIds>(ids, pair);
    own += id == expert;
    if (u64(id) <= expert) atomicAdd(counts + id, 1);
    if (expert == 0 && u64(id) >= C::kExperts) places[pair] = -1;
  }
  own = __reduce_add_sync(~0u, own);
  if (lane == 0) warp_counts[warp] = own;
  __syncthreads();

  int before = 0;
  for (int other = lane; other < expert; other += 32) before += padded(counts[other]);
  const int first_row = __reduce_add_sync(~0u, before);
  int row = first_row + __reduce_add_sync(~0u, lane < warp ? warp_counts[lane] : 0);
#pragma unroll 4
  for (int first = begin; first < end; first += 32) {
    const int pair = first + lane;
    const bool chosen = pair < end && load_index<C::kWideIds>(ids, pair) == expert;
    const u32 choosers = __ballot_sync(~0u, chosen);
    const int place = row + __popc(choosers & ((1u << lane) - 1));
    if (chosen) groups[place] = expert, sources[place] = pair / C::kTopK, places[pair] = place;
    row += __popc(choosers);
  }

  const int last_row = expert == C::kExperts - 1 ? rows : first_row + padded(counts[expert]);
  for (int spare = first_row + counts[expert] + threadIdx.x; spare < last_row; spare += kThreads)
    groups[spare] = sources[spare] = -1;
  if (expert == C::kExperts - 1)
    progress->reset((first_row + padded(counts[expert])) / C::kAlignment);
}

}  // namespace graphpdl
