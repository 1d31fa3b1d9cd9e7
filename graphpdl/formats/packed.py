"""What every format of a weight can do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from typing_extensions import Self

_BAND_ROWS = 256
_AT_ONCE = 1 << 21  # Elements; bounds the wider copies made on the way.


class ScaleGrid(NamedTuple):
    scales: Tensor | None
    """[..., down, across]. Along an axis of size 1, one scale serves all."""
    rows: int
    """Those that each scale covers; 0 without scales."""

    @property
    def across(self) -> int:
        return 0 if self.scales is None else self.scales.shape[-1]

    @property
    def expert_stride(self) -> int:
        """From one expert's scales to the next's; 0 if they all have the same."""
        scales = self.scales
        return 0 if scales is None or scales.dim() < 3 or len(scales) == 1 else scales[0].numel()


@dataclass(frozen=True, eq=False)
class Packed:
    """The tensors of a matrix [N, K], or of a stack of experts [E, N, K]. A subclass is a format.

    Its fields are tensors or None. Shapes, axes and spans count values, which may be less than
    bytes: only a format reads the shape of its `values`.
    """

    values: Tensor
    scales: Tensor | None = None

    name: ClassVar[str]
    """In `precision=`, in `format=` and as a pipeline's `dtype`."""
    bits: ClassVar[int]
    """Of a value, as the kernels stream it."""
    kernel_type: ClassVar[str]
    """Its trait in common/formats.cuh or common/four_bit.cuh."""
    has_gemms: ClassVar[bool] = True
    """Whether wgmma multiplies it as it lies. If not, the portable kernels unpack it."""
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32,)

    @classmethod
    def pack(cls, matrix: Tensor) -> Packed:
        """Round a wide matrix or stack, into new memory. On the meta device it gives the layout."""
        raise NotImplementedError

    def pack_alike(self, matrix: Tensor) -> Packed:
        """As `pack`, for `copy_`. A format with several layouts gives this one's."""
        return self.pack(matrix)

    @classmethod
    def operand(cls) -> Format:
        """The format that activations take to meet this one. It has the next two methods."""
        return cls

    @classmethod
    def pack_rows(cls, rows: Tensor) -> Packed:
        """Activations [M, K], rounded as the kernels round them."""
        raise NotImplementedError

    @classmethod
    def empty_rows(cls, count: int, columns: int, device: torch.device) -> Packed:
        """Room for activations, in the layout that the GEMM reads fastest."""
        raise NotImplementedError

    @classmethod
    def join(cls, parts: Sequence[Packed], shape: tuple[int, ...]) -> Packed:
        """The rows of matrices in this format, one after another, with no value rounded again."""
        raise NotImplementedError

    def narrow(self, axis: int, span: range) -> Packed:
        """Some experts (-3), rows (-2) or columns (-1), with no value rounded again."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """A float32 copy."""
        raise NotImplementedError

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """A copy in that dtype."""
        return self.dequantize().to(dtype)

    def is_finite(self) -> bool:
        """A few values at a time, since the KV cache may have left little memory."""
        tensors = (each for each in self.tensors if each is not None and each.is_floating_point())
        parts = (part for tensor in tensors for part in tensor.flatten().split(_AT_ONCE))
        return all(part.float().isfinite().all() for part in parts)

    def grid(self) -> ScaleGrid:
        """Raises if the scales do not fit the values."""
        return ScaleGrid(None, 0)

    @classmethod
    def row_bytes(cls, columns: int) -> int:
        return columns * cls.bits // 8

    @property
    def format(self) -> Format:
        return type(self)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """What its class makes it from."""
        return self.values, self.scales

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*(t if t is None else change(t) for t in self.tensors))  # type: ignore[arg-type]

    def expert(self, index: int) -> Self:
        """One matrix of a stack. A tensor of one element serves every expert."""
        return self.map(lambda tensor: tensor[index] if tensor.numel() != 1 else tensor.view(1, 1))

    def matrices(self) -> list[Self]:
        """A stack's experts, so that each can be converted alone. Anything else stays whole."""
        return list(map(self.expert, range(self.shape[0]))) if len(self.shape) == 3 else [self]

    def copied_to(self, device: torch.device) -> Self:
        """In contiguous memory of its own."""
        return self.map(
            lambda t: torch.empty(t.shape, dtype=t.dtype, device=device).copy_(t.detach())
        )

    def copy_(self, source: Packed) -> None:
        """From one of the same format and layout."""
        for own, other in zip(self.tensors, source.tensors, strict=True):
            if own is not None and other is not None:
                own.copy_(other.reshape(own.shape))

    def unpack_into(self, out: Tensor) -> None:
        """In bands, since a whole matrix in float32 is larger than the rest of its layer."""
        whole, rows = self.copied_to(out.device), self.shape[-2]
        for first in range(0, rows, _BAND_ROWS):
            band = whole.narrow(-2, range(first, min(first + _BAND_ROWS, rows)))
            out[..., first : first + _BAND_ROWS, :] = band.dequantize()


Format = type[Packed]


def bands(rows: int, columns: int) -> Iterator[range]:
    """A matrix's rows, a few at a time. Each band starts on a multiple of 8."""
    step = 8 * max(1, _AT_ONCE // (8 * columns))
    return (range(first, min(first + step, rows)) for first in range(0, rows, step))
