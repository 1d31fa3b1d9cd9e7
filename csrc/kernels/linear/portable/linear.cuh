// `linear` on cp.async and mma.sync, for every format, card and number of tokens.
// linear/portable/shape.cuh explains the tiling.
//
// With kExperts weight and bias are stacks, and each block of tokens meets the expert that `groups`
// names for its first row, or none for -1. With kGathers, `sources` names each token's row of x.
//
// Before its wait it copies the weight's scales and up to `early` stages of its values to shared
// memory, with `groups` as a guess, and prefetches `gain` and `bias` into L2. It triggers once it
// has done `trigger_after` stages, or at entry for -1.
#pragma once

#include <graphpdl/common/ballast.cuh>
#include <graphpdl/linear/portable/exceptions.cuh>
#include <graphpdl/linear/portable/outputs.cuh>
#include <graphpdl/linear/portable/product.cuh>

namespace graphpdl {

// Gives the CTA's expert once the wait has ended, with its weights on their way. A warp copies only
// its own share, so one that has guessed wrong starts over by itself.
template <class S>
__device__ __forceinline__ int start_expert(PortableMemory<S>& memory, const PortableWork<S>& work,
                                            const WeightTensors& tensors, const int* group,
                                            int early) {
  for (int guess = uniform(early_guess(group));; early = 0) {
    if (u32(guess) < S::kExperts) PortableWeights<S>(memory, work, tensors, guess).start(early);
    wait();
    const int expert = early ? uniform(__ldcg(group)) : guess;
    if (expert == guess) return expert;
    await_copies<0>();
    guess = expert;
  }
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    portable_linear(const u8* values, const u8* highs, const void* scales, const u8* zeros,
                    const int* starts, const Exception* exceptions, i64 capacity, const bf16* gain,
                    const bf16* bias, const bf16* x, i64 x_stride, const int* groups,
                    const int* sources, const bf16* residual, i64 residual_stride, bf16* y,
                    i64 y_stride, float2* parts, u64* tickets, int tokens, float eps, int early,
                    int trigger_after) {
  using S = PortableShape<Config>;
  using AllWarps = NamedBarrier<1, S::kThreads>;
  using WithExceptions = NamedBarrier<3, S::kThreads + 32 * kExceptionWarps * S::kHasExceptions>;
  static_assert(sizeof(PortableMemory<S>) <= S::kSharedBytes);
  extern __shared__ __align__(1024) u8 shared[];
  auto& memory = *reinterpret_cast<PortableMemory<S>*>(shared);
  const PortableWork<S> work(tokens);
  if (S::kBlocks && work.tokens <= 0) return;

  if (work.warp >= S::kWarps + kExceptionWarps * S::kHasExceptions)
    return be_ballast<S::kBallast ? S::kRegisters : 0>(tokens < 0);
  if constexpr (S::kHasExceptions)
    if (work.warp >= S::kWarps) {
      if (S::kExperts || early == 0) wait();
      const i64 expert = S::kExperts ? __ldcg(groups + work.first_token) : 0;
      if (expert < 0) return;
      ExceptionSums<S> sums(memory, work, starts + expert * (S::kRows + 1),
                            exceptions + expert * capacity);
      wait();
      const int source = work.source_of(sums.token(), sources);
      sums.add_all(source < 0 ? nullptr : x + source * x_stride, gain);
      return WithExceptions::arrive();
    }

  if (trigger_after < 0) trigger();
  PortableOperand<S>::early_prefetch_gain(gain, work);
  for (int half = 0; S::kBias && !S::kExperts && half < 2; ++half)
    if (int(8 * threadIdx.x) < work.pairs(half))
      early_prefetch(bias + work.row_of(half, 8 * threadIdx.x));
  const WeightTensors tensors{values, highs, scales, zeros};
  PortableOperand<S> operand(memory, work);
  if (!S::kGathers) operand.find_rows(x, x_stride, sources);
  if (early == 0) wait();
  int expert = 0;
  if constexpr (S::kExperts)
    expert = start_expert(memory, work, tensors, groups + work.first_token, early);
  if (expert < 0) return;
  if constexpr (S::kExperts && S::kBias) bias += i64{expert} * S::kRows;
  const PortableWeights<S> weights(memory, work, tensors, expert);
  if (!S::kExperts) weights.start(early);
  wait();
  if (trigger_after == 0) trigger();

  // The ring's last slot keeps memory busy while x is made ready for all the others.
  if (S::kGathers) operand.find_rows(x, x_stride, sources);
  Stage<S> next;
#pragma unroll
  for (int i = 0; i < S::kAhead; ++i, next.advance()) operand.copy(next);
  operand.copy_gain(gain);
  close_copies();
  PortableOutputs<S> outputs(memory, work, bias, residual, residual_stride);
  const Ticket ticket{tickets + outputs.number()};
  const bool keeps_ticket = S::kSplits > 1 && threadIdx.x == 0;
  const u64 found = keeps_ticket ? ticket.read() : 0;
  if (outputs.kLoadsAhead) outputs.load_addends();
  const auto refill = [&](bool exists) {
    if (exists) weights.early_copy(next), operand.copy(next);
    close_copies();
    next.advance();
  };
  refill(S::kWraps);
  await_copies<1>();
  if (keeps_ticket) ticket.open(found);
  if (S::kNorm) AllWarps::sync();
  Stage<S> stage;
#pragma unroll(S::kTokens* S::kStageColumns > 4096 ? 1 : S::kAhead)
  for (int i = 0; i < S::kAhead; ++i, stage.advance()) operand.prepare(stage);

  PortableProduct<S> product(work, weights, operand);
  stage = {};
#pragma unroll 1
  for (int done = 0; done < S::kAllStages;) {
    if constexpr (S::kWraps)
      if (done >= S::kAhead) await_copies<S::kStages - 2>(), operand.prepare(stage);
    if (S::kWraps || done == 0) AllWarps::sync();
    if (S::kWraps && done > 0) refill(done + S::kAhead < S::kAllStages);
    product.add(stage);
    stage.advance();
    if (S::kPasses > 1 && stage.column == 0) product.finish(stage.pair - S::kPassPairs, memory);
    if (++done == trigger_after) trigger();
  }

  if (S::kSumsInRing) AllWarps::sync();
  if (S::kPasses == 1) product.finish(0, memory);
  operand.report_squares();
  if (!outputs.kLoadsAhead) outputs.load_addends();
  WithExceptions::sync();
  if (S::kSplits == 1 || outputs.is_last(parts, ticket)) outputs.store(parts, y, y_stride, eps);
}

}  // namespace graphpdl
