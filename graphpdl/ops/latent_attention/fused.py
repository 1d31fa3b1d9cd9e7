"""Hopper's one launch for a lone row, whose three would take longer than all its reads."""

from dataclasses import dataclass

import torch

from graphpdl.ops.dispatch import specialised
from graphpdl.ops.latent_attention.call import Call, Shape
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu, clusters_held
from graphpdl.runtime.jit.program import Geometry

_CLUSTER, _THREADS, _SHARED_BYTES = 8, 256, 112 << 10
_MOST_CONTEXT = 4096
"""Every pair of heads reads all the keys, so longer rows would be slower."""


@dataclass(frozen=True)
class Config(Shape):
    shared_bytes: int = _SHARED_BYTES


def serves(call: Call, gpu: Gpu) -> bool:
    """For a call with a table for each row. The sizes are those that fit its registers."""
    fits = (call.rank, call.rope) == (512, 64) and call.nope <= 128 and call.value in (64, 128)
    if not (gpu.is_hopper and fits and len(call.q) == 1 and call.context <= _MOST_CONTEXT):
        return False
    return call.heads % 2 == 0 and call.heads // 2 <= clusters_held(_CLUSTER, gpu.sm_count, gpu)


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling) -> None:
    program = specialised("latent_fused", "latent_attention/sm90/fused.cuh", Config(**call.shape))
    offered = {
        **call.row_arguments(),
        **call.page_arguments(),
        "kv_up": call.kv_up,
        "scale": call.score_scale,
        "y": y,
        "trigger_phase": scheduling.trigger_phase,
    }
    grid, cluster = (_CLUSTER, call.heads // 2, 1), (_CLUSTER, 1, 1)
    geometry = Geometry(grid, (_THREADS, 1, 1), _SHARED_BYTES, cluster)
    arguments = {name: offered[name] for name in program.parameter_names}
    program.launch(y.device, geometry, arguments, scheduling.pdl)
