// How moe_experts cuts up its work, and the shared memory that its warps meet in.
//
// A *run* is up to kRunRows rows that chose one expert, as moe_sort lays them out. A *tile* is 128
// outputs of one run, in either product. Tiles have *tickets*, gate_up's before down's, which the
// CTAs draw from a counter. Swap-AB: 128 rows of weights are wgmma's rows, and the run its columns.
// A gated tile takes two passes over K, for the gate's rows and then for the up rows.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/epilogue.cuh>
#include <graphpdl/common/formats.cuh>
#include <graphpdl/moe/progress.cuh>

namespace graphpdl {

constexpr int kRunRows = 32;
constexpr int kTileOutputs = 128;
constexpr int kStageKBlocks = 2;       // Memory prefers runs of 256 bytes.
constexpr int kConsumerThreads = 256;  // Two warpgroups, each with 64 rows of weights.

// One expert's matrix, and how its scales lie.
template <class ItsFormat, class ItsActivation, int kItsRows, int kItsColumns, int kItsScaleRows,
          int kItsScaleColumns, int kItsExpertScales, bool kItsBias>
struct ExpertMatrix {
  using Format = ItsFormat;
  using Operand = typename Format::Operand;
  using Activation = ItsActivation;
  static constexpr int kRows = kItsRows, kRowBytes = kItsColumns * Format::kBits / 8;
  static constexpr int kScaleRows = kItsScaleRows, kScaleColumns = kItsScaleColumns;
  static constexpr int kExpertScales = kItsExpertScales;
  static constexpr bool kBias = kItsBias;

  static constexpr int kPasses = Activation::kHalves, kOutputs = kRows / kPasses;
  static constexpr int kTiles = ceil_div(kOutputs, kTileOutputs);
  static constexpr int kKBlocks = ceil_div(kRowBytes, 128);
  static constexpr int kSteps = ceil_div(kKBlocks, kStageKBlocks);  // The stages of a pass.
  // Whether the rows of a pass share their scales.
  static constexpr bool kPassScales =
      kScaleRows >= kRows ||
      (kScaleRows % kTileOutputs == 0 && (kPasses == 1 || kOutputs % kTileOutputs == 0));
};

// Rows of activations in the format of an operand. Their scales are [K-blocks][scale_pitch].
template <class Byte, class Scale>
struct PackedRows {
  Byte* values;
  i64 row_bytes;
  Scale* scales;
  i64 scale_pitch;
};

using RowsToRead = PackedRows<const u8, const float>;
using RowsToWrite = PackedRows<u8, float>;

// What a stage belongs to. One without rows ends the ring.
struct TileName {
  int ticket, rows;
};

template <class C>
struct ExpertRing {
  u8 weights[C::kStages][kStageKBlocks][kTileOutputs * 128];
  u8 operand[C::kStages][kStageKBlocks][kRunRows * 128];
  float weight_scales[C::kStages][kStageKBlocks][kTileOutputs];
  float operand_scales[C::kStages][kStageKBlocks][kRunRows];
  bf16 outputs[kRunRows][kTileOutputs + 8];  // Padded, to spread stores over the banks.
  TileName tiles[C::kStages];
  Barrier filled[C::kStages], emptied[C::kStages];
};

}  // namespace graphpdl
