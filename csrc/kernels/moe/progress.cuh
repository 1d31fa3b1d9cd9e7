// The counters by which the CTAs of moe_experts share out its tiles. moe_sort sets them.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

// As many more counters follow it as there may be runs.
class Progress {
 public:
  // A whole CTA calls it.
  __device__ __forceinline__ void reset(int runs) {
    if (threadIdx.x == 0) next_ticket_ = 0, runs_ = runs;
    for (int run = threadIdx.x; run < runs; run += blockDim.x) *inner_tiles(run) = 0;
  }

  __device__ __forceinline__ int runs() const { return __ldcg(&runs_); }

  // For lane 0. With no branch around it, the warp goes on until it uses the ticket.
  __device__ __forceinline__ int draw_ticket() {
    int ticket = 0;
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0;"
        "  @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff; }"
        : "+r"(ticket)
        : "l"(&next_ticket_), "r"(threadIdx.x % 32)
        : "memory");
    return ticket;
  }

  // Follows a barrier among the threads that have stored one of the run's tiles of `inner`.
  __device__ __forceinline__ void count_inner_tile(int run) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(inner_tiles(run)) : "memory");
  }

  __device__ __forceinline__ void await_inner_tiles(int run, int tiles) {
    int stored;
    do {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                   : "=r"(stored)
                   : "l"(inner_tiles(run))
                   : "memory");
    } while (stored < tiles);
  }

 private:
  __device__ __forceinline__ int* inner_tiles(int run) {
    return reinterpret_cast<int*>(this + 1) + run;
  }

  int next_ticket_, runs_;
};

}  // namespace graphpdl
