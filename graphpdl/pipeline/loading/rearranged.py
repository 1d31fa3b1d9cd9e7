"""A stored tensor in the order that a weight needs. Nothing is read until the weight is loaded.

Moving whole rows keeps a quantised matrix's bits. Anything else gives its real values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from graphpdl.errors import ArgumentError
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import FP8, Fp8
from graphpdl.formats.int4 import Int4
from graphpdl.formats.packed import Packed
from graphpdl.pipeline.loading.deferred import Deferred, Part
from graphpdl.pipeline.spec.stored import Arrangement

_META = torch.device("meta")


@dataclass(frozen=True, eq=False)
class _Stack(Deferred):
    """Experts, which are rearranged one by one."""

    source: Part = field(kw_only=True)
    arrangement: Arrangement = field(kw_only=True)

    def matrices(self) -> list[Deferred]:
        return [_deferred(each, self.arrangement) for each in self.source.matrices()]

    def narrow(self, axis: int, span: range) -> Deferred:
        if axis == -3:
            return _deferred(self.source.narrow(axis, span), self.arrangement)
        return super().narrow(axis, span)


def is_stored_transposed(arrangement: Arrangement) -> bool:
    """Whether the key holds [.., K, N]. Its 4-bit tensors still hold [.., N, K]."""
    return arrangement.transpose and not arrangement.reshape


def rearranged(part: Part, key: str, arrangement: Arrangement) -> Part:
    """If it `is_stored_transposed`, `part` has been transposed already."""
    if is_stored_transposed(arrangement):
        arrangement = replace(arrangement, axis=-3 - arrangement.axis, transpose=False)
    if not arrangement.lengths and not arrangement.reshape:
        return part
    shape, axis, lengths = list(part.shape), arrangement.axis, arrangement.lengths
    if lengths:
        if len(shape) < -axis:
            raise ArgumentError(f"{key!r} has shape {shape}, without rows; write `columns`")
        if shape[axis] % sum(lengths):
            raise ArgumentError(
                f"{key!r} cannot take turns of {list(lengths)} along an axis of {shape[axis]}: "
                f"its shape is {shape}. Set the dims to match, or use the original checkpoint"
            )
        shape[axis] = shape[axis] // sum(lengths) * sum(lengths[at] for at in arrangement.taken)
    if arrangement.reshape and math.prod(arrangement.reshape) != math.prod(shape):
        raise ArgumentError(
            f"{key!r} gives shape {shape}, which cannot be reshaped to "
            f"{list(arrangement.reshape)}; set the dims to match"
        )
    return _deferred(part, arrangement)


def _deferred(source: Part, arrangement: Arrangement) -> Deferred:
    def read(device: torch.device) -> Packed:
        return _applied(source.copied_to(device), arrangement)

    layout = read(_META)
    if len(layout.shape) == 3 and not arrangement.reshape:
        return _Stack(layout, read, source=source, arrangement=arrangement)
    if isinstance(source, Deferred) and not isinstance(layout, Plain):
        return Deferred(layout, read, source.act_order)
    return Deferred(layout, read)


def _applied(packed: Packed, arrangement: Arrangement) -> Packed:
    """The result is contiguous."""
    if not isinstance(packed, Plain) and arrangement.axis == -2 and not arrangement.reshape:
        return _rows_moved(packed, arrangement)
    if isinstance(packed, Plain):
        values = packed.values
    elif packed.values.is_meta:
        values = torch.empty(packed.shape, dtype=torch.float32, device=_META)
    else:
        values = packed.dequantize()
    values = _gathered(values, arrangement) if arrangement.lengths else values
    values = values.reshape(arrangement.reshape or values.shape)
    return Plain((values.mT if arrangement.transpose else values).contiguous())


def _rows_moved(packed: Packed, arrangement: Arrangement) -> Packed:
    if isinstance(packed, Int4) and packed.order is not None:
        moved = replace(packed, order=None).map(lambda tensor: _gathered(tensor, arrangement))
        return replace(moved, order=packed.order)
    if not isinstance(packed, Fp8):
        return packed.map(lambda tensor: _gathered(tensor, arrangement))
    values = _gathered(packed.values.view(torch.uint8), arrangement).view(FP8)
    scales, height = packed.grid()
    if scales is None or scales.shape[-2] == 1:
        return Fp8(values, scales)
    finer = math.gcd(height, *arrangement.lengths)  # So that no scale spans two parts.
    scales = scales.repeat_interleave(height // finer, dim=-2)[..., : packed.shape[-2] // finer, :]
    in_scales = replace(arrangement, lengths=tuple(each // finer for each in arrangement.lengths))
    return Fp8(values, _gathered(scales, in_scales))


def _gathered(tensor: Tensor, arrangement: Arrangement) -> Tensor:
    axis, lengths = arrangement.axis, arrangement.lengths
    parts = tensor.unflatten(axis, (-1, sum(lengths))).split(list(lengths), axis)
    return torch.cat([parts[at].flatten(axis - 1, axis) for at in arrangement.taken], axis)
