// How `linear` cuts up y = x × weightᵀ, and the shared memory that its warps meet in.
//
// Swap-AB: weights are wgmma's 64-row operand and tokens its columns. A *K-block* is 128 bytes of a
// row, and a *slab* is 64 of them. A *stage* of the ring holds two slabs, one for each consumer
// (math) warpgroup. A cluster takes a run of *tiles* of output columns, each of kSteps stages.
//
// Config, from ops/linear/heuristics.py, has three ways to make a matrix with few rows fill the
// GPU:
//   kSplit      split-K: the CTAs of a cluster each take a part of K;
//   kRowGroups  1: the two warpgroups take alternate slabs along K; 2: they take different rows;
//   kFold       a slab is 64/kFold rows by kFold K-blocks. The tokens' kFold K-blocks become kFold
//               times as many columns, and only the products on the diagonal are kept.
// The partial sums meet in shared memory (DSMEM across CTAs) and are added in a fixed order.
//
// The weight's rows may lie in up to three *parts*, each a matrix of its own: gate and up, or else
// any whose rows, but for the last one's, fill whole TMA boxes. The tiling takes no notice of them.
#pragma once

#include <graphpdl/common/barrier.cuh>
#include <graphpdl/common/epilogue.cuh>
#include <graphpdl/common/formats.cuh>

namespace graphpdl {

constexpr int kMathWarps = 8;
constexpr int kMathThreads = 32 * kMathWarps;
constexpr int kSlabBytes = 64 * 128;

using MathBarrier = NamedBarrier<1, kMathThreads>;

template <class Config>
struct LinearShape : Config {
  using C = Config;
  using Operand = typename C::Format::Operand;
  static constexpr int kKBlockColumns = kColumnsInKBlock<typename C::Format>;
  static constexpr int kHalves = C::Activation::kHalves;  // Gate and up share a slab.
  static constexpr int kOutputs = C::kRows / kHalves;
  static constexpr int kBoxRows = 64 / C::kFold / kHalves;
  static constexpr int kBoxes = 64 / kBoxRows;  // In a slab, ordered [fold][half].
  static constexpr int kTileOutputs = C::kRowGroups * kBoxRows;
  static constexpr int kTiles = ceil_div(kOutputs, kTileOutputs);
  static constexpr int kStepSlabs = 2 / C::kRowGroups;
  static constexpr int kStepKBlocks = kStepSlabs * C::kFold;
  static constexpr int kSteps = ceil_div(C::kColumns, kKBlockColumns * kStepKBlocks * C::kSplit);
  static constexpr bool kRingWraps = C::kClusterTiles * kSteps > C::kStages;

  // Activations are held a *panel* of steps at a time; usually one panel covers all of them.
  static constexpr int kPanels = ceil_div(kSteps, C::kPanelSteps);
  static constexpr int kPanelSlabs = C::kPanelSteps * kStepSlabs;
  static constexpr int kPanelColumns = kPanelSlabs * C::kFold * kKBlockColumns;
  static constexpr int kLanes = C::kFold * C::kTokens;  // wgmma's columns, ordered [fold][token].
  static constexpr int kWidth = 8 * ceil_div(kLanes, 8);
  static constexpr int kPitch = kLanes | 1;  // Odd, to spread stores over the banks.
  static constexpr int kTokenPairs = ceil_div(C::kTokens, 2);
  static constexpr int kOwners = 1 << log2(C::kSplit);  // CTAs of a cluster that store y.

  // A slab needs one weight scale for each warp's 16 rows if they share it, and else one a row.
  static constexpr bool kWarpScales =
      C::kScaleRows >= C::kRows ||
      (C::kScaleRows % 16 == 0 && (kHalves == 1 || kOutputs % 16 == 0));
  static constexpr int kSlabScales = kWarpScales ? 4 : 64;

  // An RMSNorm's 1/rms is applied to the sums. A LayerNorm has a bias, so it must come first.
  static constexpr bool kLateNorm = C::kNorm && !C::kCentered;

  static constexpr int kParts = 1 + (C::kSecondRow > 0) + (C::kThirdRow > 0);

  // The part that holds `row`, which is one of the gates (half 0) or of the up rows (half 1).
  static __device__ __forceinline__ int part_of(int half, int row) {
    if constexpr (kParts == 1) return 0;
    return kHalves == 2 ? half : (row >= C::kSecondRow) + (kParts == 3 && row >= C::kThirdRow);
  }
  static __device__ __forceinline__ int first_row(int part) {
    return part == 0 ? 0 : kParts == 2 || part == 1 ? C::kSecondRow : C::kThirdRow;
  }
  static __device__ __forceinline__ int rows_in(int part) {
    return (part == kParts - 1 ? C::kRows : first_row(part + 1)) - first_row(part);
  }

  static_assert(kParts == 1 || (kHalves == 2 ? kParts == 2 && C::kSecondRow == kOutputs
                                             : (C::kSecondRow | C::kThirdRow) % kBoxRows == 0));
  static_assert(!C::kCentered || (C::kNorm && !C::kGainOffset));
  static_assert(kBoxRows >= 16 && kWidth <= 32 && C::kBatch <= C::kStages);
  static_assert(kSteps % C::kBatch == 0 && C::kPanelSteps % C::kBatch == 0);

  struct Shared {
    u8 ring[C::kStages][2][kSlabBytes];
    float weight_scales[C::kStages][2 * 64];
    // wgmma reads columns in eights, so the last chunk needs room for what it reads and we ignore.
    uint4 operand[kPanelSlabs * 8 * kPitch + 8];
    // A LayerNorm's bias follows its gain.
    uint4 gain[C::kNorm ? (1 + C::kCentered) * kPanelColumns / 8 : 1];
    float4 partials[64 * kTokenPairs * C::kSplit / kOwners];
    float operand_scales[kPanelSlabs * kWidth];
    float thread_squares[kMathThreads];  // Or a LayerNorm's sums.
    float cta_squares[C::kSplit][2 * kTokenPairs];
    float inverse_rms[2 * kTokenPairs];
    Barrier filled[C::kStages], emptied[C::kStages];
    Barrier waited, partials_sent, partials_read, squares_found, squares_sent, rms_known;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);
};

// One CTA's part of the work.
template <class S>
struct LinearWork {
  int rank, first_tile, tiles, tokens;

  __device__ __forceinline__ explicit LinearWork(int given_tokens) {
    const int cluster = blockIdx.x / S::kSplit;
    rank = blockIdx.x % S::kSplit;
    first_tile = cluster * S::kClusterTiles;
    tiles = S::kClusterTiles == 1 ? 1 : least(S::kClusterTiles, S::kTiles - first_tile);
    tokens = S::kTokens == 1 ? 1 : given_tokens;
  }

  __device__ __forceinline__ int stages() const { return tiles * S::kSteps; }
  __device__ __forceinline__ int first_k_block(int step) const {
    return (rank * S::kSteps + step) * S::kStepKBlocks;
  }
};

// When to load and when to trigger; these change time and never values. Counts are of stages.
struct Pacing {
  int early;               // May be loaded before the wait.
  int early_gain;          // Whether the gain may be too.
  int early_in_flight;     // Issued and not yet arrived, before the wait.
  int in_flight;           // The same, after it.
  int trigger_unissued;    // Trigger once no more than these are still to be issued; -1: never.
  int trigger_unconsumed;  // The same, of those still to be consumed.
  int lead;                // How far a prefetch into L2 may run ahead of a full ring,
  int cycles;              // with so long between two stages.
};

// An address for each part. They are chosen among, since an array would go to local memory.
template <class S, class T>
struct Parts {
  const T *first, *second, *third;
  __device__ __forceinline__ const T* operator[](int part) const {
    return part == 0 ? first : S::kParts == 2 || part == 1 ? second : third;
  }
};

// The normalised x is multiplied by `offset + gain`. A LayerNorm then adds `bias`, unless it is
// null.
struct NormWeights {
  const bf16 *gain, *bias;
  float offset, eps;
};

// A matrix with adjacent columns.
template <class T>
struct Rows {
  T* data;
  i64 stride;
  __device__ __forceinline__ T* at(int row, int column) const {
    return data + row * stride + column;
  }
};

}  // namespace graphpdl
