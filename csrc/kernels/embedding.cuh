// y = table[ids], one CTA to a row. An id outside the table gives zeros.
//
// It touches nothing before its wait, since the ids decide what it reads.
#pragma once

#include <graphpdl/common/lossless.cuh>
#include <graphpdl/common/span.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

template <class C>
__device__ __forceinline__ void unpack_row(const uint2* lows, const u32* highs, bf16 scale,
                                           const Exception* first, const Exception* end, bf16* y) {
  for (int at = threadIdx.x; at < C::kColumns / 8; at += C::kThreads)
    reinterpret_cast<uint4*>(y)[at] = Lossless::unpack(lows[at], highs[at], Lossless::key(scale));
  __syncthreads();  // An exception overwrites a zero that another thread may have stored.
  for (const Exception* each = first + threadIdx.x; each < end; each += C::kThreads)
    y[each->column()] = each->value();
}

// A lossless table comes as its codes' low bytes, and only it has the four tensors after `table`.
template <class C>
__global__ void __launch_bounds__(C::kThreads)
    embedding(const void* ids, i64 id_stride, const void* table, const bf16* scales,
              const u32* highs, const int* starts, const Exception* exceptions, i64 table_rows,
              i64 table_stride, bf16* y, i64 y_stride, int trigger_phase) {
  y += blockIdx.x * y_stride;

  if (trigger_phase == 0) trigger();
  wait();
  if (trigger_phase == 1) trigger();
  const i64 id = load_index<C::kWideIds>(ids, blockIdx.x * id_stride);
  const bool in_table = 0 <= id && id < table_rows;
  if (trigger_phase == 2) trigger();

  if (C::kLossless && in_table) {
    const i64 row = id * (C::kColumns / 8);
    unpack_row<C>(static_cast<const uint2*>(table) + row, highs + row, scales[id],
                  exceptions + starts[id], exceptions + starts[id + 1], y);
  } else {
    for (int column = threadIdx.x * C::kVector; column < C::kColumns;
         column += C::kThreads * C::kVector) {
      Span<C::kVector> span;
      if (in_table) span.load(static_cast<const bf16*>(table) + id * table_stride + column);
      span.store(y + column);
    }
  }
  if (trigger_phase == 3) trigger();
}

}  // namespace graphpdl
