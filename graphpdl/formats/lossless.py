"""Lossless: bf16 in 12 bits, since a row's exponents seldom span more than 16.

A value is its row's scale, a power of two, times a *code*: a bf16 whose exponent field is below 16.
One that has no code is an *exception*: its code is 0, and it is listed with its column. All the
arithmetic here is on the bits, so that neither flush-to-zero nor a NaN's payload can matter.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from graphpdl.errors import ArgumentError
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.packed import Format, Packed, ScaleGrid, bands
from graphpdl.runtime.arithmetic import ceil_div

_COLUMN_MULTIPLE, _MOST_COLUMNS = 32, 1 << 16
_USUAL_SHARE = 1024  # One value in so many has room as an exception: ten times what models need.
_WORST_SHARE = 128  # With more, patching them in costs the kernels what the codes save.
_LEAST_ROOM = 16

_SIGN, _MAGNITUDE, _MANTISSA_BITS = -0x8000, 0x7FFF, 7
_ONE = 1 << _MANTISSA_BITS  # The implicit bit, and a step of the exponent field.
_BIAS, _TOP_FIELD = 127, 15
_POWERS = 128  # A scale is 2⁰ to 2¹²⁷.
_HIGH_BITS = 0x87878787 - (1 << 32)  # Those that four codes' high bytes use, as an int32.


@dataclass(frozen=True, eq=False)
class Lossless(Packed):
    values: Tensor
    """Uint8 [.., N, K]: each code's low byte."""
    scales: Tensor = field()
    """Bf16 [.., N, 1]."""
    highs: Tensor
    """Uint8 [.., N, K/2]. Eight columns have one word: the first four's high bytes, or'd with the
    others' rotated right by 4 bits."""
    starts: Tensor
    """Int32 [.., N + 1]: where each row's exceptions start, in its own matrix's list."""
    exceptions: Tensor
    """Int32 [.., capacity]: `column << 16 | bits`, by row and then by column."""

    name, bits, kernel_type, has_gemms = "lossless", 12, "Lossless", False
    scale_dtypes = (torch.bfloat16,)

    @classmethod
    def pack(cls, matrix: Tensor) -> Packed:
        """One that does not compress stays `Plain`."""
        pieces = matrix.detach() if matrix.dim() == 3 else [matrix.detach()]
        return cls.of_rows(pieces, matrix.shape, matrix.device) or Plain.pack(matrix)

    @classmethod
    def of_rows(
        cls, pieces: Iterable[Tensor], shape: Sequence[int], device: torch.device, rate: float = 0
    ) -> Lossless | None:
        """From wide [n, K] on any device, one after another; None if they do not compress.

        Values that have codes are listed too, until the share `rate` of all are exceptions.
        """
        if 0 in shape or shape[-1] % _COLUMN_MULTIPLE or shape[-1] > _MOST_COLUMNS:
            return None
        size = shape[-2] * shape[-1]
        usual = max(size // _USUAL_SHARE, _LEAST_ROOM)
        return _filled(pieces, shape, device, usual, max(usual, size // _WORST_SHARE), rate)

    def pack_alike(self, matrix: Tensor) -> Packed:
        room, pieces = self.exceptions.shape[-1], matrix if matrix.dim() == 3 else [matrix]
        device = matrix.device if matrix.is_meta else self.values.device
        if (packed := _filled(pieces, self.shape, device, room, room)) is None:
            raise ArgumentError(
                f"Weight.copy_: the new values have more exceptions than the {room:,} for which a "
                "matrix of this lossless weight has room; make a new Weight, or use bf16"
            )
        return packed

    @classmethod
    def operand(cls) -> Format:
        return Plain

    @classmethod
    def join(cls, parts: Sequence[Packed], shape: tuple[int, ...]) -> Packed:
        rows = [part.unpacked(torch.bfloat16).flatten(0, -2) for part in parts]
        return cls.pack(torch.cat(rows).view(shape))

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.values, self.scales, self.highs, self.starts, self.exceptions

    def narrow(self, axis: int, span: range) -> Packed:
        """Rows keep the whole list of exceptions. Columns are packed anew."""
        if axis == -3:
            return self.map(lambda tensor: tensor[span.start : span.stop])
        if axis == -1:
            return self.pack(self.unpacked(torch.bfloat16)[..., span.start : span.stop])
        values, scales, highs = (
            each[..., span.start : span.stop, :] for each in (self.values, self.scales, self.highs)
        )
        starts = self.starts[..., span.start : span.stop + 1]
        return Lossless(values, scales, highs, starts, self.exceptions)

    def dequantize(self) -> Tensor:
        return self._bits().int().bitwise_left_shift_(16).view(torch.float32)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self._bits().view(torch.bfloat16).to(dtype).contiguous()

    def unpack_into(self, out: Tensor) -> None:
        out.copy_(self._bits().view(torch.bfloat16))

    def is_finite(self) -> bool:
        return bool(self.exceptions.short().view(torch.bfloat16).isfinite().all())

    def rows_at(self, ids: Tensor) -> Tensor:
        """Bf16 [.., K], for the rows `ids` of a matrix. No other row is unpacked."""
        flat, columns = ids.reshape(-1).long(), self.shape[-1]
        bits = _decoded(self.values[flat], self.highs[flat], self.scales[flat])
        listed = self._places()
        wanted = flat[:, None] * columns + torch.arange(columns, device=flat.device)
        nearest = torch.searchsorted(listed, wanted).clamp_(max=len(listed) - 1)
        bits = torch.where(listed[nearest] == wanted, self.exceptions[nearest].short(), bits)
        return bits.view(torch.bfloat16).view(*ids.shape, columns)

    def grid(self) -> ScaleGrid:
        *outer, rows, columns = self.shape
        room = self.exceptions.shape[-1]
        layouts = {
            "values": (self.values, torch.uint8, [*outer, rows, columns]),
            "scales": (self.scales, torch.bfloat16, [*outer, rows, 1]),
            "highs": (self.highs, torch.uint8, [*outer, rows, columns // 2]),
            "starts": (self.starts, torch.int32, [*outer, rows + 1]),
            "exceptions": (self.exceptions, torch.int32, [*outer, room]),
        }
        for name, (tensor, dtype, shape) in layouts.items():
            if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
                raise ArgumentError(
                    f"Weight: its lossless {name} are {tensor.dtype} of shape "
                    f"{list(tensor.shape)}; expected {dtype} of shape {shape}"
                )
        return ScaleGrid(self.scales, 1)

    def _places(self) -> Tensor:
        """Each exception's index in its flattened matrix. A slot that no row owns lies outside."""
        slots = torch.ones_like(self.exceptions).cumsum(-1, dtype=torch.int32)
        rows = torch.searchsorted(self.starts.contiguous(), slots) - 1
        return rows * self.shape[-1] + (self.exceptions >> 16 & 0xFFFF)

    def _bits(self) -> Tensor:
        """Int16. Idle slots write to one spare value, since counting them would synchronise."""
        *outer, rows, columns = self.shape
        size = rows * columns
        room = self.values.new_empty(self.shape.numel() + 1, dtype=torch.int16)
        bits = room[:-1].view(self.shape)
        if self.values.is_meta:
            return bits
        tensors = [each.flatten(0, -2) for each in (bits, self.values, self.highs, self.scales)]
        for band in bands(len(tensors[0]), columns):
            own, *coded = (each[band.start : band.stop] for each in tensors)
            own.copy_(_decoded(*coded))
        places = self._places()
        firsts = torch.arange(0, bits.numel(), size, device=places.device).view(*outer, 1)
        places = (places + firsts).masked_fill_((places < 0) | (places >= size), bits.numel())
        room.scatter_(0, places.flatten(), self.exceptions.short().flatten())
        return bits


def _filled(
    pieces: Iterable[Tensor],
    shape: Sequence[int],
    device: torch.device,
    least: int,
    most: int,
    rate: float = 0,
) -> Lossless | None:
    """With room for `least` exceptions in a matrix or more; None if one has more than `most`."""
    *outer, rows, columns = shape
    values = torch.empty(*shape, dtype=torch.uint8, device=device)
    highs = values.new_empty(*outer, rows, columns // 2)
    scales = values.new_empty(*outer, rows, 1, dtype=torch.bfloat16)
    counts = values.new_empty(*outer, rows, dtype=torch.int32)
    lists: list[list[Tensor]] = [[] for _ in range(counts.numel() // rows)]
    first = 0
    for piece in () if values.is_meta else pieces:
        for band in bands(*piece.shape):
            wide = piece[band.start : band.stop].detach().to(device, torch.bfloat16).contiguous()
            *encoded, found = _encoded(wide.view(torch.int16), rate)
            for whole, own in zip((values, highs, scales, counts), encoded, strict=True):
                whole.view(counts.numel(), -1)[first : first + len(band)] = own
            (listed := lists[first // rows]).append(found)
            if sum(map(len, listed)) > most:
                return None
            first += len(band)
    needed = max(least, *(sum(map(len, listed)) for listed in lists))
    exceptions = counts.new_zeros(*outer, 4 * ceil_div(needed, 4))  # Each list starts on 16 bytes.
    for room, listed in zip(exceptions.view(len(lists), -1), lists, strict=True):
        if listed:
            room[: sum(map(len, listed))] = torch.cat(listed)
    starts = F.pad(counts.cumsum(-1, dtype=torch.int32), (1, 0))
    return Lossless(values, scales, highs, starts, exceptions)


def _encoded(bits: Tensor, rate: float) -> tuple[Tensor, ...]:
    """For int16 [n, K]: values, highs, scales, each row's count of exceptions, and those."""
    magnitudes = bits & _MAGNITUDE
    steps = (magnitudes >> _MANTISSA_BITS).sub_(1).clamp_(min=0)
    significands = magnitudes.sub_(steps * _ONE)
    # Under the scale 2ⁿ a value has a code if low <= n < high: from there on it would lose its
    # lowest bit. Zero has none to lose.
    low = (steps - (_TOP_FIELD - 1)).clamp_(0, _POWERS)
    lowest_bit = _as_bf16(significands & -significands) >> _MANTISSA_BITS
    high = lowest_bit.sub_(_BIAS - 1).bitwise_and_(0xFF).add_(steps).clamp_(max=_POWERS)
    coded = (_histograms(low) - _histograms(high)).cumsum(-1)
    powers = coded[:, :_POWERS].argmax(-1, keepdim=True).short()

    spare = steps.sub_(powers)
    codes = (significands >> (-spare).clamp_(0, 8)).add_(spare.clamp_(min=0) * _ONE)
    codes |= bits & _SIGN
    listed = ((powers - low) | high.sub_(powers + 1)) >> 15
    if rate and (lacking := math.ceil(rate * bits.numel()) - int(listed.count_nonzero())) > 0:
        places = random.Random(int(bits[0].sum())).sample(range(bits.numel()), lacking)
        listed.view(-1)[places] = 1
    rows, columns = listed.nonzero(as_tuple=True)
    codes[rows, columns] = 0
    exceptions = (columns << 16 | bits[rows, columns].long() & 0xFFFF).int()

    first, second = (codes >> 8).byte().view(torch.int32).unflatten(-1, (-1, 2)).unbind(-1)
    highs = (first | _rotated_left(second, 28)).view(torch.uint8)
    scales = ((powers + _BIAS) * _ONE).view(torch.bfloat16)
    return codes.byte(), highs, scales, rows.bincount(minlength=len(bits))[:, None], exceptions


def _decoded(values: Tensor, highs: Tensor, scales: Tensor) -> Tensor:
    """The bits of code × scale, as int16."""
    words = highs.view(torch.int32)
    tops = torch.stack([words, _rotated_left(words, 4)], dim=-1).bitwise_and_(_HIGH_BITS)
    codes = tops.flatten(-2).view(torch.int8).short().mul_(256).bitwise_or_(values)
    powers = (scales.view(torch.int16) >> _MANTISSA_BITS) - _BIAS
    magnitudes = codes & _MAGNITUDE
    # Doubling a subnormal code doubles its bits, until it is normal; then it raises the exponent.
    leading_bit = (_as_bf16(magnitudes.clamp(max=_ONE)) >> _MANTISSA_BITS).sub_(_BIAS)
    shifts = leading_bit.neg_().add_(_MANTISSA_BITS).minimum(powers)
    raised = (powers - shifts).mul_(_ONE).add_(magnitudes << shifts.clamp_(max=_MANTISSA_BITS))
    return raised.bitwise_or_(codes.bitwise_and_(_SIGN))


def _as_bf16(small: Tensor) -> Tensor:
    """The bits of whole numbers up to 256, whose exponent field then finds their leading bit."""
    return small.bfloat16().view(torch.int16)


def _histograms(powers: Tensor) -> Tensor:
    """For each row, how often 0 to `_POWERS` occur."""
    bins = _POWERS + 1
    offsets = torch.arange(0, len(powers) * bins, bins, dtype=torch.int32, device=powers.device)
    keys = (powers + offsets[:, None]).view(-1)
    return keys.bincount(minlength=len(powers) * bins).view(-1, bins)


def _rotated_left(words: Tensor, bits: int) -> Tensor:
    return words << bits | words >> (32 - bits) & ((1 << bits) - 1)
