// The process-wide PDL flag and the one path by which kernels are launched.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace graphpdl {

using Extent = std::array<unsigned, 3>;

// Returns the value that it replaced.
bool exchange_pdl(bool enabled);
bool get_pdl();

// The SMs of the green context that the stream belongs to, or 0 if it belongs to none.
unsigned sm_limit(CUstream stream);

// A parameter that holds one of a call's addresses, either bare or inside a tensor map.
struct Slot {
  size_t parameter, address;
  bool is_tensor_map;
};

struct Launch {
  CUcontext context;
  CUfunction function;
  Extent grid, block;
  unsigned shared_bytes;
  std::optional<Extent> cluster;
  bool cooperative;
  bool may_start_early;                // The kernel starts early if this and the flag are both on.
  std::vector<std::string> arguments;  // The bytes of each parameter.
  std::vector<Slot> slots;
};

// Returns the graph node that the launch became, or null if the stream is not capturing.
CUgraphNode launch(const Launch& request, CUstream stream);

// The same launch on other memory: each slot takes its address from `addresses`.
void relaunch(Launch request, CUstream stream, const std::vector<uintptr_t>& addresses);

}  // namespace graphpdl
