// The producer warps of `attention_prefill`: one loads keys and values by TMA, and the others relay
// them.
//
// A *box* is kBoxKeys tokens of one page by 128 bytes. One that nobody attends to arrives as
// zeros, from a page out of range. The relay zeroes the other values that nobody attends to.
#pragma once

#include <graphpdl/attention/sm90/shape.cuh>
#include <graphpdl/common/sm90/mma.cuh>

namespace graphpdl {

template <class S>
class CacheLoader {
 public:
  __device__ __forceinline__ CacheLoader(typename S::Shared& shared, const TensorMap& keys,
                                         const TensorMap& values, const Pages<S>& pages,
                                         const Queries<S>& queries, int window)
      : shared_(shared),
        keys_(keys),
        values_(values),
        pages_(pages),
        queries_(queries),
        window_(window) {}

  __device__ __forceinline__ void run(Segments<S> segments) {
    for (Segment segment; segments.next(segment);) {
      const QueryTile& tile = segment.tile;
      TileRows<S> rows;
      rows.load(queries_, tile);
      queries_.prefetch(segment);
      const u64 policy = tile.alone ? evict_first_policy() : evict_normal_policy();
#pragma unroll 1
      for (int i = 0; i < tile.steps; ++i, at_.advance()) {
        const Step step = step_at(tile.sequence, (tile.first_step + i) * S::kKeys, rows);
        load<kKeyRing>(step, segment.kv_head, policy);
        load<kValueRing>(step, segment.kv_head, policy);
      }
    }
  }

 private:
  static constexpr int kBoxes = S::kKeys / S::kBoxKeys, kLaneBoxes = ceil_div(kBoxes, 32);

  struct Step {
    u32 first_key, attended[S::kWords];
    int pages[kLaneBoxes];
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int key_of_box(int i) {
    return (32 * i + lane()) * S::kBoxKeys;
  }

  __device__ __forceinline__ Step step_at(int sequence, int first_key,
                                          const TileRows<S>& rows) const {
    Step step{u32(first_key)};
#pragma unroll
    for (int i = 0; i < kLaneBoxes; ++i) {
      const auto page = *pages_.entry(sequence, first_key + key_of_box(i) % S::kKeys);
      step.pages[i] = pages_.holds(page) ? page : -1;
    }
    u32 wanted[kLaneBoxes] = {};
#pragma unroll
    for (int word = 0; word < S::kWords; ++word) {
      step.attended[word] = rows.attended(first_key + 32 * word, window_);
#pragma unroll
      for (int i = 0; i < kLaneBoxes; ++i) {
        const int begin = key_of_box(i) - 32 * word;
        wanted[i] |= step.attended[word] & bits_between(begin, begin + S::kBoxKeys);
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneBoxes; ++i)
      if (!wanted[i]) step.pages[i] = -1;
    return step;
  }

  template <int kRing>
  __device__ __forceinline__ void load(const Step& step, int kv_head, u64 policy) {
    const auto [slot, round] = at_;
    constexpr bool kRelayed = S::kWidens || kRing == kValueRing;
    Barrier& landed = kRelayed ? shared_.landed[kRing][slot] : shared_.filled[kRing][slot];
    (S::kWidens ? shared_.vacated[kRing] : shared_.emptied[kRing])[slot].await(round - 1);
    if (elect_one()) {
      if constexpr (kRing == kValueRing)
        for (int i = 0; i < S::kWords; ++i) shared_.attended[slot][i] = step.attended[i];
      landed.arrive_expecting(S::kLoadedPanels * S::kPanelBytes);
      if constexpr (S::kCluster > 1)
        shared_.partner_ready[kRing][slot].arrive_in_cta(1 - S::rank());
    }
    __syncwarp();
    if constexpr (S::kCluster > 1) shared_.partner_ready[kRing][slot].await(round);
    u8* target = S::kWidens ? shared_.narrow[kRing][slot][0] : shared_.operands[kRing][slot][0];
#pragma unroll
    for (int i = 0; i < kLaneBoxes; ++i) {
#pragma unroll 4
      for (int owner = 0; owner < least(kBoxes, 32); ++owner) {
        const int key = (32 * i + owner) * S::kBoxKeys;
        const int page = __shfl_sync(~0u, step.pages[i], owner);
        const int token = uniform((step.first_key + key) % S::kPage), head = uniform(kv_head);
        if (elect_one())
          for (int panel = 0; panel < S::kLoadedPanels; ++panel)
            if ((owner + panel) % S::kCluster == S::rank())
              copy_box<S::kCluster>(target + panel * S::kPanelBytes + key * 128,
                                    kRing == kKeyRing ? keys_ : values_,
                                    {128 * panel, head, token, page}, landed, policy);
        __syncwarp();
      }
    }
  }

  typename S::Shared& shared_;
  const TensorMap &keys_, &values_;
  const Pages<S>& pages_;
  const Queries<S>& queries_;
  const int window_;
  RingCursor<S::kLoadStages> at_;
};

// A lane takes one key of every 32, which the swizzle spreads over all banks.
template <class S>
class Relay {
 public:
  __device__ __forceinline__ Relay(typename S::Shared& shared, int warp)
      : shared_(shared), warp_(warp) {}

  // The consumers want a step's values only with the next step's keys.
  __device__ __forceinline__ void run(Segments<S> segments) {
    bool begun = false;
    for (Segment segment; segments.next(segment);) {
#pragma unroll 1
      for (int i = 0; i < segment.tile.steps; ++i, begun = true) {
        if constexpr (S::kWidens) {
          widen<kKeyRing>();
          if (begun) widen<kValueRing>();
        } else {
          clean_values();
        }
      }
    }
    if constexpr (S::kWidens)
      if (begun) widen<kValueRing>();
  }

 private:
  static __device__ __forceinline__ uint4& vector_at(u8* panel, int word, int vector) {
    const u32 lane = threadIdx.x % 32;
    return reinterpret_cast<uint4*>(panel)[(32 * word + lane) * 8 + (vector ^ lane % 8)];
  }

  __device__ __forceinline__ bool is_attended(u32 slot, int word) const {
    return shared_.attended[slot][word] >> threadIdx.x % 32 & 1;
  }

  __device__ __forceinline__ void clean_values() {
    const auto [slot, round] = to_[kValueRing];
    to_[kValueRing].advance();
    shared_.landed[kValueRing][slot].await(round);
#pragma unroll 1
    for (int word = 0; word < S::kWords; ++word)
      if (!is_attended(slot, word))
        for (int i = 0; i < 8 * S::kPanels; ++i)
          vector_at(shared_.operands[kValueRing][slot][i / 8], word, i % 8) = {};
    publish_operand();
    shared_.filled[kValueRing][slot].arrive();
  }

  // A job is one panel of 32 keys. The rings deal theirs from opposite ends, to even the warps out.
  template <int kRing>
  __device__ __forceinline__ void widen() {
    const auto from = from_[kRing];
    const auto to = to_[kRing];
    from_[kRing].advance(), to_[kRing].advance();
    shared_.landed[kRing][from.slot].await(from.round);
    shared_.emptied[kRing][to.slot].await(to.round - 1);
#pragma unroll 1
    for (u32 job = kRing == kKeyRing ? warp_ : S::kRelayWarps - 1 - warp_;
         job < S::kPanels * S::kWords; job += S::kRelayWarps) {
      const u32 panel = job / S::kWords, word = job % S::kWords;
      uint4 narrow[4] = {};
      if (kRing == kKeyRing || is_attended(from.slot, word))
        for (int i = 0; i < 4; ++i)
          narrow[i] =
              vector_at(shared_.narrow[kRing][from.slot][panel / 2], word, panel % 2 * 4 + i);
      u8* wide = shared_.operands[kRing][to.slot][panel];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        vector_at(wide, word, 2 * i) = Fp8::unpack({narrow[i].x, narrow[i].y});
        vector_at(wide, word, 2 * i + 1) = Fp8::unpack({narrow[i].z, narrow[i].w});
      }
    }
    publish_operand();
    shared_.filled[kRing][to.slot].arrive();
    shared_.vacated[kRing][from.slot].arrive();
  }

  typename S::Shared& shared_;
  const int warp_;
  RingCursor<S::kLoadStages> from_[2];
  RingCursor<S::kStages> to_[2];
};

}  // namespace graphpdl
