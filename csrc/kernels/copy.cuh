// Reads of global memory. Those named `early_` may come before the wait, on Weights alone.
#pragma once

#include <graphpdl/barrier.cuh>

namespace graphpdl {

// What runtime/tensor_map.py encodes. Pass it as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Weights are read once a step, so they should not push activations out of L2.
__device__ __forceinline__ u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void early_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box at (row, byte) to shared memory, and counts its bytes on `barrier`.
__device__ __forceinline__ void early_copy_box(void* target, const TensorMap& map, int row, int byte,
                                               Barrier& barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(shared_address(target)), "l"(&map), "r"(byte), "r"(row), "r"(barrier.address()),
        "l"(policy)
      : "memory");
}

__device__ __forceinline__ void early_prefetch_box(const TensorMap& map, int row, int byte) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
               :
               : "l"(&map), "r"(byte), "r"(row)
               : "memory");
}

// Copies one float to shared memory without holding the thread up.
__device__ __forceinline__ void early_copy_word(float* target, const float* weight) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(weight)
               : "memory");
}

// Makes one of `barrier`'s arrivals once this thread's copied words have landed.
__device__ __forceinline__ void arrive_after_words(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

__device__ __forceinline__ void await_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads of what another kernel may have written. Unlike read-only loads, these stay
// below the wait.
__device__ __forceinline__ uint4 load_vector(const bf16* source) {
  return __ldcg(reinterpret_cast<const uint4*>(source));
}

__device__ __forceinline__ bf16 load_value(const bf16* source) { return {__ldcg(&source->bits)}; }

__device__ __forceinline__ void store_value(bf16* target, bf16 value) { __stwb(&target->bits, value.bits); }

}  // namespace graphpdl
