// The second launch of the absorbed form: MQA over the paged cache, with stream-K over the lengths.
//
// Before its wait it guesses the positions and its first steps' pages, makes its schedule from
// them, and prefetches into L2. After the wait it starts those loads at once, reads the guesses
// again beside them, and starts over if one was wrong. Config, from
// ops/latent_attention/absorbed.py, also has:
//   kRagged   its rows are the slots of latent_attention/plan.cuh, of which it guesses nothing;
//   kStreams  no other CTA reads the same keys, so they need not stay in L2;
//   kOneRow   the row's partials are numbered from 0, where `latent_project` then looks unasked.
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
  constexpr int kNoWindow = 1 << 30;
  extern __shared__ __align__(128) u8 memory[];
  auto& shared =
      *static_cast<typename S::Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  if (triggers) trigger();
  const int warp = uniform(threadIdx.x / 32);
  const Pages<S> pages{kv_cache, nullptr, page_count,   page_stride, token_stride,
                       0,        tables,  table_stride, table_length};
  RowSchedule<S> schedule(shared, pages, positions, position_stride, slots, kNoWindow,
                          {least_share, split_cost, enough_workers}, {});
  SliceLoader<S> loader(schedule, pages, slot_tables, shared.rings[warp], warp);
  SliceSoftmax<S> softmax(shared, warp);
  Segment segment;
  const auto start = [&] {
    if (segment.row != schedule.kNoRow) softmax.start(queries, segment.row);
    loader.start();
  };

  bool is_stale = true;
  if constexpr (S::kRagged) {
    wait();
  } else {
    schedule.template make<true>();
    loader.template aim<true>();
    segment = schedule.segment_of(schedule.first_row());
    loader.prefetch();
    wait();
    const auto its_positions = schedule.read_again();
    const auto its_pages = loader.read_again();
    start();
    is_stale = __syncthreads_or(schedule.is_stale(its_positions) | loader.is_stale(its_pages));
  }
  if (uniform(is_stale)) {
    await_copies<0>();
    schedule.template make<false>();
    loader.template aim<false>();
    segment = schedule.segment_of(schedule.first_row());
    start();
  }

#pragma unroll 1
  while (segment.row != schedule.kNoRow) {
    // Rows and workers both ascend, so their sum gives each segment a number of its own.
    const Split workers =
        schedule.keeps_rows_whole() ? Split{S::worker(), 1} : schedule.split_of(segment.row);
    const int first = S::kOneRow ? 0 : segment.row + workers.first;
    if (threadIdx.x == 0 && blockIdx.x == 0 && S::worker() == workers.first)
      splits[segment.row] = {first, workers.count};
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
    softmax.store(partials, log_totals, first + S::worker() - workers.first);
    segment = schedule.segment_of(schedule.row_after(segment.row));
    if (segment.row != schedule.kNoRow) softmax.start(queries, segment.row);
  }
}

}  // namespace graphpdl
