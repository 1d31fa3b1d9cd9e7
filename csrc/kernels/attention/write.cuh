// The K norm, RoPE and cache write of many rows, ahead of the kernel that attends. A CTA has a row.
//
// Before its wait it only prefetches the gains into L2. Config, from ops/attention/write.py, has:
//   kWrites   qkv has keys and values, which go to the cache;
//   kRagged   `starts` tells the sequences. The checked positions are then stored too, and so are
//             the zeros of the padding rows of y. One more CTA, the first, makes the plan.
//             Queries that have two parts are normed and rotated here too, and left in y.
#pragma once

#include <graphpdl/attention/heads.cuh>
#include <graphpdl/attention/plan.cuh>

namespace graphpdl {

// What a CTA finds in `starts`. The sequences end at the first descent, so any value can pad them.
struct Sequences {
  int count;
  int owner;  // Of the CTA's row, which has none unless this is below `count`.

  // The whole CTA calls it, with both set to the number of tables.
  template <int kThreads, class Start>
  __device__ __forceinline__ void search(const Start* starts, int tables, int row) {
    for (int i = threadIdx.x; i < tables; i += kThreads) {
      const Start begin = starts[i], end = starts[i + 1];
      if (end < begin) atomicMin(&count, i);
      if (begin <= row && row < end) atomicMin(&owner, i);
    }
    __syncthreads();
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kLeastCtas)
    attention_write(const bf16* qkv, i64 qkv_stride, const Index<Config::kWidePositions>* positions,
                    int position_stride, const bf16* q_gain, const bf16* k_gain, float eps,
                    Rope rope, const float* rope_table, uint4* k_cache, uint4* v_cache,
                    u32 page_count, u32 page_stride, u32 token_stride, u32 head_stride,
                    const Index<Config::kWideTables>* tables, int table_stride, int table_length,
                    const float* k_scale, int k_scale_stride, const float* v_scale,
                    int v_scale_stride, const Index<Config::kWideStarts>* starts, int sequences,
                    Cut* plan, int workers, int window, int* checked, bf16* y, i64 y_stride,
                    bool triggers, float norm_offset, const void* rope_cos, const void* rope_sin,
                    AngleStrides angle_strides, float rope_magnitude) {
  using C = Config;
  using Maker = HeadMaker<C, 8>;
  constexpr int kQueries = C::kKvHeads * C::kGroup, kValues = kQueries + C::kKvHeads;
  constexpr int kEnd = C::kWrites ? kValues + C::kKvHeads : kQueries;
  constexpr bool kMakesQueries = C::kRagged && parts_of(C::kSize) > 1;
  constexpr int kFirst = kMakesQueries ? 0 : kQueries;
  constexpr int kAtOnce = C::kThreads / Maker::kLanes;
  // Loads in flight.
  constexpr int kBatch = least(ceil_div(kValues + C::kKvHeads - kFirst, kAtOnce), 3);
  __shared__ float frequencies[C::kSize / 2];
  __shared__ Sequences found;
  if (triggers) trigger();
  const Pages<C> pages{k_cache,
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
  const Maker maker({q_gain,
                     k_gain,
                     eps,
                     find_frequencies<C>(rope, rope_table, frequencies),
                     norm_offset,
                     {rope_cos, rope_sin, angle_strides},
                     rope_magnitude});
  const int row = blockIdx.x - C::kRagged, own = threadIdx.x / Maker::kLanes;
  const auto kind_of = [](int head) {
    return kMakesQueries && head < kQueries ? HeadKind::kQuery
           : head < kValues                 ? HeadKind::kKey
                                            : HeadKind::kValue;
  };
  typename Maker::Raw raw[kBatch];
  const auto load_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int head = least(first + i * kAtOnce + own, kEnd - 1);
      raw[i] = maker.load(qkv + row * qkv_stride + column_of_head<C>(head), kind_of(head));
    }
  };
  maker.prefetch_gains();
  if (C::kRagged && threadIdx.x == 0) found = {sequences, sequences};
  __syncthreads();

  wait();
  if (C::kRagged && row < 0) {
    const int rows = gridDim.x - 1;
    found.search<C::kThreads>(starts, sequences, row);
    const auto start_of = [&](int sequence) {
      const i64 start = starts[sequence];
      return start < 0 ? 0 : start < rows ? int(start) : rows;
    };
    const auto position_of = [&](i64 i) { return pages.checked(positions[i * position_stride]); };
    return Planner<C, C::kThreads>::run({plan, workers}, rows, found.count, window, start_of,
                                        position_of);
  }
  const auto stated = __ldcg(positions + i64{row} * position_stride);
  if (kFirst < kEnd) load_batch(kFirst);
  const auto given = maker.load_turns(maker.angles_of(row));
  if (C::kRagged) found.search<C::kThreads>(starts, sequences, row);
  const int table = !C::kRagged ? row : found.owner < found.count ? found.owner : -1;
  const int position = table < 0 ? -1 : pages.checked(stated);
  if (C::kRagged && threadIdx.x == 0) checked[row] = position;
  if (position < 0) {
    for (int i = threadIdx.x; C::kRagged && i < kQueries * C::kSize / 8; i += C::kThreads)
      reinterpret_cast<uint4*>(y + row * y_stride)[i] = {};
    return;
  }

  const auto page = C::kWrites ? pages.page_of(table, position) : 0;
  const auto turns = maker.turns_at(position, given);
#pragma unroll 1
  for (int first = kFirst; first < kEnd; first += kBatch * kAtOnce) {
    if (first > kFirst) load_batch(first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int head = first + i * kAtOnce + own;
      const auto finished = maker.finish(raw[i], kind_of(head), turns);
      if (kMakesQueries && head < kQueries) {
        Maker::store(finished, y + row * y_stride + head * C::kSize);
      } else if (head < kEnd && pages.holds(page)) {
        const bool is_key = head < kValues;
        const int kv_head = head - (is_key ? kQueries : kValues);
        const float scale = is_key ? pages.key_scale.of(kv_head) : pages.value_scale.of(kv_head);
        Maker::store_cached(finished, pages.cache(is_key) + pages.slot_in(page, position, kv_head),
                            scale);
      }
    }
  }
}

}  // namespace graphpdl
