"""What the 4-bit formats share: two codes to a byte, and a scale for each group of a row's columns.

`values` is uint8 [.., N, K/2], with column 2i in the low nibble, and `scales` is [.., N, K/group].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from graphpdl.errors import ArgumentError
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.packed import Format, Packed, ScaleGrid, bands

if TYPE_CHECKING:
    from typing_extensions import Self


class Nibbles(Packed):
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    """Only `Int4` has these two."""

    bits, has_gemms = 4, False
    groups: ClassVar[tuple[int, ...]]
    """The columns that a scale may cover, from the most."""

    @classmethod
    def empty(cls, shape: Sequence[int], group: int, device: torch.device) -> Self:
        *outer, columns = shape
        values = torch.empty(*outer, columns // 2, dtype=torch.uint8, device=device)
        return cls(values, values.new_empty(*outer, columns // group, dtype=cls.scale_dtypes[0]))

    def round_(self, rows: Tensor) -> None:
        """Take the values of finite float32 [N, K]."""
        raise NotImplementedError

    @classmethod
    def group_for(cls, columns: int) -> int:
        for group in cls.groups:
            if columns and columns % group == 0:
                return group
        raise ArgumentError(
            f"{cls.name} needs a positive multiple of {cls.groups[-1]} columns, not {columns}; "
            "use fp8 or bf16"
        )

    @classmethod
    def pack(cls, matrix: Tensor) -> Packed:
        group = cls.group_for(matrix.shape[-1])
        return cls.empty(matrix.shape, group, matrix.device)._filled(matrix)

    def pack_alike(self, matrix: Tensor) -> Packed:
        """Its own values stay as they are, since rounding them again could move them."""
        own = self.copied_to(self.values.device)
        has_values = not (matrix.is_meta or self.values.is_meta)
        is_same = has_values and self.dequantize().to(matrix.device, matrix.dtype).equal(matrix)
        return own if is_same else own._filled(matrix)

    @classmethod
    def operand(cls) -> Format:
        return Plain

    @classmethod
    def join(cls, parts: Sequence[Packed], shape: tuple[int, ...]) -> Packed:
        tensors = zip(*(part.tensors for part in parts), strict=True)
        return cls(*(joined_rows(each, shape) for each in tensors))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.values.shape[:-1], 2 * self.values.shape[-1]])

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def narrow(self, axis: int, span: range) -> Self:
        if axis != -1:
            return self.map(lambda tensor: tensor.narrow(axis, span.start, len(span)))
        group = math.gcd(self.group, span.start, span.stop)
        if group not in self.groups:
            raise ArgumentError(
                f"a rank's {len(span)} columns cut across the checkpoint's {self.name} groups; use "
                f"a number of ranks that leaves a multiple of {self.groups[-1]}"
            )
        whole, columns = self.regrouped(group), self.shape[-1]

        def share(tensor: Tensor) -> Tensor:
            each = columns // tensor.shape[-1]
            return tensor[..., span.start // each : span.stop // each]

        return whole.map(share)

    def regrouped(self, group: int) -> Self:
        """The same values in groups of a size that divides its own."""
        return self

    def grid(self) -> ScaleGrid:
        *outer, columns = self.shape
        fitting = [[*outer, columns // group] for group in self.groups if columns % group == 0]
        if self.values.dtype != torch.uint8 or list(self.scales.shape) not in fitting:
            raise ArgumentError(
                f"Weight: scales of shape {list(self.scales.shape)} do not fit {self.name} values "
                f"of shape {list(self.shape)}; expected {' or '.join(map(str, fitting))}"
            )
        return ScaleGrid(self.scales, 1)

    def _filled(self, matrix: Tensor) -> Self:
        if self.values.is_meta:
            return self
        if matrix.is_meta:
            return self.map(lambda tensor: tensor.to("meta"))
        sources = matrix.detach() if matrix.dim() == 3 else matrix.detach()[None]
        for source, room in zip(sources, self.matrices(), strict=True):
            for band in bands(*source.shape):
                rows = source[band.start : band.stop].to(self.values.device, torch.float32)
                (own := room.narrow(-2, band)).round_(rows)
                if not (rows.isfinite().all() and own.scales.isfinite().all()):
                    raise ArgumentError(
                        "Weight.quantize: matrix holds NaN or infinity; expected finite values"
                    )
        return self


def joined_rows(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Those of matrices or stacks that together have `shape`."""
    return torch.cat([tensor.flatten(0, -2) for tensor in tensors]).view(*shape[:-1], -1)


def to_bytes(codes: Tensor) -> Tensor:
    """Uint8 [.., 2n] as [.., n]."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def to_codes(values: Tensor) -> Tensor:
    """Uint8 [.., n] as [.., 2n]."""
    return torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
