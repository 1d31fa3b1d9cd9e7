// Spare warps, which bring a CTA over half of an SM's registers. Started early, two CTAs of a
// kernel would otherwise share an SM and leave another empty.
#pragma once

#include <graphpdl/common/numbers.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Makes the compiler give a kernel so many registers, used or not: they come in eights.
// `never` is false, in a way that the compiler cannot know.
template <int kRegisters>
__device__ __forceinline__ void claim_registers(bool never) {
  if constexpr (kRegisters > 0) {
    if (!never) return;
    u32 held[kRegisters - 8];
#pragma unroll
    for (int i = 0; i < kRegisters - 8; ++i)
      asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(held[i]) : "r"(4 * threadIdx.x));
#pragma unroll
    for (int i = 0; i < kRegisters - 8; ++i)
      asm volatile("st.volatile.shared.u32 [%1], %0;" ::"r"(held[i]), "r"(4 * threadIdx.x));
  }
}

// It stays until the wait ends, since until then some of the kernel's CTAs may still lack an SM.
template <int kRegisters>
__device__ __forceinline__ void be_ballast(bool never) {
  claim_registers<kRegisters>(never);
  wait();
}

}  // namespace graphpdl
