// The first launch of the absorbed form: the queries, and the cache write of a few rows.
//
// First comes a CTA for each row, for RoPE and the cache write. Each of the others takes a slice of
// one head's W_UK into its registers before the wait, and then multiplies kAbsorbedRows rows at a
// time. Config, from ops/latent_attention/absorbed.py, also has:
//   kWrites   the launch writes the cache;
//   kRagged   its rows are the slots of latent_attention/plan.cuh.
#pragma once

#include <graphpdl/latent_attention/absorbed/key_columns.cuh>
#include <graphpdl/latent_attention/absorbed/workspace.cuh>
#include <graphpdl/latent_attention/rows.cuh>

namespace graphpdl {

template <class Config>
__global__ void __launch_bounds__(kRowThreads, Config::kNope > 128 ? 4 : 8)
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
  const auto row_of = [&](int slot) { return C::kRagged ? __ldcg(slot_rows + slot) : slot; };

  if (const int number = blockIdx.x - (gridDim.x - kAbsorbers); number >= 0) {
    __shared__ TurnQueries<C> turn;
    if constexpr (!C::kEarly) wait();
    const int head = number / W::kLatentSlices;
    const KeyColumns<C> columns(kv_up, head, number % W::kLatentSlices);
    wait();
#pragma unroll 1
    for (int first = kAbsorbedRows * blockIdx.y; first < slots;
         first += kAbsorbedRows * gridDim.y) {
      const int count = least(kAbsorbedRows, slots - first);
      turn.load(count, q, [&](int i) {
        const int row = row_of(first + i);
        return C::kRagged && row < 0 ? nullptr : q + row * q_stride + head * (C::kNope + C::kRope);
      });
      __syncthreads();
#pragma unroll 1
      for (int tile = 0; tile < count; tile += 16)
        columns.multiply(turn, tile, [&](int i, int place, uint2 words) {
          if (i < count)
            *reinterpret_cast<uint2*>(queries + W::query_offset(first + i, head) + place) = words;
        });
      __syncthreads();
    }
    return;
  }

  const int slot = blockIdx.x * gridDim.y + blockIdx.y;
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
  if (C::kWrites && threadIdx.x < 32) entry.write(pages, slot, position, rotation, eps);
  turned.finish(rotation, [&](int head, int number, u32 word) {
    queries[W::query_offset(slot, head) + place_of_word(C::kRank / 2 + number)] = word;
  });
}

}  // namespace graphpdl
