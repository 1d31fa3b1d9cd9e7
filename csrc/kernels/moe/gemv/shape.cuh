// How moe_gemv_gate_up and moe_gemv_down cut up their work. They multiply one token at a time, by
// its routed experts and by a shared one. C has the constants of ops/moe/gemv/heuristics.py.
//
// A CTA takes one token, and the same few *units* from each of its experts. A unit is eight rows:
// when gated, four outputs' gate rows and then their up rows. A *task* is 256 bytes of each row of
// a unit. Tasks are dealt round-robin to the kWarps warps that stream, the shared expert's first.
// One more warp, the *clerk*, routes and fetches what the outputs need.
#pragma once

#include <graphpdl/common/epilogue.cuh>
#include <graphpdl/common/four_bit.cuh>
#include <graphpdl/moe/schedule.cuh>

namespace graphpdl {

constexpr int kUnitRows = 8, kTaskRowBytes = 256;

// A task's part of a weight's scales or zero points. It is copied in aligned words, so with kSkews
// a row may start a few bytes in. An odd pitch spreads rows over the banks.
template <class T, int kAcross, int kTaskGroups>
struct TaskTable {
  using Value = T;
  static constexpr int kSize = sizeof(T), kRowBytes = kAcross * kSize;
  static constexpr int kGroups = kAcross > 1 ? kTaskGroups : 1;
  static constexpr bool kSkews = kRowBytes % 4;
  static constexpr int kWords = ceil_div(kGroups * kSize + kSkews * (4 - kSize), 4);
  static constexpr int kPitch = 4 * (kWords | 1), kBytes = kAcross ? kUnitRows * kPitch : 0;
};

// One expert's matrix, how its scales lie, and the units that a CTA takes.
template <class ItsFormat, class ItsActivation, class Scale, int kItsRows, int kItsColumns,
          int kItsGroup, int kItsScaleRows, int kItsScaleColumns, int kItsExpertScales,
          bool kItsZeros, bool kItsBias, int kItsUnits>
struct GemvMatrix {
  using Format = ItsFormat;
  using Operand = typename Format::Operand;
  using Activation = ItsActivation;
  static constexpr int kRows = kItsRows, kColumns = kItsColumns, kGroup = kItsGroup;
  static constexpr int kScaleRows = kItsScaleRows, kExpertScales = kItsExpertScales;
  static constexpr bool kZeros = kItsZeros, kBias = kItsBias;

  static constexpr int kRowBytes = kColumns / 8 * Format::kBits;
  static constexpr int kTaskColumns = 8 * kTaskRowBytes / Format::kBits;
  static constexpr int kUnitTasks = ceil_div(kColumns, kTaskColumns);
  static constexpr int kHalves = Activation::kHalves, kOutputs = kRows / kHalves;
  static constexpr int kUnits = kItsUnits, kUnitOutputs = kUnitRows / kHalves;
  static constexpr int kCtaOutputs = kUnits * kUnitOutputs, kTasks = kUnits * kUnitTasks;

  using Scales = TaskTable<Scale, kItsScaleColumns, kTaskColumns / kGroup>;
  using Zeros = TaskTable<u8, kZeros * kItsScaleColumns, kTaskColumns / kGroup>;
  // Where things lie in a task's slot of a ring.
  static constexpr int kScalesAt = kUnitRows * kTaskRowBytes, kZerosAt = kScalesAt + Scales::kBytes;
  static constexpr int kSlotBytes = 128 * ceil_div(kZerosAt + Zeros::kBytes, 128);

  static __device__ __forceinline__ int first_output() { return blockIdx.x * kCtaOutputs; }
  static __device__ __forceinline__ bool has_work() { return first_output() < kOutputs; }

  // Units past the matrix's end repeat its last.
  static __device__ __forceinline__ u32 first_row(u32 unit) {
    return least(int(first_output() + unit * kUnitOutputs), kOutputs - kUnitOutputs);
  }
  // How far a unit's row lies past its first.
  static __device__ __forceinline__ u32 row_offset(u32 row) {
    return row / kUnitOutputs * kOutputs + row % kUnitOutputs;
  }
};

// A weight's tensors, or a stack's.
struct GemvTensors {
  const u8* values;
  const void* scales;
  const u8* zeros;
};

// These change time and never values.
struct GemvPacing {
  float trigger_share;  // Trigger once this share of the tasks is done,
  int trigger_lead;     // less this many. At -1 it never triggers.
  int early_tasks;      // That each warp may request before its wait.
};

// A token's *runs*: those of its choices that name an expert held here, in the order of their rank.
// Each warp keeps them in its lanes, and calls every member together.
template <class C>
class Runs {
 public:
  // Lane r gives the r-th choice.
  __device__ __forceinline__ explicit Runs(int id) {
    const u32 lane = threadIdx.x % 32;
    u32 ranks = __ballot_sync(~0u, lane < C::kTopK && u32(id) < C::kExperts);
    count_ = uniform(__popc(ranks));
#pragma unroll
    for (int run = 1; run < C::kTopK; ++run)
      if (run <= lane) ranks &= ranks - 1;
    const u32 rank = __ffs(ranks) - 1 & 31;
    key_ = __shfl_sync(~0u, id, rank) << 5 | rank;
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ u32 expert(int run) const { return __shfl_sync(~0u, key_, run) >> 5; }
  __device__ __forceinline__ u32 rank(int run) const { return __shfl_sync(~0u, key_, run) & 31; }

 private:
  int count_;
  u32 key_;
};

// Each task's sums. Those of a unit that are kWarps apart are one warp's, which adds them up.
template <class M, int kRuns, int kWarps>
struct GemvSums {
  static constexpr int kParts = least(M::kUnitTasks, kWarps);
  float at[kRuns][M::kUnits][kParts][kUnitRows];

  __device__ __forceinline__ void keep(u32 run, u32 unit, u32 part, u32 row, float sum) {
    const bool is_first = M::kUnitTasks <= kWarps || part < kWarps;
    float& kept = at[run][unit][is_first ? part : part % kWarps][row];
    kept = is_first ? sum : kept + sum;
  }

  // For one of the CTA's outputs.
  __device__ __forceinline__ float total(u32 run, u32 output, int half = 0) const {
    float sum = 0;
#pragma unroll
    for (const auto& part : at[run][output / M::kUnitOutputs])
      sum += part[half * M::kUnitOutputs + output % M::kUnitOutputs];
    return sum * M::Format::kFactor;
  }
};

template <class C>
using StreamingWarps = NamedBarrier<1, 32 * C::kWarps>;
template <class C>
using WorkingWarps = NamedBarrier<2, 32 * C::kWarps + 32>;

}  // namespace graphpdl
