// Which chunks a worker of decode attention takes. Every CTA works it out from the positions.
#pragma once

#include <graphpdl/attention/decode/shape.cuh>

namespace graphpdl {

// The keys from `begin` to `end`, in whole chunks, of a row that sees `oldest` to `position`.
struct Segment {
  int row, begin, end, oldest, position;

  // Bit i is set if key + i lies from `oldest` up to, and not including, `limit`.
  __device__ __forceinline__ u32 keys_before(int limit, int key) const {
    const auto first = [](int count) { return (1u << min(max(count, 0), kChunkKeys)) - 1; };
    return first(limit - key) & ~first(oldest - key);
  }
};

struct ScheduleCosts {
  int least_share;     // Fewer chunks are not worth a worker.
  int split;           // The chunks that a worker reads in the time that merging a split row takes.
  int enough_workers;  // To reach the full bandwidth.
};

// Work is counted in *units*: a row takes kRowCost for making its heads, and one for each chunk.
// shared.starts has each row's first unit, and shared.bounds each worker's.
template <class S>
class RowSchedule {
  static constexpr int kRowCost = 2 * S::kCluster;

 public:
  static constexpr int kNoRow = -1;

  __device__ __forceinline__ RowSchedule(typename S::Shared& shared, const Pages<S>& pages,
                                         const typename S::Position* positions, int stride,
                                         int rows, int window, ScheduleCosts costs,
                                         ByRow<typename S::WritePosition> writes)
      : rows(rows),
        writes(writes),
        shared_(shared),
        pages_(pages),
        positions_(positions),
        stride_(stride),
        window_(window),
        costs_(costs) {}

  const int rows;
  const ByRow<typename S::WritePosition> writes;

  // The whole CTA calls it.
  template <bool kGuess>
  __device__ __forceinline__ void make() {
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += S::kThreads) {
      const auto position = read_index<kGuess>(positions_ + row * stride_);
      if (S::kWritesApart) write_of(row) = pages_.checked(read_index<kGuess>(writes.of(row)));
      shared_.positions[row] = pages_.checked(position);
    }
    __syncthreads();
    whole_ = !S::kSplits || (rows <= S::workers() && are_rows_even());
    if (whole_) return;
    if (uniform(threadIdx.x) == 0) lay_out_rows();
    __syncthreads();
#pragma unroll 1
    for (int worker = threadIdx.x; worker <= S::workers(); worker += S::kThreads) {
      const int bound = shared_.bounds[worker] = bound_of(worker);
      if (worker == S::worker()) shared_.first_row = row_at(bound);
      if (worker == S::worker() + 1) shared_.last_row = row_at(max(bound - 1, 0));
    }
    __syncthreads();
  }

  // This thread's share of the positions, read again.
  struct Reading {
    typename S::Position positions[ceil_div(S::kMostRows, S::kThreads)];
    [[no_unique_address]] Maybe<S::kWritesApart, typename S::WritePosition> write;
  };
  static_assert(!S::kWritesApart || S::kMostRows <= S::kThreads);

  __device__ __forceinline__ Reading read_again() const {
    Reading reading;
    int row = threadIdx.x;
#pragma unroll
    for (auto& position : reading.positions)
      position = row < rows ? __ldcg(positions_ + row * stride_) : 0, row += S::kThreads;
    if constexpr (S::kWritesApart)
      reading.write = threadIdx.x < rows ? __ldcg(writes.of(threadIdx.x)) : 0;
    return reading;
  }

  __device__ __forceinline__ bool is_stale(const Reading& reading) const {
    bool stale = false;
    int row = threadIdx.x;
#pragma unroll
    for (const auto position : reading.positions)
      stale |= row < rows && pages_.checked(position) != shared_.positions[row], row += S::kThreads;
    if constexpr (S::kWritesApart)
      stale |= threadIdx.x < rows && pages_.checked(reading.write) != write_of(threadIdx.x);
    return stale;
  }

  // The position that a row writes, or -1.
  __device__ __forceinline__ int& write_of(int row) const {
    return shared_.positions[S::kWritesApart * S::kMostRows + row];
  }

  // The same if it is among the keys that the row attends to, and else -1. A whole warp calls it.
  __device__ __forceinline__ int own_key_of(const Segment& segment) const {
    const int key = write_of(segment.row);
    return uniform(key >= segment.oldest && key <= segment.position ? key : -1);
  }

  // Whether each row has a worker of its own. shared.starts and shared.bounds are then unused.
  __device__ __forceinline__ bool keeps_rows_whole() const { return whole_; }

  // Whole warps call these four. What they read goes through `uniform`, which keeps the loops
  // around them, and their counters, on the uniform datapath and out of the scarce registers.
  __device__ __forceinline__ int first_row() const {
    const int own = S::worker();
    if (whole_) return uniform(own < rows && shared_.positions[own] >= 0 ? own : kNoRow);
    return uniform(first_unit() < end_unit() ? shared_.first_row : kNoRow);
  }

  __device__ __forceinline__ int last_row() const {
    return whole_ ? S::worker() : uniform(shared_.last_row);
  }

  __device__ __forceinline__ int row_after(int row) const {
    if (!S::kSplits || row == last_row()) return kNoRow;
    while (int(uniform(shared_.positions[++row])) < 0) {
    }
    return row;
  }

  __device__ __forceinline__ Segment segment_of(int row) const {
    if (row == kNoRow) return {kNoRow, 0, 0, 0, 0};
    const int position = uniform(shared_.positions[row]), oldest = oldest_of(position);
    const int base = oldest & -kChunkKeys;
    if (whole_) return {row, base, (position | kChunkKeys - 1) + 1, oldest, position};
    const int unit = shared_.starts[row] + kRowCost;
    const int begin = uniform(max(first_unit() - unit, 0));
    const int end = uniform(min(end_unit(), shared_.starts[row + 1]) - unit);
    return {row, base + begin * kChunkKeys, base + end * kChunkKeys, oldest, position};
  }

  // A whole warp calls it.
  __device__ __forceinline__ Split split_of(int row) const {
    int before = 0, within = 0;
#pragma unroll 1
    for (int worker = S::lane(); worker < S::workers(); worker += 32) {
      const int bound = shared_.bounds[worker];
      before += bound <= shared_.starts[row];
      within += bound > shared_.starts[row] && bound < shared_.starts[row + 1];
    }
    return {__reduce_add_sync(~0u, before) - 1, __reduce_add_sync(~0u, within) + 1};
  }

 private:
  __device__ __forceinline__ int first_unit() const { return shared_.bounds[S::worker()]; }
  __device__ __forceinline__ int end_unit() const { return shared_.bounds[S::worker() + 1]; }
  __device__ __forceinline__ int oldest_of(int position) const {
    return max(position + 1 - window_, 0);
  }

  __device__ __forceinline__ int units_of(int row) const {
    const int position = row < rows ? shared_.positions[row] : -1;
    const int chunks = u32(position) / kChunkKeys - u32(oldest_of(position)) / kChunkKeys + 1;
    return position < 0 ? 0 : kRowCost + chunks;
  }

  // Whether splitting the longest row would cost more than it saves. Short contexts have no time
  // for more planning than this, so each warp finds it for itself.
  __device__ __forceinline__ bool are_rows_even() const {
    int total = 0, longest = 0;
#pragma unroll 1
    for (int row = S::lane(); row < rows; row += 32)
      total += units_of(row), longest = max(longest, units_of(row));
    total = __reduce_add_sync(~0u, total);
    const int excess = __reduce_max_sync(~0u, longest) - kRowCost - costs_.split;
    return excess <= costs_.least_share || i64{excess} * costs_.enough_workers <= total;
  }

  // One warp finds the starts, and the share of a worker.
  __device__ __forceinline__ void lay_out_rows() const {
    int total = 0, longest = 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += 32) {
      const int row = first + S::lane(), units = units_of(row);
      int end = units;
#pragma unroll
      for (int gap = 1; gap < 32; gap *= 2) {
        const int earlier = __shfl_up_sync(~0u, end, gap);
        end += S::lane() >= gap ? earlier : 0;
      }
      if (row < rows) shared_.starts[row + 1] = total + end;
      total += __shfl_sync(~0u, end, 31), longest = max(longest, units);
    }
    longest = __reduce_max_sync(~0u, longest);
    // One CTA reads all of a row's partials, which should take no longer than reading its share.
    const int mergeable = rsqrtf(__fdividef(
        float{sizeof(typename S::Chunk)} / sizeof(typename S::Slice) / S::kCluster, longest));
    const int share = max(max(ceil_div(total, S::workers()), costs_.least_share), mergeable);
    if (S::lane() == 0) shared_.starts[0] = 0, shared_.share = share;
  }

  // The row that holds a unit, or `rows` past the last.
  __device__ __forceinline__ int row_at(int unit) const {
    int row = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(rows)); step; step /= 2)
      if (row + step <= rows && shared_.starts[row + step] <= unit) row += step;
    return row;
  }

  // A bound near a row's end moves there, to spare a split. So no segment is without a chunk.
  __device__ __forceinline__ int bound_of(int worker) const {
    const int share = shared_.share;
    const int unit = worker * share, row = row_at(unit);
    if (row == rows) return shared_.starts[rows];
    const int start = shared_.starts[row], end = shared_.starts[row + 1];
    const int near = min(share / 3, costs_.split / 3);
    const int before = unit - start - kRowCost, after = end - unit;
    return min(before, after) > near ? unit : before < after ? start : end;
  }

  typename S::Shared& shared_;
  const Pages<S>& pages_;
  const typename S::Position* positions_;
  const int stride_, window_;
  const ScheduleCosts costs_;
  bool whole_;
};

}  // namespace graphpdl
