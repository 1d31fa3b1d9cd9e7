"""A shared expert as two of `linear`'s products, whose result is the routed experts' residual."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops import gemm
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.epilogue import IDENTITY, Epilogue
from graphpdl.ops.gemm import quantize
from graphpdl.ops.layout import as_dense, as_rows
from graphpdl.ops.linear import reference as linear_reference
from graphpdl.ops.linear.kernels import Norm, Product, launch_each
from graphpdl.ops.moe.block import Block, Shared
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry
from graphpdl.runtime.read_only import data_of


@dataclass(frozen=True)
class _WeighConfig:
    hidden: int
    width: int
    norm: bool
    threads: int = 256


def reference(block: Block, shared: Shared) -> torch.Tensor:
    packed = packed_of(shared.gate_up)
    rows, factors = quantize.reference(block.x, type(packed), block.norm, block.eps)
    inner = gemm.reference(rows, packed, Epilogue(block.activation, factors=factors))
    if shared.router is not None:
        gained = block.x.float() * (1 if block.norm is None else data_of(block.norm))
        logits = gained @ data_of(shared.router).float().T
        weights = (logits if factors is None else logits * factors[:, None]).sigmoid()
        inner = (inner * weights).bfloat16()
    return linear_reference(inner, shared.down, residual=block.residual)


def launch(block: Block, shared: Shared, scheduling: Scheduling, gpu: Gpu) -> torch.Tensor:
    x = block.x
    inner, y = x.new_empty(len(x), shared.down.shape[-1]), x.new_empty(x.shape)
    first = Product(shared.gate_up, None, block.activation, None, inner)
    launch_each([first], scheduling, gpu, x, Norm(block.norm, block.eps))
    if shared.router is not None:
        _weigh(inner, block, shared.router, scheduling)
    second = Product(shared.down, None, IDENTITY, block.residual, y)
    launch_each([second], scheduling, gpu, inner, Norm(None, block.eps))
    return y


def _weigh(
    inner: torch.Tensor, block: Block, router: Weight | torch.Tensor, scheduling: Scheduling
) -> None:
    x = as_rows(block.x, vectors=True)
    config = _WeighConfig(x.shape[1], inner.shape[1], block.norm is not None)
    specialised("moe_weigh_shared", "moe/weigh_shared.cuh", config).launch(
        x.device,
        Geometry((len(x), 1, 1), (config.threads, 1, 1)),
        {
            "x": x,
            "x_stride": x.stride(0),
            "router": as_dense(router),
            "gain": None if block.norm is None else as_dense(block.norm),
            "eps": block.eps,
            "inner": inner,
            "triggers": scheduling.triggers,
        },
        scheduling.pdl,
    )
