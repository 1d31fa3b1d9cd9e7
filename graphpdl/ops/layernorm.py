"""Layer normalisation."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.checks import Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.rmsnorm import configure, inverse_rms, launch_norm
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.read_only import data_of

_op = KernelOp()


@_op.function
def layernorm(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    bias: Weight | torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
) -> torch.Tensor:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over the last dimension.

    It works in float32, and rounds once.
    """
    check = Checks("layernorm")
    columns = check.rows("x", x).shape[-1]
    check.weight("weight", weight, shape=[columns])
    if bias is not None:
        check.weight("bias", bias, shape=[columns])
    eps = check.number("eps", eps)
    check.output(out, x.shape)
    scheduling = check.scheduling(pdl, overlap_ratio)
    return _op.run(x.device, out, scheduling, x=x, weight=weight, bias=bias, eps=eps)


@_op.result
def _result(x: torch.Tensor, **_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@_op.portable
def _launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    bias: Weight | torch.Tensor | None,
    eps: float,
) -> None:
    plain = configure(x.shape[-1])
    constant = isinstance(weight, Weight) and not isinstance(bias, torch.Tensor)
    config = replace(
        plain,
        kept=2 if plain.columns > plain.threads * plain.vector else 1,
        centres=True,
        biased=bias is not None,
        early=constant and plain.vector > 1,
    )
    launch_norm("layernorm", config, x, out, scheduling, {"gain": weight, "bias": bias}, eps=eps)


@_op.reference
def _reference(
    x: torch.Tensor, weight: Weight | torch.Tensor, bias: Weight | torch.Tensor | None, eps: float
) -> torch.Tensor:
    centred = x.float() - x.float().mean(dim=-1, keepdim=True)
    y = centred * inverse_rms(centred, eps) * data_of(weight)
    return (y if bias is None else y + data_of(bias)).to(x.dtype)


@_op.examples
def _examples() -> Iterator[Arguments]:
    for columns in (768, 1001, 14336):
        weight, bias = Weight(noise(columns)), Weight(noise(columns))
        yield {"x": noise(3, columns), "weight": weight, "bias": bias}
    yield {"x": noise(2, 3, 64), "weight": noise(64), "bias": noise(64), "eps": 0.1}
    yield {"x": noise(3, 768), "weight": Weight(noise(768))}
