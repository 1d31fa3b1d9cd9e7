// Where the keys and values of `attention` lie. No position or page id leads out of bounds.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/formats.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

constexpr float kNoScore = -3e38f;  // Finite, so that the difference of two is not NaN.

// What an FP8 cache's values are multiplied by: one number, or one for each kv head.
template <class C>
struct CacheScale {
  const float* values;
  int stride;

  __device__ __forceinline__ float of(int kv_head) const {
    return C::Format::kScaled && values ? __ldcg(values + kv_head * stride) : 1;
  }
};

// The caches, and the tables that lead into them. A *slot* is the offset of one head of one token
// in either cache; it and the strides count vectors of 16 bytes, which keeps them in 32 bits.
// C has the constants of `Shape` in ops/attention/call.py. In a static cache each table has one
// page, and `table_length` counts its tokens.
template <class C>
struct Pages {
  using Id = Index<C::kWideTables>;
  static constexpr int kHeadBytes = C::kSize * C::Format::kBits / 8;
  static constexpr bool kStatic = C::kPage == 0;
  static constexpr int kPage = most(C::kPage, 1);

  uint4 *keys, *values;
  u32 count, page_stride, token_stride, head_stride;
  const Id* tables;
  int table_stride, table_length;
  CacheScale<C> key_scale, value_scale;

  __device__ __forceinline__ uint4* cache(bool of_keys) const {
    uint4 *first = keys, *second = values;  // A choice of members would put all in local memory.
    return of_keys ? first : second;
  }

  // The position, or -1 if it is padding.
  template <class Position>
  __device__ __forceinline__ int checked(Position position) const {
    return position >= 0 && position < table_length * kPage ? position : -1;
  }

  __device__ __forceinline__ const Id* entry(int table, u32 position) const {
    return tables + i64{table} * table_stride +
           (kStatic ? 0 : min(position / kPage, table_length - 1));
  }

  __device__ __forceinline__ Id page_of(int table, u32 position) const {
    return __ldcg(entry(table, position));
  }

  __device__ __forceinline__ bool holds(Id page) const { return page >= 0 && page < Id(count); }

  // A page out of range stands for page 0, which is fit for reading only.
  __device__ __forceinline__ u32 slot_in(Id page, u32 position, int kv_head) const {
    return (holds(page) ? u32(page) : 0) * page_stride +
           (kStatic ? position : position % kPage) * token_stride + kv_head * head_stride;
  }
};

}  // namespace graphpdl
