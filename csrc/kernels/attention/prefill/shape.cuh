// The warps and the shared memory of the portable `attention_prefill`.
//
// All eight warps load and all multiply. Two steps are in flight while a third is multiplied. A
// bf16 cache is copied straight into the operands. An FP8 one lands in a ring of its own, from
// which each thread widens the vectors that it copied.
#pragma once

#include <graphpdl/attention/prefill/tiles.cuh>
#include <graphpdl/attention/swizzle.cuh>

namespace graphpdl {

template <class C>
struct PortablePrefillShape : TileShape<C> {
  using TileShape<C>::kWidens;
  using TileShape<C>::kParts;
  using Operands = SwizzledHeads<2 * C::kSize / kParts>;
  using Cached = SwizzledHeads<Pages<C>::kHeadBytes / kParts>;
  static constexpr bool kRereadsGains = C::kSize > 128;
  static constexpr int kWarps = kCtaWarps, kThreads = 32 * kWarps;
  static constexpr int kInFlight = 2, kStages = kWidens ? kInFlight : kInFlight + 1;

  // A warp loads kWarpKeys adjacent keys of a step, and their values, in kCopies instructions each.
  static constexpr int kWarpKeys = kParts * C::kKeys / kWarps, kCopyKeys = 32 / Cached::kPitch;
  static constexpr int kCopies = kWarpKeys / kCopyKeys;
  static_assert(C::kCluster == 1 && kCopies > 0 && kWarpKeys <= 32);

  // Segments are queued from that of the step in hand to the one after the loader's, which is
  // kInFlight + 1 steps ahead.
  static constexpr int kQueued = 8;
  static_assert(kQueued >= kInFlight + 3);

  struct Step {
    typename Operands::Head keys[kParts * C::kKeys], values[kParts * C::kKeys];  // Part after part.
  };
  struct Shared {
    Step operands[kStages];
    uint4 narrow[kStages][2][kCopies][kWidens ? kThreads : 1];
    Segments<TileShape<C>> unqueued;  // Here and not in registers, which wide heads use up.
    Segment queue[kQueued];
    float frequencies[C::kSize / 2];
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);

  static __device__ __forceinline__ u32 lane() { return threadIdx.x % 32; }
};

}  // namespace graphpdl
