// Decode attention over a paged KV cache, with QK norm, RoPE and the cache write.
//
// Before its wait it guesses the positions, and its first chunks' pages and mask, makes its
// schedule from them, and prefetches into L2. After the wait it starts those loads at once, reads
// the guesses again beside them, and starts over if one was wrong. attention/decode/shape.cuh
// explains how work is cut up.
#pragma once

#include <graphpdl/attention/decode/loader.cuh>
#include <graphpdl/attention/decode/merge.cuh>
#include <graphpdl/attention/decode/rows.cuh>
#include <graphpdl/attention/decode/softmax.cuh>

namespace graphpdl {

// Scheduling.trigger_phase, and one more: shortly before the CTA's last loads. That is before the
// wait only for a row of `brief_keys` at most, since the next weights would hold up a longer one.
enum TriggerPhase { kAtEntry, kAfterWait, kAfterChunks, kAtEnd, kAfterLoads };

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    attention(const bf16* qkv, i64 qkv_stride, const Index<Config::kWidePositions>* positions,
              int position_stride, const bf16* q_gain, const bf16* k_gain, float eps, Rope rope,
              const float* rope_table, uint4* k_cache, uint4* v_cache, u32 page_count,
              u32 page_stride, u32 token_stride, u32 head_stride,
              const Index<Config::kWideTables>* tables, int table_stride, int table_length,
              const float* k_scale, int k_scale_stride, const float* v_scale, int v_scale_stride,
              void* partials, u64* tickets, bf16* y, i64 y_stride, int rows, int window,
              float scale, int least_share, int split_cost, int enough_workers, int trigger_phase,
              int brief_keys, float norm_offset, const void* rope_cos, const void* rope_sin,
              AngleStrides angle_strides, const Index<Config::kWideWrites>* write_positions,
              i64 write_stride, const u8* mask, i64 mask_stride, float rope_magnitude,
              float soft_cap, const void* sinks) {
  using S = DecodeShape<Config>;
  using Loader = ChunkLoader<S>;
  extern __shared__ __align__(128) u8 memory[];
  auto& shared =
      *static_cast<typename S::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  if (trigger_phase == kAtEntry) trigger();
  const int warp = uniform(threadIdx.x / 32);
  if (S::kBallast && warp >= S::kWarps) return;
  const Pages<S> pages{k_cache,
                       v_cache,
                       page_count,
                       page_stride,
                       token_stride,
                       head_stride,
                       tables,
                       table_stride,
                       table_length,
                       {k_scale, k_scale_stride},
                       {v_scale, v_scale_stride}};
  RowSchedule<S> schedule(shared, pages, positions, position_stride, rows, window,
                          {least_share, split_cost, enough_workers},
                          {write_positions, write_stride});
  const HeadRecipe recipe{q_gain,        k_gain,
                          eps,           find_frequencies<S>(rope, rope_table, shared.frequencies),
                          norm_offset,   {rope_cos, rope_sin, angle_strides},
                          rope_magnitude};
  RowHeads<S> heads(shared, schedule, pages, recipe, qkv, qkv_stride, warp);
  Loader loader(schedule, pages, shared.rings[warp], warp, {mask, mask_stride});
  Merger<S> merger(shared, schedule, partials, tickets, y, y_stride, warp,
                   {sinks, qkv, qkv_stride});
  const auto trigger_after_loads = [&] {
    if (trigger_phase == kAfterLoads && loader.has_found_all()) trigger();
  };

  heads.prefetch_gains();
  merger.prefetch_sinks();
  schedule.template make<true>();
  loader.template aim<true>();
  Segment segment = schedule.segment_of(schedule.first_row());
  const bool is_brief = segment.position - segment.oldest < brief_keys;
  if (is_brief) trigger_after_loads();
  merger.find_splits();
  loader.prefetch();
  if (is_brief) loader.prefetch_beyond();
  heads.find_angles(segment.row);

  float2 scales;
  u64 ticket;
#pragma unroll 1
  for (bool guessed = true;; guessed = false) {
    const auto sources = heads.sources_of(segment.row);
    wait();  // In the loop, so that what the compiler takes out of the loop comes before it.
    heads.load(sources);
    scales = {pages.key_scale.of(S::kv_head()), pages.value_scale.of(S::kv_head())};
    const auto its_positions = schedule.read_again();
    const auto its_pages = loader.read_again();
    ticket = merger.read_ticket();
    __syncwarp();  // Keeps those loads ahead of the copies, behind which they would return.
    loader.start();
    if (trigger_phase == kAfterWait) trigger();
    trigger_after_loads();
    loader.look_ahead();
    const bool follows = heads.follows_other_rows();
    heads.finish(segment.row, scales);
    const bool stale = schedule.is_stale(its_positions) | loader.is_stale(its_pages);
    if (!uniform(__syncthreads_or(guessed & (stale | follows)))) [[likely]]
      break;

    await_copies<0>();
    schedule.template make<false>();
    heads.redo_writes_of_other_rows(scales);
    loader.template aim<false>();
    merger.find_splits();
    segment = schedule.segment_of(schedule.first_row());
    heads.find_angles(segment.row);
    __syncthreads();
  }
  merger.open_ticket(ticket);
  merger.store_padding_rows();

  int stage = 0, skipped = S::first_key_of(warp);
#pragma unroll 1
  for (int number = 0; segment.row != schedule.kNoRow; ++number) {
    const int next_row = schedule.row_after(segment.row);
    heads.write_cache(segment);
    if (next_row != schedule.kNoRow)
      heads.find_angles(next_row), heads.load(heads.sources_of(next_row));
    OnlineSoftmax<S> softmax(shared, segment);
    if constexpr (S::kWritesApart) softmax.place_own(schedule.own_key_of(segment));
    int key = segment.begin + skipped;
#pragma unroll 1
    for (; key < segment.end; key += S::kRoundKeys, stage = (stage + 1u) % S::kStages) {
      const auto& chunk = shared.rings[warp][stage];
      trigger_after_loads();
      if constexpr (S::kMasked) softmax.show(loader.shown());
      const auto refill = loader.advance();
      await_copies<Loader::kInFlight>();
      auto scores = softmax.score(chunk, key);
      loader.refill_keys(stage, refill);
      if constexpr (S::kParts > 1) S::meeting(shared, warp).add_up(scores.at);
      const uint2 shares = softmax.weigh(scores, key, scale * scales.x, soft_cap);
      await_copies<Loader::kInFlight>();
      softmax.add_values(chunk, key, shares);
      loader.refill_values(stage, refill);
    }
    skipped = key - segment.end;
    softmax.write(shared.partials[warp / S::kParts]);
    if (trigger_phase == kAfterChunks && next_row == schedule.kNoRow) trigger();
    const auto endings = merger.load_endings(segment.row);
    __syncthreads();
    merger.finish_segment(segment.row, number, scales.y, endings);
    if (next_row == schedule.kNoRow) break;
    segment = schedule.segment_of(next_row);
    heads.finish(next_row, scales);
    __syncthreads();
  }
  merger.finish_splits(scales.y);
  if (trigger_phase == kAtEnd) trigger();
}

}  // namespace graphpdl
