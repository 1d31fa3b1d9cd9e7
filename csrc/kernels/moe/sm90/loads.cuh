// The producer warp of moe_experts, which draws tickets and fills the ring: weights by TMA, and
// the rows of a run by cp.async, from wherever they lie.
#pragma once

#include <graphpdl/moe/sm90/shape.cuh>

namespace graphpdl {

// One of the two products, as the producer needs it.
struct ProductInputs {
  const TensorMap& weights;
  const float* scales;
  RowsToRead operand;
};

template <class C>
class TileLoader {
 public:
  // Each lane arrives once for its copies and once for its stores.
  static constexpr int kArrivals = 64;

  struct Run {
    int expert, rows;
    int source;  // The row of the operand that is this lane's column of the product.
  };

  __device__ __forceinline__ TileLoader(ExpertRing<C>& ring, Progress* progress)
      : ring_(ring), progress_(progress) {
    draw();
  }

  __device__ __forceinline__ int ticket() const { return uniform(drawn_); }

  // Loads the tile whose ticket is `ticket`, and draws the next near its end.
  template <class M>
  __device__ __forceinline__ void load(int ticket, int tile, const Run& run,
                                       const ProductInputs& inputs) {
    constexpr int kTileStages = M::kPasses * M::kSteps;
#pragma unroll 1
    for (int stage = 0; stage < kTileStages; ++stage) {
      const int slot = take_slot({ticket, run.rows});
      const int row = stage / M::kSteps * M::kOutputs + tile * kTileOutputs;
      const int k_block = stage % M::kSteps * kStageKBlocks;
      if (stage == most(0, kTileStages - C::kDrawLead)) draw();
      gather<M>(slot, run, inputs.operand, k_block);
      if constexpr (M::kScaleRows > 0)
        copy_scales<M>(slot, inputs.scales + i64{run.expert} * M::kExpertScales, row, k_block);
      arrive_after_words(ring_.filled[slot]);
      copy_weights(slot, inputs.weights, run.expert * M::kRows + row, k_block);
    }
  }

  // Tells the consumers that no tile is left.
  __device__ __forceinline__ void close() {
    Barrier& filled = ring_.filled[take_slot({})];
    arrive_after_words(filled);
    filled.arrive();
    await_words();
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  __device__ __forceinline__ void draw() { drawn_ = progress_->draw_ticket(); }

  __device__ __forceinline__ int take_slot(TileName name) {
    const u32 stage = stages_++, slot = stage % C::kStages;
    if (stage >= C::kStages) ring_.emptied[slot].await(stage / C::kStages - 1);
    if (lane() == 0) ring_.tiles[slot] = name;
    return slot;
  }

  // Two rows at a time, swizzled as TMA would. The columns past the run keep whatever they hold.
  template <class M>
  __device__ __forceinline__ void gather(int slot, const Run& run, const RowsToRead& operand,
                                         int k_block) {
    const int byte = k_block * 128 + lane() % 16 * 16;
    const bool inside = M::kRowBytes % (kStageKBlocks * 128) == 0 || byte < M::kRowBytes;
#pragma unroll 2
    for (int first = 0; first < run.rows; first += 2) {
      const int row = first + lane() / 16;
      const i64 source = __shfl_sync(~0u, run.source, row);
      u8* target = ring_.operand[slot][lane() / 8 % 2] + row * 128 + ((lane() ^ row) % 8) * 16;
      if (row < run.rows && inside)
        copy_vector(target, operand.values + source * operand.row_bytes + byte);
      if (!inside) *reinterpret_cast<uint4*>(target) = {};
    }
    if (!M::Operand::kScaled || lane() >= run.rows) return;
#pragma unroll
    for (int i = 0; i < kStageKBlocks; ++i) {
      const i64 across = least(k_block + i, M::kKBlocks - 1);
      copy_word(&ring_.operand_scales[slot][i][lane()],
                operand.scales + across * operand.scale_pitch + run.source);
    }
  }

  // Rows and K-blocks past the matrix's end borrow the last scale.
  template <class M>
  __device__ __forceinline__ void copy_scales(int slot, const float* scales, int first_row,
                                              int k_block) {
    constexpr int kEach = M::kPassScales ? 1 : kTileOutputs;
#pragma unroll
    for (int first = 0; first < kStageKBlocks * kEach; first += 32) {
      const u32 i = (first + lane()) / kEach, row = (first + lane()) % kEach;
      const u32 down = u32(least(first_row + row, M::kRows - 1)) / M::kScaleRows;
      if (i < kStageKBlocks)
        copy_word(&ring_.weight_scales[slot][i][row],
                  scales + down * M::kScaleColumns + least(k_block + i, M::kScaleColumns - 1));
    }
  }

  __device__ __forceinline__ void copy_weights(int slot, const TensorMap& map, int row,
                                               int k_block) {
    Barrier& filled = ring_.filled[slot];
    __syncwarp();
    if (elect_one()) {
      filled.arrive_expecting(sizeof(ring_.weights[0]));
#pragma unroll
      for (int i = 0; i < kStageKBlocks; ++i)
        early_copy_box(ring_.weights[slot][i], map, row, (k_block + i) * 128, filled,
                       evict_first_policy());
    } else {
      filled.arrive();
    }
    __syncwarp();
  }

  ExpertRing<C>& ring_;
  Progress* progress_;
  int drawn_;
  u32 stages_ = 0;
};

}  // namespace graphpdl
