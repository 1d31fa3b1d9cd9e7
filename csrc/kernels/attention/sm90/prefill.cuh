// Causal attention over a paged KV cache, with Q norm and RoPE, for rows grouped into sequences.
//
// Before its wait it only prefetches its tensor maps. CTAs are persistent: two consumer warpgroups
// multiply, one warp loads, and up to three relay. attention/prefill/tiles.cuh explains the
// tiling, and attention/plan.cuh who does what.
#pragma once

#include <graphpdl/attention/sm90/consumer.cuh>
#include <graphpdl/attention/sm90/loads.cuh>
#include <graphpdl/common/sm90/registers.cuh>

namespace graphpdl {

template <class S>
__device__ __forceinline__ void init_prefill_barriers(typename S::Shared& shared) {
  const int ring = threadIdx.x % 2, slot = threadIdx.x / 2, relay = 32 * S::kRelayWarps;
  if (slot < S::kLoadStages)
    shared.landed[ring][slot].init(1), shared.vacated[ring][slot].init(relay),
        shared.partner_ready[ring][slot].init(1);
  if (slot < S::kStages) {
    shared.filled[ring][slot].init(S::kWidens || ring == kValueRing ? relay : 1);
    shared.emptied[ring][slot].init(S::kConsumers);
  }
  publish_barriers();
}

template <class Config>
__global__ void __maxnreg__(168)
    attention_prefill(const bf16* qkv, i64 qkv_stride, const int* positions, const bf16* q_gain,
                      float eps, Rope rope, const float* rope_table,
                      const __grid_constant__ TensorMap k_cache,
                      const __grid_constant__ TensorMap v_cache, u32 page_count,
                      const Index<Config::kWideTables>* tables, int table_stride, int table_length,
                      const float* k_scale, int k_scale_stride, const float* v_scale,
                      int v_scale_stride, Cut* plan, int window, float scale,
                      PartialQuery<Config::kSize>* partials, bf16* y, i64 y_stride, bool triggers,
                      float norm_offset, float rope_magnitude, float soft_cap, const void* sinks,
                      const bf16* gates, i64 gate_stride) {
  using S = PrefillShape<Config>;
  extern __shared__ __align__(1024) u8 memory[];
  // Through `uniform`, or the compiler would find this address afresh at every use.
  void* base = __cvta_shared_to_generic(uniform(shared_address(memory)));
  auto& shared = *static_cast<typename S::Shared*>(base);
  const Queries<S> queries{qkv, qkv_stride, positions};
  const Segments<S> segments({plan, int(gridDim.x / S::kCluster)});
  const int warp = uniform(threadIdx.x / 32), producer = warp - S::kConsumers / 32;

  if (triggers) trigger();
  if (warp == 0) init_prefill_barriers<S>(shared);
  if (producer == 0) early_prefetch_map(k_cache), early_prefetch_map(v_cache);
  const HeadRecipe recipe{q_gain,        nullptr,
                          eps,           find_frequencies<S>(rope, rope_table, shared.frequencies),
                          norm_offset,   {},
                          rope_magnitude};
  __syncthreads();
  if constexpr (S::kCluster > 1) arrive_at_cluster(), await_cluster();

  if (producer < 0) {
    grow_registers<S::kConsumerRegisters>();
    wait();
    Consumer<S>(shared,
                {queries,
                 recipe,
                 window,
                 scale,
                 {k_scale, k_scale_stride},
                 {v_scale, v_scale_stride},
                 y,
                 y_stride,
                 partials,
                 soft_cap,
                 {sinks, gates, gate_stride}},
                warp / 4)
        .run(segments);
    return;
  }
  shrink_registers<S::kProducerRegisters>();
  wait();
  if (producer == 0)
    CacheLoader<S>(shared, k_cache, v_cache,
                   {.count = page_count,
                    .tables = tables,
                    .table_stride = table_stride,
                    .table_length = table_length},
                   queries, window)
        .run(segments);
  else if (producer <= S::kRelayWarps)
    Relay<S>(shared, producer - 1).run(segments);
}

}  // namespace graphpdl
