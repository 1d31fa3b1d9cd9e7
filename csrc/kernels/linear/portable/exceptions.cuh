// The products of a lossless weight's exceptions, which four warps of their own add up while the
// others stream. They take all the CTA's exceptions as one list, so a row may hold any number.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/linear/portable/shape.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

constexpr int kExceptionWarps = 4;

template <class S>
class ExceptionSums {
  using Memory = PortableMemory<S>;
  static constexpr int kThreads = 32 * kExceptionWarps, kOwn = Memory::kExceptionItems / kThreads;
  static constexpr int kAtOnce = Memory::kExceptionItems / S::kTokens;  // Exceptions in a round.
  using OwnWarps = NamedBarrier<2, kThreads>;

 public:
  // It reads only the weight. In split-K the first part takes all exceptions.
  __device__ __forceinline__ ExceptionSums(Memory& memory, const PortableWork<S>& work,
                                           const int* starts, const Exception* list)
      : memory_(memory), list_(list) {
    const auto start_of = [&](int half, int pair) {
      const int pairs = work.split == 0 ? most(work.pairs(half), 0) : 0;
      return early_load(starts + least(work.row_of(half, least(pair, pairs)), S::kRows));
    };
    for (int half = 0; half < 2; ++half) firsts_[half] = start_of(half, 0);
    middle_ = start_of(0, S::kPairs) - firsts_[0];
    firsts_[1] -= middle_;
    count_ = start_of(1, S::kPairs) - firsts_[1];
    fetch(0);
#pragma unroll 4
    for (int row = thread(); row <= 2 * S::kPairs; row += kThreads) {
      const bool is_second = row >= S::kPairs;
      memory.starts[row] =
          start_of(is_second, row - is_second * S::kPairs) - (is_second ? firsts_[1] : firsts_[0]);
    }
  }

  static __device__ __forceinline__ u32 token() { return thread() % S::kTokens; }

  // `x` is the row of this thread's token, or null.
  __device__ __forceinline__ void add_all(const bf16* x, const bf16* gain) {
    for (int first = 0;;) {
      multiply(first, x, gain);
      OwnWarps::sync();
      collect(first);
      if ((first += kAtOnce) >= count_) return;
      fetch(first);
      OwnWarps::sync();
    }
  }

 private:
  static __device__ __forceinline__ u32 thread() { return threadIdx.x - S::kThreads; }

  static __device__ __forceinline__ int place_of(int first, int k) {
    return first + (k * kThreads + thread()) / S::kTokens;
  }

  __device__ __forceinline__ void fetch(int first) {
#pragma unroll
    for (int k = 0; k < kOwn; ++k)
      if (const int place = place_of(first, k); place < count_)
        own_[k] = early_load(list_ + place + (place < middle_ ? firsts_[0] : firsts_[1]));
  }

  __device__ __forceinline__ void multiply(int first, const bf16* x, const bf16* gain) const {
    bf16 values[kOwn] = {}, gains[kOwn] = {};
#pragma unroll
    for (int k = 0; k < kOwn; ++k)
      if (x && place_of(first, k) < count_) {
        values[k] = load_value(x + own_[k].column());
        if constexpr (S::kNorm) gains[k] = load_value(gain + own_[k].column());
      }
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      const bf16 gained = S::kNorm ? to_bf16(widen(values[k]) * widen(gains[k])) : values[k];
      memory_.products[k * kThreads + thread()] = widen(own_[k].value()) * widen(gained);
    }
  }

  __device__ __forceinline__ void collect(int first) const {
#pragma unroll 1
    for (u32 row = thread() / S::kTokens; row < 2 * S::kPairs; row += kThreads / S::kTokens) {
      float& kept = (&memory_.exceptions[token()][row % S::kPairs].x)[row / S::kPairs];
      float sum = first ? kept : 0;
      const int end = least(memory_.starts[row + 1] - first, kAtOnce);
#pragma unroll 4
      for (int place = most(memory_.starts[row] - first, 0); place < end; ++place)
        sum += memory_.products[place * S::kTokens + token()];
      kept = sum;
    }
  }

  Memory& memory_;
  const Exception* list_;
  // The first half's rows hold the places up to `middle_`. Each half lies so far into the list.
  int firsts_[2], middle_, count_;
  Exception own_[kOwn] = {};
};

}  // namespace graphpdl
