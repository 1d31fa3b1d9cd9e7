// values = x × gain, in the Format of an operand, and factors = 1/rms(x).
// One CTA makes kSpan columns of one row; with a norm, that is all of them.
//
// Before its wait it only prefetches into L2: `gain`, and the start of the weight of the GEMM that
// follows. With kTriggers it triggers at entry, so that the GEMM can take over from there.
#pragma once

#include <graphpdl/common/copy.cuh>
#include <graphpdl/common/formats.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// What the GEMM's CTAs will load first, in `pieces` of 32 rows by 256 bytes.
struct HeadStart {
  int pieces;
  int bands, halves, half_rows;  // Bands of 32 rows alternate between a gated weight's halves.
  int parts, part_bytes;         // Of a row, in split-K.
};

// Memory would otherwise stand idle from the end of one GEMM to the start of the next.
template <int kThreads>
__device__ __forceinline__ void prefetch_head(const TensorMap& weight, const HeadStart& head) {
  const u32 ctas = gridDim.x * gridDim.y, cta = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (u32 piece = uniform(threadIdx.x / 32) * ctas + cta; piece < head.pieces;
       piece += kThreads / 32 * ctas) {
    const u32 band = piece % head.bands, run = piece / head.bands;
    const int row = band % head.halves * head.half_rows + band / head.halves * 32;
    const int byte = run % head.parts * head.part_bytes + run / head.parts * 256;
    if (elect_one())
      for (int i = 0; i < 2; ++i)
        early_prefetch_box(weight, row, byte + 128 * i, evict_normal_policy());
    __syncwarp();
  }
}

// `scales` is [K-blocks][scale_pitch]. Eight lanes take 128 columns, two vectors each.
template <class C>
__global__ void __launch_bounds__(C::kThreads)
    quantize(const bf16* x, i64 x_stride, int x_rows, const int* sources, const bf16* gain,
             float eps, void* values, float* scales, i64 scale_pitch, float* factors,
             const __grid_constant__ TensorMap weight, const __grid_constant__ HeadStart head) {
  using Format = typename C::Format;
  using Packed = typename Format::Vector;
  constexpr int kStride = 16 * C::kThreads;
  constexpr int kBatch = least(2, ceil_div(C::kSpan, kStride));  // In flight together.
  constexpr bool kRagged = C::kColumns % C::kSpan || C::kSpan % (kBatch * kStride);
  const i64 row = blockIdx.x;
  const int own = blockIdx.y * C::kSpan + threadIdx.x / 8 * 128 + threadIdx.x % 8 * 8;
  const int end = least(C::kColumns, (blockIdx.y + 1) * C::kSpan);

  if constexpr (C::kTriggers) trigger();
  if constexpr (C::kNorm)
    for (int column = 16 * threadIdx.x; column < C::kColumns; column += kStride)
      early_prefetch(gain + column);
  prefetch_head<C::kThreads>(weight, head);
  wait();
  const u32 source = C::kGather ? __ldcg(sources + row) : row;
  if (source >= x_rows) return;
  x += source * x_stride;
  Packed* packed = static_cast<Packed*>(values) + row * (C::kColumns / 8);

  float squares = 0;
#pragma unroll 1
  for (int first = 0; first < C::kSpan; first += kBatch * kStride) {
    const auto column = [&](int i, int half) -> u32 {
      return own + first + i * kStride + 64 * half;
    };
    const auto inside = [&](int i, int half) { return !kRagged || column(i, half) < end; };
    uint4 loaded[kBatch][2] = {}, gains[kBatch][2] = {};
#pragma unroll
    for (int v = 0; v < 2 * kBatch; ++v) {
      const int i = v / 2, half = v % 2;
      if (inside(i, half)) loaded[i][half] = load_vector(x + column(i, half));
      if (inside(i, half) && C::kNorm) gains[i][half] = load_vector(gain + column(i, half));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float spans[2][8], peak = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float (&span)[8] = spans[half];
        widen(loaded[i][half], span);
        if constexpr (C::kNorm) {
          float its_gain[8];
          widen(gains[i][half], its_gain);
#pragma unroll
          for (int j = 0; j < 8; ++j)
            squares = fmaf(span[j], span[j], squares), span[j] *= its_gain[j];
        }
        peak = fmaxf(peak, C::kNorm ? peak_of(span) : peak_of(loaded[i][half]));
      }
      if constexpr (Format::kScaled) {
        peak = fmaxf(max_over_lanes<8>(peak), Format::kSmallestPeak);
        const float factor = Format::factor_for(peak);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          if (inside(i, half)) packed[column(i, half) / 8] = Format::pack(spans[half], factor);
        if (threadIdx.x % 8 == 0 && inside(i, 0))
          scales[column(i, 0) / 128 * scale_pitch + row] = Format::scale_for(peak);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          if (inside(i, half)) packed[column(i, half) / 8] = Format::pack(spans[half]);
      }
    }
  }
  if constexpr (C::kNorm) {
    squares = sum_over_cta<C::kThreads>(squares);
    if (threadIdx.x == 0) factors[row] = rsqrtf(squares / C::kColumns + eps);
  }
}

}  // namespace graphpdl
