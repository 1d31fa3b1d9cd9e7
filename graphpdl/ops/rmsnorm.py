"""Root-mean-square normalisation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.checks import Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry
from graphpdl.runtime.read_only import data_of

_MOST_THREADS = 512

_op = KernelOp(keeps_launches=True)


@dataclass(frozen=True)
class Config:
    columns: int
    vector: int
    """Columns that a thread reads at once."""
    threads: int
    kept: int = 1
    """Spans of `vector` columns that a thread keeps in registers."""
    centres: bool = False
    offsets: bool = False
    biased: bool = False
    early: bool = False
    """The gain and the bias are `Weight`s, to be read before the wait."""
    start: int = 0
    others: int = 0
    """The row's columns that are only copied, of which `start` come first."""


@_op.function
def rmsnorm(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    eps: float = 1e-6,
    *,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
    offset: float = 0.0,
    start: int | None = None,
) -> torch.Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last dimension.

    It works in float32, and rounds once. With `start`, it norms only as many columns as `weight`
    has from there on, and copies the others.
    """
    check = Checks("rmsnorm")
    columns = check.rows("x", x).shape[-1]
    gain = check.weight("weight", weight, shape=[columns] if start is None else None)
    if start is not None:
        if gain.dim() != 1 or not 0 < len(gain) <= columns:
            raise check.error(
                f"weight has shape {list(gain.shape)}; expected 1 to {columns} values in a row"
            )
        start = check.integer("start", start, most=columns - len(gain))
    eps = check.number("eps", eps)
    offset = check.number("offset", offset, least=-math.inf)
    check.output(out, x.shape)
    scheduling = check.scheduling(pdl, overlap_ratio)
    return _op.run(
        x.device, out, scheduling, x=x, weight=weight, eps=eps, offset=offset, start=start
    )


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
    eps: float,
    offset: float,
    start: int | None,
) -> None:
    columns, start = weight.shape[0], start or 0
    config = configure(columns, start, x.shape[-1] - columns)
    config = replace(config, offsets=offset != 0)
    launch_norm("rmsnorm", config, x, out, scheduling, {"gain": weight}, eps=eps, offset=offset)


def launch_norm(
    kernel: str,
    config: Config,
    x: torch.Tensor,
    out: torch.Tensor,
    scheduling: Scheduling,
    weights: dict[str, Weight | torch.Tensor | None],
    **numbers: float,
) -> None:
    """Launches a kernel that is built on common/norm.cuh."""
    rows = as_rows(x, config.vector > 1)
    dense = {name: None if value is None else as_dense(value) for name, value in weights.items()}
    with rows_to_write(out, config.vector > 1, dense.values(), in_place=rows) as y:
        specialised(kernel, f"{kernel}.cuh", config).launch(
            x.device,
            Geometry((len(rows), 1, 1), (config.threads, 1, 1)),
            {
                "x": rows,
                "x_stride": rows.stride(0),
                "y": y,
                "y_stride": y.stride(0),
                **dense,
                **numbers,
                "trigger_phase": scheduling.trigger_phase,
            },
            scheduling.pdl,
        )


@_op.reference
def reference(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    start: int | None = None,
) -> torch.Tensor:
    if start is not None:
        before, part, after = x.tensor_split([start, start + weight.shape[0]], dim=-1)
        return torch.cat([before, reference(part, weight, eps, offset), after], dim=-1)
    return (x.float() * inverse_rms(x, eps) * gain_of(weight, offset)).to(x.dtype)


def gain_of(weight: Weight | torch.Tensor, offset: float) -> torch.Tensor:
    gain = data_of(weight).float()
    return gain + offset if offset else gain


def inverse_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps)


def configure(columns: int, start: int = 0, others: int = 0) -> Config:
    vector = 1 if (columns | start | others) % 8 else 8
    threads = min(_MOST_THREADS, 32 * ceil_div(columns // vector, 32))
    return Config(columns, vector, threads, start=start, others=others)


@_op.examples
def _examples() -> Iterator[Arguments]:
    for columns in (576, 1001, 14336):
        yield {"x": noise(3, columns), "weight": Weight(noise(columns))}
    yield {"x": noise(2, 3, 64), "weight": noise(64), "eps": 0.1}
    yield {"x": noise(3, 576), "weight": Weight(noise(576)), "offset": 1.0}
    yield {"x": noise(3, 576), "weight": Weight(noise(128)), "start": 256}
