"""One weight from the tensors that make it up. Those in its format already are kept as they are."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.packed import Format, Packed
from graphpdl.pipeline.loading.deferred import Deferred, Part

SCALE_SUFFIXES = ("_scale_inv", "_scale")
"""What follows a tensor's key in that of its scales. Both multiply, despite the first's name."""

_EXPONENT_BIAS = 127
_BF16 = torch.bfloat16


def cut(parts: Sequence[Part], axis: int, spans: Sequence[range]) -> list[Part]:
    """The `spans` of one axis of what the parts make, when joined along their first."""
    if -axis == len(parts[0].shape):
        lengths = [part.shape[0] for part in parts]
        starts = itertools.accumulate(lengths, initial=0)
        return [
            part.narrow(axis, overlap)
            for part, start, length in zip(parts, starts, lengths, strict=False)
            for span in spans
            if (overlap := range(max(span.start - start, 0), min(span.stop - start, length)))
        ]
    matrices = [matrix for part in parts for matrix in part.matrices()]
    return [matrix.narrow(axis, span) for matrix in matrices for span in spans]


def scales_of(key: str, given: Mapping[str, object]) -> torch.Tensor | None:
    """The multipliers stored beside the FP8 tensor `key`. Bytes are ue8m0 exponents."""
    for suffix in SCALE_SUFFIXES:
        if isinstance(scales := given.get(key + suffix), torch.Tensor):
            if scales.dim() > 3 and scales.shape[-3] == scales.shape[-1] == 1:
                scales = scales.squeeze((-3, -1))  # Model Optimizer's blocks: [down, 1, across, 1].
            is_exponent = scales.dtype == torch.uint8
            return (scales.float() - _EXPONENT_BIAS).exp2() if is_exponent else scales.float()
    return None


def widened(
    parts: Sequence[Part], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The parts' real values, one after another."""
    whole = torch.empty(shape, dtype=dtype, device=device)
    by_part = ([part] if type(part) is Deferred else part.matrices() for part in parts)
    parts = list(itertools.chain.from_iterable(by_part))
    pieces = whole.view(-1).split([math.prod(part.shape) for part in parts])
    for piece, part in zip(pieces, parts, strict=True):
        part.unpack_into(piece.view(part.shape))
    return whole


def rounded(
    format: Format,
    parts: Sequence[Part],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Packed:
    """Each matrix is joined in `dtype` first, since a scale may span two parts."""
    if len(shape) == 2:
        return format.pack(widened(parts, shape, dtype, device))
    parts = [matrix for part in parts for matrix in part.matrices()]
    each = len(parts) // shape[0]
    layout = format.pack(torch.empty(shape, device="meta"))
    stack = layout.map(lambda tensor: torch.empty_like(tensor, device=device))
    for expert, room in enumerate(stack.matrices()):
        own = parts[expert * each : (expert + 1) * each]
        room.copy_(rounded(format, own, shape[1:], dtype, device))
    return stack


def compressed(parts: Sequence[Part], shape: tuple[int, ...], device: torch.device) -> Packed:
    """In the lossless format if they fit it. A wide part goes to the device a band at a time."""
    pieces = (
        each.values if isinstance(each, Plain) else widened([each], each.shape, _BF16, device)
        for part in parts
        for each in part.matrices()
    )
    return Lossless.of_rows(pieces, shape, device) or Plain(widened(parts, shape, _BF16, device))


def kept(
    format: Format, parts: Sequence[Part], shape: tuple[int, ...], device: torch.device
) -> Packed:
    """The parts' own bits. One that is wider is rounded by itself."""

    def converted(part: Part) -> Packed:
        if isinstance(part, Plain):
            return format.pack(part.values.to(device))
        copy = part.copied_to(device)
        return copy if isinstance(copy, format) else format.pack(copy.dequantize())

    own = list(map(converted, parts))
    return own[0] if own[0].shape == shape else format.join(own, shape)
