// A warp's stream of tasks, through a ring of its own that cp.async fills.
#pragma once

#include <graphpdl/common/maybe.cuh>
#include <graphpdl/moe/gemv/task.cuh>

namespace graphpdl {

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
  Maybe<kSharedHasOperand, GemvOperand<Shared, 1>> own_operand;
  GemvSums<Stack, C::kTopK, C::kWarps> sums;
  Maybe<C::kHasShared, GemvSums<Shared, 1, C::kWarps>> shared_sums;
  // The rest come from the clerk.
  bf16 biases[C::kIsDown ? 1 : C::kTopK][Stack::kHalves][Stack::kCtaOutputs];  // Of gate_up.
  float addends[C::kIsDown ? Stack::kCtaOutputs : 1];  // All that down adds to its products.
  float weights[32];
  int ids[32];

  __device__ __forceinline__ void clear_blank() {
    if (threadIdx.x < 64) blank[threadIdx.x] = {};
  }

  __device__ __forceinline__ auto& shared_operand() {
    if constexpr (kSharedHasOperand)
      return own_operand;
    else
      return operand;
  }
};

// It has the shared expert's tasks with kShared, and after them the runs' with kRouted.
template <class C, bool kShared, bool kRouted>
class GemvStream {
  using Stack = typename C::Stack;
  using Shared = typename C::Shared;

 public:
  __device__ __forceinline__ GemvStream(GemvMemory<C>& memory, u32 warp, const Runs<C>& runs,
                                        const GemvTensors& stack, const GemvTensors& shared)
      : memory_(memory), warp_(warp), runs_(runs), stack_(stack), shared_(shared) {}

  // Fills the ring with the warp's first tasks, of which `early` come before the wait.
  __device__ __forceinline__ void start(int early = C::kDepth) const {
#pragma unroll 1
    for (int slot = 0; slot < C::kDepth; ++slot) {
      if (slot == early) wait();
      request<kShared>(warp_ + slot * C::kWarps, slot);
    }
  }

  // For a trigger that is due before the first task.
  __device__ __forceinline__ void trigger_if_due(const GemvPacing& pacing) const {
    if (kRouted && trigger_task(pacing) <= 0) trigger();
  }

  // Fills the sums. It follows `start`, and only the runs' tasks trigger.
  __device__ __forceinline__ void run(const GemvPacing& pacing) {
    const int trigger_at = trigger_task(pacing);
    trigger_if_due(pacing);
    int task = warp_;
    if constexpr (kShared) {
#pragma unroll 1
      for (; task < shared_tasks(); task += C::kWarps)
        add(task, task_of<Shared>(task), 0, memory_.shared_operand(), memory_.shared_sums,
            [&](int next) { request<true>(next, slot_); });
    }
    if constexpr (kRouted) {
#pragma unroll 1
      for (; task < tasks(); task += C::kWarps) {
        if (task >= trigger_at) trigger();
        const u32 number = task - shared_tasks();
        add(task, task_of<Stack>(number % Stack::kTasks), number / Stack::kTasks, memory_.operand,
            memory_.sums, [&](int next) { request<false>(next, slot_); });
      }
      if (trigger_at <= tasks()) trigger();
    }
  }

 private:
  static __device__ __forceinline__ int shared_tasks() {
    return kShared && Shared::has_work() ? Shared::kTasks : 0;
  }

  __device__ __forceinline__ int tasks() const {
    return shared_tasks() + (kRouted && Stack::has_work() ? runs_.count() * Stack::kTasks : 0);
  }

  __device__ __forceinline__ int trigger_task(const GemvPacing& pacing) const {
    return int(pacing.trigger_share * tasks()) - pacing.trigger_lead;
  }

  // Where registers are short, a shuffle keeps the compiler from holding a lane's offsets in them.
  template <class M>
  static __device__ __forceinline__ GemvTask<M> task_of(u32 number) {
    return {number, (C::kHasShared || M::kZeros ? settled(threadIdx.x) : threadIdx.x) % 32};
  }

  template <bool kMayBeShared>
  __device__ __forceinline__ void request(int task, u32 slot) const {
    u8* target = memory_.ring[warp_][slot];
    if (kMayBeShared && task < shared_tasks()) {
      task_of<Shared>(task).early_copy(target, shared_, 0);
    } else if (kRouted && task < tasks()) {
      const u32 number = task - shared_tasks(), expert = runs_.expert(number / Stack::kTasks);
      task_of<Stack>(number % Stack::kTasks).early_copy(target, stack_, expert);
    }
    close_copies();
  }

  // Its slot is refilled before the product, unless zero points leave too few registers for that.
  template <class M, class Operand, class Sums, class Request>
  __device__ __forceinline__ void add(int number, GemvTask<M> task, u32 run, const Operand& operand,
                                      Sums& sums, Request request) {
    const auto refill = [&] { __syncwarp(), request(number + C::kDepth * C::kWarps); };
    await_copies<C::kDepth - 1>();
    task.read(memory_.ring[warp_][slot_]);
    if (!M::kZeros) refill();
    const u8* blank = reinterpret_cast<const u8*>(memory_.blank);
    const float sum = task.multiply(operand, C::kIsDown ? run : 0, blank);
    if (threadIdx.x % 4 == 0) sums.keep(run, task.unit, task.part, task.row(), sum);
    if (M::kZeros) refill();
    slot_ = slot_ + 1 == C::kDepth ? 0 : slot_ + 1;
  }

  GemvMemory<C>& memory_;
  const u32 warp_;
  const Runs<C>& runs_;
  const GemvTensors stack_, shared_;
  u32 slot_ = 0;
};

}  // namespace graphpdl
