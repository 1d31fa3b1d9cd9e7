"""Memory that kernels may read before their wait."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from graphpdl.errors import ArgumentError, CaptureError
from graphpdl.formats import FORMATS, as_packed
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.packed import Format, Packed
from graphpdl.runtime.device import is_capturing
from graphpdl.runtime.read_only import ReadOnly

_ALIGNMENT = 16  # Of an address that TMA reads from.


class Weight(ReadOnly):
    """A tensor, with its scales if it has any, and a promise that no running kernel writes it.

    Kernels load a `Weight` while the kernel before them is still at work. To keep the promise,
    making or updating one synchronises the device, and is refused during a capture.

    `scales` multiply an FP8 [N, K] or [E, N, K] tensor. There is one for the tensor, one for each
    row, or one for each scale block of 128 columns by 128 rows (or 64, 32, ... 1 rows).
    With `copy=False` the weight shares the tensors' memory, or raises if it cannot.
    """

    __module__ = "graphpdl.runtime.weight"  # Which saved files and `safe_globals` must agree on.

    _format: str
    _tensors: tuple[Any, ...]
    """With the format's name, all that is saved, so that loading needs no other class."""

    def __init__(
        self, tensor: torch.Tensor, scales: torch.Tensor | None = None, copy: bool = True
    ) -> None:
        _refuse_in_capture("making")
        packed = _checked(tensor, scales)
        _synchronize(tensor.device)
        if copy:
            widened = as_packed(tensor, None if scales is None else scales.float())
            packed = widened.copied_to(tensor.device)
        self._hold(packed)

    @classmethod
    def quantize(cls, matrix: torch.Tensor, format: str = "fp8") -> Weight:
        """[N, K] or [E, N, K], rounded to nearest in a format.

        "fp8" is e4m3 with a scale per 128 × 128 block, and "bf16" a copy. "int4" has a scale and
        a zero point for each 128 columns (or 64 or 32), and "mxfp4" a power of two for each 32.
        "lossless" holds bf16's own bits in about 12, or is a bf16 copy if they do not compress.
        """
        _refuse_in_capture("making")
        packed = _format_named(format).pack(_wide(matrix))
        if cls is Weight or packed.values.dtype == torch.uint8:  # No constructor takes bare codes.
            return weight_of(packed, cls)
        return cls(packed.values, packed.scales, copy=False)

    @property
    def data(self) -> torch.Tensor:
        return self._tensors[0]

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        self.copy_(tensor, self.scales if tensor is self.data else None)

    @property
    def scales(self) -> torch.Tensor | None:
        return self._tensors[1]

    @scales.setter
    def scales(self, scales: torch.Tensor) -> None:
        _require_tensor("scales", scales)
        self.copy_(self.data, scales)

    @property
    def shape(self) -> torch.Size:
        return self._unchecked().shape

    @property
    def nbytes(self) -> int:
        """Bytes of the values and of all that goes with them, such as scales."""
        return sum(tensor.nbytes for tensor in tensors_of(self))

    def dequantize(self) -> torch.Tensor:
        """A float32 copy of the values, with their scales applied."""
        return packed_of(self).dequantize()

    def copy_(self, tensor: torch.Tensor, scales: torch.Tensor | None = None) -> Weight:
        """Replace the values in place, so that captured graphs see them.

        A block-scaled, 4-bit or lossless weight given a wider tensor and no scales packs it.
        """
        _refuse_in_capture("updating")
        _require_tensor("tensor", tensor)
        if tensor.shape != self.shape and tensor is not self.data:
            raise ArgumentError(
                f"Weight.copy_: tensor has shape {list(tensor.shape)}; expected {list(self.shape)}"
            )
        is_wider = scales is None and self.scales is not None and tensor.dtype != self.dtype
        own = self._unchecked()
        if isinstance(own, Lossless) and not is_wider:
            raise ArgumentError(
                "Weight.copy_: a lossless weight's codes and scales cannot be set apart; "
                "pass its values in 16 bits or more, without scales"
            )
        new = own.pack_alike(_wide(tensor)) if is_wider else _checked(tensor, scales, own)
        given, held = _scales_in_words(new), _scales_in_words(own)
        if given != held:
            raise ArgumentError(
                f"Weight.copy_: the new values have {given} but the weight has {held}; "
                "pass the same kind, or make a new Weight"
            )
        for name, part in {"tensor": tensor, "scales": scales}.items():
            if part is not None and part.is_meta and not self.data.is_meta:
                raise ArgumentError(f"Weight.copy_: {name} is on the meta device; expected values")
        _synchronize(self.device)
        with torch.inference_mode():  # Which may write to tensors made in any mode.
            own.copy_(new)
        _synchronize(self.device)
        return self

    def __repr__(self) -> str:
        scales = "" if self.scales is None else f", scales={list(self.scales.shape)}"
        kind = self._format if scales and self.dtype == torch.uint8 else self.dtype
        return f"Weight({list(self.shape)}, {kind}{scales}, device='{self.device}')"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_data" in state:  # Saved before formats had names.
            packed = as_packed(state["_data"], state["_scales"])
            own = {k: v for k, v in state.items() if k != "_data" and not k.startswith("_scale")}
            state = own | {"_format": packed.name, "_tensors": packed.tensors}
        vars(self).update(state)

    def _hold(self, packed: Packed) -> None:
        self._share(packed)
        _synchronize(self.device)

    def _share(self, packed: Packed) -> None:
        packed.grid()
        _require_shareable(packed.values)
        _require_shareable_scales(packed)
        self._format, self._tensors = packed.name, packed.map(torch.Tensor.detach).tensors

    def _unchecked(self) -> Packed:
        return FORMATS[self._format](*self._tensors)


def weight_of(packed: Packed, kind: type[Weight] = Weight) -> Weight:
    """A `Weight` in any format, which shares the tensors' memory."""
    _refuse_in_capture("making")
    weight = object.__new__(kind)
    weight._hold(packed)
    return weight


def borrowed(packed: Packed) -> Weight:
    """As `weight_of` without its wait, for a caller who knows that all writes have ended."""
    weight = object.__new__(Weight)
    weight._share(packed)
    return weight


def packed_of(value: Weight | Packed | torch.Tensor) -> Packed:
    """The format and the tensors of an argument that may be a `Weight`."""
    if isinstance(value, Weight):
        packed = value._unchecked()
        _require_shareable_scales(packed)  # `scales.data = ...` may have given them other memory.
        return packed
    return value if isinstance(value, Packed) else as_packed(value)


def format_of(value: Weight | Packed | torch.Tensor) -> Format:
    return FORMATS[value._format] if isinstance(value, Weight) else packed_of(value).format


def tensors_of(value: Weight | torch.Tensor) -> list[torch.Tensor]:
    """All the memory of an argument that may be a `Weight`."""
    return [t for t in value._tensors if t is not None] if isinstance(value, Weight) else [value]


def _checked(
    tensor: torch.Tensor, scales: torch.Tensor | None, own: Packed | None = None
) -> Packed:
    """Codes say nothing of their format, so they pass only as the values of `own`."""
    _require_tensor("tensor", tensor)
    if scales is not None:
        _require_tensor("scales", scales)
    packed = as_packed(tensor, scales)
    if isinstance(own, Nibbles) and tensor is own.values and scales is not None:
        packed = replace(own, scales=scales)
        _require_shareable_scales(packed)
    packed.grid()
    return packed


def _format_named(format: str) -> Format:
    if not isinstance(format, str) or format not in FORMATS:
        expected = " or ".join(map(repr, FORMATS))
        raise ArgumentError(f"Weight.quantize: format is {format!r}; expected {expected}")
    return FORMATS[format]


def _wide(matrix: torch.Tensor) -> torch.Tensor:
    _require_tensor("matrix", matrix)
    if matrix.dim() not in (2, 3) or not matrix.is_floating_point() or matrix.itemsize == 1:
        raise ArgumentError(
            f"Weight.quantize: matrix is {matrix.dtype} of shape {list(matrix.shape)}; expected "
            "[N, K] or [E, N, K] in 16 bits or more. For FP8 values use Weight(tensor, scales)"
        )
    return matrix


def _require_shareable(tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous() or (tensor.is_cuda and tensor.data_ptr() % _ALIGNMENT):
        raise ArgumentError(
            f"Weight: copy=False needs a contiguous tensor aligned to {_ALIGNMENT} bytes, not "
            f"strides {list(tensor.stride())} at offset {tensor.storage_offset()}; pass copy=True"
        )


def _require_shareable_scales(packed: Packed) -> None:
    scales, device = packed.scales, packed.values.device
    if scales is None or (
        scales.dtype in packed.scale_dtypes and scales.is_contiguous() and scales.device == device
    ):
        return
    dtypes = " or ".join(str(dtype).removeprefix("torch.") for dtype in packed.scale_dtypes)
    raise ArgumentError(
        f"Weight: copy=False needs contiguous {dtypes} "
        f"scales on {device}, not {scales.dtype} with strides {list(scales.stride())} on "
        f"{scales.device}; convert them, or pass copy=True"
    )


def _scales_in_words(packed: Packed) -> str:
    grid = packed.grid().scales
    kind = f"{packed.name} " if isinstance(packed, Nibbles) else ""
    return "no scales" if grid is None else f"{kind}scales of shape {list(grid.shape)}"


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"Weight: {name} is a {type(value).__name__}; expected a torch.Tensor")
    if value.layout != torch.strided:
        raise ArgumentError(f"Weight: {name} has layout {value.layout}; expected a dense tensor")


def _refuse_in_capture(action: str) -> None:
    if is_capturing():
        raise CaptureError(
            f"{action} a Weight synchronises, which a capture forbids; do it outside the step, "
            "or pass the tensor itself, which is read after the wait"
        )


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
