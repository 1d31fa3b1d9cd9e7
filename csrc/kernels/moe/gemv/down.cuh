// y[token] = residual[token] + shared_inner[token] × shared_downᵀ
//            + Σ weights[token][rank] × (inner[token][rank] × down[expert]ᵀ + biases[expert])
//
// Before its wait it reads `ids`, which may be stale, as a guess at which weights to copy to shared
// memory. It reads them again after the wait, and starts over if any warp has guessed wrong.
#pragma once

#include <graphpdl/common/ballast.cuh>
#include <graphpdl/moe/gemv/stream.cuh>

namespace graphpdl {

// A barrier of the streaming warps, which tells whether any of their threads gave true.
template <class C>
__device__ __forceinline__ bool any_thread(bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, 3, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(u32{vote}), "n"(32 * C::kWarps)
      : "memory");
  return uniform(any);
}

// By the clerk: the runs' weights, and for each output its residual and weighted biases. Only the
// biases' loads wait for the ids.
template <class C>
__device__ __forceinline__ Runs<C> fetch_addends(GemvMemory<C>& memory, int id, float ranks_weight,
                                                 const bf16* biases, const bf16* residual) {
  using M = typename C::Stack;
  const u32 lane = threadIdx.x % 32;
#pragma unroll 2
  for (int output = lane; output < M::kCtaOutputs; output += 32) {
    const u32 row = least(M::first_output() + output, M::kRows - 1);
    memory.addends[output] = residual ? widen(load_value(residual + row)) : 0;
  }
  const Runs<C> runs(id);
  const float weight = memory.weights[lane] = __shfl_sync(~0u, ranks_weight, runs.rank(lane));
#pragma unroll 2
  for (int first = 0; M::kBias && first < M::kCtaOutputs; first += 32) {
    const u32 row = least(M::first_output() + first + lane, M::kRows - 1);
    const bool is_own = first + lane < M::kCtaOutputs;
    float sum = is_own ? memory.addends[first + lane] : 0;
#pragma unroll 4
    for (int run = 0; run < runs.count(); ++run) {
      const bf16 bias = load_value(biases + u64{runs.expert(run)} * M::kRows + row);
      sum = fmaf(__shfl_sync(~0u, weight, run), widen(bias), sum);
    }
    if (is_own) memory.addends[first + lane] = sum;
  }
  return runs;
}

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    moe_gemv_down(const u8* values, const void* scales, const u8* zeros, const bf16* biases,
                  const u8* shared_values, const void* shared_scales, const u8* shared_zeros,
                  const bf16* inner, const bf16* shared_inner, const void* ids,
                  const float* weights, const bf16* residual, i64 residual_stride, bf16* y,
                  i64 y_stride, const GemvPacing pacing) {
  using M = typename C::Stack;
  static_assert(sizeof(GemvMemory<C>) <= C::kSharedBytes);
  extern __shared__ __align__(1024) u8 shared[];
  auto& memory = *reinterpret_cast<GemvMemory<C>*>(shared);
  const u32 warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, token = blockIdx.y;
  if (warp > C::kWarps) return be_ballast<C::kBallast ? C::kRegisters : 0>(y_stride < 0);
  const GemvTensors stack{values, scales, zeros},
      common{shared_values, shared_scales, shared_zeros};
  memory.clear_blank();
  const bool is_choice = lane < C::kTopK;
  const u32 first_pair = token * C::kTopK;
  const auto load_choice = [&] {
    return is_choice ? load_id<C::kWideIds>(ids, first_pair + lane) : -1;
  };

  Runs<C> runs(-1);
  if (warp == C::kWarps) {
    wait();
    runs = fetch_addends(memory, load_choice(), is_choice ? __ldcg(weights + first_pair + lane) : 0,
                         biases, residual ? residual + token * residual_stride : nullptr);
  } else {
    if (pacing.early_tasks == 0) wait();
    int guess = is_choice ? early_guess_id<C::kWideIds>(ids, first_pair + lane) : -1;
    runs = Runs<C>(guess);
    GemvStream<C, C::kHasShared, true> stream(memory, warp, runs, stack, common);
#pragma unroll 1
    for (int early = pacing.early_tasks;; early = C::kDepth) {
      stream.start(early);
      wait();
      stream.trigger_if_due(pacing);
      const int id = load_choice();
      if constexpr (C::kHasShared)
        memory.own_operand.template fill<C::kWarps>(
            1, [&](int) { return shared_inner + token * C::Shared::kColumns; });
      memory.operand.template fill<C::kWarps>(runs.count(), [&](int run) {
        return inner + u64{first_pair + runs.rank(run)} * M::kColumns;
      });
      if (!any_thread<C>(id != guess)) break;
      await_copies<0>();
      runs = Runs<C>(guess = id);
    }
    stream.run(pacing);
  }
  WorkingWarps<C>::sync();

  const int count = least(M::kCtaOutputs, M::kRows - M::first_output());
#pragma unroll 1
  for (int output = threadIdx.x; output < count; output += 32 * C::kWarps + 32) {
    float sum = 0;
#pragma unroll 4
    for (int run = 0; run < runs.count(); ++run)
      sum = fmaf(memory.weights[run], memory.sums.total(run, output), sum);
    if constexpr (C::kHasShared) sum += memory.shared_sums.total(0, output);
    store_value(y + token * y_stride + M::first_output() + output,
                to_bf16(sum + memory.addends[output]));
  }
}

}  // namespace graphpdl
