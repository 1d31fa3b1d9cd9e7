// How `portable_linear` divides its work. C has the constants of `Config` in
// ops/linear/portable/config.py.
//
// A CTA takes kTokens tokens, one of kSplits parts of K, and kPairs *pairs* of rows: a gate and its
// up row, or else two rows kPairs apart. A *tile* is eight pairs, the 16 rows of an mma.sync.
// The CTA goes over its part of K in kPasses passes, each for kRowWarps × kWarpTiles tiles. A
// *stage* is kDepthWarps steps of a pass, of kStep columns and for one warp each.
#pragma once

#include <graphpdl/common/formats.cuh>
#include <graphpdl/common/four_bit.cuh>
#include <graphpdl/common/lossless.cuh>

namespace graphpdl {

template <class C>
struct PortableShape : C {
  using Format = typename C::Format;
  using Operand = typename Format::Operand;
  static constexpr int kWarps = 8, kThreads = 32 * kWarps;
  static constexpr bool kGated = C::Activation::kHalves == 2;
  static constexpr int kHalfRows = kGated ? C::kRows / 2 : C::kPairs;  // Between a pair's rows.
  static constexpr int kPassPairs = 8 * C::kRowWarps * C::kWarpTiles;
  static constexpr int kRoom = C::kPasses * kPassPairs;  // For pairs, which kPairs need not fill.
  static constexpr int kProducts = ceil_div(C::kTokens, 8);

  static constexpr int kStageColumns = C::kDepthWarps * C::kStep;
  static constexpr int kPassStages = ceil_div(C::kColumns, C::kSplits* kStageColumns);
  static constexpr int kAllStages = C::kPasses * kPassStages;
  static constexpr int kSplitColumns = kPassStages * kStageColumns;
  static constexpr bool kRagged = C::kSplits * kSplitColumns != C::kColumns;
  static constexpr bool kWraps = kAllStages > C::kStages;
  static constexpr int kAhead = kWraps ? C::kStages - 1 : kAllStages;  // May precede the wait.

  // A value's bits lie in a plane of whole bytes, in one of nibbles, or in both.
  static constexpr int kWideBits = Format::kBits / 8 * 8, kNibbleBits = Format::kBits % 8;
  static constexpr bool kHasExceptions = kIs<Format, Lossless>;
  static constexpr bool kScalesSums = Format::kBits <= 8;

  // Where things lie in a stage's slot of the ring.
  static constexpr int kNibblesAt = 2 * kPassPairs * kStageColumns * kWideBits / 8;
  static constexpr int kOperandAt = 2 * kPassPairs * kStageColumns * Format::kBits / 8;
  static constexpr int kOperandScalesAt = kOperandAt + 2 * C::kTokens * kStageColumns;
  static constexpr int kStageBytes =
      kOperandScalesAt + Operand::kScaled * 128 * ceil_div(C::kTokens * kStageColumns, 128 * 32);
};

// A stage: its slot's first byte in the ring, and its first column and pair among the CTA's.
template <class S>
struct Stage {
  u32 slot = 0, column = 0, pair = 0;

  __device__ __forceinline__ void advance() {
    slot += S::kStageBytes, column += S::kStageColumns;
    if (S::kWraps && slot == S::kStages * S::kStageBytes) slot = 0;
    if (S::kPasses > 1 && column == S::kSplitColumns) column = 0, pair += S::kPassPairs;
  }
};

// Some columns of a weight's scales or zero points, for the CTA's rows. They are copied in aligned
// words, so with kSkews a row may start a few bytes in. An odd pitch spreads rows over the banks.
template <class S, class T, bool kExists>
struct ScaleTable {
  using Value = T;
  static constexpr int kSize = sizeof(T), kRowBytes = S::kScaleColumns * kSize;
  static constexpr int kGroups = S::kScaleColumns > 1 ? S::kSplitColumns / S::kGroup : 1;
  static constexpr bool kSkews =
      kSize < 4 && (!S::kScalesAligned || kRowBytes % 4 || kGroups * kSize % 4);
  static constexpr int kWords = ceil_div(kGroups * kSize + kSkews * (4 - kSize), 4);
  static constexpr int kHalfRows = S::kRoom / S::kTableStep, kPitch = kWords | 1;
  u32 words[kExists ? 2 * kHalfRows * kPitch : 1];
};

template <class S>
struct PortableMemory {
  static constexpr int kExceptionItems = S::kHasExceptions ? 1024 : 1;
  using Sums = float2[S::kTokens][S::kRoom + 2];  // Of a pair. The padding spreads stores.
  static constexpr int kSumsBytes = S::kDepthWarps * sizeof(Sums);
  static constexpr int kRingBytes = S::kStages * S::kStageBytes;
  static constexpr int kSumsAt = S::kSumsInRing ? 0 : kRingBytes;

  u8 ring[most(kRingBytes, kSumsAt + kSumsBytes)];
  uint4 gain[S::kNorm ? S::kSplitColumns / 8 : 1];
  float2 exceptions[S::kHasExceptions ? S::kTokens : 1][S::kHasExceptions ? S::kPairs : 1];
  float products[kExceptionItems];
  int starts[S::kHasExceptions ? 2 * S::kPairs + 1 : 1];
  ScaleTable<S, typename S::Scale, (S::kScaleRows > 0)> scales;
  ScaleTable<S, u8, S::kZeros> zeros;
  float squares[S::kTokens][ceil_div(S::kStageColumns, 8 * 32)];
  int is_last;

  // Those of each warp that shares a tile.
  __device__ __forceinline__ Sums* sums() { return reinterpret_cast<Sums*>(ring + kSumsAt); }
};

// What this CTA and this warp do. CTAs that run together share a few blocks of tokens, in L2.
template <class S>
struct PortableWork {
  static constexpr int kRowCtas = ceil_div(S::kRows, 2 * S::kPairs);
  u32 block = S::kBlocks ? blockIdx.z * gridDim.x + blockIdx.x : 0;
  u32 row_cta = blockIdx.y / S::kSplits, split = blockIdx.y % S::kSplits;
  int first_token = block * S::kTokens, tokens;
  int first_row = row_cta * S::kPairs * (S::kGated ? 1 : 2);
  int first_column = split * S::kSplitColumns;
  u32 warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  __device__ __forceinline__ explicit PortableWork(int all_tokens)
      : tokens(least(all_tokens - first_token, S::kTokens)) {}

  // The warp's place among those that share a tile, and its first pair in a pass.
  __device__ __forceinline__ u32 depth() const { return warp % S::kDepthWarps; }
  __device__ __forceinline__ u32 first_pair() const {
    return S::kRowWarps == 1 ? 0 : warp / S::kDepthWarps * 8 * S::kWarpTiles;
  }

  __device__ __forceinline__ int row_of(int half, int pair) const {
    return first_row + half * S::kHalfRows + pair;
  }

  // The pairs whose row of that half exists. It may be negative.
  __device__ __forceinline__ int pairs(int half) const {
    if (S::kRows % (2 * S::kPairs) == 0) return S::kPairs;
    return least(S::kPairs, S::kGated ? S::kHalfRows - first_row : S::kRows - row_of(half, 0));
  }

  // The row of x for one of the CTA's tokens, or -1.
  __device__ __forceinline__ int source_of(int token, const int* sources) const {
    if (token >= tokens) return -1;
    return S::kGathers ? __ldcg(sources + first_token + token) : first_token + token;
  }
};

}  // namespace graphpdl
