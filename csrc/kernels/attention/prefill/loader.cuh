// How the portable `attention_prefill` streams its worker's steps by cp.async, across segments.
#pragma once

#include <graphpdl/attention/prefill/shape.cuh>

namespace graphpdl {

// Each step is one group of copies, also past the last. A key that no row of the tile attends to,
// or whose page is out of range, is not read and becomes zeros.
template <class S>
class StepLoader {
 public:
  __device__ __forceinline__ StepLoader(typename S::Shared& shared, const Pages<S>& pages,
                                        const PrefillTerms<S>& terms, int warp)
      : shared_(shared), pages_(pages), terms_(terms), warp_(warp) {}

  // The whole CTA calls this and `next`.
  __device__ __forceinline__ void start(const Plan& plan) {
    if (queues()) queue(0, Unqueued(plan));
    __syncthreads();
    find_step();
#pragma unroll 1
    for (int stage = 0; stage < S::kInFlight; ++stage) __syncthreads(), load_step(stage);
  }

  // The worker's segments in turn, and then one without steps. Each is there from the last step of
  // the one before until the first of the one after.
  __device__ __forceinline__ const Segment& segment(u32 number) const {
    return shared_.queue[number % S::kQueued];
  }

  // The next step's keys and values, which stay until the next call.
  __device__ __forceinline__ const typename S::Step& next() {
    const u32 stage = stage_;
    stage_ = after(stage);
    await_copies<S::kInFlight - 1>();
    if constexpr (S::kWidens) widen(stage);
    __syncthreads();  // This step is whole, and no warp still reads the one before.
    return shared_.operands[stage];
  }

  // Starts loading the step kInFlight ahead. Each warp calls it once after each `next`.
  __device__ __forceinline__ void refill() { load_step(after(stage_)); }

  // Between `next` and `refill`, the place of each warp's next keys is free.
  __device__ __forceinline__ PairMeeting meeting() const {
    auto* keys = shared_.operands[S::kWidens ? stage_ : after(stage_)].keys;
    return {keys + warp_ * S::kWarpKeys, keys + (warp_ ^ S::kPartWarps) * S::kWarpKeys,
            1u + S::in_part(warp_)};
  }

 private:
  using Operands = typename S::Operands;
  using Cached = typename S::Cached;
  using Unqueued = decltype(S::Shared::unqueued);
  static_assert(S::kInFlight == 2);

  static __device__ __forceinline__ u32 after(u32 stage) {
    return stage + 1 == S::kStages ? 0 : stage + 1;
  }

  // A lane copies this vector of this key of its warp's, and of every kCopyKeys'th from there.
  static __device__ __forceinline__ u32 copied_key() { return S::lane() / Cached::kPitch; }
  static __device__ __forceinline__ u32 copied_vector() { return S::lane() % Cached::kPitch; }
  static __device__ __forceinline__ bool copies() {
    return Cached::kPitch == Cached::kVectors || copied_vector() < Cached::kVectors;
  }

  // The first of this warp's keys in the next step to load.
  __device__ __forceinline__ int first_key() const {
    const QueryTile& tile = segment(number_).tile;
    return (tile.first_step + tile.steps - steps_) * S::kKeys + S::in_part(warp_) * S::kWarpKeys;
  }
  // The key whose page this lane finds for its warp.
  __device__ __forceinline__ int paged_key() const {
    return first_key() + S::lane() % S::kWarpKeys;
  }

  // The last warp reads the plan, since it is the first to be left without queries.
  __device__ __forceinline__ bool queues() const { return warp_ == S::kWarps - 1; }

  __device__ __forceinline__ void queue(u32 number, Unqueued segments) const {
    Segment found{};
    segments.next(found);
    __syncwarp();
    if (S::lane() == 0) shared_.queue[number % S::kQueued] = found, shared_.unqueued = segments;
  }

  // Moves on to the next step to load, if there is one, and asks for its pages a step ahead.
  // A barrier lies between any two calls.
  __device__ __forceinline__ void find_step() {
    if (--steps_ == 0) {
      const Segment& begun = segment(++number_);
      if ((steps_ = agreed(begun.tile.steps)) == 0) return;
      rows_.load(terms_.queries, begun.tile);
      if (queues()) queue(number_ + 1, shared_.unqueued), terms_.queries.prefetch(begun);
      __syncwarp();
    }
    page_ = pages_.page_of(segment(number_).tile.sequence, paged_key());
  }

  __device__ __forceinline__ void load_step(u32 stage) {
    if (steps_ > 0) copy(stage), find_step();
    close_copies();
  }

  __device__ __forceinline__ void copy(u32 stage) const {
    const u32 slot =
        pages_.slot_in(page_, paged_key(), segment(number_).kv_head) + S::part() * Cached::kVectors;
    const u32 wanted =
        rows_.attended(first_key(), terms_.window) & __ballot_sync(~0u, pages_.holds(page_));
#pragma unroll
    for (int i = 0; i < S::kCopies; ++i) {
      const u32 from = __shfl_sync(~0u, slot, copied_key() + i * S::kCopyKeys) + copied_vector();
#pragma unroll
      for (int side = 0; side < 2 && copies(); ++side)
        copy_vector_or_zeros(
            S::kWidens ? &narrow(stage, side, i) : &operand(stage, side, i, copied_vector()),
            pages_.cache(side == 0) + from, (wanted >> copied_key()) & (1 << i * S::kCopyKeys));
    }
  }

  // Every other four lanes store their second half first, or they would meet in the same banks.
  __device__ __forceinline__ void widen(u32 stage) const {
    const u32 first = 2 * copied_vector() + copied_vector() / 4 % 2;
#pragma unroll
    for (int i = 0; i < 2 * S::kCopies && copies(); ++i) {
      const int side = i % 2;
      const uint4 bytes = narrow(stage, side, i / 2);
      const uint2 low{bytes.x, bytes.y}, high{bytes.z, bytes.w};
      operand(stage, side, i / 2, first) = Fp8::unpack(first % 2 ? high : low);
      operand(stage, side, i / 2, first ^ 1) = Fp8::unpack(first % 2 ? low : high);
    }
  }

  // Where this thread's copy number `i` of the keys (side 0) or the values goes.
  __device__ __forceinline__ uint4& narrow(u32 stage, int side, int i) const {
    return shared_.narrow[stage][side][i][threadIdx.x];
  }
  __device__ __forceinline__ uint4& operand(u32 stage, int side, int i, u32 vector) const {
    // The two parts of the key's number share no bit, so their swizzles combine by XOR.
    const u32 key = warp_ * S::kWarpKeys + copied_key(), more = i * S::kCopyKeys;
    auto& step = shared_.operands[stage];
    return (side ? step.values : step.keys)[key + more][vector ^ Operands::swizzle(key) / 16 ^
                                                        Operands::swizzle(more) / 16];
  }

  typename S::Shared& shared_;
  const Pages<S>& pages_;
  const PrefillTerms<S>& terms_;
  const int warp_;
  u32 stage_ = 0;
  // Of the next step to load. `steps_` counts it and those after it in its segment.
  TileRows<S> rows_;
  u32 number_ = ~0u;
  int steps_ = 1;
  typename Pages<S>::Id page_;
};

}  // namespace graphpdl
