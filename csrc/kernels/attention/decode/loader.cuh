// How a warp of decode attention streams its chunks through its ring, across rows.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>

namespace graphpdl {

// What a warp keeps of the mask.
template <class S>
struct RingMask {
  ByRow<u8> rows;
  const u8* entries[S::kStages];  // Of this lane's key in the chunks that first fill the ring.
  u32 first[S::kStages], next;    // Those, and the same for the next chunk.
  u32 shown[S::kStages];          // A bit for each key in the ring, from the oldest chunk on.
};

// Keys, and then values, are one group of copies each, also past the last chunk. So the oldest in
// the ring have landed when kInFlight groups are left. Keys that a row must not read become zeros.
template <class S>
class ChunkLoader {
  using Id = typename Pages<S>::Id;
  static constexpr int kVectors = S::kVectors;
  static constexpr bool kOnePage = S::kPage % kChunkKeys == 0;
  static constexpr u32 kExists = 1 << kChunkKeys;

  // One chunk: this lane's key and its page, and a bit for each key to read, with kExists.
  struct Fetch {
    int key;
    Id page;
    u32 wanted;
  };

 public:
  static constexpr int kInFlight = 2 * S::kStages - 1;

  __device__ __forceinline__ ChunkLoader(const RowSchedule<S>& schedule, const Pages<S>& pages,
                                         typename S::Chunk* ring, int warp, ByRow<u8> mask)
      : schedule_(schedule), pages_(pages), ring_(ring), warp_(warp), mask_{mask} {}

  // Finds the chunks that first fill the ring.
  template <bool kGuess>
  __device__ __forceinline__ void aim() {
    segment_ = schedule_.segment_of(schedule_.first_row());
    key_ = segment_.begin + S::first_key_of(warp_);
    settle();
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage) {
      entries_[stage] = settled(entry());
      if constexpr (S::kMasked)
        mask_.entries[stage] = settled(mask_entry()), mask_.first[stage] = read_mask<kGuess>();
      first_[stage] = take<kGuess>();
    }
    if constexpr (kGuess && S::kBeyond > 0) guess_beyond();
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage)
      slots_[stage] = settled(slot_of(first_[stage]));
    if constexpr (S::kMasked) {
#pragma unroll
      for (int stage = 0; stage < S::kStages; ++stage)
        mask_.shown[stage] = apply_mask(first_[stage], mask_.first[stage]);
    }
  }

  // Sends them to L2: each key from one lane of a pair, and its value from the other.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll
    for (const Fetch& fetch : first_) prefetch(fetch);
  }

  // The same for the chunks that follow them, so that no turn of the ring waits for DRAM.
  __device__ __forceinline__ void prefetch_beyond() const {
    if constexpr (S::kBeyond > 0) {
#pragma unroll
      for (int i = 0; i < S::kBeyond; ++i) prefetch(beyond_[i]);
    }
  }

  __device__ __forceinline__ void start() const {
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage) {
      copy(ring_[stage].keys, pages_.keys, slots_[stage], first_[stage].wanted);
      copy(ring_[stage].values, pages_.values, slots_[stage], first_[stage].wanted);
    }
  }

  struct Reading {
    Id pages[S::kStages];
    [[no_unique_address]] Maybe<S::kMasked, u32[S::kStages]> shown;
  };

  __device__ __forceinline__ Reading read_again() const {
    Reading reading;
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage)
      reading.pages[stage] = first_[stage].wanted ? __ldcg(entries_[stage]) : 0;
    if constexpr (S::kMasked) {
#pragma unroll
      for (int stage = 0; stage < S::kStages; ++stage)
        reading.shown[stage] = first_[stage].wanted ? __ldcg(mask_.entries[stage]) : 0;
    }
    return reading;
  }

  __device__ __forceinline__ bool is_stale(const Reading& reading) const {
    bool stale = false;
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage)
      stale |= reading.pages[stage] != first_[stage].page;
    if constexpr (S::kMasked) {
#pragma unroll
      for (int stage = 0; stage < S::kStages; ++stage)
        stale |= reading.shown[stage] != mask_.first[stage];
    }
    return stale;
  }

  struct Refill {
    u32 slot, wanted;
  };

  __device__ __forceinline__ void look_ahead() {
    if constexpr (S::kMasked) mask_.next = read_mask<false>();
    next_ = take<false>();
  }

  // The mask's bits for the oldest chunk in the ring, until `advance`.
  __device__ __forceinline__ u32 shown() const { return mask_.shown[0]; }

  // The chunk for this turn's refills. The next one's page and mask are asked for ahead of them,
  // since loads return in order, and they would otherwise come only with their data.
  __device__ __forceinline__ Refill advance() {
    if constexpr (S::kMasked) {
#pragma unroll
      for (int stage = 1; stage < S::kStages; ++stage) mask_.shown[stage - 1] = mask_.shown[stage];
      mask_.shown[S::kStages - 1] = apply_mask(next_, mask_.next);
    }
    const Refill refill{slot_of(next_), next_.wanted};
    look_ahead();
    return refill;
  }
  __device__ __forceinline__ void refill_keys(int stage, Refill refill) const {
    copy(ring_[stage].keys, pages_.keys, refill.slot, refill.wanted);
  }
  __device__ __forceinline__ void refill_values(int stage, Refill refill) const {
    copy(ring_[stage].values, pages_.values, refill.slot, refill.wanted);
  }

  __device__ __forceinline__ bool has_found_all() const {
    return segment_.row == RowSchedule<S>::kNoRow;
  }

 private:
  __device__ __forceinline__ void settle() {
    while (key_ >= segment_.end && !has_found_all()) {
      const int past = key_ - segment_.end;
      segment_ = schedule_.segment_of(schedule_.row_after(segment_.row));
      key_ = segment_.begin + past;
    }
  }

  __device__ __forceinline__ int own_key() const {
    return key_ + (kOnePage ? 0 : S::lane() % kChunkKeys);
  }
  __device__ __forceinline__ const Id* entry() const {
    return pages_.entry(max(segment_.row, 0), own_key());
  }
  __device__ __forceinline__ const u8* mask_entry() const {
    return mask_.rows.of(max(segment_.row, 0)) +
           min(key_ + S::lane() % kChunkKeys, segment_.position);
  }

  // The mask at this lane's key of the chunk that `take` gives next.
  template <bool kGuess>
  __device__ __forceinline__ u32 read_mask() const {
    return has_found_all() ? 0 : read_index<kGuess>(mask_entry());
  }

  // Leaves a chunk's hidden keys unread, and returns a bit for each that is shown.
  static __device__ __forceinline__ u32 apply_mask(Fetch& fetch, u32 mask) {
    const u32 shown = __ballot_sync(~0u, mask);
    fetch.wanted &= shown | kExists;
    return shown;
  }

  template <bool kGuess>
  __device__ __forceinline__ Fetch take() {
    if (has_found_all()) return {};
    constexpr bool kReadsLast = !S::kWrites || S::kWritesApart;
    const u32 wanted = segment_.keys_before(segment_.position + kReadsLast, key_);
    const Fetch fetch{own_key(), read_index<kGuess>(entry()), wanted | kExists};
    key_ += S::kRoundKeys;
    settle();
    return fetch;
  }

  __device__ __forceinline__ void guess_beyond() {
    const Segment segment = segment_;
    const int key = key_;
#pragma unroll
    for (int i = 0; i < S::kBeyond; ++i) beyond_[i] = take<true>();
    segment_ = segment, key_ = key;
  }

  __device__ __forceinline__ u32 slot_of(const Fetch& fetch) const {
    return pages_.slot_in(fetch.page, fetch.key, S::kv_head()) + S::part() * kVectors;
  }

  __device__ __forceinline__ void prefetch(const Fetch& fetch) const {
    const int key = S::lane() % kChunkKeys;
    const uint4* head = pages_.cache(S::lane() < kChunkKeys) +
                        (slot_of(fetch) + (kOnePage ? key * pages_.token_stride : 0));
#pragma unroll
    for (int i = 0; i < kVectors; i += 8)
      if (fetch.wanted >> key & 1) early_prefetch(head + i);
  }

  // A run of kLanes lanes copies a key. `slot` is the chunk's if kOnePage, and else each lane's.
  __device__ __forceinline__ void copy(typename S::Head* target, const uint4* cache, u32 slot,
                                       u32 wanted) const {
    constexpr int kLanes = S::kPitch, kAtOnce = 32 / kLanes;
    const u32 key = S::lane() / kLanes, vector = S::lane() % kLanes;
    if (wanted) {
      // threadIdx.y is 0. It keeps the XOR that stream_vector needs, also where a key fills a warp.
      const u32 to = (shared_address(target) + 16 * S::lane()) ^ (S::swizzle(key) | threadIdx.y);
      const uint4* from = cache + (slot + key * pages_.token_stride + vector);
#pragma unroll
      for (int i = 0; i < kChunkKeys; i += kAtOnce) {
        if (!kOnePage) from = cache + (__shfl_sync(~0u, slot, key + i) + vector);
        if (kLanes == kVectors || vector < kVectors)
          stream_vector((to ^ S::swizzle(i)) + i * 16 * kLanes, from, (wanted >> key) & (1 << i));
        from += kAtOnce * u64{pages_.token_stride};
      }
    }
    close_copies();
  }

  const RowSchedule<S>& schedule_;
  const Pages<S>& pages_;
  typename S::Chunk* const ring_;
  const int warp_;
  Segment segment_;
  int key_;
  Fetch first_[S::kStages], next_;
  const Id* entries_[S::kStages];
  u32 slots_[S::kStages];
  [[no_unique_address]] Maybe<S::kMasked, RingMask<S>> mask_;
  [[no_unique_address]] Maybe<(S::kBeyond > 0), Fetch[most(S::kBeyond, 1)]> beyond_;
};

}  // namespace graphpdl
