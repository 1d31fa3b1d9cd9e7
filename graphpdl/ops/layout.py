"""Brings strided or overlapping tensors into the forms that kernels read and write."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from graphpdl.formats.weight import Weight, tensors_of
from graphpdl.ops.overlap import overlap
from graphpdl.runtime.read_only import data_of

_VECTOR_BYTES = 16

_Input = TypeVar("_Input", bound=Weight | torch.Tensor | None)


def as_rows(tensor: torch.Tensor, vectors: bool) -> torch.Tensor:
    """`tensor` as [rows, columns] with adjacent columns: a view where that is possible.

    With `vectors`, each row also starts on a 16-byte boundary.
    """
    rows = tensor.reshape(-1, tensor.shape[-1])
    if _is_row_major(rows, vectors):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def as_dense(value: Weight | torch.Tensor) -> Weight | torch.Tensor:
    """A `Weight`, which always is, or a tensor that is contiguous and aligned to 16 bytes."""
    if isinstance(value, Weight) or (value.is_contiguous() and _is_aligned(value)):
        return value
    return value.clone(memory_format=torch.contiguous_format)


def apart_from(value: _Input, *written: torch.Tensor) -> _Input | torch.Tensor:
    """An input that the op's own writes to those cannot change: a copy, if they could."""
    if value is not None and any(overlap(data_of(value), each) for each in written):
        return data_of(value).clone()
    return value


@contextmanager
def rows_to_write(
    out: torch.Tensor,
    vectors: bool,
    inputs: Iterable[Weight | torch.Tensor | None],
    in_place: torch.Tensor | list[torch.Tensor | None] | None = None,
) -> Iterator[torch.Tensor]:
    """[rows, columns] for a kernel to fill; when the block ends, `out` holds them.

    That is `out` itself unless it is oddly strided or overlaps an input. `in_place` has the
    inputs whose every element is read by the thread that writes it, so that `out` may be one.
    """
    # A subclass may be watching for writes, and would not see a kernel's.
    rows = _view_as_rows(out) if type(out) in (torch.Tensor, torch.nn.Parameter) else None
    if rows is not None and _is_row_major(rows, vectors):
        own = in_place if isinstance(in_place, list) else [in_place]
        others = [*inputs, *(t for t in own if t is not None and _place(t) != _place(rows))]
        if not any(other is not None and _reads(other, rows) for other in others):
            yield rows
            torch.autograd.graph.increment_version(out)  # How `wrap` and autograd see a write.
            return
    scratch = out.new_empty(out.shape)
    yield scratch.view(-1, out.shape[-1])
    out.detach().copy_(scratch)


def last_offset(tensor: torch.Tensor) -> int:
    """How many elements of memory its last element lies past its first."""
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _view_as_rows(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        return tensor.view(-1, tensor.shape[-1])
    except RuntimeError:
        return None


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % _VECTOR_BYTES == 0


def _is_row_major(rows: torch.Tensor, vectors: bool) -> bool:
    if rows.stride(1) != 1 and rows.shape[1] > 1:
        return False
    evenly_spaced = rows.shape[0] == 1 or rows.stride(0) * rows.itemsize % _VECTOR_BYTES == 0
    return not vectors or (evenly_spaced and _is_aligned(rows))


def _place(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.stride()


def _reads(value: Weight | torch.Tensor, written: torch.Tensor) -> bool:
    return any(overlap(written, tensor) for tensor in tensors_of(value))
