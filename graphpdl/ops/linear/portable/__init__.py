"""The launch of `portable_linear`, which takes every format on every card."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight, packed_of, tensors_of
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.epilogue import Epilogue, result_arguments
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.linear.portable import heuristics
from graphpdl.ops.linear.portable.config import Coding, Problem
from graphpdl.ops.linear.portable.heuristics import Load
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, Geometry, PartOf

_BAND_BLOCKS = 16  # Of tokens. Their rows of x stay in L2 while all of the weight goes by.
_PARTS = ("highs", "scales", "zeros", "starts", "exceptions")


@dataclass(frozen=True, eq=False)
class Grouped:
    """Rows in blocks of `load.block_tokens`, each of which meets one expert of a stack, or none."""

    load: Load
    groups: torch.Tensor
    sources: torch.Tensor | None
    """The rows of x, if they are not in that order."""
    are_settled: bool
    """Whether `groups` is likely to be written by the time that the kernel starts."""
    weight_bytes: int


def launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    epilogue: Epilogue,
    gain: Weight | torch.Tensor | None = None,
    eps: float = 0.0,
    grouped: Grouped | None = None,
) -> None:
    """For x in the order of the stored columns."""
    x, weight = as_rows(x, vectors=True), as_dense(weight)
    gain, bias = (None if each is None else as_dense(each) for each in (gain, epilogue.bias))
    residual = None if epilogue.residual is None else as_rows(epilogue.residual, vectors=False)
    tokens = len(grouped.groups) if grouped else len(x)
    loads = (grouped.load,) if grouped else heuristics.dense_loads(next_power_of_two(tokens))
    gathers = grouped is not None and grouped.sources is not None
    config = heuristics.configure(_problem(weight, epilogue, gain is not None, gathers), loads, gpu)

    blocks = ceil_div(tokens, config.tokens)
    bands = ceil_div(blocks, _BAND_BLOCKS)
    grid = ceil_div(blocks, bands), config.row_ctas * config.splits, bands
    parts = tickets = None
    if config.splits > 1:
        tickets = x.new_empty(blocks * config.row_ctas, dtype=torch.int64)
        size = 2 * config.splits * config.tokens * (config.pairs + 1)
        parts = x.new_empty(len(tickets), size, dtype=torch.float32)
    early = gpu.has_pdl and isinstance(weight, Weight) and (not grouped or grouped.are_settled)
    exceptions = getattr(packed_of(weight), "exceptions", None)
    with rows_to_write(out, False, [x, gain, bias, weight], in_place=residual) as y:
        specialised("portable_linear", "linear/portable/linear.cuh", config).launch(
            x.device,
            Geometry(grid, (config.threads, 1, 1), config.shared_bytes),
            {
                **parts_of(weight),
                "capacity": 0 if exceptions is None else exceptions.shape[-1],
                "gain": gain,
                "bias": bias,
                "x": x,
                "x_stride": x.stride(0),
                "groups": grouped.groups if grouped else None,
                "sources": grouped.sources if grouped else None,
                **result_arguments(y, residual),
                "parts": parts,
                "tickets": tickets,
                "tokens": tokens,
                "eps": eps,
                **heuristics.pacing(config, scheduling, early),
            },
            scheduling.pdl,
            grouped.weight_bytes if grouped else None,
        )


def parts_of(weight: Weight | torch.Tensor) -> dict[str, Argument]:
    """A kernel's arguments for all that a weight of any format may hold."""
    packed = packed_of(weight)
    return {"values": weight, **{n: PartOf(weight, getattr(packed, n, None)) for n in _PARTS}}


def _problem(
    weight: Weight | torch.Tensor, epilogue: Epilogue, norm: bool, gathers: bool
) -> Problem:
    packed = packed_of(weight)
    grid, (*experts, rows, _) = packed.grid(), packed.shape
    return Problem(
        **vars(Coding.of(packed)),
        rows=rows,
        scale_rows=grid.rows,
        scale_columns=grid.across,
        expert_scales=grid.expert_stride,
        scales_aligned=not any(each.data_ptr() % 16 for each in tensors_of(weight)),
        experts=sum(experts),
        gathers=gathers,
        activation=epilogue.activation,
        norm=norm,
        bias=epilogue.bias is not None,
        residual=epilogue.residual is not None,
    )
