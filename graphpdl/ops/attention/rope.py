"""RoPE: its frequencies, and its rotation in torch."""

import math
import struct
from dataclasses import astuple, dataclass

import torch


@dataclass(frozen=True)
class Rope:
    """A `factor` other than 1 is Llama 3's scaling, which slows the long wavelengths."""

    theta: float
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: float

    def packed(self) -> bytes:
        """As the kernel's `Rope` parameter."""
        return struct.pack("5d", math.log2(self.theta), *astuple(self)[1:])

    def frequencies(self, size: int, device: torch.device) -> torch.Tensor:
        """Radians a position, for each pair of a head's `size` values."""
        plain = self.theta ** (torch.arange(0, size, 2, dtype=torch.float64, device=device) / -size)
        turns = plain * self.original_context / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1)).float()


def rotate(
    heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """Rotates the first pairs of float32 [rows, heads, size] by angles [rows, pairs].

    A pair is columns 2i and 2i + 1 if `interleaved`, and else NeoX's, i and i + pairs.
    """
    pairs, cos, sin = cos.shape[1], cos[:, None].float(), sin[:, None].float()
    sides, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    low, high = heads[..., : 2 * pairs].unflatten(-1, sides).unbind(axis)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], dim=axis)
    return torch.cat([turned.flatten(-2), heads[..., 2 * pairs :]], dim=-1)
