"""Kernels that compute y = x + w: sound ones, and one for each kind of race."""

import functools

import graphpdl as gp

THREADS = 128

BODIES = {
    "sound": "float a = early_load(w + i); wait(); y[i] = x[i] + a;",
    "plain_weight_load": "float a = w[i]; wait(); y[i] = x[i] + a;",
    "no_wait": "y[i] = x[i] + w[i];",
    "early_read": "float a = x[i]; wait(); y[i] = a + w[i];",
    "helper_on_activation": "float a = early_load(x + i); wait(); y[i] = a + w[i];",
    "early_write": "y[i] = early_load(w + i); wait(); y[i] += x[i];",
    "hoisted_load": (  # ptxas hoists in some kernels only; it does here.
        "__shared__ float s[128]; s[threadIdx.x] = early_load(w + i); __syncthreads(); "
        "wait(); y[i ^ 1] = x[i ^ 1] + s[threadIdx.x ^ 1];"
    ),
    "warp_skips_wait": "if (threadIdx.x >= 32) wait(); y[i] = x[i] + w[i];",
}


@functools.cache
def kernel(name):
    """Its body is on line 5."""
    qualifier = "__restrict__" if name == "hoisted_load" else ""
    source = f"""#include <graphpdl/pdl.cuh>
    using namespace graphpdl;
    __global__ void {name}(const float* {qualifier} x, const float* w, float* {qualifier} y) {{
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      {BODIES[name]}
    }}"""
    return gp.Kernel(source, name, waits=True)


def add(name, x, w, **options):
    y = x.new_empty(x.shape)
    kernel(name).launch(len(x) // THREADS, THREADS, x, w, y, **options)
    return y
