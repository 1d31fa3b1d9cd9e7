// The wgmma of common/sm90/mma.cuh on 16-bit values, with its first operand also in registers.
#pragma once

#include <graphpdl/common/sm90/mma.cuh>

namespace graphpdl {

// Swizzled rows of 128 bytes as a transposed operand: each is 64 of its columns, and the next 64
// lie kPanelBytes further on.
template <int kPanelBytes>
__device__ __forceinline__ Descriptor swizzled_columns(const void* start) {
  return swizzled_rows(start) + (kPanelBytes >> 4 << 16);
}

// Keeps the compiler from moving the making of an operand in among the products.
template <int kCount>
__device__ __forceinline__ void pin(Tile (&tiles)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i)
    asm volatile("" : "+r"(tiles[i / 4].quarters[i % 4])::"memory");
}

// clang-format off
#define GRAPHPDL_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define GRAPHPDL_SUMS_16(i) \
  GRAPHPDL_SUMS_4(i), GRAPHPDL_SUMS_4(i + 4), GRAPHPDL_SUMS_4(i + 8), GRAPHPDL_SUMS_4(i + 12)
#define GRAPHPDL_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define GRAPHPDL_FIRST_32 GRAPHPDL_FIRST_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GRAPHPDL_FIRST_64 GRAPHPDL_FIRST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GRAPHPDL_TYPED(shape, types, operands, ...)                                          \
  asm volatile("wgmma.mma_async.sync.aligned." shape "k16.f32." types " " operands ";"       \
               : __VA_ARGS__                                                                 \
               : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]),                 \
                 "r"(a.quarters[3]), "l"(b.bits()), "n"(int{kAdd}), "n"(int{kTransposed}))
#define GRAPHPDL_WGMMA(shape, ...)                                   \
  if constexpr (kHalf) GRAPHPDL_TYPED(shape, "f16.f16", __VA_ARGS__); \
  else GRAPHPDL_TYPED(shape, "bf16.bf16", __VA_ARGS__)

// Starts sums = a × bᵀ, or a × b if kTransposed (plus sums, with kAdd), kWidth columns wide. Each
// warp's `a` is 16 of the rows. The values are bf16, or half precision if kHalf.
template <bool kHalf, int kWidth, bool kTransposed, bool kAdd>
__device__ __forceinline__ void multiply_held(float* sums, const Tile& a, Descriptor b) {
  if constexpr (kWidth == 32) {
    GRAPHPDL_WGMMA("m64n32", "{" GRAPHPDL_FIRST_16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22",
                   GRAPHPDL_SUMS_16(0));
  } else if constexpr (kWidth == 64) {
    GRAPHPDL_WGMMA("m64n64", "{" GRAPHPDL_FIRST_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38",
                   GRAPHPDL_SUMS_16(0), GRAPHPDL_SUMS_16(16));
  } else {
    static_assert(kWidth == 128);
    GRAPHPDL_WGMMA("m64n128", "{" GRAPHPDL_FIRST_64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70",
                   GRAPHPDL_SUMS_16(0), GRAPHPDL_SUMS_16(16), GRAPHPDL_SUMS_16(32),
                   GRAPHPDL_SUMS_16(48));
  }
}

#undef GRAPHPDL_TYPED
#define GRAPHPDL_TYPED(shape, types, operands, ...)                                       \
  asm volatile("wgmma.mma_async.sync.aligned." shape "k16.f32." types " " operands        \
               ", 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a.bits()), "l"(b.bits()), "n"(int{kAdd}))

// The same for sums = a × bᵀ, with `a` in shared memory.
template <bool kHalf, int kWidth, bool kAdd>
__device__ __forceinline__ void multiply_stored(float* sums, Descriptor a, Descriptor b) {
  if constexpr (kWidth == 32) {
    GRAPHPDL_WGMMA("m64n32", "{" GRAPHPDL_FIRST_16 "}, %16, %17, %18", GRAPHPDL_SUMS_16(0));
  } else {
    static_assert(kWidth == 64);
    GRAPHPDL_WGMMA("m64n64", "{" GRAPHPDL_FIRST_32 "}, %32, %33, %34",
                   GRAPHPDL_SUMS_16(0), GRAPHPDL_SUMS_16(16));
  }
}
// clang-format on

#undef GRAPHPDL_WGMMA
#undef GRAPHPDL_TYPED
#undef GRAPHPDL_FIRST_64
#undef GRAPHPDL_FIRST_32
#undef GRAPHPDL_FIRST_16
#undef GRAPHPDL_SUMS_16
#undef GRAPHPDL_SUMS_4

}  // namespace graphpdl
