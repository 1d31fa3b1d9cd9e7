"""RMSNorm and LayerNorm, and folding them into the call that follows."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.linear import columns_of, traced_call
from graphpdl.integrations.backend.probe import (
    LOUD,
    REDUCTIONS,
    Region,
    agrees,
    downstream,
    is_analytic,
)
from graphpdl.integrations.backend.traced import Traced
from graphpdl.runtime.torch_private import tree_leaves

_MAGNITUDES = ((1.0, 1.0), (1e-3, 1.0), (1e-7, 1.0), (LOUD, LOUD))
"""Of the input, and of the parameters. The small ones show the epsilon."""
_MOST_STEPS_BACK = 6


class _Form(NamedTuple):
    gain: int
    """Its place among the region's leaves."""
    shift: int | None
    eps: float
    offset: float
    centered: bool


def normalised(
    x: Tensor,
    gain: Tensor,
    eps: float,
    shift: Tensor | None = None,
    offset: float = 0.0,
    centered: bool = False,
    **_: object,
) -> Tensor:
    """What `calls.norm` computes, unrounded."""
    rows = x.reshape(-1, len(gain))
    rows = rows - rows.mean(-1, keepdim=True) if centered else rows
    y = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * (gain + offset)
    return y if shift is None else y + shift


def find(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.nodes():
        if (
            given := traced_call(traced, node, "rmsnorm", ("x", "weight", "eps", "offset"))
        ) is not None:
            if traced.is_stable(given["weight"]):
                numbers = {"eps": given["eps"], "offset": given.get("offset", 0.0)}
                x = traced.origin(given["x"])
                fuser.fuse(node, calls.norm, x=x, gain=given["weight"], **numbers)
        elif REDUCTIONS.intersection(traced.names(node)) and is_analytic(traced, node):
            traced.refuse(node, "it is not part of an RMSNorm or a LayerNorm with a bf16 weight")
            any(_match(fuser, x, node) for x in _inputs(traced, node))


def _inputs(traced: Traced, node: Node) -> Iterator[Node]:
    """The bf16 tensors that a reduction may be the norm of, nearest first."""
    for _ in range(_MOST_STEPS_BACK):
        node = node.all_input_nodes[0]
        if (value := traced.tensor(node, torch.bfloat16)) is not None and value.dim():
            yield node
        if len(node.all_input_nodes) != 1 or not is_analytic(traced, node):
            return


def _match(fuser: Fuser, x: Node, reduction: Node) -> bool:
    traced, value = fuser.traced, fuser.traced.value(x)

    def is_vector(node: Node) -> bool:
        """A parameter with one value for each column, or a function of such."""
        if traced.is_stable(node) and traced.value(node).shape == value.shape[-1:]:
            return True
        is_small = traced.tensor(node) is not None and traced.value(node).numel() == value.shape[-1]
        inputs = node.all_input_nodes
        return is_small and len(inputs) == 1 and is_analytic(traced, node) and is_vector(inputs[0])

    def admits(node: Node, found: set[Node]) -> bool:
        others = [each for each in node.all_input_nodes if each not in found]
        return is_analytic(traced, node) and all(map(is_vector, others))

    cone = downstream([x], admits)

    def holds(node: Node) -> bool:
        is_parameter = traced.is_stable(node) and traced.value(node).dim() == 1
        return node is not x and (node in cone or not is_parameter)

    for end in reversed(cone):
        result = traced.tensor(end, torch.bfloat16)
        if result is None or result.numel() != value.numel() or traced.is_view(end):
            continue
        region = Region.of(traced, [end], holds)
        if reduction not in region.nodes or len(region.leaves) not in (2, 3):
            continue
        form = fuser.verdicts.of(region, [x], functools.partial(_identify, region, x))
        if form is not None:
            return _fuse(fuser, region, x, reduction, form)
    return False


def _fuse(fuser: Fuser, region: Region, x: Node, reduction: Node, form: _Form) -> bool:
    traced, (end,) = fuser.traced, region.outputs
    if not region.can_wait_for(end):
        return fuser.refuse(reduction, "the step writes its input halfway")
    if not any(map(fuser.is_ours, (traced.root(x), *traced.consumers(end)))):
        return fuser.refuse(reduction, "its neighbours are Inductor's, which fuses it with them")
    arguments: dict[str, Any] = {"gain": region.leaves[form.gain], "eps": form.eps}
    if form.centered:
        shift = None if form.shift is None else region.leaves[form.shift]
        arguments |= {"centered": True, "shift": shift}
    else:
        arguments["offset"] = form.offset
    if fuser.fuse(end, calls.norm, reduction, x=traced.origin(x), **arguments):
        return True
    return fuser.refuse(reduction, traced.facts[end].refusal or "")


def _identify(region: Region, x: Node) -> _Form | None:
    vectors = [i for i, leaf in enumerate(region.leaves) if leaf is not x]
    work = [each[1:3] for node in region.nodes for each in region.traced.facts[node].work]
    numbers = {each for each in tree_leaves(work) if isinstance(each, float) and each >= 0}
    kinds = [(0.0, True)] if len(vectors) == 2 else [(0.0, False), (1.0, False), (0.0, True)]
    forms = [
        _Form(gain, next(iter(rest), None), eps, offset, centered)
        for gain, *rest in itertools.permutations(vectors)
        for eps in sorted({0.0, *numbers})
        for offset, centered in kinds
    ]
    for seed, (of_x, of_others) in enumerate(_MAGNITUDES):
        drawn = region.draw(seed)
        if any(each is None for each in drawn.values()):
            return None
        leaves = {leaf: each * (of_x if leaf is x else of_others) for leaf, each in drawn.items()}
        if (values := region.run(leaves)) is None:
            return None
        given = list(leaves.values())
        forms = [f for f in forms if _has_form(values[region.outputs[0]], leaves[x], given, f)]
    return forms[0] if forms else None


def _has_form(found: Tensor, x: Tensor, leaves: list[Tensor], form: _Form) -> bool:
    """The shift is taken off, since it would hide a small result."""
    expected = normalised(x, leaves[form.gain], form.eps, None, form.offset, form.centered)
    rows = found.reshape(expected.shape)
    return agrees(rows if form.shift is None else rows - leaves[form.shift], expected)


def fold(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.calling(calls.norm):
        user, *others = traced.consumers(node) or {traced.output}
        if others or not fuser.is_ours(user, calls.linear, calls.moe) or "gain" in user.kwargs:
            continue
        given: dict[str, Any] = dict(node.kwargs)
        taken: dict[str, Any] = dict(user.kwargs)
        matrix = taken["matrices"][0] if "matrices" in taken else taken["gate_up"]
        if (columns_of(traced, matrix),) != traced.value(given["gain"]).shape:
            continue
        residual = taken.get("residual")
        if traced.origin(taken["x"]) is not node or (residual and traced.root(residual) is node):
            continue
        if fuser.is_ours(user, calls.moe) and (given.get("centered") or given.pop("offset")):
            continue
        if not traced.is_written(given["x"], node, user):
            fuser.extend(user, user, **given)
