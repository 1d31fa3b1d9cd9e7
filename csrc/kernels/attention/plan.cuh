// How `attention_prefill` shares its work (stream-K), by the lengths as they are on the GPU.
//
// A *worker* is a cluster of one or two CTAs, and a *unit* one tile for one kv head. All units'
// steps are laid end to end, tile after tile, and *cut* into a share of equal cost for each worker.
// So a worker has whole units and at most two parts of one, whose partials `attention_merge` joins.
// One CTA makes the plan while the others write the cache. prefill/tiles.cuh explains the words.
#pragma once

#include <graphpdl/attention/agreed.cuh>
#include <graphpdl/attention/parts.cuh>
#include <graphpdl/common/span.cuh>

namespace graphpdl {

constexpr int kCtaWarps = 8;  // That multiply, each for 16 queries or for one part of them.
template <class S>
constexpr int kCtaQueries = 16 * kCtaWarps / parts_of(S::kSize);

struct alignas(16) QueryTile {
  int first, count;  // Of its queries.
  int first_step, steps;
  int sequence;
  int alone;  // No other tile reads its keys.
  i64 cost_before;
};

// Where a worker's share begins, and the one before ends.
struct alignas(16) Cut {
  int unit, step;
  int first_worker, last_worker;  // Those that share the unit, unless `step` is 0.
};

// In the workspace: a cut for each worker and one for the end, and then the tiles.
struct Plan {
  Cut* cuts;
  int workers;

  __device__ __forceinline__ QueryTile* tiles() const {
    return reinterpret_cast<QueryTile*>(cuts + workers + 1);
  }
};

// The last of `count` places whose key is at most `value`, or else the first.
template <class Key>
__device__ __forceinline__ int last_at_most(int count, i64 value, Key key) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (key(low + half) <= value) low += half;
    count -= half;
  }
  return low;
}

// S has kSize, kGroup, kKvHeads, kKeys and kCluster. All kThreads threads of a CTA call `run`.
template <class S, int kThreads>
class Planner {
 public:
  // `start_of(s)` is a sequence's first row, within the rows; `position_of(row)` is -1 for padding.
  template <class Starts, class Positions>
  static __device__ __forceinline__ void run(const Plan& plan, int rows, int sequences, int window,
                                             Starts start_of, Positions position_of) {
    Sums sums{};
    const int places = u32(rows) * S::kGroup / kTileQueries + sequences;
    for (int first = 0; first < places; first += kThreads) {
      QueryTile tile{};
      if (const int place = first + threadIdx.x; place < places) {
        tile = tile_at(place, sequences, start_of);
        find_steps(tile, window, position_of);
      }
      const Sums before = add_up(sums, tile);
      tile.cost_before = before.cost;
      if (tile.steps) plan.tiles()[before.tiles] = tile;
      __syncthreads();
    }
    for (int worker = threadIdx.x; worker <= plan.workers; worker += kThreads)
      plan.cuts[worker] = cut_of(plan, worker, sums);
  }

 private:
  static constexpr int kTileQueries = kCtaQueries<S> * S::kCluster;
  // Starting and finishing a unit costs as much as two and a half steps. Less than two steps are
  // not worth a partial.
  static constexpr int kStepCost = 8, kUnitCost = 20, kLeastShare = 2 * kStepCost;

  struct Sums {
    i64 cost;
    int tiles, most_steps;
  };

  static __device__ __forceinline__ i64 cost_of(int steps) {
    return kUnitCost + i64{steps} * kStepCost;
  }

  // Each sequence has places for its tiles, and perhaps one to spare, so no sum has to find them.
  template <class Starts>
  static __device__ __forceinline__ QueryTile tile_at(int place, int sequences, Starts start_of) {
    const auto first_place = [&](int s) { return start_of(s) * S::kGroup / kTileQueries + s; };
    const int sequence = last_at_most(sequences, place, first_place);
    const int begin = start_of(sequence) * S::kGroup, end = start_of(sequence + 1) * S::kGroup;
    const i64 first = begin + i64{place - first_place(sequence)} * kTileQueries;
    if (first < begin || first >= end) return {};
    return {int(first), least(end - first, kTileQueries), 0, 0,
            sequence,   end - begin <= kTileQueries};
  }

  template <class Positions>
  static __device__ __forceinline__ void find_steps(QueryTile& tile, int window,
                                                    Positions position_of) {
    if (tile.count == 0) return;
    const int last_row = (tile.first + tile.count - 1) / S::kGroup;
    u32 lowest = ~0u;  // As unsigned, padding is never the lowest.
    int highest = -1;
    for (int row = tile.first / S::kGroup; row <= last_row; row += 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int position = position_of(least(row + i, last_row));
        lowest = min(lowest, u32(position)), highest = most(highest, position);
      }
    }
    if (highest < 0) return;
    tile.first_step = most(int(lowest) - window + 1, 0) / S::kKeys;
    tile.steps = highest / S::kKeys + 1 - tile.first_step;
  }

  // Adds every thread's tile to `sums`, and returns what they were before this thread's.
  static __device__ __forceinline__ Sums add_up(Sums& sums, const QueryTile& tile) {
    const i64 cost = tile.steps ? S::kKvHeads * cost_of(tile.steps) : 0;
    __shared__ Sums of_warps[kThreads / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Sums upto{cost, __popc(__ballot_sync(~0u, cost > 0) << 31 - lane),
              __reduce_max_sync(~0u, tile.steps)};
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2)
      if (const i64 other = __shfl_up_sync(~0u, upto.cost, gap); lane >= gap) upto.cost += other;
    if (lane == 31) of_warps[warp] = upto;
    __syncthreads();
    Sums before{};
#pragma unroll
    for (int i = 0; i < kThreads / 32; ++i) {
      if (i == warp) before = {sums.cost + upto.cost - cost, sums.tiles + upto.tiles - (cost > 0)};
      sums.cost += of_warps[i].cost, sums.tiles += of_warps[i].tiles;
      sums.most_steps = most(sums.most_steps, of_warps[i].most_steps);
    }
    return before;
  }

  // Quotients of costs are small, so they are exact in a double, whose division is the shorter.
  static __device__ __forceinline__ i64 quotient(i64 a, i64 b) { return double(a) / double(b); }

  // A share is at least a step, so each worker from a unit's first to its last has a part of it.
  static __device__ __forceinline__ Cut cut_of(const Plan& plan, int worker, const Sums& all) {
    const i64 share = max(quotient(all.cost + plan.workers - 1, plan.workers), i64{kLeastShare});
    const i64 at = worker * share;
    const int units = all.tiles * S::kKvHeads;
    // Cutting few and short units would cost more than it evens out.
    if (units <= plan.workers && cost_of(all.most_steps) <= share + 2 * kUnitCost)
      return {least(worker, units)};
    if (at >= all.cost) return {units};
    const QueryTile* tiles = plan.tiles();
    const int index = last_at_most(all.tiles, at, [&](int i) { return tiles[i].cost_before; });
    const QueryTile tile = tiles[index];
    const int kv_head = quotient(at - tile.cost_before, cost_of(tile.steps));
    const i64 start = tile.cost_before + kv_head * cost_of(tile.steps);
    return {index * S::kKvHeads + kv_head, int(max(at - start - kUnitCost, i64{0}) / kStepCost),
            int(quotient(start + kUnitCost + kStepCost - 1, share)),
            int(quotient(start + cost_of(tile.steps) - 1, share))};
  }
};

// A worker has two places for partials: for a unit that it joins, and for one that it begins.
__device__ __forceinline__ int partial_place(int worker, bool begins) {
  return 2 * worker + begins;
}

// Consecutive steps of one unit.
struct Segment {
  QueryTile tile;  // With only those steps.
  int kv_head;
  int partial;  // Its place among the partials, or -1 for a whole unit.
};

// A worker's segments, through which each of its warps goes for itself. Whole units come first, kv
// head after kv head: all workers then read the same few heads at a time, which stay in L2.
template <class S>
class Segments {
 public:
  __device__ __forceinline__ explicit Segments(const Plan& plan)
      : tiles_(plan.tiles()), cuts_(plan.cuts + blockIdx.x / S::kCluster) {}

  __device__ __forceinline__ bool next(Segment& segment) {
    const Cut from = cuts_[0], to = cuts_[1];
    const u32 first_whole = from.unit + (from.step > 0);
    while (pass_ < S::kKvHeads) {
      const int unit = (first_whole + S::kKvHeads - 1 - pass_) / S::kKvHeads * S::kKvHeads + pass_ +
                       done_++ * S::kKvHeads;
      if (agreed(unit < to.unit)) return segment = whole(unit), true;
      ++pass_, done_ = 0;
    }
    const bool within_one = from.unit == to.unit;
    if (pass_ == S::kKvHeads && (++pass_, agreed(to.step > 0 && !(within_one && from.step)))) {
      segment = whole(to.unit);
      segment.tile.steps = to.step;
      segment.partial = partial_place(blockIdx.x / S::kCluster, true);
      return true;
    }
    if (pass_ == S::kKvHeads + 1 && (++pass_, agreed(from.step > 0))) {
      segment = whole(from.unit);
      segment.tile.first_step += from.step;
      segment.tile.steps = (within_one ? to.step : segment.tile.steps) - from.step;
      segment.partial = partial_place(blockIdx.x / S::kCluster, false);
      return true;
    }
    return false;
  }

 private:
  __device__ __forceinline__ Segment whole(u32 unit) const {
    return {tiles_[unit / S::kKvHeads], int(unit % S::kKvHeads), -1};
  }

  const QueryTile* tiles_;
  const Cut* cuts_;
  int pass_ = 0, done_ = 0;
};

}  // namespace graphpdl
