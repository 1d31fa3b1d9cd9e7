"""A checkpoint's matrix whose bits must be rearranged, which waits until it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from graphpdl.formats.packed import Format, Packed


@dataclass(frozen=True, eq=False)
class Deferred:
    """It does what loading asks of a `Packed`."""

    layout: Packed
    """On the meta device."""
    read: Callable[[torch.device], Packed]
    act_order: torch.Tensor | None = None
    """The checkpoint's group of each column, unless they come in order."""

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    @property
    def format(self) -> Format:
        return self.layout.format

    def matrices(self) -> list[Deferred]:
        """Each reads all of a stack."""
        if len(self.shape) != 3:
            return [self]

        def matrix(index: int) -> Deferred:
            one = self.narrow(-3, range(index, index + 1))
            return Deferred(one.layout.expert(0), lambda device: one.read(device).expert(0))

        return list(map(matrix, range(self.shape[0])))

    def narrow(self, axis: int, span: range) -> Deferred:
        def read(device: torch.device) -> Packed:
            return self.read(device).narrow(axis, span).copied_to(device)

        return Deferred(self.layout.narrow(axis, span), read, self.act_order)

    def copied_to(self, device: torch.device) -> Packed:
        return self.layout.copied_to(device) if device.type == "meta" else self.read(device)

    def unpack_into(self, out: torch.Tensor) -> None:
        self.read(out.device).unpack_into(out)

    def is_ordered_as(self, other: Deferred) -> bool:
        if self.act_order is None or other.act_order is None:
            return self.act_order is other.act_order
        return self.act_order.long().equal(other.act_order.long())


@dataclass(frozen=True, eq=False)
class Stacked(Deferred):
    """Experts, each of which can be read alone."""

    experts: Sequence[Deferred] = field(kw_only=True)

    @classmethod
    def of(cls, experts: Sequence[Deferred]) -> Stacked:
        shape, join = (len(experts), *experts[0].shape), experts[0].format.join

        def read(device: torch.device) -> Packed:
            return join([expert.copied_to(device) for expert in experts], shape)

        return cls(read(torch.device("meta")), read, experts=experts)

    def matrices(self) -> list[Deferred]:
        return list(self.experts)

    def narrow(self, axis: int, span: range) -> Deferred:
        if axis == -3:
            return Stacked.of(self.experts[span.start : span.stop])
        return Stacked.of([expert.narrow(axis, span) for expert in self.experts])


Part = Packed | Deferred
