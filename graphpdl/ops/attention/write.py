"""The launch that prepares many rows' heads, ahead of the one that attends."""

from dataclasses import dataclass

import torch

from graphpdl.ops.attention.call import Call, Shape
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.jit.program import Geometry

_THREADS = 128


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; attention/write.cuh explains them."""

    writes: bool
    ragged: bool
    wide_starts: bool
    threads: int = _THREADS


def write_cache(call: Call, scheduling: Scheduling) -> None:
    """For a call with a table for each row."""
    _launch(call, scheduling, None, None, None)


def prepare_queries(
    call: Call, y: torch.Tensor, scheduling: Scheduling
) -> tuple[torch.Tensor, torch.Tensor]:
    """For a call with `query_starts`. It writes the cache, and zeros to the padding rows of `y`.

    Returns the finished queries, and the int32 positions with -1 for padding.
    """
    queries, checked = y.new_empty(y.shape), y.new_empty(len(y), dtype=torch.int32)
    _launch(call, scheduling, queries, checked, y)
    return queries, checked


def _launch(
    call: Call,
    scheduling: Scheduling,
    queries: torch.Tensor | None,
    checked: torch.Tensor | None,
    y: torch.Tensor | None,
) -> None:
    starts = call.query_starts
    config = Config(
        **call.shape,
        writes=call.write_cache,
        ragged=starts is not None,
        wide_starts=starts is not None and starts.dtype == torch.int64,
    )
    arguments = {
        **call.head_arguments(),
        **call.page_arguments(),
        "starts": starts,
        "sequences": len(call.block_tables),
        "queries": queries,
        "checked": checked,
        "y": y,
        "y_stride": 0 if y is None else y.stride(0),
        "triggers": scheduling.triggers,
    }
    geometry = Geometry((len(call.qkv), 1, 1), (_THREADS, 1, 1))
    specialised("attention_write", "attention/write.cuh", config).launch(
        call.qkv.device, geometry, arguments, scheduling.pdl
    )
