// How a warp of `latent_attend` streams its slice of the cache through S::Ring, across rows.
#pragma once

#include <graphpdl/latent_attention/absorbed/shape.cuh>

namespace graphpdl {

// What a row must not read becomes zeros.
template <class S>
class SliceLoader {
  using Id = typename Pages<S>::Id;

  // One step: this lane's key and its page, and how many keys to read.
  struct Fetch {
    int key, count;
    Id page;
  };

 public:
  __device__ __forceinline__ SliceLoader(const WorkerSchedule<S>& schedule, const Pages<S>& pages,
                                         const int* slot_tables, typename S::Shared& shared,
                                         int warp)
      : schedule_(schedule),
        pages_(pages),
        slot_tables_(slot_tables),
        ring_(shared, warp),
        warp_(warp) {}

  // Finds the steps that first fill the ring.
  template <bool kGuess>
  __device__ __forceinline__ void aim() {
    enter(schedule_.first_row());
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage)
      entries_[stage] = entry(), first_[stage] = take<kGuess>();
  }

  __device__ __forceinline__ void prefetch() const {
#pragma unroll
    for (const Fetch& fetch : first_)
      if (S::lane() < fetch.count && warp_ < S::kSlices)
        early_prefetch(pages_.keys + (slot_of(fetch) + warp_ * kSliceVectors));
  }

  struct Reading {
    Id pages[S::kStages];
  };

  __device__ __forceinline__ Reading read_again() const {
    Reading reading;
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage)
      reading.pages[stage] = first_[stage].count ? __ldcg(entries_[stage]) : 0;
    return reading;
  }

  __device__ __forceinline__ bool is_stale(const Reading& reading) const {
    bool stale = false;
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage)
      stale |= reading.pages[stage] != first_[stage].page;
    return stale;
  }

  __device__ __forceinline__ void start() {
    next_ = take<false>();
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage) copy(stage, first_[stage]);
  }

  // The shared address of the oldest step in the ring, once it has landed.
  __device__ __forceinline__ u32 await() const { return ring_.await(stage_); }

  // Gives that step's place to another. The pages of the one after are asked for first, since
  // loads return in order.
  __device__ __forceinline__ void refill() {
    const Fetch fetch = next_;
    next_ = take<false>();
    __syncwarp();
    copy(stage_, fetch);
    stage_ = stage_ + 1 == S::kStages ? 0 : stage_ + 1;
  }

 private:
  __device__ __forceinline__ void enter(int row) {
    segment_ = schedule_.segment_of(row), key_ = segment_.begin;
    table_ = row < 0 ? 0 : S::kRagged ? __ldcg(slot_tables_ + row) : row;
  }

  __device__ __forceinline__ const Id* entry() const {
    return pages_.entry(table_, key_ + S::lane());
  }

  template <bool kGuess>
  __device__ __forceinline__ Fetch take() {
    if (segment_.row == WorkerSchedule<S>::kNoRow) return {};
    const Fetch fetch{key_ + S::lane(), keys_left(segment_, key_), read_index<kGuess>(entry())};
    key_ += kStepKeys;
    if (key_ >= segment_.end) enter(schedule_.row_after(segment_.row));
    return fetch;
  }

  __device__ __forceinline__ u32 slot_of(const Fetch& fetch) const {
    return pages_.slot_in(fetch.page, fetch.key, 0);
  }

  __device__ __forceinline__ void copy(int stage, const Fetch& fetch) const {
    ring_.fill(stage, pages_.keys, slot_of(fetch), fetch.count);
  }

  const WorkerSchedule<S>& schedule_;
  const Pages<S>& pages_;
  const int* const slot_tables_;
  const typename S::Ring ring_;
  const int warp_;
  int stage_ = 0;
  Segment segment_;
  int key_, table_;
  Fetch first_[S::kStages], next_;
  const Id* entries_[S::kStages];
};

// Makes the schedule and aims the loader, from guesses if it can, and waits. It calls `start` with
// the first segment, and again if the guesses were wrong. The whole CTA calls it.
template <class S, class Start>
__device__ __forceinline__ Segment schedule_and_wait(WorkerSchedule<S>& schedule,
                                                     SliceLoader<S>& loader, Start start) {
  Segment segment;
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
    start(segment);
    is_stale = __syncthreads_or(schedule.is_stale(its_positions) | loader.is_stale(its_pages));
  }
  if (uniform(is_stale)) {
    await_copies<0>();
    schedule.template make<false>();
    loader.template aim<false>();
    segment = schedule.segment_of(schedule.first_row());
    start(segment);
  }
  return segment;
}

}  // namespace graphpdl
