// The chunked (WY) form of the gated delta rule: what its kernels hand on, and how they find rows.
//
// A sequence's rows are cut into chunks of 32, whose tokens are the rows that are not padding. With
// S the state before a chunk, and its tokens' queries, keys and values as the rows of Q, K and V:
//   U = solve × (V - diag(key_read) K S)        what the tokens write;
//   O = diag(query_read) Q S + scores × U       what they read;
//   S ← decay S + Kᵀ diag(key_write) U.
// Q and K are as the conv leaves them. Their L2 norms, the decays and beta are in the factors.
#pragma once

#include <graphpdl/common/warp_mma.cuh>
#include <graphpdl/gated_delta/layer.cuh>

namespace graphpdl::delta {

constexpr int kChunk = 32;

// Eight adjacent bf16 columns of a chunk's tokens. A matrix is an array of these, which ldmatrix
// reads in either orientation with no bank conflict.
using Panel = uint4[kChunk];

// For one chunk and one value head.
struct alignas(16) Record {
  Panel solve[kChunk / 8], scores[kChunk / 8];  // Both are lower triangular.
  float key_read[kChunk], query_read[kChunk], key_write[kChunk];
  float decay[kChunk];  // From the chunk's start to each token.
  int rows[kChunk];     // kPadding after the last token.
};

// The convolved channels of one chunk and one key head: queries, keys, and each value head's.
template <class C>
constexpr int kHeadPanels = (2 * C::kKeySize + C::kGroup * C::kValueSize) / 8;

// The shared address that this lane gives ldmatrix for 16 tokens and the first two panels from
// `matrix` on. The quarters go along the first eight tokens first, or `down` the first panel.
template <class AnyPanel>
__device__ __forceinline__ u32 tile_address(const AnyPanel* matrix, int first_token, bool down) {
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  const int token = first_token + lane % 8 + 8 * (down ? first : second);
  return shared_address(&matrix[down ? second : first][token]);
}

// sums += a × bᵀ, for a `b` whose quarters go along, and sums of 16 columns in two halves.
__device__ __forceinline__ void multiply_pair(float (&left)[4], float (&right)[4], const Tile& a,
                                              const Tile& b) {
  multiply_tile(left, a, {b.quarters[0], b.quarters[1]});
  multiply_tile(right, a, {b.quarters[2], b.quarters[3]});
}

// The first index from `begin` to `end` that matches, or else `end`. A whole warp calls it.
template <class Matches>
__device__ __forceinline__ int first_of(int begin, int end, Matches matches) {
  for (int first = begin; first < end; first += 32) {
    const int own = first + threadIdx.x % 32;
    if (const u32 found = __ballot_sync(~0u, own < end && matches(own)))
      return first + __ffs(found) - 1;
  }
  return end;
}

// A sequence's rows, and its chunks' numbers. Those leave gaps, so that they need no prefix sum.
struct Sequence {
  int begin, end, first_chunk, slot;

  __device__ __forceinline__ int chunks() const { return ceil_div(end - begin, kChunk); }
};

template <class C>
struct Batch {
  const Index<C::kWidePositions>* positions;
  i64 position_stride;
  const Index<C::kWideSlots>* slots;
  i64 slot_stride;
  const Index<C::kWideStarts>* starts;
  int rows, sequences, slot_count;

  __device__ __forceinline__ int phase_at(int row) const {
    return Layer<C>::phase_of(positions[row * position_stride]);
  }

  // The first sequence that matches. If none does, its slot is kPadding. The sequences end at the
  // first descent of `starts`, so any value can pad them. A whole warp calls it.
  template <class Matches>
  __device__ __forceinline__ Sequence find(Matches matches) const {
    const auto descends = [&](int index) { return starts[index + 1] < starts[index]; };
    const int index =
        first_of(0, sequences, [&](int i) { return descends(i) || matches(i, at(i)); });
    if (index == sequences || descends(index)) return {0, 0, 0, kPadding};
    Sequence found = at(index);
    found.slot = checked_slot(slots[index * slot_stride], slot_count);
    return found;
  }

 private:
  __device__ __forceinline__ Sequence at(int index) const {
    const auto clamped = [&](i64 start) {
      return start < 0 ? 0 : start < rows ? int(start) : rows;
    };
    const int begin = clamped(starts[index]);
    return {begin, clamped(starts[index + 1]), begin / kChunk + index};
  }
};

}  // namespace graphpdl::delta
