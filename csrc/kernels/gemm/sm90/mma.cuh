// The wgmma of common/sm90/mma.cuh in every width that is a multiple of 16, up to 192.
//
// Here the descriptors are asm outputs, so that one list of operands serves every width. That
// changes the instructions of `linear`'s loop, which is why it keeps the form in
// common/sm90/mma.cuh.
#pragma once

#include <graphpdl/common/sm90/mma.cuh>

namespace graphpdl {

// An asm statement must spell out its operands, so each width's lists extend the last one's.
// clang-format off
#define GRAPHPDL_EIGHT(i)                                                 \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define GRAPHPDL_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define GRAPHPDL_NAMES_32 GRAPHPDL_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define GRAPHPDL_NAMES_48 GRAPHPDL_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define GRAPHPDL_NAMES_64 GRAPHPDL_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define GRAPHPDL_NAMES_80 GRAPHPDL_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define GRAPHPDL_NAMES_96 GRAPHPDL_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define GRAPHPDL_NAMES_112 GRAPHPDL_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define GRAPHPDL_NAMES_128 GRAPHPDL_NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define GRAPHPDL_NAMES_144 GRAPHPDL_NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define GRAPHPDL_NAMES_160 GRAPHPDL_NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define GRAPHPDL_NAMES_176 GRAPHPDL_NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define GRAPHPDL_NAMES_192 GRAPHPDL_NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define GRAPHPDL_VALUES_16 GRAPHPDL_EIGHT(0)
#define GRAPHPDL_VALUES_32 GRAPHPDL_VALUES_16, GRAPHPDL_EIGHT(8)
#define GRAPHPDL_VALUES_48 GRAPHPDL_VALUES_32, GRAPHPDL_EIGHT(16)
#define GRAPHPDL_VALUES_64 GRAPHPDL_VALUES_48, GRAPHPDL_EIGHT(24)
#define GRAPHPDL_VALUES_80 GRAPHPDL_VALUES_64, GRAPHPDL_EIGHT(32)
#define GRAPHPDL_VALUES_96 GRAPHPDL_VALUES_80, GRAPHPDL_EIGHT(40)
#define GRAPHPDL_VALUES_112 GRAPHPDL_VALUES_96, GRAPHPDL_EIGHT(48)
#define GRAPHPDL_VALUES_128 GRAPHPDL_VALUES_112, GRAPHPDL_EIGHT(56)
#define GRAPHPDL_VALUES_144 GRAPHPDL_VALUES_128, GRAPHPDL_EIGHT(64)
#define GRAPHPDL_VALUES_160 GRAPHPDL_VALUES_144, GRAPHPDL_EIGHT(72)
#define GRAPHPDL_VALUES_176 GRAPHPDL_VALUES_160, GRAPHPDL_EIGHT(80)
#define GRAPHPDL_VALUES_192 GRAPHPDL_VALUES_176, GRAPHPDL_EIGHT(88)
#define GRAPHPDL_WIDE(width, types, modifiers)                                           \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;"                               \
               "  wgmma.mma_async.sync.aligned.m64n" #width types                        \
               "  {" GRAPHPDL_NAMES_##width "}, %0, %1, add, " modifiers "; }"           \
               : "+l"(a_bits), "+l"(b_bits), "+r"(adds), GRAPHPDL_VALUES_##width)
#define GRAPHPDL_WIDTH(width)                                                            \
  if constexpr (kWidth == width && kE4m3) GRAPHPDL_WIDE(width, "k32.f32.e4m3.e4m3", "1, 1"); \
  if constexpr (kWidth == width && !kE4m3) GRAPHPDL_WIDE(width, "k16.f32.bf16.bf16", "1, 1, 0, 0")

// Starts sums = a × bᵀ (plus sums, with `add`) over 32 bytes of each row.
template <class Format, int kWidth>
__device__ __forceinline__ void multiply_wide(float* sums, Descriptor a, Descriptor b, bool add) {
  static_assert(kIs<Format, typename Format::Operand>, "wgmma unpacks nothing");
  constexpr bool kE4m3 = kIs<Format, Fp8>;
  static_assert(kWidth % 16 == 0 && kWidth <= 192);
  u64 a_bits = a.bits(), b_bits = b.bits();  // Passed as outputs, to come before the sums.
  u32 adds = add;
  GRAPHPDL_WIDTH(16); GRAPHPDL_WIDTH(32); GRAPHPDL_WIDTH(48); GRAPHPDL_WIDTH(64);
  GRAPHPDL_WIDTH(80); GRAPHPDL_WIDTH(96); GRAPHPDL_WIDTH(112); GRAPHPDL_WIDTH(128);
  GRAPHPDL_WIDTH(144); GRAPHPDL_WIDTH(160); GRAPHPDL_WIDTH(176); GRAPHPDL_WIDTH(192);
}
// clang-format on

}  // namespace graphpdl
