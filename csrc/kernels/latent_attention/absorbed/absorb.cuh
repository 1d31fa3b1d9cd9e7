// The first launch of the absorbed form: the queries, and the cache write of a few rows.
//
// A CTA takes a slice of one head's W_UK into its registers before the wait, and then multiplies
// 16 rows at a time. After those CTAs comes one for each row, for RoPE and the cache write.
// Config, from ops/latent_attention/absorbed.py, also has:
//   kWrites   the launch writes the cache;
//   kRagged   its rows are the slots of latent_attention/plan.cuh.
#pragma once

#include <graphpdl/latent_attention/absorbed/workspace.cuh>
#include <graphpdl/latent_attention/rows.cuh>

namespace graphpdl {

// A warp's 16 columns of W_UK, as two operands: the even columns and the odd ones. Of each 16 rows
// a lane has four adjacent ones, and so it reads the same four columns of a query.
template <class C>
class KeyColumns {
  static constexpr int kTiles = C::kNope / 16;

 public:
  __device__ __forceinline__ KeyColumns(const bf16* kv_up, int head, int column)
      : head_(head), column_(column) {
    const bf16* own = kv_up + (head * (C::kNope + C::kValue) + quarter() * 4) * C::kRank + column +
                      threadIdx.x % 32 / 4 * 2;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      u32 rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i] = load(own + (16 * t + i) * C::kRank);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const u32 halves = odd ? 0x7632 : 0x5410;
        weights_[t][odd] = {__byte_perm(rows[0], rows[1], halves),
                            __byte_perm(rows[2], rows[3], halves)};
      }
    }
  }

  // For the 16 slots from `first`. `row_of(slot)` is its row of q, or -1 for none.
  template <class Rows>
  __device__ __forceinline__ void absorb(const bf16* q, i64 q_stride, int first, Rows row_of,
                                         u32* queries) const {
    const int slot = first + threadIdx.x % 32 / 4, rows[2] = {row_of(slot), row_of(slot + 8)};
    uint2 own[2][kTiles];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bf16* head = q + rows[half] * q_stride + head_ * (C::kNope + C::kRope);
#pragma unroll
      for (int t = 0; t < kTiles; ++t)
        own[half][t] = rows[half] < 0
                           ? uint2{}
                           : __ldcg(reinterpret_cast<const uint2*>(head) + 4 * t + quarter());
    }
    float sums[2][4] = {};
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const Tile tile{own[0][t].x, own[1][t].x, own[0][t].y, own[1][t].y};
      multiply_tile(sums[0], tile, weights_[t][0]), multiply_tile(sums[1], tile, weights_[t][1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows[i / 2] < 0) continue;
      u32* query = queries + Workspace<C>::query_offset(slot + i / 2 * 8, head_);
      query[place_of_word(column_ / 2 + 2 * quarter() + i % 2)] =
          to_bf16_pair(sums[0][i], sums[1][i]);
    }
  }

 private:
  static __device__ __forceinline__ int quarter() { return threadIdx.x % 4; }

  static __device__ __forceinline__ u32 load(const bf16* pair) {
    const u32* word = reinterpret_cast<const u32*>(pair);
    return C::kEarly ? early_load(word) : __ldcg(word);
  }

  const int head_, column_;
  uint2 weights_[kTiles][2];
};

template <class Config>
__global__ void __launch_bounds__(kRowThreads, 2)
    latent_absorb(const bf16* q, i64 q_stride, const bf16* kv, i64 kv_stride,
                  const Index<Config::kWidePositions>* positions, i64 position_stride,
                  const bf16* gain, float eps, Rope rope, const float* rope_table, float magnitude,
                  uint4* kv_cache, u32 page_count, u32 page_stride, u32 token_stride,
                  const Index<Config::kWideTables>* tables, int table_stride, int table_length,
                  const bf16* kv_up, const int* slot_rows, int slots, u32* queries, Split* splits,
                  bool triggers) {
  using C = Config;
  using W = Workspace<C>;
  constexpr int kAbsorbers = C::kHeads * W::kLatentSlices;
  if (triggers) trigger();
  const auto row_of = [&](int slot) {
    return slot >= slots ? -1 : C::kRagged ? __ldcg(slot_rows + slot) : slot;
  };

  if (blockIdx.x < kAbsorbers) {
    const int column = blockIdx.x % W::kLatentSlices * kSliceColumns + threadIdx.x / 32 * 16;
    if (C::kRank % kSliceColumns && column >= C::kRank) return;
    if constexpr (!C::kEarly) wait();
    const KeyColumns<C> columns(kv_up, blockIdx.x / W::kLatentSlices, column);
    wait();
#pragma unroll 1
    for (int first = 16 * blockIdx.y; first < slots; first += 16 * gridDim.y)
      columns.absorb(q, q_stride, first, row_of, queries);
    return;
  }

  const int slot = (blockIdx.x - kAbsorbers) * gridDim.y + blockIdx.y;
  if (slot >= slots) return;
  const Pages<C> pages{kv_cache, nullptr, page_count,   page_stride, token_stride,
                       0,        tables,  table_stride, table_length};
  Rotation<C> rotation(rope, rope_table, magnitude);
  if constexpr (C::kWrites) CacheEntry<C>::prefetch(gain);
  wait();
  const auto stated = __ldcg(positions + slot * position_stride);
  const int row = most(row_of(slot), 0);
  TurnedQueries<C> turned(q + row * q_stride);
  CacheEntry<C> entry(kv + row * kv_stride, gain);
  rotation.load_frequencies();
  __syncwarp();  // Keeps those loads ahead of the branch on the position.
  const int position = pages.checked(stated);
  if (position < 0) {
    if (threadIdx.x == 0) splits[slot] = {0, 0};
    return;
  }
  rotation.aim(position);
  if constexpr (C::kWrites) entry.write(pages, slot, position, rotation, eps);
  turned.finish(rotation, [&](int head, int number, u32 word) {
    queries[W::query_offset(slot, head) + place_of_word(C::kRank / 2 + number)] = word;
  });
}

}  // namespace graphpdl
