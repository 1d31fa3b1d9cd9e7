"""Int4: a value is (code - zero point) × scale, for unsigned codes in groups of 32, 64 or 128."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from graphpdl.errors import ArgumentError
from graphpdl.formats.nibbles import Nibbles, joined_rows, to_bytes, to_codes
from graphpdl.formats.packed import Packed

if TYPE_CHECKING:
    from typing_extensions import Self

MIDDLE = 8
_TOP = 15


@dataclass(frozen=True, eq=False)
class Int4(Nibbles):
    scales: Tensor = field()
    zeros: Tensor | None = None
    """Uint8 zero points, shaped as the scales. Without them each is `MIDDLE`."""
    order: Tensor | None = None
    """For act-order, int32 [.., K]: the matrix's column that each stored column holds."""

    name, kernel_type, groups = "int4", "Int4", (128, 64, 32)
    scale_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    @classmethod
    def empty(cls, shape: Sequence[int], group: int, device: torch.device) -> Self:
        bare = super().empty(shape, group, device)
        return replace(bare, zeros=torch.empty_like(bare.scales, dtype=torch.uint8))

    def round_(self, rows: Tensor) -> None:
        """The codes span each group's range, and 0 is exact."""
        wide = (rows if self.order is None else rows[:, self.order]).unflatten(-1, (-1, self.group))
        below, above = -wide.amin(-1).clamp(max=0), wide.amax(-1).clamp(min=0)
        if self.zeros is None:
            steps = torch.maximum(below / MIDDLE, above / (_TOP - MIDDLE))
        else:
            steps = below / _TOP + above / _TOP
        scales = self.scales.copy_(steps.clamp(min=torch.finfo(self.scales.dtype).tiny))
        if self.zeros is not None:
            self.zeros.copy_((below / scales).round().clamp(max=_TOP))
        codes = (wide / scales[..., None]).round_().add_(self._all_zeros()[..., None])
        self.values.copy_(to_bytes(codes.clamp_(0, _TOP).to(torch.uint8).flatten(-2)))

    @classmethod
    def join(cls, parts: Sequence[Packed], shape: tuple[int, ...]) -> Packed:
        """The groups become the smallest of any part, and the scales' dtype the widest."""
        own = cast(Sequence[Int4], parts)
        group = min(part.group for part in own)
        own = [part.regrouped(group) for part in own]
        values = joined_rows([part.values for part in own], shape)
        scales = joined_rows([part.scales for part in own], shape)
        zeros = order = None
        if any(part.zeros is not None for part in own):
            zeros = joined_rows([part._all_zeros() for part in own], shape)
        if any(part.order is not None for part in own):
            order = _joined_order([each for part in own for each in part.matrices()], shape)
        return cls(values, scales, zeros, order)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.values, self.scales, self.zeros, self.order

    def narrow(self, axis: int, span: range) -> Self:
        if self.order is None:
            return super().narrow(axis, span)
        if axis == -3:
            return self.map(lambda tensor: tensor[span.start : span.stop])
        if axis == -1:
            raise ArgumentError(
                "its columns are in act-order, so ranks cannot share them; use one rank, or a "
                "checkpoint without act-order (desc_act)"
            )
        return replace(replace(self, order=None).narrow(axis, span), order=self.order)

    def regrouped(self, group: int) -> Self:
        if (times := self.group // group) == 1:
            return self
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(times, dim=-1)
        return replace(self, scales=self.scales.repeat_interleave(times, dim=-1), zeros=zeros)

    def dequantize(self) -> Tensor:
        wide = to_codes(self.values).float().unflatten(-1, (self.scales.shape[-1], self.group))
        wide.sub_(MIDDLE if self.zeros is None else self.zeros[..., None])
        wide = wide.mul_(self.scales[..., None]).flatten(-2)
        if self.order is None:
            return wide
        places = self.order.long().unsqueeze(-2).expand_as(wide)
        return torch.empty_like(wide).scatter_(-1, places, wide)

    def _all_zeros(self) -> Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, MIDDLE, dtype=torch.uint8)


def _joined_order(parts: Sequence[Int4], shape: tuple[int, ...]) -> Tensor:
    """One for each matrix of `shape`, on which its parts must agree."""
    plain = torch.arange(shape[-1], dtype=torch.int32, device=parts[0].values.device)
    starts = itertools.accumulate((part.shape[0] for part in parts), initial=0)
    orders: dict[int, Tensor] = {}
    for part, start in zip(parts, starts, strict=False):
        order = plain if part.order is None else part.order
        first = orders.setdefault(start // shape[-2], order)
        if not (order is first or order.is_meta or order.equal(first)):
            raise ArgumentError("its parts differ in their act-order, so they cannot be joined")
    return torch.stack(list(orders.values())).view(*shape[:-2], -1)
