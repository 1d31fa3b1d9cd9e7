// y = activation(norm(x) × weightᵀ + bias) + residual, for a few tokens at memory bandwidth.
//
// Before its wait it copies `weight`, `scales` and the norm's weights to shared memory, as far as
// `pacing` allows, and prefetches `bias` and more of `weight` into L2. A producer warp loads the
// weights by TMA, eight consumer warps multiply, and one warp finds the norm. linear/sm90/shape.cuh
// explains the tiling. `joined_linear` is the same kernel for a weight in parts, and for other
// norms.
#pragma once

#include <graphpdl/common/sm90/registers.cuh>
#include <graphpdl/linear/sm90/epilogue.cuh>
#include <graphpdl/linear/sm90/operand.cuh>
#include <graphpdl/linear/sm90/product.cuh>
#include <graphpdl/linear/sm90/weights.cuh>

namespace graphpdl {

template <class S>
__device__ __forceinline__ void init_barriers(typename S::Shared& shared, int rank) {
  const int lane = threadIdx.x % 32;
  if (lane < S::kStages) {
    shared.filled[lane].init(WeightStream<S>::kArrivals);
    shared.emptied[lane].init(kMathThreads);
  }
  if (lane == 0) {
    shared.partials_sent.init(1);
    shared.partials_read.init(Epilogue<S>::read_arrivals(rank));
    shared.squares_found.init(kMathThreads);
    shared.squares_sent.init(1);
    shared.rms_known.init(32);
    shared.waited.init(1);
  }
  publish_barriers();
  __syncwarp();
}

// Brings this CTA's biases into L2.
template <class S>
__device__ __forceinline__ void prefetch_bias(const LinearWork<S>& work, Parts<S, bf16> biases) {
  const int end = least(S::kOutputs, (work.first_tile + work.tiles) * S::kTileOutputs);
  for (int i = work.first_tile * S::kTileOutputs + 16 * threadIdx.x; i < end;
       i += 16 * kMathThreads)
    for (int half = 0; half < S::kHalves; ++half)
      if (const bf16* bias = bias_of(biases, half, i); S::kParts == 1 || bias)
        early_prefetch(bias + half * S::kOutputs + i);
}

// The eight consumer warps, which prepare the operand, multiply and run the epilogue.
template <class S>
__device__ __forceinline__ void run_math_warp(typename S::Shared& shared, const LinearWork<S>& work,
                                              const Pacing& pacing, OperandLoader<S> operand,
                                              const Product<S> product, Epilogue<S> epilogue) {
  if (!pacing.early_gain) wait();
  operand.load_gain(0);
  wait();
  if (work.stages() <= pacing.trigger_unconsumed) trigger();
  if (threadIdx.x == kMathThreads - 1) shared.waited.arrive();

  const auto load_panel = [&](int tile, int panel) {
    operand.load(panel, S::kCentered && tile + panel == 0);
    if (S::kLateNorm && tile == 0 && panel == S::kPanels - 1) operand.report_squares();
    MathBarrier::sync();
  };
  epilogue.prepare(0);
  if constexpr (S::kPanels == 1) load_panel(0, 0);
#pragma unroll 1
  for (int tile = 0; tile < work.tiles; ++tile) {
    float sums[S::kWidth / 2] = {};
#pragma unroll 1
    for (u32 step = 0; step < S::kSteps; step += S::kBatch) {
      if (S::kPanels > 1 && step % S::kPanelSteps == 0) {
        MathBarrier::sync();
        if (tile + step > 0) operand.load_gain(step / S::kPanelSteps);
        load_panel(tile, step / S::kPanelSteps);
      }
      const int stage = tile * S::kSteps + step;
      product.add(stage, S::kPanels > 1 ? step % S::kPanelSteps : step, sums);
      if (work.stages() - stage - S::kBatch <= pacing.trigger_unconsumed) trigger();
      // The tile before is finished late, so that its sums travel while this one is multiplied.
      if (tile > 0 && step == 0) epilogue.finish(tile - 1), epilogue.prepare(tile);
    }
    epilogue.send_sums(tile, sums);
  }
  epilogue.finish(work.tiles - 1);
}

// Started early, two CTAs of one launch would share an SM and leave another empty. With kBallast
// a CTA has spare warps, and so takes over half of an SM's registers as it is placed. They
// exit at once, which frees their registers for the next kernel.
template <class S>
__device__ __forceinline__ void run_linear(Parts<S, TensorMap> maps, Parts<S, float> scales,
                                           NormWeights norm, Parts<S, bf16> biases,
                                           Rows<const bf16> x, Rows<const bf16> residual,
                                           Rows<bf16> y, int tokens, const Pacing& pacing) {
  using StartBarrier = NamedBarrier<3, kMathThreads + 64>;
  constexpr int kProducerWarp = kMathWarps, kNormWarp = kMathWarps + 1;
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared =
      *static_cast<typename S::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  const LinearWork<S> work(tokens);
  const u32 warp = uniform(threadIdx.x / 32);

  if (warp == kProducerWarp) {
    if (pacing.trigger_unissued >= work.stages()) trigger();
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) early_prefetch_map(*maps[part]);
    init_barriers<S>(shared, work.rank);
    S::kSplit > 1 ? arrive_at_cluster() : StartBarrier::arrive();
    WeightStream<S>(shared, work, maps, scales, pacing).run();
    if (S::kSplit > 1) await_cluster();
    return;
  }
  if (S::kSplit > 1) arrive_at_cluster();
  if (warp > kNormWarp) {
    if constexpr (S::kBallast) claim_all_registers(tokens < 0);
    return;
  }
  S::kSplit > 1 ? await_cluster() : StartBarrier::sync();
  if (warp == kNormWarp) {
    if constexpr (S::kLateNorm) find_inverse_rms<S>(shared, work.rank, norm.eps);
    return;
  }
  if (S::kBias && pacing.early) prefetch_bias(work, biases);
  run_math_warp<S>(shared, work, pacing, {shared, work, x, norm}, {shared, warp},
                   {shared, work, warp, biases, residual, y});
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    linear(const __grid_constant__ TensorMap weight, const float* scales, const bf16* gain,
           const bf16* bias, const bf16* x, i64 x_stride, const bf16* residual, i64 residual_stride,
           bf16* y, i64 y_stride, int tokens, float eps, const __grid_constant__ Pacing pacing) {
  run_linear<LinearShape<Config>>({&weight}, {scales}, {gain, nullptr, 0, eps}, {bias},
                                  {x, x_stride}, {residual, residual_stride}, {y, y_stride}, tokens,
                                  pacing);
}

// An entry of its own, so that `linear` has no more parameters to pass. A part's bias may be null.
template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    joined_linear(const __grid_constant__ TensorMap weight,
                  const __grid_constant__ TensorMap weight_2,
                  const __grid_constant__ TensorMap weight_3, const float* scales,
                  const float* scales_2, const float* scales_3, const bf16* gain,
                  const bf16* norm_bias, const bf16* bias, const bf16* bias_2, const bf16* bias_3,
                  const bf16* x, i64 x_stride, const bf16* residual, i64 residual_stride, bf16* y,
                  i64 y_stride, int tokens, float eps, float gain_offset,
                  const __grid_constant__ Pacing pacing) {
  run_linear<LinearShape<Config>>({&weight, &weight_2, &weight_3}, {scales, scales_2, scales_3},
                                  {gain, norm_bias, gain_offset, eps}, {bias, bias_2, bias_3},
                                  {x, x_stride}, {residual, residual_stride}, {y, y_stride}, tokens,
                                  pacing);
}

}  // namespace graphpdl
