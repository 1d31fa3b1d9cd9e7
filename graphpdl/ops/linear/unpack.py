"""A 4-bit or lossless weight in bf16, for a GEMM of many tokens."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.linear.portable import parts_of
from graphpdl.ops.linear.portable.config import Coding
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry

_WARPS = 4


@dataclass(frozen=True)
class _Config(Coding):
    threads: int = 32 * _WARPS


def pays(tokens: int, gpu: Gpu) -> bool:
    """A copy costs several reads of the weight. On Hopper it buys wgmma, and elsewhere only tiles
    that need no room for scales."""
    return tokens > (128 if gpu.is_hopper else 1024)


def unpacked(weight: Weight, scheduling: Scheduling) -> torch.Tensor:
    """A matrix or a 4-bit stack, in the order of the stored columns."""
    rows = weight.shape[:-1].numel()
    matrix = weight.data.new_empty(weight.shape, dtype=torch.bfloat16)
    config = _Config(**vars(Coding.of(packed_of(weight))))
    specialised("unpack", "linear/unpack.cuh", config).launch(
        matrix.device,
        Geometry((ceil_div(rows, _WARPS), 1, 1), (config.threads, 1, 1)),
        {**parts_of(weight), "matrix": matrix, "rows": rows},
        scheduling.pdl,
    )
    return matrix
