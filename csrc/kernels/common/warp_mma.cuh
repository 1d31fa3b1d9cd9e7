// Tensor-core products by one warp (mma.sync), for tiles too small for a warpgroup.
#pragma once

#include <graphpdl/common/barrier.cuh>

namespace graphpdl {

// A 16 × 16 bf16 operand, as four 8 × 8 quarters: top left, bottom left, top right, bottom right.
struct Tile {
  u32 quarters[4];
};

// Lanes 8i to 8i + 7 each give the shared address of one 16-byte row of quarter i.
__device__ __forceinline__ Tile load_tile(u32 row) {
  Tile t;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(t.quarters[0]), "=r"(t.quarters[1]), "=r"(t.quarters[2]), "=r"(t.quarters[3])
               : "r"(row)
               : "memory");
  return t;
}

// The same, with each quarter transposed.
__device__ __forceinline__ Tile load_tile_transposed(u32 row) {
  Tile t;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(t.quarters[0]), "=r"(t.quarters[1]), "=r"(t.quarters[2]), "=r"(t.quarters[3])
               : "r"(row)
               : "memory");
  return t;
}

// Transposes an 8 × 8 bf16 matrix of which lane l holds row l/4, columns 2(l%4) and the next.
__device__ __forceinline__ u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sums += a × b, 16 rows by 8 columns. Lane l holds b's column l/4 at rows 2(l%4), the next, and
// those + 8; and the sums of rows l/4 and that + 8, at columns 2(l%4) and the next.
__device__ __forceinline__ void multiply_tile(float (&sums)[4], const Tile& a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]), "r"(b.x),
        "r"(b.y));
}

// The same for operands in half precision.
__device__ __forceinline__ void multiply_half_tile(float (&sums)[4], const Tile& a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]), "r"(b.x),
        "r"(b.y));
}

}  // namespace graphpdl
