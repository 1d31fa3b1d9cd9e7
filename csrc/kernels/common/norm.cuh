// How a CTA normalises a row, for `rmsnorm` and `layernorm`.
//
// Before its wait it prefetches the gain and the bias into L2, or with kEarly reads them.
// A thread writes just the values that it has read, so y may be x. C has the constants of `Config`
// in ops/rmsnorm.py.
#pragma once

#include <graphpdl/common/span.cuh>
#include <graphpdl/pdl.cuh>

namespace graphpdl {

// Finds what a row is shifted and scaled by, in one pass with one barrier.
template <class C>
class RowMoments {
  using Part = Span<C::kVector>;

 public:
  // A variance is summed about the mean of the row's first span. About 0, a large mean would
  // cancel all its bits.
  __device__ __forceinline__ explicit RowMoments(const bf16* row) {
    if constexpr (C::kCentres) {
      Part first;
      first.load(row);
      for (float value : first.values) pivot_ += value;
      pivot_ /= C::kVector;
    }
  }

  __device__ __forceinline__ void add(const Part& part) {
    for (float value : part.values) {
      if (C::kCentres) value -= pivot_, sum_ += value;
      squares_ = fmaf(value, value, squares_);
    }
  }

  // The whole CTA calls it, after its last `add`.
  __device__ __forceinline__ void finish(float eps) {
    if constexpr (C::kCentres) {
      const float2 sums = sums_over_cta<C::kThreads>({sum_, squares_});
      mean_ = sums.x * (1.f / C::kColumns);
      factor_ = rsqrtf(fmaf(-mean_, mean_, sums.y * (1.f / C::kColumns)) + eps);
    } else {
      factor_ = rsqrtf(sum_over_cta<C::kThreads>(squares_) / C::kColumns + eps);
    }
  }

  __device__ __forceinline__ float normalised(float value) const {
    return (C::kCentres ? value - pivot_ - mean_ : value) * factor_;
  }

 private:
  float pivot_ = 0, sum_ = 0, squares_ = 0;
  float mean_, factor_;  // The mean is counted from the pivot.
};

// Calls `action(k, column)` for each span that this thread keeps in registers.
template <class C, class Action>
__device__ __forceinline__ void for_each_kept(Action action) {
#pragma unroll
  for (int k = 0; k < C::kKept; ++k)
    if (const int column = (threadIdx.x + k * C::kThreads) * C::kVector; column < C::kColumns)
      action(k, column);
}

template <class C>
__device__ __forceinline__ void normalise_row(const bf16* x, i64 x_stride, const bf16* gain,
                                              const bf16* bias, bf16* y, i64 y_stride, float eps,
                                              float offset, int trigger_phase) {
  constexpr int kStride = C::kThreads * C::kVector;
  const int first = threadIdx.x * C::kVector;
  x += blockIdx.x * x_stride;
  y += blockIdx.x * y_stride;
  // A thread's first kKept spans stay in registers; those of a longer row are read again.
  Span<C::kVector> spans[C::kKept], gains[C::kKept], biases[C::kKept];
  const auto load_affine = [&](int k, int column) {
    gains[k].load(gain + column);
    if constexpr (C::kBiased) biases[k].load(bias + column);
  };

  if (trigger_phase == 0) trigger();
  if constexpr (C::kEarly)
    for_each_kept<C>([&](int k, int column) {
      gains[k].load_weight(gain + column);
      if constexpr (C::kBiased) biases[k].load_weight(bias + column);
    });
  for (int column = first + C::kEarly * C::kKept * kStride; column < C::kColumns;
       column += kStride) {
    early_prefetch(gain + column);
    if (C::kBiased) early_prefetch(bias + column);
  }
  wait();
  if (trigger_phase == 1) trigger();

  for_each_kept<C>([&](int k, int column) {
    spans[k].load(x + column);
    if (!C::kEarly) load_affine(k, column);
  });
  RowMoments<C> moments(x);
#pragma unroll 4
  for (int column = first + C::kKept * kStride; column < C::kColumns; column += kStride) {
    Span<C::kVector> later;
    later.load(x + column);
    moments.add(later);
  }
  if constexpr (C::kCentres)
    for_each_kept<C>([&](int k, int) { moments.add(spans[k]); });
  else
    for (const auto& span : spans) moments.add(span);  // Past the row's end it holds zeros.
  moments.finish(eps);
  if (trigger_phase == 2) trigger();

  const auto store = [&](int k, int column) {
    for (int i = 0; i < C::kVector; ++i) {
      float& value = spans[k].values[i];
      const float factor = C::kOffsets ? offset + gains[k].values[i] : gains[k].values[i];
      value = moments.normalised(value) * factor;
      if constexpr (C::kBiased) value += biases[k].values[i];
    }
    spans[k].store(y + column);
  };
  constexpr int kLast = C::kKept - 1;  // Its registers serve the later spans too.
#pragma unroll
  for (int k = 0; k < kLast; ++k) store(k, first + k * kStride);
  const int last = first + kLast * kStride;
  for (int column = last; column < C::kColumns; column += kStride) {
    if (column > last) spans[kLast].load(x + column), load_affine(kLast, column);
    store(kLast, column);
  }
  if (trigger_phase == 3) trigger();
}

}  // namespace graphpdl
