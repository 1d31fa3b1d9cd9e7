"""NeoX RoPE, as the Llama and Qwen families apply it."""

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


def rotate(heads: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Rotates float32 [rows, heads, size] in NeoX's pairs, i and i + size/2."""
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos(), angles.sin()
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
