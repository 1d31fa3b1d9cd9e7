// y = activation(norm(x) × weightᵀ + bias) + residual, for a few tokens at the speed of memory.
//
// Before its wait it copies `weight` and `scales` to shared memory, unless pacing.early is 0, and
// prefetches into L2. One warp streams the weights, eight multiply, and one finds the norm.
// linear_shape.cuh explains the tiling.
#pragma once

#include <graphpdl/linear_epilogue.cuh>
#include <graphpdl/linear_operand.cuh>
#include <graphpdl/linear_product.cuh>
#include <graphpdl/linear_weights.cuh>

namespace graphpdl {

template <class S>
__device__ __forceinline__ void init_barriers(typename S::Shared& shared) {
  const int lane = threadIdx.x % 32;
  if (lane < S::kStages) {
    shared.filled[lane].init(WeightStream<S>::kArrivals);
    shared.emptied[lane].init(kMathWarps);
  }
  if (lane == 0) {
    shared.partials_sent.init(Epilogue<S>::kSentArrivals);
    shared.partials_read.init(Epilogue<S>::kReadArrivals);
    shared.squares_sent.init(1);
    shared.rms_known.init(1);
  }
  publish_barriers();
  __syncwarp();
}

// Brings the vectors that this block reads after its wait into L2.
template <class S>
__device__ __forceinline__ void prefetch_vectors(const LinearWork<S>& work, const bf16* gain,
                                                 const bf16* bias) {
  const auto prefetch = [](const bf16* vector, int first, int end) {
    for (int i = first + 32 * threadIdx.x; i < end; i += 32 * kMathThreads) early_prefetch(vector + i);
  };
  if constexpr (S::kNorm)
    prefetch(gain, work.first_block(0) * S::kBlockColumns,
             least(S::kColumns, work.first_block(S::kSteps) * S::kBlockColumns));
  if constexpr (S::kBias)
    for (int half = 0; half < S::kHalves; ++half)
      prefetch(bias + half * S::kOutputs, work.first_tile * S::kTileOutputs,
               least(S::kOutputs, (work.first_tile + work.tiles) * S::kTileOutputs));
}

template <class Config>
__global__ void __launch_bounds__(kMathThreads + 64, Config::kMinBlocks)
    linear(const __grid_constant__ TensorMap weight, const float* scales, const bf16* gain,
           const bf16* bias, const bf16* x, i64 x_stride, const bf16* residual, i64 residual_stride,
           bf16* y, i64 y_stride, int tokens, float eps, const __grid_constant__ Pacing pacing) {
  using S = LinearShape<Config>;
  using StartBarrier = NamedBarrier<3, kMathThreads + 64>;
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *static_cast<typename S::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  const LinearWork<S> work(tokens);
  const u32 warp = uniform(threadIdx.x / 32);

  if (warp == kMathWarps) {
    if (pacing.trigger_unasked >= work.stages()) trigger();
    early_prefetch_map(weight);
    init_barriers<S>(shared);
    S::kSplit > 1 ? arrive_at_cluster() : StartBarrier::arrive();
    WeightStream<S>(shared, work, weight, scales, pacing).run();
    if (S::kSplit > 1) await_cluster();
    return;
  }
  STAMP(0);
  if (S::kTrace && threadIdx.x == 0) { u32 sm; asm("mov.u32 %0, %%smid;" : "=r"(sm)); pacing.stamps[blockIdx.x * 16 + 15] = sm; }
  S::kSplit > 1 ? (arrive_at_cluster(), await_cluster()) : StartBarrier::sync();
  if (warp > kMathWarps) {
    if constexpr (S::kNorm) find_inverse_rms<S>(shared, work.rank, eps);
    return;
  }

  OperandLoader<S> operand(shared, work, {x, x_stride}, gain);
  Epilogue<S> epilogue(shared, work, warp, bias, {residual, residual_stride}, {y, y_stride});
  const Product<S> product(shared, warp);
  if (pacing.early) prefetch_vectors(work, gain, bias);
  if (threadIdx.x == 0) {
    if (pacing.flags & 1) early_prefetch(x);
    if (pacing.flags & 2) early_prefetch(y);
    if (S::kResidual && pacing.flags & 2) early_prefetch(residual);
  }
  wait();
  STAMP(1);
  if (work.stages() <= pacing.trigger_unused) trigger();

  const auto load_panel = [&](int tile, int panel) {
    operand.load(panel);
    if (S::kNorm && tile == 0 && panel == S::kPanels - 1) operand.report_squares();
    MathBarrier::sync();
  };
  epilogue.prepare(0);
  if constexpr (S::kPanels == 1) load_panel(0, 0);
  STAMP(2);
#pragma unroll 1
  for (int tile = 0; tile < work.tiles; ++tile) {
    float sums[S::kWidth / 2] = {};
#pragma unroll 1
    for (u32 step = 0; step < S::kSteps; step += S::kBatch) {
      if (S::kPanels > 1 && step % S::kPanelSteps == 0) {
        MathBarrier::sync();
        load_panel(tile, step / S::kPanelSteps);
      }
      const int stage = tile * S::kSteps + step;
      product.add(stage, S::kPanels > 1 ? step % S::kPanelSteps : step, sums);
      if (work.stages() - stage - S::kBatch <= pacing.trigger_unused) trigger();
    }
    STAMP(3);
    epilogue.finish(tile, sums);
    if (tile + 1 < work.tiles) epilogue.prepare(tile + 1);
  }
  STAMP(4);
}

}  // namespace graphpdl
