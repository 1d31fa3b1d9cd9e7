"""A linear layer with its norm, bias, activation and residual fused in."""

from collections.abc import Iterator

import torch

from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops import gemm
from graphpdl.ops.checks import Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.epilogue import ACTIVATIONS, Epilogue, activation_named
from graphpdl.ops.gemm import quantize
from graphpdl.ops.linear import kernels

COLUMN_MULTIPLE = 16
"""TMA reads rows that start on 16-byte boundaries."""

_op = KernelOp(matrices=["weight"], keeps_launches=True)
_op.portable(kernels.launch)


@_op.function
def linear(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    bias: Weight | torch.Tensor | None = None,
    norm: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    pdl: bool = True,
    overlap_ratio: float | None = None,
    prefetch_ratio: float | None = None,
) -> torch.Tensor:
    """`activation(rmsnorm(x, norm, eps) @ weight.T + bias) + residual`; for few rows, one kernel.

    `x` is bf16 [..., K] and `weight` [N, K] in any format. `activation` is "silu", "gelu",
    "gelu_tanh", "relu", or the gated "swiglu" or "geglu", which take the first N/2 rows as the
    gate and give N/2 columns. `reference` shows where values are rounded.
    """
    check = Checks("linear")
    columns = check.rows("x", x).shape[-1]
    matrix = check.matrix("weight", weight).shape
    shape = (*x.shape[:-1], _output_columns(check, columns, matrix, activation))
    if bias is not None:
        check.weight("bias", bias, shape=matrix[:1])
    if norm is not None:
        check.weight("norm", norm, shape=[columns])
    if residual is not None:
        check.tensor("residual", residual, shape=shape)
    eps = check.number("eps", eps)
    check.output(out, shape)
    scheduling = check.scheduling(pdl, overlap_ratio, prefetch_ratio)
    fused = dict(bias=bias, norm=norm, eps=eps, activation=activation, residual=residual)
    return _op.run(x.device, out, scheduling, x=x, weight=weight, **fused)


@_op.result
def _result(
    x: torch.Tensor, weight: Weight | torch.Tensor, activation: str | None, **_: object
) -> torch.Tensor:
    return x.new_empty(
        *x.shape[:-1], weight.shape[0] // activation_named(activation, "linear").halves
    )


@_op.reference
def reference(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    bias: Weight | torch.Tensor | None = None,
    norm: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Values are rounded twice: on their way into the GEMM, and at the very end.

    The norm's gain is applied before the GEMM and its 1/rms after, so that a kernel can start
    to multiply before it has seen the whole row.
    """
    packed = packed_of(weight)
    rows, factors = quantize.reference(x.reshape(-1, x.shape[-1]), type(packed), norm, eps)
    y = gemm.reference(
        rows, packed, Epilogue(activation_named(activation, "linear"), bias, residual, factors)
    )
    return y.reshape(*x.shape[:-1], y.shape[-1])


@_op.examples
def _examples() -> Iterator[Arguments]:
    yield {"x": noise(3, 64), "weight": noise(72, 64)}
    for tokens in (2, 40):
        for activation in ("geglu", "gelu"):
            yield {
                "x": noise(tokens, 272),
                "weight": Weight.quantize(noise(200, 272)),
                "bias": Weight(noise(200)),
                "norm": Weight(noise(272)),
                "activation": activation,
                "residual": noise(tokens, 200 // ACTIVATIONS[activation].halves),
            }
    for tokens, format in ((3, "int4"), (20, "mxfp4"), (2, "lossless"), (130, "lossless")):
        weight, gain = Weight.quantize(noise(208, 320), format), Weight(noise(320))
        yield {"x": noise(tokens, 320), "weight": weight, "norm": gain, "activation": "swiglu"}


def _output_columns(check: Checks, columns: int, matrix: torch.Size, activation: str | None) -> int:
    if len(matrix) != 2:
        raise check.error(f"weight has shape {list(matrix)}; expected [rows, columns]")
    rows = matrix[0]
    if columns != matrix[1]:
        raise check.error(f"x has {columns} columns but weight expects {matrix[1]}")
    if columns == 0 or columns % COLUMN_MULTIPLE:
        raise check.error(
            f"x and weight have {columns} columns, but K must be a positive multiple of "
            f"{COLUMN_MULTIPLE}; pad both with zeros"
        )
    halves = activation_named(activation, "linear").halves
    if rows % halves:
        raise check.error(
            f"{activation} takes gate rows and as many up rows, but weight has {rows} rows"
        )
    return rows // halves
