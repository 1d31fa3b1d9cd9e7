// The cache write of many rows, ahead of the launches that attend. A CTA has a row.
//
// Before its wait it only prefetches into L2. Config, from ops/latent_attention/write.py, has:
//   kRagged   `starts` tells the sequences. The first CTAs, one for each and one more, make the
//             plan, and the padding rows of y become zeros;
//   kExpands  a prompt's rows also leave their queries, rotated and with those columns first, and
//             their positions, which are -1 for any other row.
#pragma once

#include <graphpdl/latent_attention/plan.cuh>
#include <graphpdl/latent_attention/rows.cuh>

namespace graphpdl {

template <class C>
__device__ __forceinline__ void store_prompt_queries(bf16* target, const bf16* row,
                                                     const Rotation<C>& rotation) {
  constexpr int kHead = C::kRope + C::kNope;
  TurnedQueries<C>(row).finish(rotation, [&](int head, int number, u32 word) {
    reinterpret_cast<u32*>(target + head * kHead)[number] = word;
  });
  copy_columns<C::kHeads, C::kNope, kRowThreads>(
      [&](int head) { return target + head * kHead + C::kRope; },
      [&](int head) { return row + head * kHead; });
}

template <class Config>
__global__ void __launch_bounds__(kRowThreads, 4)
    latent_write(const bf16* q, i64 q_stride, const bf16* kv, i64 kv_stride,
                 const Index<Config::kWidePositions>* positions, i64 position_stride,
                 const bf16* gain, float eps, Rope rope, const float* rope_table, float magnitude,
                 uint4* kv_cache, u32 page_count, u32 page_stride, u32 token_stride,
                 const Index<Config::kWideTables>* tables, int table_stride, int table_length,
                 const Index<Config::kWideStarts>* starts, int sequences, int rows, int brief_rows,
                 int* slot_rows, int* slot_positions, int* slot_tables, int slots, int* lengths,
                 int* expanded_tables, int expanded_table_length, bool mirrors,
                 int* prompt_positions, bf16* prompt_queries, bf16* y, i64 y_stride,
                 bool triggers) {
  using C = Config;
  static_assert(C::kThreads == kRowThreads);
  __shared__ Sequences found;
  if (triggers) trigger();
  const Pages<C> pages{kv_cache, nullptr, page_count,   page_stride, token_stride,
                       0,        tables,  table_stride, table_length};
  const auto position_of = [&](int row) {
    return pages.checked(__ldcg(positions + row * position_stride));
  };
  const int row = blockIdx.x - (C::kRagged ? sequences + 1 : 0);
  Rotation<C> rotation(rope, rope_table, magnitude);
  CacheEntry<C>::prefetch(gain);
  if (C::kRagged && threadIdx.x == 0) found = {sequences, sequences};
  __syncthreads();

  wait();
  const int stated = position_of(most(row, 0));
  CacheEntry<C> entry(kv + most(row, 0) * kv_stride, gain);
  rotation.load_frequencies();
  if (C::kRagged) found.search<kRowThreads>(starts, sequences, row);
  const LatentPlan<C> plan{starts, C::kRagged ? found.count : 0, rows, brief_rows};
  if (C::kRagged && row < 0) {
    const int sequence = blockIdx.x;
    const bool is_last = sequence == sequences;
    plan.fill({slot_rows, slot_positions, slot_tables, slots}, sequence, is_last, position_of);
    if (C::kExpands && !is_last)
      plan.fill({lengths, expanded_tables, expanded_table_length, mirrors}, sequence, pages,
                position_of);
    return;
  }

  const int table = !C::kRagged ? row : found.owner < found.count ? found.owner : -1;
  const int position = table < 0 ? -1 : stated;
  const bool in_prompt = C::kExpands && position >= 0 && plan.is_prompt(table);
  if (C::kExpands && threadIdx.x == 0) prompt_positions[row] = in_prompt ? position : -1;
  if (position < 0) {
    for (int i = threadIdx.x; C::kRagged && i < C::kHeads * C::kValue / 8; i += kRowThreads)
      reinterpret_cast<uint4*>(y + row * y_stride)[i] = {};
    return;
  }
  rotation.aim(position);
  if (threadIdx.x < 32) entry.write(pages, table, position, rotation, eps);
  if (in_prompt)
    store_prompt_queries(prompt_queries + i64{row} * C::kHeads * (C::kRope + C::kNope),
                         q + row * q_stride, rotation);
}

}  // namespace graphpdl
