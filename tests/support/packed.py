"""Weights in the formats that kernels unpack, with their values in float64."""

import torch
from support.four_bit import int4
from support.ops import bf16, exact

import graphpdl as gp
from graphpdl.formats.weight import format_of

_INT4 = {
    "128": {"group": 128, "dtype": torch.bfloat16},
    "64, symmetric": {"group": 64, "zeros": False},
    "32, float32": {"dtype": torch.float32},
    "act-order": {},
}
KINDS = (*_INT4, "mxfp4", "lossless")


def drawn(kind, *shape, device="cpu"):
    if kind in _INT4:
        order = torch.rand(*shape[:-2], shape[-1]).argsort() if kind == "act-order" else None
        weight, meant = int4(*shape, order=order, device=device, **_INT4[kind])
        return weight, meant.double()
    matrix = bf16(*shape, scale=0.05)
    if kind == "lossless":
        _spoil(matrix)
    weight = gp.Weight.quantize(matrix.to(device), kind)
    assert format_of(weight).name == kind
    return weight, exact(matrix if kind == "lossless" else weight.dequantize())


def _spoil(matrix):
    """Makes exceptions that are as large as other rows' values, so that a lost one shows."""
    rows, columns = matrix.shape[-2:]
    matrix[..., ::3, :] *= 2.0**-20
    matrix[..., ::3, :] += bf16(*matrix[..., ::3, :].shape) * (torch.rand(columns) < 0.002)
    crowd = min(rows * columns // 256, columns // 3)
    matrix[..., (rows - 1) // 3 * 3, torch.randperm(columns)[:crowd]] = bf16(crowd, scale=0.05)
