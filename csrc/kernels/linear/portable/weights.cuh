// A CTA's stream of weights: into its ring by cp.async, and from there into 16-bit registers.
#pragma once

#include <graphpdl/linear/portable/scales.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// kBits of every value, which lie kAt bytes into a slot: first one half's rows, then the other's.
template <class S, int kBits, int kAt>
class WeightPlane {
  static constexpr int kPitch = S::kStageColumns * kBits / 8, kRowBytes = S::kColumns / 8 * kBits;
  static constexpr int kHalfBytes = S::kPassPairs * kPitch;
  static constexpr int kVectors = most(kPitch / 16, 1), kAtOnce = S::kThreads / kVectors;
  static_assert(kBits == 0 || kPitch >= (kBits == 4 ? 64 : 128));

 public:
  __device__ __forceinline__ WeightPlane(const PortableWork<S>& work, const u8* stack, i64 expert)
      : work_(work) {
    if constexpr (kBits > 0) {
      source_ = stack + (expert * S::kRows + work.first_row + own_row()) * kRowBytes + own_byte();
      // ldmatrix takes nibbles of both halves and of two chunks at once.
      const u32 lane = work.lane, half = kBits == 4 ? lane / 8 % 2 : 0;
      const u32 row = kBits == 4 ? lane % 8 : lane / 4;
      const u32 column = work.depth() * S::kStep + (kBits == 4 ? lane / 16 * 32 : lane % 4 * 8);
      origin_ = half * kHalfBytes + (work.first_pair() + row) * kPitch + column * kBits / 8;
      origin_ = settled(origin_ ^ swizzle(row));
    }
  }

  __device__ __forceinline__ void early_copy(u32 ring, const Stage<S>& stage) const {
    constexpr bool kIsWhole = S::kRoom == S::kPairs && S::kRows % (2 * S::kPairs) == 0;
    const u32 byte = stage.column / 8 * kBits, target = ring + stage.slot + 16 * threadIdx.x;
    const u8* source = source_ + (u64{stage.pair} * kRowBytes + byte);
    const bool is_inside = !S::kRagged || own_byte() + byte < kRowBytes;
    const u64 policy = S::kRereads ? evict_normal_policy() : evict_first_policy();
#pragma unroll
    for (int row = 0; row < S::kPassPairs; row += kAtOnce)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (row + kAtOnce <= S::kPassPairs || row + own_row() < S::kPassPairs)
          early_copy_vector(
              (target ^ swizzle(own_row() + row % 8)) + kAt + half * kHalfBytes + row * kPitch,
              source + i64{half * S::kHalfRows + row} * kRowBytes,
              is_inside && (kIsWhole || int(stage.pair + own_row()) + row < work_.pairs(half)),
              policy);
  }

  // Where in the ring the lane reads, for a chunk of 32 columns of the warp's step.
  __device__ __forceinline__ u32 offset(const Stage<S>& stage, int tile, int half,
                                        int chunk) const {
    const int byte = 4 * kBits * chunk;
    return ((stage.slot + origin_) ^ byte % 128) + byte / 128 * 128 + kAt + half * kHalfBytes +
           8 * tile * kPitch;
  }

 private:
  // With the row's bits reversed, reads of 4, 8 and 16 bytes a lane all cover every bank.
  static __device__ __forceinline__ u32 swizzle(u32 row) {
    return 16 * (kPitch == 64 ? row / 2 % 4 : __brev(row) >> 29);
  }

  static __device__ __forceinline__ u32 own_row() { return threadIdx.x / kVectors; }

  __device__ __forceinline__ u32 own_byte() const {
    return work_.first_column / 8 * kBits + threadIdx.x % kVectors * 16;
  }

  const PortableWork<S>& work_;
  const u8* source_;
  u32 origin_;
};

// A weight's tensors, or a stack's.
struct WeightTensors {
  const u8 *values, *highs;
  const void* scales;
  const u8* zeros;
};

template <class S>
class PortableWeights {
  using Format = typename S::Format;
  using Memory = PortableMemory<S>;

 public:
  __device__ __forceinline__ PortableWeights(Memory& memory, const PortableWork<S>& work,
                                             const WeightTensors& all, int expert)
      : ring_(memory.ring),
        wide_(work, all.values, expert),
        nibbles_(work, S::kWideBits ? all.highs : all.values, expert),
        scales_(memory.scales, work, all.scales, expert),
        zeros_(memory.zeros, work, all.zeros, expert) {}

  // Issues the tables and the first kAhead stages, of which `early` come before the wait. Those
  // come a few at a time, so that they do not hold up the kernel that is still running.
  __device__ __forceinline__ void start(int early) const {
    Stage<S> stage;
    early_copy(stage);
    if constexpr (S::kScaleRows > 0) scales_.early_copy();
    if constexpr (S::kZeros) zeros_.early_copy();
    close_copies();
#pragma unroll 1
    for (int issued = 1; issued < S::kAhead; ++issued) {
      if (issued == early) wait();
      if (issued < early) await_copies<S::kEarlyInFlight - 1>();
      stage.advance();
      early_copy(stage);
      close_copies();
    }
  }

  __device__ __forceinline__ void early_copy(const Stage<S>& stage) const {
    if constexpr (S::kWideBits) wide_.early_copy(shared_address(ring_), stage);
    if constexpr (S::kNibbleBits) nibbles_.early_copy(shared_address(ring_), stage);
  }

  // Of the lane's row in one of the warp's tiles, so many columns into the warp's step.
  __device__ __forceinline__ float scale(const Stage<S>& stage, int tile, int half,
                                         int column) const {
    return S::kScaleRows > 0 ? widen(scales_.at(stage, tile, half, column)) : 1;
  }

  // What the format needs to unpack that row there.
  __device__ __forceinline__ u32 key(const Stage<S>& stage, int tile, int half, int column) const {
    if constexpr (S::kHasExceptions)
      return Format::key(scales_.at(stage, tile, half, column));
    else if constexpr (S::kZeros)
      return Format::key(zeros_.at(stage, tile, half, column));
    else if constexpr (S::kNibbleBits)
      return Format::kUsualKey;
    else
      return 0;
  }

  // Eight adjacent columns of that row. The lane gets the same ones of x, so they need not be
  // mma.sync's own. `words` carries a tile's nibbles from each call to the next.
  __device__ __forceinline__ uint4 read(const Stage<S>& stage, int tile, int half, int chunk,
                                        u32 key, Tile& words) const {
    if constexpr (S::kNibbleBits) {
      if (chunk % 2 == 0 && half == 0)
        words = load_tile(shared_address(ring_ + nibbles_.offset(stage, tile, 0, chunk)));
      const u32 word = words.quarters[chunk % 2 * 2 + half];
      if constexpr (S::kWideBits)
        return Format::unpack(vector(stage, tile, half, chunk), word, key);
      else
        return Format::unpack(word, key);
    } else {
      return Format::unpack(vector(stage, tile, half, chunk));
    }
  }

 private:
  __device__ __forceinline__ auto vector(const Stage<S>& stage, int tile, int half,
                                         int chunk) const {
    const u8* place = ring_ + wide_.offset(stage, tile, half, chunk);
    return *reinterpret_cast<const typename Format::Vector*>(place);
  }

  const u8* ring_;
  const WeightPlane<S, S::kWideBits, 0> wide_;
  const WeightPlane<S, S::kNibbleBits, S::kNibblesAt> nibbles_;
  const Scales<S, decltype(Memory::scales)> scales_;
  const Scales<S, decltype(Memory::zeros)> zeros_;
};

}  // namespace graphpdl
