// How `attention` cuts up its work, and the shared memory that its warps meet in.
//
// Split-KV: a cluster of kSplits CTAs takes one row and one KV head, with up to eight of the kGroup
// query heads in its GQA group. The context is cut into *chunks* of 16 keys, dealt out to the CTAs
// and then to their warps, so that the grid does not depend on how long the context has grown.
//
// Config, from ops/attention/, also says what a launch does:
//   kWrites   writes the row's key and value to the cache;
//   kAttends  attends;
//   kShares   other rows of the launch may write keys that this row attends to.
#pragma once

#include <graphpdl/common/barrier.cuh>

namespace graphpdl {

constexpr int kChunkKeys = 16;
constexpr float kNoScore = -3e38f;  // Finite, so that the difference of two is not NaN.

template <class Config>
struct AttentionShape : Config {
  using C = Config;
  using Position = Index<C::kWidePositions>;
  using PageId = Index<C::kWideTables>;
  static constexpr int kThreads = 32 * C::kWarps;
  static constexpr int kCtaHeads = least(C::kGroup, 8);
  static constexpr int kTeams = ceil_div(C::kGroup, 8);  // Clusters for each row and kv head.
  static constexpr int kChunkStride = C::kSplits * C::kWarps;

  using Head = bf16[C::kSize + 8];  // Padded, so that ldmatrix meets no bank conflict.

  // One head's attention over some of the keys, not yet divided by its total.
  struct alignas(16) Partial {
    float values[C::kSize];
    float peak, total;
  };

  union WarpShared {
    struct {
      Head keys[kChunkKeys], values[kChunkKeys];
    };
    Partial partials[kCtaHeads];  // Once the warp has done its last chunk.
  };

  struct Shared {
    WarpShared warps[C::kWarps];
    Head heads[kCtaHeads + 2];  // The row's queries, its key and its value.
    Partial inbox[C::kSplits][kCtaHeads];
    Barrier inbox_filled;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);
};

}  // namespace graphpdl
