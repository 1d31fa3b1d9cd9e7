"""The FP8 conversions of cards below 8.9 give the bits of the later cards' instructions."""

import pytest
import torch

import graphpdl as gp

SOURCE = """
#include <graphpdl/common/numbers.cuh>
using namespace graphpdl;

__global__ void narrow(const float* x, u8* emulated_codes, u8* codes) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  emulated_codes[i] = emulated::to_fp8(x[i]);
  codes[i] = to_fp8_pair(0, x[i]) >> 8;
}

__global__ void widen_quads(const u32* quads, uint2* emulated_halves, uint2* halves) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  emulated_halves[i] = emulated::fp8_to_halves(quads[i]);
  halves[i] = fp8_to_halves(quads[i]);
}
"""
FP8 = torch.float8_e4m3fn


@pytest.mark.gpu
def test_every_float_rounds_as_torch_rounds_it():
    kernel, count = gp.Kernel(SOURCE, "narrow"), 1 << 24
    codes = torch.empty(2, count, dtype=torch.uint8, device="cuda")
    offsets = torch.arange(count, dtype=torch.int32, device="cuda")
    for first in range(-(2**31), 2**31, count):
        x = (offsets + first).view(torch.float32)
        kernel.launch(count // 256, 256, x, *codes)
        expected = x.clamp(-448, 448).to(FP8).view(torch.uint8).masked_fill(x.isnan(), 0x7F)
        assert (codes != expected).sum(1).tolist() == [0, 0], hex(first % 2**32)


@pytest.mark.gpu
def test_every_code_widens_exactly_beside_every_other():
    pairs = torch.cartesian_prod(*[torch.arange(256).byte()] * 2)
    quads = pairs.repeat(1, 2)
    values = quads.view(FP8).float().half()
    expected = values.view(torch.int16).masked_fill(values.isnan(), 0x7FFF)
    halves = torch.empty(2, *quads.shape, dtype=torch.int16, device="cuda")
    gp.Kernel(SOURCE, "widen_quads").launch(256, 256, quads.cuda().view(torch.int32), *halves)
    assert (halves.cpu() != expected).sum((1, 2)).tolist() == [0, 0]
