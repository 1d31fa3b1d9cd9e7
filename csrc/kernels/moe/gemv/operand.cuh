// A token's activations in shared memory, rounded or shuffled to meet a matrix.
#pragma once

#include <graphpdl/moe/gemv/shape.cuh>

namespace graphpdl {

template <class M, int kCount>
struct alignas(128) GemvOperand {
  using Operand = typename M::Operand;
  using Vector = typename Operand::Vector;
  static constexpr int kVectors = M::kUnitTasks * M::kTaskColumns / 8;  // Of a row, with padding.

  Vector vectors[kCount * kVectors];
  float scales[Operand::kScaled ? kCount * kVectors / 16 : 4];

  // The first kWarps warps take `count` rows from `row_of(i)`, which whole warps call.
  template <int kWarps, class RowOf>
  __device__ __forceinline__ void fill(int count, RowOf row_of) {
    constexpr int kThreads = 32 * kWarps, kBatch = least(5, ceil_div(kCount * kVectors, kThreads));
    const u32 end = count * kVectors;
#pragma unroll 1
    for (u32 first = threadIdx.x & ~31; first < end; first += kBatch * kThreads) {
      uint4 loaded[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const u32 at = first + k * kThreads + threadIdx.x % 32, column = at % kVectors * 8;
        const bf16* row = row_of(at / kVectors);
        loaded[k] = at < end && column < M::kColumns ? load_vector(row + column) : uint4{};
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        if (const u32 at = first + k * kThreads; at < end)
          put(at + threadIdx.x % 32, end, loaded[k]);
    }
  }

 private:
  __device__ __forceinline__ void put(u32 at, u32 end, const uint4& vector) {
    if constexpr (Operand::kScaled) {
      float values[8];
      widen(vector, values);
      const float peak = fmaxf(max_over_lanes<16>(peak_of(values)), Operand::kSmallestPeak);
      vectors[at] = Operand::pack(values, Operand::factor_for(peak));
      if (at % 16 == 0) scales[at / 16] = Operand::scale_for(peak);
    } else if constexpr (M::Format::kBits == 4) {
      // 16 bytes of codes meet four vectors. Those that are read together lie side by side.
      vectors[at / 32 * 32 + at % 4 * 8 + at / 4 % 8] = in_order_of_codes(vector);
    } else if (at < end) {
      vectors[at] = vector;
    }
  }
};

}  // namespace graphpdl
