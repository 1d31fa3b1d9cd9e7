// Causal attention over a paged KV cache, with Q norm and RoPE, for rows grouped into sequences:
// the portable kernel, on cp.async and mma.sync.
//
// It touches no global memory before its wait. CTAs are persistent, one on each SM.
// attention/prefill/tiles.cuh explains the tiling, and attention/plan.cuh who does what.
#pragma once

#include <graphpdl/attention/prefill/loader.cuh>
#include <graphpdl/attention/prefill/products.cuh>

namespace graphpdl {

template <class Config>
__global__ void __launch_bounds__(PortablePrefillShape<Config>::kThreads, 1)
    attention_prefill(const bf16* qkv, i64 qkv_stride, const int* positions, const bf16* q_gain,
                      float eps, Rope rope, const float* rope_table, uint4* k_cache, uint4* v_cache,
                      u32 page_count, u32 page_stride, u32 token_stride, u32 head_stride,
                      const Index<Config::kWideTables>* tables, int table_stride, int table_length,
                      const float* k_scale, int k_scale_stride, const float* v_scale,
                      int v_scale_stride, Cut* plan, int window, float scale,
                      PartialQuery<Config::kSize>* partials, bf16* y, i64 y_stride, bool triggers,
                      float norm_offset, float rope_magnitude, float soft_cap, const void* sinks,
                      const bf16* gates, i64 gate_stride) {
  using S = PortablePrefillShape<Config>;
  extern __shared__ __align__(128) u8 memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if (triggers) trigger();
  const int warp = agreed(threadIdx.x / 32);
  const Pages<S> pages{k_cache,     v_cache, page_count,   page_stride, token_stride,
                       head_stride, tables,  table_stride, table_length};
  const PrefillTerms<S> terms{{qkv, qkv_stride, positions},
                              {q_gain,
                               nullptr,
                               eps,
                               find_frequencies<S>(rope, rope_table, shared.frequencies),
                               norm_offset,
                               {},
                               rope_magnitude},
                              window,
                              scale,
                              {k_scale, k_scale_stride},
                              {v_scale, v_scale_stride},
                              y,
                              y_stride,
                              partials,
                              soft_cap,
                              {sinks, gates, gate_stride}};
  StepLoader<S> loader(shared, pages, terms, warp);

  wait();
  loader.start({plan, int(gridDim.x)});
#pragma unroll 1
  for (u32 number = 0; agreed(loader.segment(number).tile.steps); ++number) {
    const Segment& segment = loader.segment(number);
    const bool has_queries = agreed(segment.tile.count > 16 * S::in_part(warp));
    // Where two warps with queries share tensor cores, one multiplies while the other loads.
    const bool loads_last =
        S::kParts > 1 || agreed(segment.tile.count > 16 * (warp + S::kWarps / 2));
    WarpAttention<S> attention(terms);
    if (has_queries) attention.start(segment);
#pragma unroll 1
    for (int i = 0; agreed(i < segment.tile.steps); ++i) {
      const auto& step = loader.next();
      if (!loads_last) loader.refill();
      if (has_queries)
        attention.add(step, (segment.tile.first_step + i) * S::kKeys, loader.meeting());
      if (loads_last) loader.refill();
    }
    if (has_queries) attention.store(segment);
  }
}

}  // namespace graphpdl
