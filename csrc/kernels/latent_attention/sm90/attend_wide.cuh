// latent_attention/absorbed/attend.cuh for many heads, whose products need wgmma.
//
// Before its wait it does as that kernel does, but it checks its guesses before it loads.
#pragma once

#include <graphpdl/latent_attention/absorbed/loader.cuh>
#include <graphpdl/latent_attention/sm90/adder.cuh>
#include <graphpdl/latent_attention/sm90/scorer.cuh>

namespace graphpdl {

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    latent_attend_wide(const u32* queries, const Index<Config::kWidePositions>* positions,
                       int position_stride, uint4* kv_cache, u32 page_count, u32 page_stride,
                       u32 token_stride, const Index<Config::kWideTables>* tables, int table_stride,
                       int table_length, const int* slot_tables, int slots, float scale,
                       int least_share, int split_cost, int enough_workers, u32* partials,
                       float* log_totals, Split* splits, bool triggers) {
  using S = WideShape<Config>;
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared =
      *static_cast<typename S::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  if (triggers) trigger();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < S::kStages)
    shared.landed[threadIdx.x].init(32 * S::kAdderWarps), shared.weighed[threadIdx.x].init(128);
  const Pages<S> pages{kv_cache, nullptr, page_count,   page_stride, token_stride,
                       0,        tables,  table_stride, table_length};
  WorkerSchedule<S> schedule(shared, pages, positions, position_stride, slots,
                             {least_share, split_cost, enough_workers});
  SliceLoader<S> loader(schedule, pages, slot_tables, shared, warp);
  Segment segment = schedule_and_wait(schedule, loader, [](const Segment&) {});
  const auto advance = [&] { segment = schedule.segment_of(schedule.row_after(segment.row)); };

  if (warp < S::kAdderWarps) {
    loader.start();
    Adder<S> adder(shared, warp / 4);
#pragma unroll 1
    for (; segment.row != schedule.kNoRow; advance()) {
      adder.start();
#pragma unroll 1
      for (int left = segment.end - segment.begin; left > 0; left -= kStepKeys)
        adder.step(left <= kStepKeys), loader.refill();
      adder.store(partials, schedule.number_partial(segment.row, splits));
    }
  } else {
    Scorer<S> scorer(shared);
#pragma unroll 1
    for (; segment.row != schedule.kNoRow; advance()) {
      scorer.start(queries, segment, scale);
#pragma unroll 1
      for (int key = segment.begin; key < segment.end; key += kStepKeys)
        scorer.step(key, key + kStepKeys >= segment.end);
      scorer.store(log_totals, schedule.number_partial(segment.row, splits));
    }
  }
}

}  // namespace graphpdl
