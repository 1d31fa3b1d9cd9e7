// The prompts' results, from `attention`'s, whose heads are as wide as a key and end in the values.
//
// It touches nothing before its wait. A CTA has a row.
#pragma once

#include <graphpdl/latent_attention/rows.cuh>

namespace graphpdl {

template <class C>
__global__ void __launch_bounds__(kRowThreads, 4)
    latent_gather(const bf16* wide, const int* prompt_positions, bf16* y, i64 y_stride,
                  bool triggers) {
  constexpr int kHead = C::kRope + C::kNope;
  if (triggers) trigger();
  wait();
  const i64 row = blockIdx.x;
  if (__ldcg(prompt_positions + row) < 0) return;
  copy_columns<C::kHeads, C::kValue, kRowThreads>(
      [&](int head) { return y + row * y_stride + head * C::kValue; },
      [&](int head) { return wide + (row * C::kHeads + head + 1) * kHead - C::kValue; });
}

}  // namespace graphpdl
