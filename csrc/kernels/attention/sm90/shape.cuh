// The warps and the shared memory of Hopper's `attention_prefill`.
//
// Each of a CTA's two consumer warpgroups takes 64 of a tile's queries, or one part of the same 64.
// A cluster's CTAs load a step's keys for each other by TMA multicast.
//
// Keys and values reach wgmma as kPanels *panels* of 64 columns, each kKeys swizzled rows of 128
// bytes. TMA writes those of a bf16 cache in place. Those of an FP8 cache land in a ring of their
// own, from which three warps widen them to half precision.
//
// With kStoresQueries, each warpgroup's queries lie in such panels too. A wide head's sums leave no
// registers for them.
#pragma once

#include <graphpdl/attention/prefill/tiles.cuh>
#include <graphpdl/common/maybe.cuh>

namespace graphpdl {

constexpr int kKeyRing = 0, kValueRing = 1;

template <class C>
struct PrefillShape : TileShape<C> {
  using TileShape<C>::kParts;
  using TileShape<C>::kWidens;
  static constexpr int kPanels = ceil_div(C::kSize, 64), kPanelBytes = C::kKeys * 128;
  static constexpr int kOwnPanels = kPanels / kParts, kQueryPanelBytes = 64 * 128;
  static constexpr int kLoadedPanels = ceil_div(C::kSize, kColumnsInKBlock<typename C::Format>);
  static constexpr int kLoadStages = kWidens ? 3 : C::kStages;
  static constexpr int kWords = C::kKeys / 32;

  static constexpr int kThreads = 384, kConsumers = 256, kRelayWarps = kWidens ? 3 : 1;
  static constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

  struct Shared {
    [[no_unique_address]] Maybe<C::kStoresQueries, u8[2][kOwnPanels][kQueryPanelBytes]> queries;
    u8 operands[2][C::kStages][kPanels][kPanelBytes];
    u8 narrow[2][kLoadStages][kLoadedPanels][kWidens ? kPanelBytes : 16];
    u32 attended[kLoadStages][kWords];  // A bit for each key that some row of the tile attends to.
    Barrier landed[2][kLoadStages], vacated[2][kLoadStages];  // Between the loader and the relay.
    Barrier filled[2][C::kStages], emptied[2][C::kStages];    // Around the consumers.
    Barrier partner_ready[2][kLoadStages];                    // The other CTA of a pair has room.
    float frequencies[C::kSize / 2];
    [[no_unique_address]] Maybe<(kParts > 1), float4[kCtaWarps][4 * C::kKeys]> meetings;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);
};

}  // namespace graphpdl
