"""Launches every kernel of the ops on ragged sizes, with ids and counts out of range."""

import sys

import torch

import graphpdl as gp
from graphpdl import deep_gemm

WILD = [-1, -(2**31), 2**31 - 1, 8]

OVERRUN = """
namespace graphpdl {
__global__ void overrun(float* y) { y[threadIdx.x] = 0; }
}
"""


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def ids(count, below, dtype=torch.int32):
    """Valid ones, with wild ones at every third place."""
    values = torch.randint(below, (count,), dtype=dtype)
    values[1::3] = torch.tensor(WILD * count, dtype=dtype)[: len(values[1::3])]
    return values


def dense_ops(make):
    weight, gain, bias = make(noise(1000, 592)), gp.Weight(noise(592)), gp.Weight(noise(1000))
    for tokens in (1, 19, 70):
        x, residual = noise(tokens, 592), noise(tokens, 500)
        gp.ops.linear(x, weight, bias, gain, activation="swiglu", residual=residual)


def row_ops():
    gp.ops.rmsnorm(noise(3, 1001), noise(1001))
    gp.ops.embedding(ids(12, 8), noise(8, 576))
    gp.ops.sample(noise(3, 5003), temperature=1.0, top_k=5, top_p=0.9)
    for rows in (7, 70):
        tables = ids(rows * 6, 8).view(rows, 6)
        caches = noise(8, 16, 2, 64), noise(8, 16, 2, 64)
        gp.ops.attention(noise(rows, 10 * 64), *caches, ids(rows, 96), tables)


def experts(make):
    router, gate_up, down = noise(8, 208), make(noise(8, 288, 208)), make(noise(8, 208, 144))
    for tokens in (3, 150):
        x = noise(tokens, 208)
        gp.ops.moe(x, gp.Weight(router), gate_up, down, top_k=2, norm=noise(208), residual=x)
        routing = {"ids": ids(2 * tokens, 8).view(tokens, 2), "weights": torch.rand(tokens, 2)}
        gp.ops.moe(x, None, gate_up, down, **routing)


def grouped():
    weight = gp.Weight.quantize(noise(8, 200, 256))
    b, (values, scales) = (
        (weight.data, weight.scales),
        deep_gemm.per_token_cast_to_fp8(noise(560, 256), False),
    )
    groups = torch.tensor([7, *WILD], dtype=torch.int32).repeat_interleave(128)[:560].contiguous()
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous((values, scales), b, noise(560, 200), groups)
    a = values.view(8, 70, 256), scales.view(8, 70, 2)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, noise(8, 70, 200), ids(8, 71), 16)


if __name__ == "__main__":
    torch.set_default_device(sys.argv[1])
    torch.manual_seed(0)
    gp.set_pdl(True)
    if "overrun" in sys.argv:
        gp.Kernel(OVERRUN, "graphpdl::overrun").launch(1, 64, torch.zeros(8))
    else:
        for make in (gp.Weight.quantize, gp.Weight):
            dense_ops(make)
            experts(make)
        row_ops()
        grouped()
    torch.zeros(1).item()
    print("finished")
