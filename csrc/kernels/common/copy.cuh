// Accesses to global memory. Only those named `early_` may come before the wait, on Weights alone.
#pragma once

#include <graphpdl/common/barrier.cuh>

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

// For a weight that other CTAs will read too.
__device__ __forceinline__ u64 evict_normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void early_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A TMA load of the box at (row, byte) to shared memory, which counts its bytes on `barrier`.
__device__ __forceinline__ void early_copy_box(void* target, const TensorMap& map, int row,
                                               int byte, Barrier& barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(shared_address(target)), "l"(&map), "r"(byte), "r"(row), "r"(barrier.address()),
        "l"(policy)
      : "memory");
}

// As early_copy_box, but multicast to the same place and mbarrier in both CTAs of a cluster of two.
__device__ __forceinline__ void early_copy_box_to_pair(void* target, const TensorMap& map, int row,
                                                       int byte, Barrier& barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
      :
      : "r"(shared_address(target)), "l"(&map), "r"(byte), "r"(row), "r"(barrier.address()),
        "h"(static_cast<unsigned short>(0b11)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void early_prefetch_box(const TensorMap& map, int row, int byte,
                                                   u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;"
               :
               : "l"(&map), "r"(byte), "r"(row), "l"(policy)
               : "memory");
}

// Brings a multiple of 16 bytes into L2, from an aligned address.
__device__ __forceinline__ void early_prefetch_bytes(const void* source, int bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(source), "r"(bytes), "l"(policy)
               : "memory");
}

// Copies one float to shared memory asynchronously (cp.async).
__device__ __forceinline__ void early_copy_word(float* target, const float* weight) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(weight)
               : "memory");
}

// The same for the first `bytes` of an aligned word. The rest become zeros.
__device__ __forceinline__ void early_copy_up_to_word(u32* target, const void* weight, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)),
               "l"(weight), "r"(bytes)
               : "memory");
}

// Makes one of `barrier`'s arrivals once this thread's copied words have landed.
__device__ __forceinline__ void arrive_after_words(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

__device__ __forceinline__ void await_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ uint4 early_load_vector(const bf16* weight) {
  return __ldcg(reinterpret_cast<const uint4*>(weight));
}

// Loads of what another kernel may have written. Unlike read-only loads, these stay
// below the wait.
__device__ __forceinline__ uint4 load_vector(const bf16* source) {
  return __ldcg(reinterpret_cast<const uint4*>(source));
}

__device__ __forceinline__ bf16 load_value(const bf16* source) { return {__ldcg(&source->bits)}; }

// Copies 16 bytes to shared memory asynchronously (cp.async).
__device__ __forceinline__ void copy_vector(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
               "l"(source)
               : "memory");
}

// Unless `wanted`, it reads nothing and gives zeros.
__device__ __forceinline__ void copy_vector_or_zeros(void* target, const void* source, u32 wanted) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, ignore; }"
      :
      : "r"(shared_address(target)), "l"(source), "r"(wanted)
      : "memory");
}

// The same for what is read only once.
//
// `target` is a shared address that must come out of an XOR with something of the lane's own.
// ptxas 13.0 to 13.3 makes an illegal instruction if it can split off a part that the warp shares.
__device__ __forceinline__ void stream_vector(u32 target, const void* source, u32 wanted) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, ignore, %3; }"
      :
      : "r"(target), "l"(source), "r"(wanted), "l"(evict_first_policy())
      : "memory");
}

// As stream_vector, for a weight. L2 fetches the whole line, of which a later copy may take the
// rest.
__device__ __forceinline__ void early_copy_vector(u32 target, const void* weight, u32 wanted,
                                                  u64 policy) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, ignore, %3; }"
      :
      : "r"(target), "l"(weight), "r"(wanted), "l"(policy)
      : "memory");
}

// Makes a group of the thread's copies since the last call.
__device__ __forceinline__ void close_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until the warp has no more than its newest kPending groups in flight.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

// A TMA bulk copy of a multiple of 16 bytes between aligned addresses. It counts them on `barrier`.
__device__ __forceinline__ void copy_bytes(void* target, const void* source, int bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// As the early_ copies of the same names, for what another kernel may have written.
__device__ __forceinline__ void copy_box(void* target, const TensorMap& map, int row, int byte,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];"
      :
      : "r"(shared_address(target)), "l"(&map), "r"(byte), "r"(row), "r"(barrier.address())
      : "memory");
}

// The same from a tensor of four dimensions, to each CTA of a cluster; `at` starts with the byte.
template <int kCluster>
__device__ __forceinline__ void copy_box(void* target, const TensorMap& map, int4 at,
                                         Barrier& barrier, u64 policy) {
  if constexpr (kCluster == 1)
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(shared_address(target)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
          "r"(barrier.address()), "l"(policy)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;"
        :
        : "r"(shared_address(target)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
          "r"(barrier.address()), "h"(static_cast<unsigned short>((1 << kCluster) - 1)), "l"(policy)
        : "memory");
}

__device__ __forceinline__ void copy_word(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

__device__ __forceinline__ void store_value(bf16* target, bf16 value) {
  __stwb(&target->bits, value.bits);
}

// A store with no branch around it, into which the compiler would move the work before.
__device__ __forceinline__ void store_if(bool wanted, bf16* target, const uint4& values) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(u32{wanted}), "l"(target), "r"(values.x), "r"(values.y), "r"(values.z),
                 "r"(values.w)
               : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, bf16* target, bf16 value) {
  if (wanted) *target = value;
}

}  // namespace graphpdl
