// Joins the partials of the units that workers of `attention_prefill` shared, in their keys' order.
//
// It touches nothing before its wait. Each cut has as many CTAs as a worker. Those whose cuts are
// within one unit deal out its queries, and a warp takes a query.
#pragma once

#include <graphpdl/attention/prefill/tiles.cuh>

namespace graphpdl {

constexpr int kMergeWarps = 32;

// Four columns of a query's result. Partials are read kBatch at a time, to wait less for memory.
template <class S>
__device__ __forceinline__ uint2 merged_columns(const PartialQuery<S::kSize>* partials,
                                                const Cut& cut, int column, const Ending<S>& ending,
                                                int row, int head) {
  constexpr int kBatch = 6;
  float sums[4] = {}, peak = kNoScore, total = 0;
  for (int first = cut.first_worker; first <= cut.last_worker; first += kBatch) {
    float4 values[kBatch];
    float2 states[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int worker = first + i;
      const auto& partial = partials[partial_place(worker, worker == cut.first_worker) *
                                     kCtaQueries<S> * S::kCluster];
      values[i] = {}, states[i] = {kNoScore, 0};
      if (worker > cut.last_worker) continue;
      values[i] = __ldcg(reinterpret_cast<const float4*>(partial.values + column));
      states[i] = __ldcg(reinterpret_cast<const float2*>(&partial.peak));
    }
    const float old_peak = peak;
    for (const float2& state : states) peak = fmaxf(peak, state.x);
    const float decay = power_of_two(old_peak - peak);
    total *= decay;
    for (float& sum : sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = power_of_two(states[i].x - peak);
      total += weight * states[i].y;
      sums[0] += weight * values[i].x, sums[1] += weight * values[i].y;
      sums[2] += weight * values[i].z, sums[3] += weight * values[i].w;
    }
  }
  const float sink = S::kHasSinks ? ending.sink_of(head) : 0;
  const uint2 gates =
      S::kGated ? __ldcg(reinterpret_cast<const uint2*>(ending.gate_of(row, head) + column))
                : uint2{};
  const float share = reciprocal(Ending<S>::with_sink(total, peak, sink));
  return {Ending<S>::pair(sums[0] * share, sums[1] * share, gates.x),
          Ending<S>::pair(sums[2] * share, sums[3] * share, gates.y)};
}

template <class S>
__global__ void __launch_bounds__(32 * kMergeWarps)
    attention_merge(const PartialQuery<S::kSize>* partials, Cut* plan, const int* positions,
                    bf16* y, i64 y_stride, bool triggers, const void* sinks, const bf16* gates,
                    i64 gate_stride) {
  const Ending<S> ending{sinks, gates, gate_stride};
  if (triggers) trigger();
  wait();
  const Cut cut = plan[blockIdx.x];
  if (cut.step == 0) return;
  const QueryTile tile = Plan{plan, int(gridDim.x)}.tiles()[cut.unit / S::kKvHeads];
  const int workers = cut.last_worker - cut.first_worker, rank = blockIdx.x - cut.first_worker - 1;
  for (int i = (blockIdx.y * kMergeWarps + threadIdx.x / 32) * workers + rank; i < tile.count;
       i += S::kCluster * kMergeWarps * workers) {
    const int position = positions[(tile.first + i) / S::kGroup];
    bf16* target = y + Queries<S>::offset(tile.first + i, cut.unit % S::kKvHeads, y_stride);
    const int head = Queries<S>::head_of(tile.first + i, cut.unit % S::kKvHeads);
    for (int column = threadIdx.x % 32 * 4; column < S::kSize; column += 128) {
      const uint2 result =
          merged_columns<S>(partials + i, cut, column, ending, (tile.first + i) / S::kGroup, head);
      if (position >= 0) *reinterpret_cast<uint2*>(target + column) = result;
    }
  }
}

}  // namespace graphpdl
