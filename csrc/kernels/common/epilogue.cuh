// The epilogue of `linear`, `gemm` and `moe`: bias, activation and residual, all in float.
// ops/epilogue.py names the activations, and is the reference.
#pragma once

#include <graphpdl/common/numbers.cuh>

namespace graphpdl {

struct Ungated {
  static constexpr int kHalves = 1;  // The rows of a weight that make one output.
};

struct Identity : Ungated {
  static __device__ __forceinline__ float of(float x) { return x; }
};

struct Relu : Ungated {
  static __device__ __forceinline__ float of(float x) { return x < 0 ? 0 : x; }  // Keeps a NaN.
};

struct Silu : Ungated {
  static __device__ __forceinline__ float of(float x) { return __fdividef(x, 1.f + __expf(-x)); }
};

struct Gelu : Ungated {
  static __device__ __forceinline__ float of(float x) {
    return 0.5f * x * (1.f + erff(x * 0.70710678f));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which unlike tanh.approx stays accurate as it nears zero.
struct GeluTanh : Ungated {
  static __device__ __forceinline__ float of(float x) {
    const float twice_u = x * fmaf(x * x, 1.59576912f * 0.044715f, 1.59576912f);
    return __fdividef(x, 1.f + __expf(-twice_u));
  }
};

// The first half of a weight's rows are gates, which multiply the second half.
template <class Function>
struct Gated : Function {
  static constexpr int kHalves = 2;
  static __device__ __forceinline__ float of_up(float up) { return up; }
};

// gate × sigmoid(alpha × gate) × (up + beta), after clamps that keep a NaN. The three constants are
// the bits of floats.
template <u32 kAlpha, u32 kBeta, u32 kLimit>
struct ClampedSwiglu {
  static constexpr int kHalves = 2;

  static __device__ __forceinline__ float of(float gate) {
    gate = capped(gate);
    return __fdividef(gate, 1.f + __expf(-__uint_as_float(kAlpha) * gate));
  }
  static __device__ __forceinline__ float of_up(float up) {
    return __uint_as_float(kBeta) - capped(-capped(up));
  }

 private:
  static __device__ __forceinline__ float capped(float x) {
    return x > __uint_as_float(kLimit) ? __uint_as_float(kLimit) : x;
  }
};

// One output. `sum(half)` and `bias(half)` give the gate's for 0 and, if gated, the up row's for 1.
// Each is asked for only where it is used.
template <class Activation, bool kBias, bool kResidual, class Sum, class Bias, class Residual>
__device__ __forceinline__ float finish_output(Sum sum, Bias bias, Residual residual) {
  const auto biased = [&](int half) {
    const float product = sum(half);
    return kBias ? product + widen(bias(half)) : product;
  };
  float value = Activation::of(biased(0));
  if constexpr (Activation::kHalves == 2) value *= Activation::of_up(biased(1));
  if constexpr (kResidual) value += widen(residual());
  return value;
}

// The same without a residual.
template <class Activation, bool kBias, class Sum, class Bias>
__device__ __forceinline__ float finish_output(Sum sum, Bias bias) {
  return finish_output<Activation, kBias, false>(sum, bias, [] { return bf16{}; });
}

}  // namespace graphpdl
