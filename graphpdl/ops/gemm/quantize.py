"""Activations in the form that the GEMM multiplies. Internal: callers check the arguments."""

from dataclasses import dataclass

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.packed import Format, Packed
from graphpdl.formats.weight import Weight
from graphpdl.ops.dispatch import specialised, takes_wgmma, target_of
from graphpdl.ops.gemm.pacing import HeadStart
from graphpdl.ops.layout import as_dense, as_rows
from graphpdl.ops.rmsnorm import inverse_rms
from graphpdl.ops.scheduling import DEFAULT, Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.jit.program import Geometry
from graphpdl.runtime.read_only import data_of
from graphpdl.runtime.tensor_map import TensorMap

_MOST_THREADS = 256
_THREAD_COLUMNS = 32  # Where a row may be shared among CTAs; more lengthen the path after the wait.
_NO_HEAD_START = HeadStart()


@dataclass(frozen=True)
class Config:
    columns: int
    span: int
    threads: int
    format: Format
    norm: bool
    gather: bool
    triggers: bool


class Quantization:
    """The work of `quantize_rows`, with its results allocated but not yet written."""

    def __init__(
        self,
        x: torch.Tensor,
        format: Format,
        gain: Weight | torch.Tensor | None,
        eps: float,
        sources: torch.Tensor | None = None,
    ) -> None:
        self._x, self._gain, self._eps, self._sources = x, gain, eps, sources
        operand, count = format.operand(), len(x if sources is None else sources)
        self.is_needed = operand is not Plain or gain is not None or sources is not None
        self.packed = (
            operand.empty_rows(count, x.shape[1], x.device) if self.is_needed else Plain(x)
        )
        self.factors = None if gain is None else x.new_empty(count, dtype=torch.float32)

    def launch(
        self,
        scheduling: Scheduling,
        weight: TensorMap | None = None,
        head: HeadStart = _NO_HEAD_START,
    ) -> None:
        """Before its wait the kernel prefetches the `head` of `weight`."""
        packed, gain, sources = self.packed, self._gain, self._sources
        count, columns = packed.shape
        if not self.is_needed or not count:
            return
        threads = min(_MOST_THREADS, 32 * ceil_div(columns, 16 * 32))
        span = columns if gain is not None else min(columns, _THREAD_COLUMNS * threads)
        options = gain is not None, sources is not None, scheduling.triggers
        config = Config(columns, span, threads, type(packed), *options)
        rows = as_rows(self._x, vectors=True)
        specialised("quantize", "gemm/quantize.cuh", config).launch(
            rows.device,
            Geometry((count, ceil_div(columns, span), 1), (threads, 1, 1)),
            {
                "x": rows,
                "x_stride": rows.stride(0),
                "x_rows": len(rows),
                "sources": None if sources is None else as_dense(sources),
                "gain": None if gain is None else as_dense(gain),
                "eps": self._eps,
                "values": packed.values,
                "scales": packed.scales,
                "scale_pitch": 0 if packed.scales is None else packed.scales.stride(1),
                "factors": self.factors,
                "weight": weight,
                "head": bytes(head),
            },
            scheduling.pdl,
            weight_bytes=gain.nbytes if isinstance(gain, Weight) else 0,
        )


def quantize_rows(
    x: torch.Tensor,
    format: Format,
    gain: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    sources: torch.Tensor | None = None,
    *,
    scheduling: Scheduling = DEFAULT,
) -> tuple[Packed, torch.Tensor | None]:
    """Bf16 `x` [M, K] times `gain`, as it meets a weight in `format`. K is a multiple of 16.

    With a gain, it also gives each row's 1/rms. With int32 `sources`, row i comes from
    `x[sources[i]]`, and is unspecified where that is out of range. There is at most one launch.
    """
    work = Quantization(x, format, gain, eps, sources)
    if work.is_needed and not takes_wgmma(target_of(x.device)):
        return reference(x, format, gain, eps, sources)
    work.launch(scheduling)
    return work.packed, work.factors


def reference(
    x: torch.Tensor,
    format: Format,
    gain: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    sources: torch.Tensor | None = None,
) -> tuple[Packed, torch.Tensor | None]:
    rows = (x if sources is None else x[sources.clamp(0, len(x) - 1)]).detach().float()
    gained = rows if gain is None else rows * data_of(gain).detach().float()
    factors = None if gain is None else inverse_rms(rows, eps)[:, 0]
    return format.operand().pack_rows(gained), factors
