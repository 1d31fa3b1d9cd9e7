// The second launch of the absorbed form: MQA over the paged cache, with stream-K over the lengths.
//
// Before its wait it guesses the positions and its first steps' pages, makes its schedule from
// them, and prefetches into L2. After the wait it starts those loads at once, reads the guesses
// again beside them, and starts over if one was wrong. Config, from
// ops/latent_attention/absorbed.py, also has:
//   kRagged   its rows are the slots of latent_attention/plan.cuh, of which it guesses nothing;
//   kStreams  no other CTA reads the same keys, so they need not stay in L2;
//   kOneRow   there is one row, whose partials are numbered from 0: `latent_project` looks there.
#pragma once

#include <graphpdl/latent_attention/absorbed/loader.cuh>
#include <graphpdl/latent_attention/absorbed/softmax.cuh>

namespace graphpdl {

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    latent_attend(const u32* queries, const Index<Config::kWidePositions>* positions,
                  int position_stride, uint4* kv_cache, u32 page_count, u32 page_stride,
                  u32 token_stride, const Index<Config::kWideTables>* tables, int table_stride,
                  int table_length, const int* slot_tables, int slots, float scale, int least_share,
                  int split_cost, int enough_workers, u32* partials, float* log_totals,
                  Split* splits, bool triggers) {
  using S = AttendShape<Config>;
  extern __shared__ __align__(128) u8 memory[];
  auto& shared =
      *static_cast<typename S::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  if (triggers) trigger();
  const int warp = uniform(threadIdx.x / 32);
  const Pages<S> pages{kv_cache, nullptr, page_count,   page_stride, token_stride,
                       0,        tables,  table_stride, table_length};
  WorkerSchedule<S> schedule(shared, pages, positions, position_stride, slots,
                             {least_share, split_cost, enough_workers});
  SliceLoader<S> loader(schedule, pages, slot_tables, shared, warp);
  SliceSoftmax<S> softmax(shared, warp);
  Segment segment = schedule_and_wait(schedule, loader, [&](const Segment& first) {
    if (first.row != schedule.kNoRow) softmax.start(queries, first.row);
    loader.start();
  });

#pragma unroll 1
  while (segment.row != schedule.kNoRow) {
    const int partial = schedule.number_partial(segment.row, splits);
#pragma unroll 1
    for (int key = segment.begin; key < segment.end; key += kStepKeys) {
      const u32 stage = loader.await();
      softmax.score(stage);
      __syncthreads();
      softmax.weigh(keys_left(segment, key), key + kStepKeys >= segment.end, scale);
      __syncthreads();
      softmax.add(stage);
      loader.refill();
    }
    softmax.store(partials, log_totals, partial);
    segment = schedule.segment_of(schedule.row_after(segment.row));
    if (segment.row != schedule.kNoRow) softmax.start(queries, segment.row);
  }
}

}  // namespace graphpdl
