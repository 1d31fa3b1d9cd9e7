"""What every op does between its checks and its launch."""

import dataclasses
import functools
from typing import Any

import torch

from graphpdl.runtime.device import H100, Gpu, gpu_of, runs_kernels
from graphpdl.runtime.program import Program


def target_of(device: torch.device) -> Gpu | None:
    """The GPU to launch for (or, on meta tensors, to plan for); None where the reference runs."""
    if device.type == "meta":
        return H100
    return gpu_of(device) if runs_kernels(device) else None


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """A reference's result, as the op returns it."""
    if out is None:
        return result.detach()
    out.detach().copy_(result.detach())
    return out


@functools.cache
def specialised(kernel: str, config: Any) -> Program:
    """The kernel of csrc/kernels/<kernel>.cuh, with a frozen dataclass of constants built in.

    The field `block_rows` becomes `Config::kBlockRows`. Fields are integers or booleans.
    """
    constants = "".join(
        f"  static constexpr int k{name.title().replace('_', '')} = {int(value)};\n"
        for name, value in dataclasses.asdict(config).items()
    )
    source = f"#include <graphpdl/{kernel}.cuh>\nstruct Config {{\n{constants}}};\n"
    return Program(source, f"graphpdl::{kernel}<Config>", kernel, waits=True)
