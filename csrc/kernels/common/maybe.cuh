// Members that depend on a constant.
#pragma once

namespace graphpdl {

// For a member that only some kernels have. An unused one would change how the others are compiled.
struct Nothing {
  __device__ __forceinline__ Nothing(auto...) {}
};
template <bool kPresent, class T>
struct MaybeOf {
  using Type = T;
};
template <class T>
struct MaybeOf<false, T> {
  using Type = Nothing;
};
template <bool kPresent, class T>
using Maybe = typename MaybeOf<kPresent, T>::Type;

}  // namespace graphpdl
