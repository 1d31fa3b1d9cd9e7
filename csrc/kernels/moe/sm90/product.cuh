// The consumer warps of moe_experts, which multiply a tile and store it.
#pragma once

#include <graphpdl/common/sm90/mma.cuh>
#include <graphpdl/moe/sm90/shape.cuh>

namespace graphpdl {

using ConsumerBarrier = NamedBarrier<1, kConsumerThreads>;

template <class C>
class TileProduct {
 public:
  __device__ __forceinline__ explicit TileProduct(ExpertRing<C>& ring)
      : ring_(ring),
        weights_(swizzled_rows(ring.weights[0][0] + threadIdx.x / 128 * 64 * 128)),
        operand_(swizzled_rows(ring.operand[0][0])) {}

  __device__ __forceinline__ TileName next_tile() const { return ring_.tiles[filled_slot()]; }

  // Stores `rows` rows of 128 outputs in the format `Result`, from `first_row` and column
  // 128 × `tile` of `results` on. All consumers have stored theirs when it returns.
  // `bias` is that of the run's expert.
  template <class M, class Result>
  __device__ __forceinline__ void run(int tile, i64 first_row, int rows, const bf16* bias,
                                      const RowsToWrite& results) {
    bf16 biases[M::kPasses][2] = {};  // Of the thread's two rows.
#pragma unroll
    for (int i = 0; M::kBias && i < 2 * M::kPasses; ++i) {
      const int output = least(tile * kTileOutputs + row(i % 2 * 2), M::kOutputs - 1);
      biases[i / 2][i % 2] = load_value(bias + i / 2 * M::kOutputs + output);
    }
    Sums sums[M::kPasses] = {};
#pragma unroll
    for (Sums& pass : sums) {
#pragma unroll 1
      for (int step = 0; step < M::kSteps; ++step) add_stage<M>(pass);
    }
#pragma unroll
    for (int i = 0; i < kRunRows / 2; ++i) {
      const float value = finish_output<typename M::Activation, M::kBias>(
          [&](int pass) { return sums[pass][i]; },
          [&](int pass) { return biases[pass][i / 2 % 2]; });
      ring_.outputs[column(i)][row(i)] = to_bf16(value);
    }
    ConsumerBarrier::sync();
    store<M, Result>(tile, first_row, rows, results);
    ConsumerBarrier::sync();
  }

 private:
  using Sums = float[kRunRows / 2];

  // Where a thread's sum i lies in the product.
  static __device__ __forceinline__ int row(int i) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
  }
  static __device__ __forceinline__ int column(int i) {
    return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
  }

  __device__ __forceinline__ u32 filled_slot() const {
    const u32 slot = stages_ % C::kStages;
    ring_.filled[slot].await(stages_ / C::kStages);
    return slot;
  }

  // Each K-block is summed apart and then scaled.
  template <class M>
  __device__ __forceinline__ void add_stage(Sums& sums) {
    const u32 slot = filled_slot();
    Sums products[kStageKBlocks];
    publish_operand();  // cp.async wrote it.
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int block = 0; block < kStageKBlocks; ++block) {
        const u32 index = slot * kStageKBlocks + block;
        const Descriptor a = weights_ + (index * kTileOutputs * 8 + 2 * k);
        const Descriptor b = operand_ + (index * kRunRows * 8 + 2 * k);
        if (k == 0)
          multiply<typename M::Format, false>(products[block], a, b);
        else
          multiply<typename M::Format, true>(products[block], a, b);
      }
    }
    close_products();
    await_products<0>();
#pragma unroll
    for (int block = 0; block < kStageKBlocks; ++block) {
      pin(products[block]);
#pragma unroll
      for (int i = 0; i < kRunRows / 2; ++i) {
        float scale = M::Operand::kScaled ? ring_.operand_scales[slot][block][column(i)] : 1;
        if (M::kScaleRows) scale *= ring_.weight_scales[slot][block][M::kPassScales ? 0 : row(i)];
        sums[i] = fmaf(products[block][i], scale, sums[i]);
      }
    }
    ring_.emptied[slot].arrive();
    ++stages_;
  }

  // Sixteen lanes take a row, which for a scaled format is one K-block of the next product.
  template <class M, class Result>
  __device__ __forceinline__ void store(int tile, i64 first_row, int rows,
                                        const RowsToWrite& results) const {
    const int own = threadIdx.x % 16 * 8, output = tile * kTileOutputs + own;
#pragma unroll
    for (int first = 0; first < kRunRows; first += kConsumerThreads / 16) {
      const int its_row = first + threadIdx.x / 16;
      const bool exists = its_row < rows && output < M::kOutputs;
      float values[8];
      widen(exists ? *reinterpret_cast<const uint4*>(&ring_.outputs[its_row][own]) : uint4{},
            values);
      u8* start = results.values + (first_row + its_row) * results.row_bytes;
      auto* target = reinterpret_cast<typename Result::Vector*>(start) + output / 8;
      if constexpr (Result::kScaled) {
        const float peak = fmaxf(max_over_lanes<16>(peak_of(values)), Result::kSmallestPeak);
        if (exists) *target = Result::pack(values, Result::factor_for(peak));
        if (exists && own == 0)
          results.scales[tile * results.scale_pitch + first_row + its_row] =
              Result::scale_for(peak);
      } else if (exists) {
        *target = Result::pack(values);
      }
    }
  }

  ExpertRing<C>& ring_;
  const Descriptor weights_, operand_;
  u32 stages_ = 0;
};

}  // namespace graphpdl
