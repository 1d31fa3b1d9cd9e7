// Programmatic dependent launch: the wait, the trigger, and what a kernel may do before its wait.
//
// Before its wait a kernel writes no global memory and reads only Weights, through helpers whose
// names start with `early_`. The check of compiled code accepts no other early access.
// Never read anything but a Weight through `const __restrict__`, `__ldg` or `ld.global.nc`: the
// compiler may move such a load above the wait.
#pragma once

namespace graphpdl {

// Returns once the kernels before this one have ended and their writes are visible. It holds
// only the thread that calls it. After a plain edge it returns at once.
__device__ __forceinline__ void wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once one thread of every block has called it or the block has
// ended. It promises nothing about memory.
__device__ __forceinline__ void trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Tells a trace that this thread has asked for all that it can load early. Reaching the wait says
// the same, so only a thread that never waits needs it. Outside a trace it compiles to nothing.
__device__ __forceinline__ void end_prefetch() {
#ifdef GRAPHPDL_TRACE
  asm volatile("graphpdl.end_prefetch;");  // runtime/jit/stamps.py replaces it.
#endif
}

// Reads one value of a Weight.
template <class T>
__device__ __forceinline__ T early_load(const T* weight) {
  return *weight;
}

// Reads a value that the kernel before may still be writing. It may only steer a clamped prefetch,
// or clamped loads that are thrown away unless the value reads the same after the wait.
template <class T>
__device__ __forceinline__ T early_guess(const T* value) {
  return *static_cast<const volatile T*>(value);
}

// Brings a line into L2. That cannot return stale data, so any valid address will do.
__device__ __forceinline__ void early_prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace graphpdl
