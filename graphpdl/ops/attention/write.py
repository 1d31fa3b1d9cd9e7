"""The launch that writes many rows' keys and values, ahead of the one that attends."""

from dataclasses import dataclass

import torch

from graphpdl.ops.attention.call import Call, Shape
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, Geometry

_THREADS = 128
_LEAST_CTAS = 4
"""On an SM. Given no such bound, ptxas may spill on other cards to fit one CTA more."""


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; attention/write.cuh explains them."""

    writes: bool
    ragged: bool
    wide_starts: bool
    keys: int
    cluster: int
    least_ctas: int
    threads: int = _THREADS


@dataclass(frozen=True, eq=False)
class Planning:
    """What the launch also does for a call with `query_starts`."""

    plan: torch.Tensor
    """Filled as attention/plan.cuh says, for `workers` of `cluster` CTAs and steps of `keys`."""
    workers: int
    cluster: int
    keys: int
    checked: torch.Tensor
    """Filled with the positions in int32, and -1 for padding."""
    y: torch.Tensor
    """Its padding rows are zeroed."""


def write_cache(
    call: Call, scheduling: Scheduling, gpu: Gpu, planning: Planning | None = None
) -> None:
    starts = call.query_starts
    config = Config(
        **call.shape,
        writes=call.write_cache,
        ragged=starts is not None,
        wide_starts=starts is not None and starts.dtype == torch.int64,
        keys=planning.keys if planning else 1,
        cluster=planning.cluster if planning else 1,
        least_ctas=0 if gpu.is_hopper else _LEAST_CTAS,
    )
    arguments: dict[str, Argument] = {
        **call.head_arguments(),
        **call.page_arguments(),
        "starts": starts,
        "sequences": len(call.block_tables),
        "plan": planning.plan if planning else None,
        "workers": planning.workers if planning else None,
        "window": call.window,
        "checked": planning.checked if planning else None,
        "y": planning.y if planning else None,
        "y_stride": planning.y.stride(0) if planning else None,
        "triggers": scheduling.triggers,
    }
    geometry = Geometry((len(call.qkv) + config.ragged, 1, 1), (_THREADS, 1, 1))
    specialised("attention_write", "attention/write.cuh", config).launch(
        call.qkv.device, geometry, arguments, scheduling.pdl
    )
