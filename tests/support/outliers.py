"""Matrices that try the lossless format, and comparing values by their bits."""

import torch
from support.ops import bf16


def spiked(*shape, count=8, device="cpu"):
    """Normal values, of which `count` have arbitrary bits, and so are mostly exceptions."""
    matrix = bf16(*shape, scale=0.02)
    places = torch.randperm(matrix.numel())[:count]
    matrix.view(torch.int16).view(-1)[places] = torch.randint(-(2**15), 2**15, (count,)).short()
    return matrix.to(device)


def wild(*shape, device="cpu"):
    """Finite values whose exponents span far more than 16, so that they do not compress."""
    return (bf16(*shape) * 2.0 ** torch.randint(-40, 0, shape)).bfloat16().to(device)


def same_bits(found, expected):
    """Of bf16 or float32 values. Unlike `torch.equal`, it tells zeros apart, and NaNs."""

    def bits(tensor):
        is_narrow = tensor.dtype == torch.bfloat16
        return tensor.view(torch.int16).int() << 16 if is_narrow else tensor.view(torch.int32)

    return torch.equal(bits(found.cpu()), bits(expected.cpu()))
