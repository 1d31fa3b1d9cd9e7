"""`linear` over weights that lie apart in memory, such as a model's q, k and v. Internal."""

import math
from collections.abc import Sequence

import torch

from graphpdl.formats.weight import packed_of
from graphpdl.ops.checks import Checks
from graphpdl.ops.dispatch import target_of, without_autocast
from graphpdl.ops.epilogue import ACTIVATIONS, IDENTITY, Activation, Epilogue, activation_named
from graphpdl.ops.layernorm import layernorm
from graphpdl.ops.linear import _output_columns, kernels
from graphpdl.ops.linear.heuristics import MOST_TOKENS
from graphpdl.ops.linear.kernels import Matrix, Norm, Product, Vector
from graphpdl.ops.rmsnorm import inverse_rms, rmsnorm
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.read_only import data_of

_NAME = "joined_linear"
_NO_NORM = Norm(None, 0.0)
_UNGATED = {each.function: each for each in ACTIVATIONS.values() if not each.gated}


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

    For a few tokens, up to three weights of one format are one launch, whose kernel is named
    `joined_linear`. Anything else takes `linear`'s launches for each weight.
    """
    check = Checks(_NAME)
    columns = check.rows("x", x).shape[-1]
    biases = _checked_biases(check, weights, biases)
    shape = (*x.shape[:-1], _outputs(check, columns, weights, biases, activation))
    how = _checked_norm(check, columns, norm, eps, norm_bias, centered, norm_offset)
    if residual is not None:
        check.tensor("residual", residual, shape=shape)
    scheduling, function = check.scheduling(pdl), activation_named(activation, _NAME)
    if (gpu := target_of(x.device)) is None:
        return reference(x, weights, biases, how, function, residual)
    y = x.new_empty(shape)
    if y.numel():
        _launch(y, scheduling, gpu, x, weights, biases, how, function, residual)
    return y


@without_autocast
def reference(
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Vector],
    norm: Norm,
    activation: Activation,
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
    y = Epilogue(activation, residual=residual)(torch.cat(parts, dim=1))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _launch(
    y: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Vector],
    norm: Norm,
    activation: Activation,
    residual: torch.Tensor | None,
) -> None:
    few = x.numel() <= MOST_TOKENS * x.shape[-1]
    if few and (len(weights) > 1 or not norm.is_plain):
        if not kernels.takes_norm(norm, x):
            x, norm = _launch_norm(x, norm, scheduling.pdl), _NO_NORM
        if kernels.launch_one(y, scheduling, gpu, x, weights, biases, norm, activation, residual):
            return
    if not norm.is_plain:
        x, norm = _launch_norm(x, norm, scheduling.pdl), _NO_NORM
    if activation.gated and len(weights) == 2:
        # Gate and up are rounded before they are multiplied, as two layers of torch's are.
        gate = Product(weights[0], biases[0], _UNGATED[activation.function], None, y)
        up = Product(weights[1], biases[1], IDENTITY, None, torch.empty_like(y))
        kernels.launch_each([gate, up], scheduling, gpu, x, norm)
        if residual is None:
            y.mul_(up.out)
        else:
            torch.addcmul(residual.detach(), y, up.out, out=y)
        return
    widths = [weight.shape[0] // activation.halves for weight in weights]
    addends = [None] * len(widths) if residual is None else residual.split(widths, dim=-1)
    parts = zip(weights, biases, addends, y.split(widths, dim=-1), strict=True)
    products = [
        Product(w, b, activation, addend, out) for w, b, addend, out in parts if out.numel()
    ]
    kernels.launch_each(products, scheduling, gpu, x, norm)


def _launch_norm(x: torch.Tensor, norm: Norm, pdl: bool) -> torch.Tensor:
    """In a kernel of its own; the rare kinds that no op has, in torch."""
    if norm.gain is not None and norm.centered and not norm.offset:
        return layernorm(x, norm.gain, norm.bias, norm.eps, pdl=pdl)
    if norm.gain is not None and not norm.comes_first:
        return rmsnorm(x, norm.gain, norm.eps, pdl=pdl, offset=norm.offset)
    return _normalised(x, norm)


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
            f"{activation} takes a gate and an up weight of one height, not of {heights} rows"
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
