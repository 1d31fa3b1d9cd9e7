"""A checked call of `gated_delta`, and the constants and arguments that its kernels share."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight
from graphpdl.runtime.jit.program import Argument

Constant = Weight | torch.Tensor


@dataclass(frozen=True)
class Shape:
    """gated_delta/layer.cuh explains them."""

    key_heads: int
    group: int
    key_size: int
    value_size: int
    width: int
    wide_positions: bool
    wide_slots: bool

    @property
    def heads(self) -> int:
        return self.key_heads * self.group


@dataclass(frozen=True, eq=False)
class Call:
    qkvz: torch.Tensor
    ab: torch.Tensor
    conv_state: torch.Tensor
    state: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    query_starts: torch.Tensor | None
    conv: Constant
    a_log: Constant
    dt_bias: Constant
    norm: Constant
    eps: float
    ab_weight: Constant | None
    ab_norm: Constant | None

    @property
    def shape(self) -> Shape:
        _, heads, key_size, value_size = self.state.shape
        _, width, channels = self.conv_state.shape
        key_heads = (channels - heads * value_size) // (2 * key_size)
        wide = (indices.dtype == torch.int64 for indices in (self.positions, self.slots))
        return Shape(key_heads, heads // key_heads, key_size, value_size, width, *wide)

    def arguments(self) -> dict[str, Argument]:
        """By the names of the kernels' parameters. Each kernel takes some."""
        return {
            **vars(self),
            "qkvz_stride": self.qkvz.stride(0),
            "ab_stride": self.ab.stride(0),
            "conv_stride": self.conv_state.stride(0),
            "state_stride": self.state.stride(0),
            "position_stride": self.positions.stride(0),
            "slot_stride": self.slots.stride(0),
            "slot_count": len(self.state),
            "sequences": len(self.slots),
            "rows": len(self.qkvz),
        }
