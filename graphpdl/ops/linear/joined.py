"""`linear` over weights that lie apart in memory, such as a model's q, k and v. Internal."""

import math
from collections.abc import Sequence

import torch

from graphpdl.formats.weight import packed_of
from graphpdl.ops.checks import Checks
from graphpdl.ops.dispatch import target_of, without_autocast
from graphpdl.ops.epilogue import ACTIVATIONS, Epilogue, activation_named
from graphpdl.ops.linear import _output_columns, linear
from graphpdl.ops.linear.kernels import Matrix, Norm, Vector
from graphpdl.ops.rmsnorm import inverse_rms
from graphpdl.runtime.read_only import data_of

_NAME = "joined_linear"


def joined_linear(
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Vector] | None = None,
    norm: Vector = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    *,
    norm_bias: Vector = None,
    centered: bool = False,
    norm_offset: float = 0.0,
    pdl: bool = True,
) -> torch.Tensor:
    """`linear` with the rows of `weights` one after another. No weight is copied.

    A gated activation takes two weights, gate and up, or one that holds both. The norm multiplies
    by `norm_offset + norm` and adds `norm_bias`. With `centered` it is a LayerNorm, even if `norm`
    is None.
    """
    check = Checks(_NAME)
    columns = check.rows("x", x).shape[-1]
    biases = _checked_biases(check, weights, biases)
    shape = (*x.shape[:-1], _outputs(check, columns, weights, biases, activation))
    how = _checked_norm(check, columns, norm, eps, norm_bias, centered, norm_offset)
    if residual is not None:
        check.tensor("residual", residual, shape=shape)
    check.scheduling(pdl)
    if target_of(x.device) is None:
        return reference(x, weights, biases, how, activation, residual)
    return _apart(x, weights, biases, how, activation, residual, pdl)


@without_autocast
def reference(
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Vector],
    norm: Norm,
    activation: str | None,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    """It rounds as `linear` does, but a norm that centres or has a bias is finished in bf16."""
    rows, factors = x.detach().reshape(-1, x.shape[-1]), None
    if norm.comes_first:
        rows = _normalised(rows, norm)
    elif norm.gain is not None:
        rows, factors = _gained(rows.float(), norm), inverse_rms(rows, norm.eps)
    parts = []
    for packed, bias in zip(map(packed_of, weights), biases, strict=True):
        part = packed.operand().pack_rows(rows.float()).dequantize() @ packed.dequantize().T
        part = part if factors is None else part * factors
        parts.append(part if bias is None else part + data_of(bias))
    y = Epilogue(activation_named(activation, _NAME), residual=residual)(torch.cat(parts, dim=1))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _apart(
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Vector],
    norm: Norm,
    activation: str | None,
    residual: torch.Tensor | None,
    pdl: bool,
) -> torch.Tensor:
    """A `linear` for each weight. Gate and up are then rounded before they are multiplied."""
    gain, eps = norm.gain, norm.eps
    if norm.comes_first or norm.offset:
        x, gain = _normalised(x, norm), None
    if len(weights) == 1:
        return linear(x, weights[0], biases[0], gain, eps, activation, residual, pdl=pdl)
    if (function := activation_named(activation, _NAME)).gated:
        (ungated,) = (
            name
            for name, each in ACTIVATIONS.items()
            if each.function is function.function and not each.gated
        )
        gate = linear(x, weights[0], biases[0], gain, eps, ungated, pdl=pdl)
        up = linear(x, weights[1], biases[1], gain, eps, pdl=pdl)
        return (
            gate.mul_(up)
            if residual is None
            else torch.addcmul(residual.detach(), gate, up, out=up)
        )
    widths = [weight.shape[0] for weight in weights]
    y = x.new_empty(*x.shape[:-1], sum(widths))
    addends = [None] * len(widths) if residual is None else residual.split(widths, dim=-1)
    for weight, bias, addend, out in zip(
        weights, biases, addends, y.split(widths, -1), strict=True
    ):
        linear(x, weight, bias, gain, eps, activation, addend, out, pdl=pdl)
    return y


def _normalised(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    wide = x.detach().float()
    if norm.centered:
        wide = wide - wide.mean(dim=-1, keepdim=True)
    wide = _gained(wide * inverse_rms(wide, norm.eps), norm)
    return (wide if norm.bias is None else wide + data_of(norm.bias).detach()).bfloat16()


def _gained(wide: torch.Tensor, norm: Norm) -> torch.Tensor:
    return wide if norm.gain is None else wide * (data_of(norm.gain).detach().float() + norm.offset)


def _checked_biases(
    check: Checks, weights: Sequence[Matrix], biases: Sequence[Vector] | None
) -> Sequence[Vector]:
    if not isinstance(weights, (list, tuple)) or not weights:
        raise check.error(f"weights is a {type(weights).__name__}; expected a list of one or more")
    if biases is None:
        return [None] * len(weights)
    if not isinstance(biases, (list, tuple)) or len(biases) != len(weights):
        raise check.error(
            f"biases must be a list of {len(weights)}, a bias or None for each weight"
        )
    return biases


def _outputs(
    check: Checks,
    columns: int,
    weights: Sequence[Matrix],
    biases: Sequence[Vector],
    activation: str | None,
) -> int:
    heights = []
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        shape = check.matrix(f"weights[{index}]", weight).shape
        heights.append(_output_columns(check, columns, shape, None))
        if bias is not None:
            check.weight(f"biases[{index}]", bias, shape=shape[:1])
    gated = activation_named(activation, _NAME).gated
    if gated and len(heights) > 1 and heights != [heights[0]] * 2:
        raise check.error(
            f"{activation} takes a gate and an up weight of as many rows, but weights have {heights}"
        )
    return _output_columns(check, columns, torch.Size([sum(heights), columns]), activation)


def _checked_norm(
    check: Checks,
    columns: int,
    gain: Vector,
    eps: float,
    bias: Vector,
    centered: bool,
    offset: float,
) -> Norm:
    for name, vector in (("norm", gain), ("norm_bias", bias)):
        if vector is not None:
            check.weight(name, vector, shape=[columns])
    offset = check.number("norm_offset", offset, least=-math.inf)
    if gain is None and (bias is not None or offset):
        raise check.error("norm_bias and norm_offset belong to a norm, but norm is None")
    return Norm(gain, check.number("eps", eps), bias, check.flag("centered", centered), offset)
