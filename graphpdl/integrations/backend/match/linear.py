"""Products with a weight, and joining those that share their input."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from graphpdl import ops
from graphpdl.formats import FORMATS
from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.traced import Facts, Traced, bound, name_of
from graphpdl.ops.library import FURTHER_FIELDS, those_in_use
from graphpdl.runtime.torch_private import argument_names

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "mv"})
_ADOPTED = ("x", "weight", "bias", "norm", "eps", "activation", "residual")
_MOST_JOINED = 3


def find(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.nodes():
        if (own := traced_call(traced, node, "linear", _ADOPTED)) is not None:
            _adopt(fuser, node, own)
        elif _PRODUCTS.intersection(traced.names(node)) and (operands := _operands(node)):
            _match(fuser, node, *operands)


def traced_call(
    traced: Traced, node: Node, op: str, adopted: Sequence[str]
) -> dict[str, Any] | None:
    """The arguments of a call of our own op, as `accelerate`'s layers make.

    None if it sets any but the `adopted` ones, which a rewritten call would lose.
    """
    overloads = getattr(torch.ops.graphpdl, op)
    if node.target not in (overloads, overloads.default):
        return None
    given = bound(node, *argument_names(overloads.default))
    parameters = inspect.signature(getattr(ops, op)).parameters.values()
    others = [each for each in parameters if each.name not in adopted]
    return given if all(given.get(p.name, p.default) == p.default for p in others) else None


def matrix_of(traced: Traced, given: dict[str, Any], name: str) -> tuple[Any, ...] | None:
    """A traced call's weight, if it may be read early."""
    fields = ("{}", "{}_scales", *FURTHER_FIELDS)
    values, scales, *more = (given.get(form.format(name)) for form in fields)
    if not all(each is None or traced.is_stable(each) for each in (values, scales, *more)):
        return None
    return values, scales, given[f"{name}_format"] or "bf16", *those_in_use(more)


def columns_of(traced: Traced, matrix: Any) -> int:
    values, _, format, *more = matrix
    return FORMATS[format](traced.value(values), None, *more).shape[-1]


def _adopt(fuser: Fuser, node: Node, given: dict[str, Any]) -> None:
    traced = fuser.traced
    matrix = matrix_of(traced, given, "weight")
    vectors = (given["bias"], given["norm"])
    if matrix is not None and all(each is None or traced.is_stable(each) for each in vectors):
        fused = {key: given[key] for key in ("activation", "residual") if given[key] is not None}
        if given["norm"] is not None:
            fused |= {"gain": given["norm"], "eps": given["eps"]}
        x = traced.origin(given["x"])
        fuser.fuse(node, calls.linear, x=x, matrices=[matrix], biases=[given["bias"]], **fused)


def _operands(node: Node) -> tuple[Any, Any, Any, bool] | None:
    """The input, the weight, the bias, and whether the weight comes as [K, N]."""
    name = name_of(node)
    if name == "linear":
        given = bound(node, "input", "weight", "bias")
        return given["input"], given["weight"], given.get("bias"), False
    if node.kwargs:
        return None
    if name in ("matmul", "mm") and len(node.args) == 2:
        return node.args[0], node.args[1], None, True
    if name == "addmm" and len(node.args) == 3:
        return node.args[1], node.args[2], node.args[0], True
    return None


def _match(fuser: Fuser, node: Node, x: Any, weight: Any, bias: Any, transposed: bool) -> None:
    traced = fuser.traced
    if traced.tensor(x) is None or (matrix := traced.tensor(weight)) is None or matrix.dim() != 2:
        return
    dtypes = {traced.value(each).dtype for each in (node, x, weight, bias) if each is not None}
    if dtypes != {torch.bfloat16}:
        other = min(map(str, dtypes - {torch.bfloat16})).removeprefix("torch.")
        traced.refuse(node, f"it works in {other}, and not in bfloat16")
    elif not all(each is None or traced.is_stable(each) for each in (weight, bias)):
        traced.refuse(node, "the step computes or writes its weight or bias")
    elif matrix.stride() != ((1, len(matrix)) if transposed else (matrix.shape[1], 1)):
        traced.refuse(node, "its weight does not lie in memory as [outputs, inputs]")
    else:
        if transposed:
            weight = traced.emit(node, torch.t, weight)
        operands = {"matrices": [(weight, None, "bf16")], "biases": [bias]}
        fuser.fuse(node, calls.linear, x=traced.origin(x), **operands)


def is_bare(fuser: Fuser, node: Any) -> bool:
    """Whether it is a product of ours, with at most its biases."""
    plain = {"x", "matrices", "biases", "shape"}
    return fuser.is_ours(node, calls.linear) and set(node.kwargs) == plain


def joined(fuser: Fuser, parts: Sequence[Node], end: Node) -> dict[str, Any] | None:
    """The arguments of one call, just before `end`, that gives these products side by side."""
    traced, arguments = fuser.traced, [bound(each) for each in parts]
    x = arguments[0]["x"]
    if not all(is_bare(fuser, each) and each.kwargs["x"] is x for each in parts):
        return None
    matrices = [each for given in arguments for each in given["matrices"]]
    biases = [each for given in arguments for each in given["biases"]]
    kinds = {(columns_of(traced, each), each[2]) for each in matrices}
    if len(kinds) > 1 or len(matrices) > _MOST_JOINED or traced.is_written(x, min(parts), end):
        return None
    return {"x": x, "matrices": matrices, "biases": biases}


def rows_of(traced: Traced, node: Node) -> int:
    """Of a product's input and result."""
    given: Any = node.kwargs
    return traced.value(given["x"]).numel() // columns_of(traced, given["matrices"][0])


def place_joined(fuser: Fuser, parts: Sequence[Node], end: Node, arguments: Any) -> Node:
    traced = fuser.traced
    rows, values = rows_of(traced, parts[0]), [traced.value(each) for each in parts]
    shape = rows, sum(each.numel() for each in values) // rows
    with traced.mode:
        facts = Facts(values[0].new_empty(shape), direct=True, trace=traced.facts[parts[0]].trace)
    return traced.place(end, facts, calls.linear, shape=shape, **arguments)


def join_siblings(fuser: Fuser) -> None:
    """Products of one row that share it, as q, k and v do where attention is not ours."""
    traced = fuser.traced
    families: dict[Any, list[Node]] = defaultdict(list)
    for node in traced.calling(calls.linear):
        if is_bare(fuser, node) and rows_of(traced, node) == 1 and not traced.writers(node):
            families[node.kwargs["x"]].append(node)
    for parts in families.values():
        first = parts[0]
        if len(parts) < 2 or any(map(traced.is_returned, parts)):
            continue
        arguments = joined(fuser, parts, parts[-1])
        if arguments is None:
            continue
        operands = [n for each in parts for n in each.all_input_nodes if n is not arguments["x"]]
        if any(each > first and not _move_up(traced, each, first) for each in operands):
            continue
        whole, start = place_joined(fuser, parts, first, arguments), 0
        for part in parts:
            value = traced.value(part)
            traced.replace(part, traced.emit(part, columns, whole, start, tuple(value.shape)))
            start += value.numel()


def _move_up(traced: Traced, node: Node, before: Node) -> bool:
    """Move a view of the graph's inputs, with what it is a view of."""
    if not traced.is_view(node):
        return False
    if any(each > before and not _move_up(traced, each, before) for each in node.all_input_nodes):
        return False
    before.prepend(node)
    return True


def columns(row: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    return row[0, start : start + torch.Size(shape).numel()].view(shape)
