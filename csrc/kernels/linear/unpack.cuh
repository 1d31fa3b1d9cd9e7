// matrix = a 4-bit or lossless weight's values in bf16, for a GEMM of many tokens.
// A warp takes one row. It touches no memory before its wait.
#pragma once

#include <graphpdl/common/four_bit.cuh>
#include <graphpdl/common/lossless.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Eight adjacent values, from the `word`th word of codes.
template <class C>
__device__ __forceinline__ uint4 four_bit_vector(const u32* values, const typename C::Scale* scales,
                                                 const u8* zeros, u64 word) {
  using Format = typename C::Format;
  const u64 group = word / (C::kGroup / 8);
  u32 key = Format::kUsualKey;
  if constexpr (C::kZeros) key = Format::key(zeros[group]);
  float paired[8], wide[8];
  widen(Format::unpack(values[word], key), paired);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    wide[i] = paired[i % 4 * 2 + i / 4] * Format::kFactor * widen(scales[group]);
  return to_bf16(wide);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    unpack(const u32* values, const u32* highs, const void* scales, const u8* zeros,
           const int* starts, const Exception* exceptions, uint4* matrix, int rows) {
  constexpr bool kIsLossless = kIs<typename C::Format, Lossless>;
  constexpr int kWords = C::kColumns / 8, kBatch = 4;
  const auto* factors = static_cast<const typename C::Scale*>(scales);
  const u32 row = blockIdx.x * (C::kThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const u64 origin = u64{row} * kWords;
  wait();
  if (row >= rows) return;
  for (int first = lane; first < kWords; first += 32 * kBatch) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const u64 word = origin + least(first + 32 * k, kWords - 1);
      if constexpr (kIsLossless)
        vectors[k] = Lossless::unpack(reinterpret_cast<const uint2*>(values)[word], highs[word],
                                      Lossless::key(factors[row]));
      else
        vectors[k] = four_bit_vector<C>(values, factors, zeros, word);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k)
      if (first + 32 * k < kWords) matrix[origin + first + 32 * k] = vectors[k];
  }
  if constexpr (kIsLossless) {
    __syncwarp();
    for (int place = starts[row] + lane; place < starts[row + 1]; place += 32) {
      const Exception exception = exceptions[place];
      reinterpret_cast<bf16*>(matrix + origin)[exception.column()] = exception.value();
    }
  }
}

}  // namespace graphpdl
