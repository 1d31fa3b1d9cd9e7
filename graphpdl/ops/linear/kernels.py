"""The launches of `linear` on Hopper: one for a few tokens, and `quantize` and `gemm` for many."""

from typing import NamedTuple

import torch

from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.epilogue import Epilogue, activation_named, result_arguments
from graphpdl.ops.gemm import kernels as gemm
from graphpdl.ops.gemm.quantize import Quantization
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.linear import heuristics
from graphpdl.ops.linear.pacing import pacing
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import next_power_of_two
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import PartOf
from graphpdl.runtime.tensor_map import TensorMap

Matrix = Weight | torch.Tensor
Vector = Weight | torch.Tensor | None


class Norm(NamedTuple):
    """`x / rms(x) * (offset + gain) + bias`, where a `centered` one first subtracts x's mean."""

    gain: Vector
    eps: float
    bias: Vector = None
    centered: bool = False
    offset: float = 0.0

    @property
    def comes_first(self) -> bool:
        """Whether it must be finished before the product, which its 1/rms can otherwise follow."""
        return self.centered or self.bias is not None


def launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    bias: Weight | torch.Tensor | None,
    norm: Weight | torch.Tensor | None,
    eps: float,
    activation: str | None,
    residual: torch.Tensor | None,
) -> None:
    packed, function = packed_of(weight), activation_named(activation, "linear")
    columns = x.shape[-1]
    tokens = x.numel() // columns
    if heuristics.takes_gemm(tokens, packed.shape[0], columns):
        first = Quantization(x.reshape(-1, columns), type(packed), norm, eps)
        epilogue = Epilogue(function, bias, residual, first.factors)
        groups = gemm.Groups(tiled_for=next_power_of_two(tokens))
        gemm.launch(first.packed, weight, groups, epilogue, out, scheduling, first)
        return

    rows, weight, grid = as_rows(x, vectors=True), as_dense(weight), packed.grid()
    bias, norm = (None if vector is None else as_dense(vector) for vector in (bias, norm))
    residual = None if residual is None else as_rows(residual, vectors=False)
    problem = heuristics.Problem(
        tokens=len(rows),
        rows=packed.shape[0],
        columns=columns,
        format=type(packed),
        scale_rows=grid.rows,
        scale_columns=grid.across,
        norm=norm is not None,
        bias=bias is not None,
        activation=function,
        residual=residual is not None,
    )
    config = heuristics.configure(problem, gpu.sm_count)
    early = isinstance(weight, Weight), not isinstance(norm, torch.Tensor)
    with rows_to_write(out, False, [rows, weight, bias, norm], in_place=residual) as y:
        specialised("linear", "linear/sm90/linear.cuh", config).launch(
            x.device,
            config.geometry,
            {
                "weight": TensorMap(weight, config.box_rows),
                "scales": PartOf(weight, grid.scales),
                "gain": norm,
                "bias": bias,
                "x": rows,
                "x_stride": rows.stride(0),
                **result_arguments(y, residual),
                "tokens": len(rows),
                "eps": eps,
                "pacing": pacing(config, scheduling, *early),
            },
            scheduling.pdl,
        )
