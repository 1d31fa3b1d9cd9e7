// Causal attention of finished queries over a paged KV cache, for rows grouped into sequences.
//
// Before its wait it only prefetches its tensor maps. CTAs are persistent: two consumer warpgroups
// multiply, one warp loads, and up to three relay. attention/sm90/shape.cuh explains the tiling,
// and plan.cuh beside it who does what.
#pragma once

#include <graphpdl/attention/sm90/consumer.cuh>
#include <graphpdl/attention/sm90/loads.cuh>
#include <graphpdl/common/sm90/registers.cuh>

namespace graphpdl {

template <class S>
__device__ __forceinline__ void init_prefill_barriers(typename S::Shared& shared) {
  const int ring = threadIdx.x % 2, slot = threadIdx.x / 2, relay = 32 * S::kRelayWarps;
  if (slot < S::kLoadStages) shared.landed[ring][slot].init(1), shared.vacated[ring][slot].init(relay);
  if (slot < S::kStages) {
    shared.filled[ring][slot].init(S::kWidens || ring == kValueRing ? relay : 1);
    shared.emptied[ring][slot].init(S::kConsumers);
  }
  publish_barriers();
}

template <class Config>
__global__ void __maxnreg__(168)
    prefill(const __grid_constant__ TensorMap k_cache, const __grid_constant__ TensorMap v_cache,
            const bf16* queries, const int* positions, const Index<Config::kWideTables>* tables,
            i64 table_stride, int table_length, Cut* plan, int window, float scale,
            const float* k_scale, const float* v_scale, bf16* y, i64 y_stride,
            PartialQuery<Config::kSize>* partials, int triggers) {
  using S = PrefillShape<Config>;
  extern __shared__ __align__(1024) u8 memory[];
  // Through `uniform`, or the compiler would find this address afresh at every use.
  void* base = __cvta_shared_to_generic(uniform(shared_address(memory)));
  auto& shared = *static_cast<typename S::Shared*>(base);
  const Queries<S> finished{queries, positions};
  const Segments<S> segments({plan, int(gridDim.x)});
  const int warp = uniform(threadIdx.x / 32), producer = warp - S::kConsumers / 32;

  if (triggers) trigger();
  if (warp == 0) init_prefill_barriers<S>(shared);
  if (producer == 0) early_prefetch_map(k_cache), early_prefetch_map(v_cache);
  __syncthreads();

  if (producer < 0) {
    grow_registers<S::kConsumerRegisters>();
    wait();
    Consumer<S>(shared, {finished, window, scale, k_scale, v_scale, y, y_stride, partials}, warp / 4)
        .run(segments);
    return;
  }
  shrink_registers<S::kProducerRegisters>();
  wait();
  if (producer == 0)
    CacheLoader<S>(shared, k_cache, v_cache, {tables, table_stride, table_length}, finished, window)
        .run(segments);
  else if (producer <= S::kRelayWarps)
    Relay<S>(shared, producer - 1).run(segments);
}

}  // namespace graphpdl
