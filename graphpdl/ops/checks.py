"""Argument checks that the ops share. They run before anything is allocated or launched."""

import itertools
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

import torch

from graphpdl.errors import ArgumentError
from graphpdl.formats.packed import Packed
from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops.overlap import overlap, overlaps_itself
from graphpdl.ops.scheduling import NEVER, Scheduling

BF16 = (torch.bfloat16,)
FLOAT32 = (torch.float32,)
INDICES = (torch.int32, torch.int64)

_RAW_MATRICES = (torch.float8_e4m3fn, torch.bfloat16)
_LARGEST = torch.finfo(torch.float32).max  # Kernels take their numbers as float32.


class Checks:
    """Checks for one call of the op `op`. Its first tensor decides the device."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._first: tuple[str, torch.device] | None = None

    def error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self._op}: {problem}")

    def tensor(
        self,
        name: str,
        value: object,
        dtypes: Sequence[torch.dtype] = BF16,
        shape: Sequence[int] | None = None,
    ) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise self.error(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
        if value.dtype not in dtypes:
            expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise self.error(
                f"{name} is {str(value.dtype).removeprefix('torch.')}; convert it to {expected}"
            )
        if value.layout != torch.strided:
            raise self.error(f"{name} has layout {value.layout}; expected a dense tensor")
        if shape is not None and value.shape != tuple(shape):
            raise self.error(f"{name} has shape {list(value.shape)}; expected {list(shape)}")
        self._first = first, device = self._first or (name, value.device)
        if value.device != device:
            raise self.error(
                f"{name} is on {value.device} but {first} is on {device}; move them to one device"
            )
        return value

    def weight(
        self,
        name: str,
        value: object,
        dtypes: Sequence[torch.dtype] = BF16,
        shape: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """The tensor of a `Weight`, or a raw tensor in its place."""
        if not isinstance(value, Weight):
            return self.tensor(name, value, dtypes, shape)
        if not value.data.is_contiguous():
            raise self.error(f"{name}'s data was given other strides; make a new Weight of it")
        return self.tensor(name, value.data, dtypes, shape)

    def matrix(self, name: str, value: Any, shape: Sequence[int] | None = None) -> Packed:
        """What a product takes: a `Weight` in any format, or a raw FP8 or bf16 tensor."""
        has_scales = isinstance(value, Weight) and value.scales is not None
        self.weight(name, value, [value.dtype] if has_scales else _RAW_MATRICES)
        packed = packed_of(value)
        if shape is not None and packed.shape != tuple(shape):
            raise self.error(f"{name} has shape {list(packed.shape)}; expected {list(shape)}")
        return packed

    def rows(self, name: str, value: object) -> torch.Tensor:
        """Activations: bf16, with their columns last."""
        tensor = self.tensor(name, value)
        if tensor.dim() == 0:
            raise self.error(f"{name} is a scalar; expected shape [..., columns]")
        return tensor

    def output(
        self,
        value: object,
        shape: Sequence[int],
        dtypes: Sequence[torch.dtype] = BF16,
        name: str = "out",
    ) -> None:
        """An `out` argument, if one is given."""
        if value is None:
            return
        out = self.tensor(name, value, dtypes, shape)
        self.writable(name, out)
        if not torch.compiler.is_dynamo_compiling() and _is_frozen(out):
            raise self.error(f"{name} was made in inference mode; call the op in that mode too")

    def outputs(self, value: object, *results: tuple[Sequence[int], torch.dtype]) -> None:
        """The `out` of an op whose results have these shapes and dtypes, if one is given."""
        if value is None:
            return
        if not isinstance(value, (tuple, list)) or len(value) != len(results):
            count = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
            raise self.error(
                f"out is a {type(value).__name__}{count}; expected a tuple of {len(results)}, "
                "with a tensor or None for each result"
            )
        for index, (shape, dtype) in enumerate(results):
            self.output(value[index], shape, [dtype], f"out[{index}]")
        given = [(index, out) for index, out in enumerate(value) if out is not None]
        for (i, a), (j, b) in itertools.combinations(given, 2):
            if a is b or (not torch.compiler.is_dynamo_compiling() and overlap(a, b)):
                raise self.error(f"out[{i}] and out[{j}] share memory; pass separate tensors")

    def writable(self, name: str, tensor: torch.Tensor) -> None:
        if overlaps_itself(tensor):
            raise self.error(
                f"{name} is an expanded view, or another whose elements share memory; "
                "pass a real one"
            )

    def number(self, name: str, value: object, least: float = 0, most: float = math.inf) -> float:
        if not _is_number(value) or not least <= value <= most:
            raise self.error(f"{name} is {value!r}; expected a number {_bounds(least, most)}")
        return float(value)

    def integer(self, name: str, value: object, least: int = 0, most: float = math.inf) -> int:
        if not _is_whole(value) or not least <= value <= most:
            raise self.error(f"{name} is {value!r}; expected a whole number {_bounds(least, most)}")
        return int(value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            raise self.error(f"{name} is {value!r}; expected True or False")
        return value

    def scheduling(
        self, pdl: object, overlap_ratio: Any = None, prefetch_ratio: Any = None
    ) -> Scheduling:
        pdl = self.flag("pdl", pdl)
        for name, value in (("overlap_ratio", overlap_ratio), ("prefetch_ratio", prefetch_ratio)):
            if value is None or (_is_number(value) and (value == NEVER or 0 <= value <= 1)):
                continue
            raise self.error(f"{name} is {value!r}; expected 0 to 1, or -1 for never")
        return Scheduling(pdl, overlap_ratio, prefetch_ratio)


def _is_frozen(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _is_number(value: object) -> TypeGuard[float]:
    return _is_real(value) and abs(value) <= _LARGEST


def _is_real(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _bounds(least: float, most: float) -> str:
    if (least, most) == (-math.inf, math.inf):
        return "that is finite in float32"
    return f"of {least} or more" if most == math.inf else f"from {least} to {most}"
