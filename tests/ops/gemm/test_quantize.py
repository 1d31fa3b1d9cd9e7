import pytest
import torch
from support.ops import bf16
from support.products import FP8

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import Fp8
from graphpdl.ops.gemm.quantize import quantize_rows

pytestmark = pytest.mark.hopper


def quantized(x):
    """Block by block, with the factor in float32 since its last bit decides ties."""
    blocks = x.cpu().float().split(128, dim=1)
    peaks = [block.abs().amax(1, keepdim=True).clamp_min(1e-4) for block in blocks]
    values = [(block * (1 / peak * 448)) for block, peak in zip(blocks, peaks, strict=True)]
    return torch.cat(values, 1).to(FP8).float(), torch.cat(peaks, 1) / 448


@pytest.mark.parametrize("columns", [16, 592, 4096, 14336])
def test_rows_are_gained_and_quantised_and_their_rms_is_found(device, columns):
    x, gain = bf16(5, columns + 8, device=device)[:, :columns], bf16(columns, device=device)
    x[0] = 0
    rows, found = quantize_rows(x, Fp8, gain, eps=0.01)
    values, scales = quantized(x.float() * gain.float())
    assert torch.equal(rows.values.float().cpu(), values)
    torch.testing.assert_close(rows.scales.cpu(), scales, rtol=1e-6, atol=0)
    factors = (x.double().square().mean(1) + 0.01) ** -0.5
    torch.testing.assert_close(found.double(), factors, rtol=1e-5, atol=0)


@pytest.mark.parametrize("columns", [8208, 14336])
def test_long_rows_without_a_gain_are_quantised_whole(device, columns):
    x = bf16(5, columns, device=device)
    rows, _ = quantize_rows(x, Fp8)
    values, scales = quantized(x)
    assert torch.equal(rows.values.float().cpu(), values)
    torch.testing.assert_close(rows.scales.cpu(), scales, rtol=1e-6, atol=0)


def test_bf16_rows_are_rounded_once_or_left_where_they_are(device):
    x, gain = bf16(3, 592, device=device), bf16(592, device=device)
    assert torch.equal(quantize_rows(x, Plain, gain)[0].values, x * gain)
    assert quantize_rows(x, Plain)[0].values is x


def test_rows_are_gathered_and_a_source_may_be_out_of_range(device):
    x = bf16(3, 592, device=device)
    sources = torch.tensor([2, 0, 2, -1, 2**31 - 1], dtype=torch.int32, device=device)
    rows, _ = quantize_rows(x, Fp8, sources=sources)
    assert torch.equal(rows.values.float()[:3].cpu(), quantized(x[[2, 0, 2]])[0])
