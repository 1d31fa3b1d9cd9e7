// results[row] = activation(x[sources[row]] × gate_up[e]ᵀ) × down[e]ᵀ, where e is groups[row]: both
// grouped GEMMs in one persistent kernel, for experts that have some dozens of rows at most. Each
// product may have a bias for each expert.
//
// A tile of down starts once its run's tiles of gate_up are in `inner`. Their tickets are lower, so
// CTAs that are running hold them, and none waits for a CTA that has yet to start.
// Before its wait it only prefetches into L2. moe/sm90/shape.cuh explains the tiling.
#pragma once

#include <graphpdl/moe/sm90/loads.cuh>
#include <graphpdl/moe/sm90/product.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// These change time and never values.
struct TilePacing {
  float trigger_share;  // Trigger once this share of the tickets is drawn; above 1, never.
  int early_pieces;     // Of the first experts' gate_up, which each CTA may prefetch,
  int early_cycles;     // this far apart.
};

constexpr int kEarlyPieceBytes = 4096;

// What a ticket stands for.
template <class C>
struct Ticket {
  bool is_down;
  int run, tile;

  __device__ __forceinline__ Ticket(u32 ticket, u32 runs) {
    constexpr u32 kFirst = C::GateUp::kTiles, kSecond = C::Down::kTiles;
    const u32 later = ticket - runs * kFirst;
    is_down = ticket >= runs * kFirst;
    run = is_down ? later / kSecond : ticket / kFirst;
    tile = is_down ? later % kSecond : ticket % kFirst;
  }
};

// Memory would stand idle while the tokens are routed, and among many some choose the first
// experts.
__device__ __forceinline__ void prefetch_first_experts(const u8* gate_up, const TilePacing& pacing,
                                                       const Barrier& first_stage) {
  const u32 began = clock();
#pragma unroll 1
  for (int piece = 0; piece < pacing.early_pieces; ++piece) {
    do {
      if (first_stage.has_passed(0)) return;
    } while (u32(clock()) - began < piece * pacing.early_cycles);
    early_prefetch_bytes(gate_up + (piece * gridDim.x + blockIdx.x) * kEarlyPieceBytes,
                         kEarlyPieceBytes, evict_normal_policy());
  }
}

template <class C>
__device__ __forceinline__ void load_tiles(ExpertRing<C>& ring, Progress* progress,
                                           const int* groups, const int* sources,
                                           const ProductInputs& gate_up, const ProductInputs& down,
                                           float trigger_share) {
  TileLoader<C> loader(ring, progress);
  const int runs = progress->runs(), tickets = runs * (C::GateUp::kTiles + C::Down::kTiles);
  for (int ticket; (ticket = loader.ticket()) < tickets;) {
    if (ticket >= trigger_share * tickets) trigger();
    const Ticket<C> its(ticket, runs);
    const int row = its.run * kRunRows + threadIdx.x % 32;
    const int expert = __ldcg(groups + its.run * kRunRows), source = __ldcg(sources + row);
    if (its.is_down) progress->await_inner_tiles(its.run, C::GateUp::kTiles);
    const int rows = __popc(__ballot_sync(~0u, source >= 0));
    if (its.is_down)
      loader.template load<typename C::Down>(ticket, its.tile, {expert, rows, row}, down);
    else
      loader.template load<typename C::GateUp>(ticket, its.tile, {expert, rows, source}, gate_up);
  }
  if (trigger_share <= 1) trigger();
  loader.close();
}

template <class C>
__device__ __forceinline__ void multiply_tiles(ExpertRing<C>& ring, Progress* progress,
                                               const int* groups, const bf16* gate_up_bias,
                                               const bf16* down_bias, const RowsToWrite& inner,
                                               const RowsToWrite& results) {
  TileProduct<C> product(ring);
  const int runs = uniform(progress->runs());
  for (TileName name; uniform((name = product.next_tile()).rows) > 0;) {
    const Ticket<C> its(uniform(name.ticket), runs);
    const i64 first_row = its.run * kRunRows;
    const i64 expert = C::GateUp::kBias || C::Down::kBias ? __ldcg(groups + first_row) : 0;
    if (its.is_down) {
      product.template run<typename C::Down, Bf16>(its.tile, first_row, name.rows,
                                                   down_bias + expert * C::Down::kRows, results);
    } else {
      product.template run<typename C::GateUp, typename C::Down::Operand>(
          its.tile, first_row, name.rows, gate_up_bias + expert * C::GateUp::kRows, inner);
      if (threadIdx.x == 0) progress->count_inner_tile(its.run);
    }
  }
}

// Its registers leave room on the SM for the kernels that route the tokens.
template <class C>
__global__ void __launch_bounds__(kConsumerThreads + 32, 2)
    moe_experts(const __grid_constant__ TensorMap gate_up, const u8* gate_up_values,
                const float* gate_up_scales, const __grid_constant__ TensorMap down,
                const float* down_scales, const u8* x, i64 x_row_bytes, const float* x_scales,
                i64 x_scale_pitch, const int* groups, const int* sources, Progress* progress,
                u8* inner, float* inner_scales, i64 inner_scale_pitch, u8* results,
                const TilePacing pacing, const bf16* gate_up_bias, const bf16* down_bias) {
  constexpr i64 kInnerBytes = C::Down::kRowBytes, kResultBytes = C::Down::kOutputs * sizeof(bf16);
  static_assert(sizeof(ExpertRing<C>) <= C::kSharedBytes);
  extern __shared__ __align__(1024) u8 shared[];
  auto& ring = *reinterpret_cast<ExpertRing<C>*>(shared);
  if (pacing.trigger_share == 0) trigger();
  if (threadIdx.x < C::kStages) {
    ring.filled[threadIdx.x].init(TileLoader<C>::kArrivals);
    ring.emptied[threadIdx.x].init(kConsumerThreads);
    early_prefetch_map(threadIdx.x % 2 ? down : gate_up);
  }
  publish_barriers();
  __syncthreads();
  if (threadIdx.x == 0) prefetch_first_experts(gate_up_values, pacing, ring.filled[0]);
  __syncwarp();
  wait();

  if (uniform(threadIdx.x) >= kConsumerThreads)
    load_tiles(ring, progress, groups, sources,
               {gate_up, gate_up_scales, {x, x_row_bytes, x_scales, x_scale_pitch}},
               {down, down_scales, {inner, kInnerBytes, inner_scales, inner_scale_pitch}},
               pacing.trigger_share);
  else
    multiply_tiles(ring, progress, groups, gate_up_bias, down_bias,
                   {inner, kInnerBytes, inner_scales, inner_scale_pitch}, {results, kResultBytes});
}

}  // namespace graphpdl
