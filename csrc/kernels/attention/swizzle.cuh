// How keys and values lie in shared memory between cp.async and ldmatrix.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

// A head's vectors of 16 bytes are swizzled, so that ldmatrix meets no bank conflict. Padding would
// do too, but cp.async is much slower to rows that are not aligned.
template <int kBytes>
struct SwizzledHeads {
  static constexpr int kVectors = kBytes / 16;
  static constexpr int kPitch = 1 << log2(most(2 * kVectors - 1, 2));
  using Head = uint4[kPitch];

  // What the addresses of a key's vectors are XORed with. It repeats every eight keys.
  static __device__ __forceinline__ u32 swizzle(u32 key) {
    return key / most(8 / kPitch, 1) % least(kPitch, 8) * 16;
  }

  // The address `bytes` further into the same head, for one of its first two vectors.
  static __device__ __forceinline__ u32 further(u32 address, u32 bytes) {
    return (address ^ bytes % 128) + bytes / 128 * 128;
  }
};

}  // namespace graphpdl
