"""The launch of a call without `query_starts`."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.gated_delta.call import Call, Shape
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.jit.program import Argument, Geometry

_THREADS = 256
_MOST_PROJECTED_ROWS = 32
"""Each row's CTAs read all of `ab_weight`, so for more a launch of `linear` is cheaper."""
_MOST_PROJECTED_COLUMNS = 5120
"""A thread holds its share of the row in registers, beside its share of the state."""


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; gated_delta/decode.cuh explains them."""

    hidden: int
    normed: bool
    early: bool
    threads: int = _THREADS


def projects(call: Call) -> bool:
    """Whether the kernel would multiply by `ab_weight` itself."""
    rows, columns = call.ab.shape
    is_small = rows <= _MOST_PROJECTED_ROWS and columns <= _MOST_PROJECTED_COLUMNS
    return call.query_starts is None and is_small


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling) -> None:
    constants = (call.conv, call.a_log, call.dt_bias, call.norm, call.ab_weight, call.ab_norm)
    config = Config(
        **vars(call.shape),
        hidden=0 if call.ab_weight is None else call.ab.shape[1],
        normed=call.ab_norm is not None,
        early=all(isinstance(each, Weight | None) for each in constants),
    )
    offered: dict[str, Argument] = {
        **call.arguments(),
        "y": y,
        "y_stride": y.stride(0),
        "trigger_phase": scheduling.trigger_phase,
    }
    kernel = specialised("gated_delta", "gated_delta/decode.cuh", config)
    kernel.launch(
        y.device,
        Geometry((len(y) * config.heads, 1, 1), (_THREADS, 1, 1)),
        {name: offered[name] for name in kernel.parameter_names},
        scheduling.pdl,
    )
