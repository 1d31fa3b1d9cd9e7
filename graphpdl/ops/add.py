"""A scaled residual connection, with an optional RMSNorm of the branch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.checks import Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.rmsnorm import inverse_rms
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry
from graphpdl.runtime.read_only import data_of

_MOST_THREADS = 512
_MOST_KEPT = 4
_MOST_CTAS = 64  # To a row. Enough for one span a thread in a row of 262,144 logits.
_LEAST_CAP = 1e-30

_op = KernelOp()


@dataclass(frozen=True)
class Config:
    columns: int
    vector: int
    """Columns that a thread reads at once."""
    threads: int
    ctas: int
    kept: int
    """Spans of `vector` columns that a thread keeps in registers."""
    norm: bool
    residual: bool
    out_scale: bool = False
    soft_cap: bool = False


@_op.function
def add(
    x: torch.Tensor,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    norm: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
    out_scale: Weight | torch.Tensor | None = None,
    soft_cap: float | None = None,
) -> torch.Tensor:
    """`scale * rmsnorm(x, norm, eps) + residual`, in float32, rounded once.

    Without `norm`, `x` is taken as it is. `residual` has its shape, and `out` may be either.
    `out_scale`, of shape [1], multiplies the sum, and `soft_cap` then makes it
    `soft_cap * tanh(y / soft_cap)`.
    """
    check = Checks("add")
    columns = check.rows("x", x).shape[-1]
    if residual is not None:
        check.tensor("residual", residual, shape=x.shape)
    if norm is not None:
        check.weight("norm", norm, shape=[columns])
    scale, eps = check.number("scale", scale, least=-inf), check.number("eps", eps)
    if out_scale is not None:
        check.weight("out_scale", out_scale, shape=[1])
    if soft_cap is not None:
        soft_cap = check.number("soft_cap", soft_cap, least=_LEAST_CAP)
    check.output(out, x.shape)
    scheduling = check.scheduling(pdl, overlap_ratio)
    terms = dict(x=x, residual=residual, scale=scale, norm=norm, eps=eps)
    return _op.run(x.device, out, scheduling, **terms, out_scale=out_scale, soft_cap=soft_cap)


@_op.result
def _result(x: torch.Tensor, **_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@_op.portable
def _launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    scale: float,
    norm: Weight | torch.Tensor | None,
    eps: float,
    out_scale: Weight | torch.Tensor | None,
    soft_cap: float | None,
) -> None:
    config = configure(x.shape[-1], norm is not None, residual is not None)
    config = replace(config, out_scale=out_scale is not None, soft_cap=soft_cap is not None)
    vectors = config.vector > 1
    rows = as_rows(x, vectors)
    addend = None if residual is None else as_rows(residual, vectors)
    gain = None if norm is None else as_dense(norm)
    factor = None if out_scale is None else as_dense(out_scale)
    with rows_to_write(out, vectors, [gain, factor], in_place=[rows, addend]) as y:
        specialised("scaled_add", "add.cuh", config).launch(
            x.device,
            Geometry((len(rows), config.ctas, 1), (config.threads, 1, 1)),
            {
                "x": rows,
                "x_stride": rows.stride(0),
                "residual": addend,
                "residual_stride": 0 if addend is None else addend.stride(0),
                "gain": gain,
                "y": y,
                "y_stride": y.stride(0),
                "scale": scale,
                "eps": eps,
                "trigger_phase": scheduling.trigger_phase,
                "out_scale": factor,
                "soft_cap": soft_cap or 0.0,
            },
            scheduling.pdl,
        )


@_op.reference
def reference(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    scale: float,
    norm: Weight | torch.Tensor | None,
    eps: float,
    out_scale: Weight | torch.Tensor | None = None,
    soft_cap: float | None = None,
) -> torch.Tensor:
    branch = x.float()
    if norm is not None:
        branch = branch * inverse_rms(x, eps) * data_of(norm).float()
    y = branch * scale if residual is None else branch * scale + residual
    if out_scale is not None:
        y = y * data_of(out_scale).float()
    return (y if soft_cap is None else soft_cap * torch.tanh(y / soft_cap)).bfloat16()


def configure(columns: int, norm: bool, residual: bool) -> Config:
    vector = 1 if columns % 8 else 8
    spans = columns // vector
    threads = min(_MOST_THREADS, 32 * ceil_div(spans, 32))
    ctas = 1 if norm else min(_MOST_CTAS, ceil_div(spans, threads))
    kept = min(_MOST_KEPT, ceil_div(spans, threads)) if norm else 1
    return Config(columns, vector, threads, ctas, kept, norm, residual)


@_op.examples
def _examples() -> Iterator[Arguments]:
    for columns in (1001, 5376):
        x, residual = noise(3, columns), noise(3, columns)
        yield {"x": x, "scale": 48.0}
        yield {"x": x, "residual": residual, "scale": 0.22}
        yield {"x": x, "norm": noise(columns)}
        yield {"x": x, "residual": residual, "norm": Weight(noise(columns)), "out": residual}
    yield {"x": x, "norm": Weight(noise(columns)), "out_scale": Weight(noise(1)), "soft_cap": 2.0}
