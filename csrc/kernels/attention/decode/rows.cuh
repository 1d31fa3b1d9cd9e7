// How a CTA of decode attention makes a row's heads, and writes its key and value to the cache.
#pragma once

#include <graphpdl/attention/decode/schedule.cuh>
#include <graphpdl/attention/heads.cuh>

namespace graphpdl {

// The CTA's queries, the key and the value are made at once, each by a run of lanes.
template <class S>
class RowHeads {
  static constexpr int kHeads = S::kCtaHeads + 2 * S::kWrites;
  template <int kPairs>
  static constexpr bool kFits = HeadMaker<S, kPairs>::kLanes <= least(32, S::kThreads / kHeads);
  using Maker = HeadMaker<S, kFits<2> ? 2 : kFits<4> ? 4 : kFits<8> ? 8 : 16>;
  static_assert(kHeads * Maker::kLanes <= S::kThreads);
  // Computed angles follow the write position as it is given, whether in range or not.
  static constexpr bool kTurnsAtWrite = S::kGivenWrites && S::kRotates && !S::kGivenPairs;
  static constexpr bool kRedoes = S::kShares || S::kWritesApart;

 public:
  __device__ __forceinline__ RowHeads(typename S::Shared& shared, const RowSchedule<S>& schedule,
                                      const Pages<S>& pages, const HeadRecipe& recipe,
                                      const bf16* qkv, i64 qkv_stride, int warp)
      : shared_(shared),
        schedule_(schedule),
        pages_(pages),
        maker_(recipe),
        qkv_(qkv),
        qkv_stride_(qkv_stride),
        warp_(warp) {}

  __device__ __forceinline__ void prefetch_gains() const { maker_.prefetch_gains(); }

  // Where this thread finds its part of a row, and the page that the row writes.
  struct Sources {
    const bf16* head;
    const typename Pages<S>::Id* entry;
    const typename S::WritePosition* write;
  };

  __device__ __forceinline__ Sources sources_of(int row) const {
    row = max(row, 0);
    Sources sources{settled(source_of(row, own_head())),
                    settled(pages_.entry(row, schedule_.write_of(row)))};
    if constexpr (kTurnsAtWrite) sources.write = settled(schedule_.writes.of(row));
    return sources;
  }

  // Ahead of a row's `load`, and of the loop around the wait, to the top of which the wait rises.
  __device__ __forceinline__ void find_angles(int row) {
    if constexpr (S::kGivenPairs > 0) {
      const auto angles = maker_.angles_of(max(row, 0));
      angles_ = {settled(angles.cos), settled(angles.sin)};
    }
  }

  __device__ __forceinline__ void load(const Sources& sources) {
    if (makes_heads()) raw_ = maker_.load(sources.head, kind_of(own_head()));
    if constexpr (S::kGivenPairs > 0)
      if (makes_heads()) turns_ = maker_.load_turns(angles_);
    if (kTurnsAtWrite && makes_heads()) write_ = __ldcg(sources.write);
    if (writes_cache()) page_ = __ldcg(sources.entry);
  }

  // Normalises and rotates what `load` fetched, into shared memory.
  __device__ __forceinline__ void finish(int row, float2 scales) const {
    if (row == RowSchedule<S>::kNoRow || !makes_heads()) return;
    const int head = own_head();
    const auto made = maker_.finish(raw_, kind_of(head), turns_of(row));
    if (head < S::kCtaHeads)
      Maker::template store<S::kFp8>(made, shared_.queries[head]);
    else if (head < kHeads)
      Maker::store_cached(made, shared_.own[(head - S::kCtaHeads) * S::kParts],
                          scale_of(head, scales));
  }

  // Once the heads are in shared memory, and before the next `load`.
  __device__ __forceinline__ void write_cache(const Segment& segment) const {
    constexpr int kVectors = S::kParts * S::kVectors;
    if (!writes_cache() || segment.end <= segment.position || !pages_.holds(page_)) return;
    const int position = S::kWritesApart ? schedule_.write_of(segment.row) : segment.position;
    if (S::kWritesApart && position < 0) return;
    const u32 slot = pages_.slot_in(page_, position, S::kv_head());
    for (int i = S::lane(); i < 2 * kVectors; i += 32)
      pages_.cache(i < kVectors)[slot + i % kVectors] =
          shared_.own[i / S::kVectors][i % S::kVectors];
  }

  // Whether one of this worker's rows attends to a key that another row writes. The threads
  // share the pairs of rows among them, so each knows a part of the answer.
  __device__ __forceinline__ bool follows_other_rows() const {
    constexpr int kOthers = 64;
    const int other = threadIdx.x % kOthers;
    return kRedoes && is_followed(other, threadIdx.x / kOthers, S::kThreads / kOthers);
  }

  // CTAs cannot wait for each other, so each writes for itself the keys and values that it needs
  // from other rows. They all write the same bits.
  __device__ __forceinline__ void redo_writes_of_other_rows(float2 scales) const {
#pragma unroll 1
    for (int other = warp_; kRedoes && other < schedule_.rows; other += S::kWarps) {
      if (!__any_sync(~0u, is_followed(other, S::lane(), 32))) continue;
      const int position = schedule_.write_of(other);
      const auto given = maker_.load_turns(maker_.angles_of(other));
      const u32 slot = pages_.slot_in(pages_.page_of(other, position), position, S::kv_head());
#pragma unroll 1
      for (int head = S::kCtaHeads; head < kHeads; ++head) {
        const auto raw = maker_.load(source_of(other, head), kind_of(head));
        const auto made = maker_.finish(raw, kind_of(head), maker_.turns_at(position, given));
        if (S::lane() >= Maker::kLanes) continue;
        Maker::store_cached(made, pages_.cache(head == S::kCtaHeads) + slot,
                            scale_of(head, scales));
      }
    }
  }

 private:
  static __device__ __forceinline__ int own_head() { return threadIdx.x / Maker::kLanes; }
  static __device__ __forceinline__ HeadKind kind_of(int head) {
    return head < S::kCtaHeads || !S::kWrites ? HeadKind::kQuery
           : head == S::kCtaHeads             ? HeadKind::kKey
                                              : HeadKind::kValue;
  }
  static __device__ __forceinline__ float scale_of(int head, float2 scales) {
    return head == S::kCtaHeads ? scales.x : scales.y;
  }

  __device__ __forceinline__ typename Maker::Turns turns_of(int row) const {
    if constexpr (kTurnsAtWrite) return maker_.turns_at(write_, turns_);
    return maker_.turns_at(shared_.positions[row], turns_);
  }

  __device__ __forceinline__ bool makes_heads() const {
    return 32 * warp_ < kHeads * Maker::kLanes;
  }
  // The warp with the least else to do.
  __device__ __forceinline__ bool writes_cache() const {
    return S::kWrites && S::first_query() == 0 && S::rank() == 0 && warp_ == S::kWarps - 1;
  }

  __device__ __forceinline__ const bf16* source_of(int row, int head) const {
    const int query = S::kv_head() * S::kGroup + least(S::first_query() + head, S::kGroup - 1);
    const int cached = (S::kGroup + (head > S::kCtaHeads)) * S::kKvHeads + S::kv_head();
    return qkv_ + row * qkv_stride_ +
           column_of_head<S>(kind_of(head) == HeadKind::kQuery ? query : cached);
  }

  // Whether row `other` writes a key that one of this worker's rows sees, of every `step`th.
  // A row that attends to nothing has no worker, so its write falls to the first.
  __device__ __forceinline__ bool is_followed(int other, int offset, int step) const {
    const int position =
        other < schedule_.rows ? shared_.positions[S::kWritesApart * S::kMostRows + other] : -1;
    const int first = schedule_.first_row(), last = schedule_.last_row();
    bool followed = false;
    if constexpr (S::kWritesApart) {
      followed = S::worker() == 0 && position >= 0 && shared_.positions[other] < 0 &&
                 pages_.holds(pages_.page_of(other, position));
      if (!S::kShares) return followed;
    }
#pragma unroll 1
    for (int base = first; base != RowSchedule<S>::kNoRow && base <= last; base += step) {
      const int row = min(base + offset, last);
      // No two rows write one slot, so rows that write at one position need no look at their pages.
      const bool earlier = S::kWritesApart ? position >= 0 && position <= shared_.positions[row] &&
                                                 position != schedule_.write_of(row)
                                           : position >= 0 && position < shared_.positions[row];
      const auto its_page = earlier ? pages_.page_of(other, position) : -1;
      const auto page = earlier ? pages_.page_of(row, position) : -1;
      followed |= pages_.holds(page) & (page == its_page);
    }
    return followed;
  }

  typename S::Shared& shared_;
  const RowSchedule<S>& schedule_;
  const Pages<S>& pages_;
  const Maker maker_;
  const bf16* qkv_;
  const i64 qkv_stride_;
  const int warp_;
  typename Maker::Raw raw_{};
  [[no_unique_address]] Maybe<(S::kGivenPairs > 0), typename Maker::AngleSources> angles_;
  typename Maker::RawTurns turns_{};
  typename S::WritePosition write_ = 0;
  typename Pages<S>::Id page_ = 0;
};

}  // namespace graphpdl
