"""Compiling the kernels that a plan will launch, side by side and ahead of its first run."""

from collections.abc import Iterable, Mapping

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.dispatch import steered
from graphpdl.pipeline.execute import at_bucket
from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.rehearse import rehearse
from graphpdl.runtime.device import gpu_of, runs_kernels
from graphpdl.runtime.jit.ahead import compiling_ahead


def precompile(
    runs: Iterable[tuple[Plan, int]], metas: Mapping[str, Weight], device: torch.device
) -> None:
    """For each plan at that many rows, with its weights on the meta device.

    A kernel that this misses compiles at its first launch.
    """
    if not runs_kernels(device):
        return
    with steered({}, gpu_of(device)):
        found = [rehearse(at_bucket(plan, rows), metas, rows).programs for plan, rows in runs]
    with compiling_ahead(set().union(*found), device):
        pass
