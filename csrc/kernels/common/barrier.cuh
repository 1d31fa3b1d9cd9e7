// mbarriers, named barriers among some warps of a CTA, cluster barriers and DSMEM stores.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// The DSMEM address of the same variable in CTA `rank` of the cluster.
__device__ __forceinline__ u32 address_in_cta(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// An mbarrier. A phase ends when all arrivals, and all the bytes that they announced, have come.
// Phases count from 0, and a waiter may be at most one phase behind.
//
// Within a CTA, every thread whose accesses it orders arrives for itself. That costs no more than
// one arrival for each warp, which racecheck cannot follow.
class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(this, rank))
                 : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ bool has_passed(int phase) const {
    u32 passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(address()), "r"(phase & 1)
        : "memory");
    return passed;
  }

  __device__ __forceinline__ void await(int phase) const {
    asm volatile(
        "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }"
        :
        : "r"(address()), "r"(phase & 1)
        : "memory");
  }

  __device__ __forceinline__ u32 address() const { return shared_address(this); }

 private:
  u64 state_;
};

// A place in a ring: the slot, and how many times the ring has been gone round.
template <int kStages>
struct RingCursor {
  u32 slot = 0, round = 0;
  __device__ __forceinline__ void advance() {
    if (++slot == kStages) slot = 0, ++round;
  }
};

// A hardware barrier among kThreads threads. Id 0 is __syncthreads'.
template <int kId, int kThreads>
struct NamedBarrier {
  static __device__ __forceinline__ void sync() {
    asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
  }
  static __device__ __forceinline__ void arrive() {
    asm volatile("bar.arrive %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
  }
};

// The same with an id that is chosen at run time, and with no branch around it.
template <int kThreads>
__device__ __forceinline__ void sync_if(bool wanted, u32 id) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.sync %1, %2; }" ::"r"(u32{wanted}),
               "r"(id), "n"(kThreads)
               : "memory");
}

template <int kThreads>
__device__ __forceinline__ void arrive_if(bool wanted, u32 id) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive %1, %2; }" ::"r"(u32{wanted}),
               "r"(id), "n"(kThreads)
               : "memory");
}

// Follows Barrier::init, before TMA or another CTA may use the barrier.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier over every thread of the cluster, in two halves. It orders only published barriers.
__device__ __forceinline__ void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// An arrival that also orders this thread's earlier accesses.
__device__ __forceinline__ void release_to_cluster() {
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
}

__device__ __forceinline__ void await_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A DSMEM store to CTA `rank`'s copy of `place`, which counts its bytes on that CTA's `barrier`.
__device__ __forceinline__ void send(float4* place, int rank, float4 value, Barrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address_in_cta(place, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
        "r"(address_in_cta(&barrier, rank))
      : "memory");
}

__device__ __forceinline__ void send(float2* place, int rank, float2 value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               :
               : "r"(address_in_cta(place, rank)), "f"(value.x), "f"(value.y),
                 "r"(address_in_cta(&barrier, rank))
               : "memory");
}

__device__ __forceinline__ void send(float* place, int rank, float value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(address_in_cta(place, rank)), "f"(value), "r"(address_in_cta(&barrier, rank))
               : "memory");
}

}  // namespace graphpdl
