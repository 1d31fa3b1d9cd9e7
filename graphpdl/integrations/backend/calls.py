"""What a rewritten graph calls: our ops, on the tensors that the graph has.

A weight is an input that the graph does not write. The graph's first call starts only when all
earlier work has ended, so every later one may read weights early, and none has to synchronise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphpdl import ops
from graphpdl.formats import FORMATS
from graphpdl.formats.weight import Weight, borrowed
from graphpdl.ops.linear.joined import joined_linear
from graphpdl.runtime.launches import labelled

Matrix = tuple[Any, ...]
"""Values, scales, the name of their format, and then any further tensors of that."""


def _call(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(op)
    def called(*, shape: Sequence[int], label: str = "", **arguments: Any) -> Tensor:
        with labelled(label):
            return op(**arguments).view(shape)

    return called


@_call
def linear(
    x: Tensor,
    matrices: Sequence[Matrix],
    biases: Sequence[Tensor | None],
    activation: str | None = None,
    residual: Tensor | None = None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    centered: bool = False,
    pdl: bool = True,
) -> Tensor:
    weights = [_matrix(each) for each in matrices]
    rows = x.reshape(-1, weights[0].shape[-1])
    return joined_linear(
        rows,
        weights,
        [_vector(each) for each in biases],
        _vector(gain),
        eps,
        activation,
        None if residual is None else residual.reshape(len(rows), -1),
        norm_bias=_vector(shift),
        centered=centered,
        norm_offset=offset,
        pdl=pdl,
    )


@_call
def norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    shift: Tensor | None = None,
    offset: float = 0.0,
    centered: bool = False,
    pdl: bool = True,
) -> Tensor:
    rows = x.reshape(-1, len(gain))
    if centered:
        return ops.layernorm(rows, _vector(gain), _vector(shift), eps, pdl=pdl)
    return ops.rmsnorm(rows, _vector(gain), eps, offset=offset, pdl=pdl)


@_call
def attention(
    qkv: Tensor,
    k_cache: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> Tensor:
    return ops.attention(
        qkv.reshape(len(k_cache), -1),
        k_cache,
        q_norm=_vector(q_norm),
        k_norm=_vector(k_norm),
        sinks=_vector(sinks),
        rope="rope_cos" in others,
        **others,
    )


@_call
def moe(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    router: Matrix | None = None,
    gain: Tensor | None = None,
    residual: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    **others: Any,
) -> Tensor:
    first = _matrix(gate_up)
    rows = x.reshape(-1, first.shape[-1])
    if router is None:
        others |= {key: others[key].reshape(len(rows), -1) for key in ("ids", "weights")}
    return ops.moe(
        rows,
        None if router is None else _matrix(router),
        first,
        _matrix(down),
        norm=_vector(gain),
        residual=None if residual is None else residual.reshape(rows.shape),
        gate_up_bias=_vector(gate_up_bias),
        down_bias=_vector(down_bias),
        **others,
    )


@_call
def add(x: Tensor, residual: Tensor, pdl: bool = True) -> Tensor:
    return ops.add(x, residual.reshape(x.shape), pdl=pdl)


@_call
def embedding(ids: Tensor, table: Tensor, pdl: bool = True) -> Tensor:
    return ops.embedding(ids, _vector(table), pdl=pdl)


@_call
def argmax(logits: Tensor, pdl: bool = True) -> Tensor:
    return ops.sample(logits, pdl=pdl)


ALL = (linear, norm, attention, moe, add, embedding, argmax)


def _matrix(matrix: Matrix) -> Weight | Tensor:
    values, scales, format, *more = matrix
    return _vector(values) if scales is None else borrowed(FORMATS[format](values, scales, *more))


def _vector(tensor: Tensor | None) -> Any:
    """One that a kernel could not read in place stays a tensor, which the op copies."""
    if tensor is None or not tensor.is_contiguous() or tensor.data_ptr() % 16:
        return tensor
    return borrowed(FORMATS["bf16"](tensor)) if tensor.dtype == torch.bfloat16 else tensor
