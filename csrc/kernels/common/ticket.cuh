// Finding the last of several CTAs to finish, without waiting and without memory cleared before.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

// A count in a word of scratch memory. It is valid while the word carries a mark of 54 bits that
// no computation leaves: each half of it is a signalling NaN. The last arrival takes it off again.
// In each CTA one thread reads, opens and arrives, in that order, and all after its wait.
struct Ticket {
  u64* word;

  __device__ __forceinline__ u64 read() const { return *static_cast<volatile u64*>(word); }

  // Starts the count at 0, unless another CTA has done so.
  __device__ __forceinline__ void open(u64 read) const {
    if ((read & ~kCount) != kMark) atomicCAS(word, read, kMark);
  }

  // With a barrier of the CTA on each side, the last to arrive sees what the others' CTAs stored.
  __device__ __forceinline__ bool is_last_of(int count) const {
    u64 before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(before)
                 : "l"(word)
                 : "memory");
    if ((before & kCount) != count - 1) return false;
    *static_cast<volatile u64*>(word) = 0;
    return true;
  }

 private:
  static constexpr u64 kMark = 0xffa9c35b'7f96e400, kCount = 0x3ff;
};

}  // namespace graphpdl
