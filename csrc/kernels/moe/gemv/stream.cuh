// A warp's stream of tasks, through a ring of its own that cp.async fills.
#pragma once

#include <graphpdl/moe/gemv/task.cuh>

namespace graphpdl {

struct Nothing {};

template <bool kExists, class T>
struct OnlyIf {
  using Type = T;
};
template <class T>
struct OnlyIf<false, T> {
  using Type = Nothing;
};

template <class C>
struct GemvMemory {
  using Stack = typename C::Stack;
  using Shared = typename C::Shared;
  // In gate_up all experts meet the same row, so those of one format share it.
  static constexpr bool kSharedHasOperand =
      C::kHasShared && (C::kIsDown || !kIs<typename Stack::Format, typename Shared::Format>);

  alignas(128) u8 ring[C::kWarps][C::kDepth][most(Stack::kSlotBytes, Shared::kSlotBytes)];
  alignas(128) uint4 blank[64];
  GemvOperand<Stack, C::kIsDown ? C::kTopK : 1> operand;
  typename OnlyIf<kSharedHasOperand, GemvOperand<Shared, 1>>::Type own_operand;
  GemvSums<Stack, C::kTopK, C::kWarps> sums;
  typename OnlyIf<C::kHasShared, GemvSums<Shared, 1, C::kWarps>>::Type shared_sums;
  // The rest come from the clerk.
  bf16 biases[C::kIsDown ? 1 : C::kTopK][Stack::kHalves][Stack::kCtaOutputs];  // Of gate_up.
  float addends[C::kIsDown ? Stack::kCtaOutputs : 1];  // All that down adds to its products.
  float weights[32];
  int ids[32];

  __device__ __forceinline__ auto& shared_operand() {
    if constexpr (kSharedHasOperand)
      return own_operand;
    else
      return operand;
  }
};

template <class C>
class GemvStream {
  using Stack = typename C::Stack;
  using Shared = typename C::Shared;

 public:
  __device__ __forceinline__ GemvStream(GemvMemory<C>& memory, u32 warp, const GemvTensors& stack,
                                        const GemvTensors& shared)
      : memory_(memory), warp_(warp), stack_(stack), shared_(shared) {
    if (threadIdx.x < 64) memory.blank[threadIdx.x] = {};
  }

  static __device__ __forceinline__ int shared_tasks() {
    return C::kHasShared && Shared::has_work() ? Shared::kTasks : 0;
  }

  static __device__ __forceinline__ int all_tasks(const Runs<C>& runs) {
    return shared_tasks() + (Stack::has_work() ? runs.count() * Stack::kTasks : 0);
  }

  // Fills the ring with the warp's first tasks of a range, of which `early` come before the wait.
  __device__ __forceinline__ void start(const Runs<C>& runs, int first, int end, int early) const {
#pragma unroll 1
    for (int slot = 0; slot < C::kDepth; ++slot) {
      if (slot == early) wait();
      request(runs, first + warp_ + slot * C::kWarps, end, slot);
    }
  }

  // Follows `start` for the same range. It triggers on reaching the task `trigger_at`.
  __device__ __forceinline__ void run(const Runs<C>& runs, int first, int end, int trigger_at) {
    u32 slot = 0;
#pragma unroll 1
    for (int task = first + warp_; task < end; task += C::kWarps) {
      if (task >= trigger_at) trigger();
      await_copies<C::kDepth - 1>();
      const auto refill = [&] { request(runs, task + C::kDepth * C::kWarps, end, slot); };
      if (task >= shared_tasks()) {
        const u32 number = task - shared_tasks(), run = number / Stack::kTasks;
        add(number % Stack::kTasks, slot, refill, memory_.operand, memory_.sums, run);
      } else if constexpr (C::kHasShared) {
        add(task, slot, refill, memory_.shared_operand(), memory_.shared_sums, 0);
      }
      slot = slot + 1 == C::kDepth ? 0 : slot + 1;
    }
    if (end >= trigger_at) trigger();
  }

  static __device__ __forceinline__ int trigger_point(const GemvPacing& pacing, int tasks) {
    return int(pacing.trigger_share * tasks) - pacing.trigger_lead;
  }

 private:
  __device__ __forceinline__ void request(const Runs<C>& runs, int task, int end, u32 slot) const {
    u8* target = memory_.ring[warp_][slot];
    if (task < end && task >= shared_tasks()) {
      const u32 number = task - shared_tasks(), expert = runs.expert(number / Stack::kTasks);
      GemvTask<Stack>(number % Stack::kTasks).early_copy(target, stack_, expert);
    } else if (C::kHasShared && task < end) {
      GemvTask<Shared>(task).early_copy(target, shared_, 0);
    }
    close_copies();
  }

  template <class Refill, class Operand, class M, int kRuns>
  __device__ __forceinline__ void add(u32 number, u32 slot, Refill refill, const Operand& operand,
                                      GemvSums<M, kRuns, C::kWarps>& sums, u32 run) {
    GemvTask<M> task(number);
    task.read(memory_.ring[warp_][slot]);
    __syncwarp();
    refill();
    const u8* blank = reinterpret_cast<const u8*>(memory_.blank);
    const float sum = task.multiply(operand, C::kIsDown ? run : 0, blank);
    if (threadIdx.x % 4 == 0) sums.keep(run, task.unit, task.part, task.row(), sum);
  }

  GemvMemory<C>& memory_;
  const u32 warp_;
  const GemvTensors stack_, shared_;
};

}  // namespace graphpdl
