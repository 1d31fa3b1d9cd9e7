"""The FP8 convention: e4m3 values, and float32 scales that multiply them."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
BLOCK = 128
LARGEST = 448.0
SMALLEST_PEAK = 1e-4
"""A floor under a block's peak, so that a block of zeros gets a scale that can be divided by."""


def blocks(size: int, block: int = BLOCK) -> int:
    """How many blocks cover `size`."""
    return -(-size // block)


def quantize(matrix: torch.Tensor, block_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values of a [rows, columns] matrix, and a scale for each block_rows × 128 block.

    Each float32 operation here is one that the kernels perform too, so both round alike.
    """
    rows, columns = matrix.shape
    down, across = blocks(rows, block_rows), blocks(columns)
    padded = F.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % block_rows))
    tiles = padded.reshape(down, block_rows, across, BLOCK)
    peaks = tiles.abs().amax(dim=(1, 3), keepdim=True).clamp_min(SMALLEST_PEAK)
    values = (tiles * (peaks.reciprocal() * LARGEST)).to(FP8)
    scales = peaks.reshape(down, across) * (1 / LARGEST)
    return values.reshape(padded.shape)[:rows, :columns], scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, block_rows: int) -> torch.Tensor:
    """Float32 values of [..., rows, columns]. One column of scales covers whole rows."""
    rows, columns = values.shape[-2:]
    spread = scales.repeat_interleave(block_rows, dim=-2)[..., :rows, :]
    if scales.shape[-1] > 1:
        spread = spread.repeat_interleave(BLOCK, dim=-1)[..., :columns]
    return values.float() * spread
