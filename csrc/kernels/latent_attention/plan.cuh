// How a call of `latent_attention` with `starts` is shared between the op's two forms.
//
// The rows of each *brief* sequence take the absorbed form, in *slots* that are laid end to end.
// Any other sequence is a *prompt*, and takes the expanded form.
#pragma once

#include <graphpdl/attention/write.cuh>

namespace graphpdl {

// For each slot. A row and a position are -1 if it is padding or unused.
struct Slots {
  int *rows, *positions, *tables;
  int count;
};

// For each sequence: the tokens to expand, and the table of the pages that they go to. Those have
// the cache's own ids if `mirrors`, and else follow each other.
struct Expansions {
  int *lengths, *tables;
  int table_length;
  bool mirrors;
};

template <class C>
struct LatentPlan {
  const Index<C::kWideStarts>* starts;
  int sequences;  // Before the first descent.
  int rows, brief_rows;

  __device__ __forceinline__ int start_of(int sequence) const {
    const i64 start = starts[least(sequence, sequences)];
    return start < 0 ? 0 : start < rows ? int(start) : rows;
  }
  __device__ __forceinline__ int rows_of(int sequence) const {
    return start_of(sequence + 1) - start_of(sequence);
  }
  __device__ __forceinline__ bool is_prompt(int sequence) const {
    return rows_of(sequence) > brief_rows;
  }

  // The whole CTA calls these two. With `is_last` it marks the slots that are left.
  template <class Positions>
  __device__ __forceinline__ void fill(const Slots& slots, int sequence, bool is_last,
                                       Positions position_of) const {
    int own = 0;
    for (int i = threadIdx.x; i < sequence; i += C::kThreads) own += is_prompt(i) ? 0 : rows_of(i);
    const int first = sum_and_most(own, 0).x, start = start_of(sequence);
    const int count = is_last ? slots.count - first : is_prompt(sequence) ? 0 : rows_of(sequence);
    for (int i = threadIdx.x; i < count; i += C::kThreads) {
      const int position = is_last ? -1 : position_of(start + i);
      slots.rows[first + i] = position < 0 ? -1 : start + i;
      slots.positions[first + i] = position, slots.tables[first + i] = sequence;
    }
  }

  template <class Positions>
  __device__ __forceinline__ void fill(const Expansions& expansions, int sequence,
                                       const Pages<C>& pages, Positions position_of) const {
    const int start = start_of(sequence), count = is_prompt(sequence) ? rows_of(sequence) : 0;
    int length = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += C::kThreads)
      length = most(length, position_of(start + i) + 1);
    length = sum_and_most(0, length).y;
    if (threadIdx.x == 0) expansions.lengths[sequence] = length;
    const i64 first = i64{sequence} * expansions.table_length;
    for (int i = threadIdx.x; i < expansions.table_length; i += C::kThreads) {
      const auto page = expansions.mirrors ? pages.page_of(sequence, i * C::kPage) : 0;
      expansions.tables[first + i] = !expansions.mirrors ? first + i : pages.holds(page) ? page : 0;
    }
  }

 private:
  static __device__ __forceinline__ int2 sum_and_most(int addend, int value) {
    __shared__ int2 of_warps[C::kThreads / 32];
    const int2 own = {__reduce_add_sync(~0u, addend), __reduce_max_sync(~0u, value)};
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    int2 all = {0, 0};
    for (const int2 part : of_warps) all = {all.x + part.x, most(all.y, part.y)};
    return all;
  }
};

}  // namespace graphpdl
