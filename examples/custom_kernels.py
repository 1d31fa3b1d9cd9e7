"""Copy a buffer twice with kernels of your own, and compare plain with programmatic edges."""

import torch

import graphpdl as gp

SOURCE = """
#include <graphpdl/pdl.cuh>

__global__ void produce(const float* x, float* y, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  graphpdl::wait();
  graphpdl::trigger();  // The consumer may start now; it will stop at its own wait.
  if (i < count) y[i] = x[i];
}

__global__ void consume(const float* x, float* y, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  graphpdl::wait();  // Every thread, before it reads or writes global memory.
  if (i < count) y[i] = x[i];
}
"""
COUNT, THREADS = 1 << 15, 256

# Each is compiled here, and refused if the compiled code does not wait.
produce = gp.Kernel(SOURCE, "produce", waits=True)
consume = gp.Kernel(SOURCE, "consume", waits=True)


@gp.wrap
def copy_twice(x: torch.Tensor) -> torch.Tensor:
    middle, y = torch.empty_like(x), torch.empty_like(x)
    blocks = -(-len(x) // THREADS)
    produce.launch(blocks, THREADS, x, middle, len(x))
    consume.launch(blocks, THREADS, middle, y, len(x))
    return y


def main() -> None:
    if not torch.cuda.is_available():
        print(gp.check(copy_twice, torch.empty(COUNT, device="meta")))
        print("There is no GPU: both kernels were compiled and inspected, and nothing ran.")
        return

    x = torch.randn(COUNT, device="cuda")
    for flag in (False, True):
        with gp.pdl(flag):
            (edge,) = copy_twice.graph(x).edges
            assert torch.equal(copy_twice(x), x)
        print(f"{edge.source} -> {edge.target}: {edge.kind}, since {edge.reason}")
    print(gp.check(copy_twice, x))
    print(gp.measure(copy_twice, x))


if __name__ == "__main__":
    main()
