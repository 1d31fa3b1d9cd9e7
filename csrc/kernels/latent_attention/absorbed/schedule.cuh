// Which keys a worker of `latent_attend` takes, and where its partials go.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>
#include <graphpdl/latent_attention/absorbed/slice.cuh>

namespace graphpdl {

// How many of a segment's keys from `key` on its row attends to.
__device__ __forceinline__ int keys_left(const Segment& segment, int key) {
  return min(segment.end, segment.position + 1) - key;
}

template <class S, bool kOneRow = bool{S::kOneRow}>
class WorkerSchedule : public RowSchedule<S> {
 public:
  __device__ __forceinline__ WorkerSchedule(typename S::Shared& shared, const Pages<S>& pages,
                                            const typename S::Position* positions, int stride,
                                            int rows, ScheduleCosts costs)
      : RowSchedule<S>(shared, pages, positions, stride, rows, S::kNoWindow, costs, {}) {}

  // The number of this worker's partial of a row. A whole warp calls it, and one thread of the
  // launch tells `splits`.
  __device__ __forceinline__ int number_partial(int row, Split* splits) const {
    const Split workers = this->keeps_rows_whole() ? Split{S::worker(), 1} : this->split_of(row);
    if (threadIdx.x == 0 && blockIdx.x == 0 && S::worker() == workers.first)
      splits[row] = {row + workers.first, workers.count};
    return row + S::worker();  // Both ascend, so each segment gets a number of its own.
  }
};

// The same for a lone row, whose time is all latency. Each warp works it out for itself.
template <class S>
class WorkerSchedule<S, true> {
  using Position = typename S::Position;

 public:
  static constexpr int kNoRow = -1;

  __device__ __forceinline__ WorkerSchedule(typename S::Shared&, const Pages<S>& pages,
                                            const Position* positions, int, int, ScheduleCosts)
      : pages_(pages), stated_(positions) {}

  template <bool kGuess>
  __device__ __forceinline__ void make() {
    position_ = uniform(pages_.checked(read_index<kGuess>(stated_)));
    // Merging the partials should take no longer than reading a share.
    const u32 steps = u32(position_ + kStepKeys) / kStepKeys;
    const u32 mergeable = rsqrtf(__fdividef(kPartialsInAStep, steps));
    share_ = kStepKeys * max(max((steps + S::workers() - 1) / S::workers(), mergeable), 1u);
  }

  __device__ __forceinline__ Position read_again() const { return __ldcg(stated_); }
  __device__ __forceinline__ bool is_stale(Position position) const {
    return pages_.checked(position) != position_;
  }

  __device__ __forceinline__ int first_row() const {
    return S::worker() * share_ <= position_ ? 0 : kNoRow;
  }
  __device__ __forceinline__ int row_after(int) const { return kNoRow; }

  __device__ __forceinline__ Segment segment_of(int row) const {
    const int begin = S::worker() * share_;
    return {row, begin, min(begin + share_, position_ + 1), 0, position_};
  }

  __device__ __forceinline__ int number_partial(int, Split* splits) const {
    if (threadIdx.x == 0 && blockIdx.x == 0 && S::worker() == 0)
      *splits = {0, position_ / share_ + 1};
    return S::worker();
  }

 private:
  static constexpr float kPartialsInAStep = 24;

  const Pages<S>& pages_;
  const Position* const stated_;
  int position_, share_;
};

}  // namespace graphpdl
