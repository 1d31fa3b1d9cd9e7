// The tiling of `attention_prefill`, and its arguments, on any card.
//
// A *query* is one head of one row. Those of a kv head are numbered row × kGroup + head in the GQA
// group, and cut into *tiles* that belong to one sequence. A cluster of kCluster CTAs takes a tile,
// and each of a CTA's first eight warps 16 of its queries. A *step* is a tile's attention over
// kKeys keys. Where a head has two parts, the first four warps have one, and the others the second;
// `attention_write` has then finished the queries.
#pragma once

#include <graphpdl/attention/ending.cuh>
#include <graphpdl/attention/heads.cuh>
#include <graphpdl/attention/plan.cuh>

namespace graphpdl {

template <class C>
struct TileShape : C {
  // An FP8 cache is widened to half precision, which the queries and the shares then take too.
  static constexpr bool kWidens = kIs<typename C::Format, Fp8>;
  static constexpr bool kRereadsGains = false;  // For each query, to spare registers.
  static constexpr int kTileQueries = kCtaQueries<C> * C::kCluster;
  static constexpr int kParts = parts_of(C::kSize), kColumns = C::kSize / kParts;
  static constexpr int kPartWarps = kCtaWarps / kParts;

  static __device__ __forceinline__ int part() {
    return kParts > 1 ? threadIdx.x / (32 * kPartWarps) : 0;
  }
  // The number of a warp, or with kUnit of 32 a thread, among those that have its part.
  template <int kUnit = 1, class Number>
  static __device__ __forceinline__ Number in_part(Number number) {
    return kParts > 1 ? number % (kUnit * kPartWarps) : number;
  }

  static __device__ __forceinline__ int rank() { return blockIdx.x % C::kCluster; }
  // The first of a tile's queries that are this CTA's.
  static __device__ __forceinline__ int first_own() { return rank() * kCtaQueries<C>; }
};

// The queries in qkv, and the positions of their rows, which are -1 for padding.
template <class S>
struct Queries {
  const bf16* values;
  i64 row_stride;
  const int* positions;

  // From a query to the next, past its gate if that lies between.
  static constexpr int kPitch = S::kSize * (S::kGated && parts_of(S::kSize) == 1 ? 2 : 1);

  // Where a query starts in a matrix with a head after a head in each row.
  static __device__ __forceinline__ i64 offset(u32 query, int kv_head, i64 stride,
                                               int pitch = S::kSize) {
    return query / S::kGroup * stride + head_of(query, kv_head) * pitch;
  }
  static __device__ __forceinline__ u32 head_of(u32 query, int kv_head) {
    return kv_head * S::kGroup + query % S::kGroup;
  }

  __device__ __forceinline__ const bf16* at(u32 query, int kv_head) const {
    return values + offset(query, kv_head, row_stride, kPitch);
  }

  // One warp sends the CTA's queries and gates to L2, some steps before they are needed.
  __device__ __forceinline__ void prefetch(const Segment& segment) const {
#pragma unroll 1
    for (int i = S::first_own() + int(threadIdx.x % 32);
         i < least(segment.tile.count, S::first_own() + kCtaQueries<S>); i += 32)
      for (int column = 0; column < kPitch; column += 64)
        early_prefetch(at(segment.tile.first + i, segment.kv_head) + column);
  }
};

// A query's attention over some of its keys, not yet divided by its total.
template <int kSize>
struct alignas(32) PartialQuery {
  float values[kSize];
  float peak, total;
};

template <class S>
struct PrefillTerms {
  Queries<S> queries;
  HeadRecipe recipe;
  int window;
  float scale;  // Times log2(e), or over the soft cap.
  CacheScale<S> key_scale, value_scale;
  bf16* y;
  i64 y_stride;
  PartialQuery<S::kSize>* partials;
  float soft_cap;  // Times log2(e).
  Ending<S> ending;
};

// Those of a word's bits from `begin` and before `end`.
__device__ __forceinline__ u32 bits_between(int begin, int end) {
  return __funnelshift_lc(~0u, 0, most(end, 0)) & ~__funnelshift_lc(~0u, 0, most(begin, 0));
}

// The positions of a tile's rows, dealt out to a warp's lanes. Values that none of the rows attends
// to must become zeros, since a share of 0 would not hide a NaN.
template <class S>
class TileRows {
 public:
  __device__ __forceinline__ void load(const Queries<S>& queries, const QueryTile& tile) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      positions_[i] =
          queries.positions[least(tile.first / S::kGroup + 32 * i + int(threadIdx.x % 32),
                                  (tile.first + tile.count - 1) / S::kGroup)];
  }

  // Bit i is set if some row attends to key + i. The whole warp calls it.
  __device__ __forceinline__ u32 attended(int key, int window) const {
    u32 own = 0;
    for (int p : positions_)
      own |= bits_between(S::kWindowed ? most(p + 1 - window, 0) - key : 0, p + 1 - key);
    return __reduce_or_sync(~0u, own);
  }

 private:
  static constexpr int kLaneRows =
      ceil_div(S::kTileQueries / S::kGroup + (S::kTileQueries % S::kGroup ? 2 : 0), 32);

  int positions_[kLaneRows];
};

}  // namespace graphpdl
