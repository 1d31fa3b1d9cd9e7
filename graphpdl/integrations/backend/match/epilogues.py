"""What follows a product: its bias, its activation and a residual."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.linear import is_bare, joined, rows_of
from graphpdl.integrations.backend.probe import Region, agrees, downstream, is_analytic
from graphpdl.integrations.backend.traced import Traced
from graphpdl.ops.epilogue import ACTIVATIONS

_DECADES = ((-3, 2), (2, 30))  # Of the inputs with which an activation is probed.
_SHARED = "the product before it is also used elsewhere"


def fold_biases(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.calling(calls.linear):
        found = _sole_sum(traced, node) if is_bare(fuser, node) else None
        if found is None or node.kwargs["biases"] != [None]:
            continue
        end, bias = found
        width = traced.value(node).numel() // rows_of(traced, node)
        fits = traced.value(bias).shape == traced.value(end).shape[-1:] == (width,)
        if fits and traced.is_stable(bias):
            fuser.extend(node, end, biases=[bias])


def fold_residuals(fuser: Fuser) -> None:
    """The later of two calls takes the sum. After any other call of ours it is a call of `add`."""
    traced = fuser.traced
    for node in traced.nodes():
        terms = _terms(traced, node)
        if terms is None or any(
            traced.value(t).numel() != traced.value(node).numel() for t in terms
        ):
            continue
        earlier, later = sorted(map(traced.origin, terms))
        for ours, other in ((later, earlier), (earlier, later)):
            takes = fuser.is_ours(ours, calls.linear, calls.moe) and "residual" not in ours.kwargs
            if takes and ours is not other and _sole_sum(traced, ours):
                fuser.extend(ours, node, residual=other)
                break
        else:
            if fuser.is_ours(later):
                fuser.fuse(node, calls.add, x=later, residual=earlier)


def _terms(traced: Traced, node: Node) -> list[Node] | None:
    """Of a plain sum of two bf16 tensors."""
    work, terms = traced.facts[node].work, node.all_input_nodes
    if traced.names(node) not in (["add"], ["clone", "add"]) or traced.facts[node].views:
        return None
    if len(terms) != 2 or len(work[-1].args) != 2 or work[-1].kwargs or not traced.is_pure(node):
        return None
    return terms if all(traced.tensor(each, torch.bfloat16) is not None for each in terms) else None


def _sole_sum(traced: Traced, node: Node) -> tuple[Node, Node] | None:
    """The sum that is its only use, if it can move there, and the other term."""
    end, *others = traced.consumers(node) or {traced.output}
    terms = None if others or traced.writers(node) else _terms(traced, end)
    if terms is None or traced.value(end).numel() != traced.value(node).numel():
        return None
    rest = [each for each in terms if traced.origin(each) is not node]
    if len(rest) != 1 or traced.root(rest[0]) is node:
        return None
    moves = not any(traced.is_written(each, node, end) for each in node.all_input_nodes)
    return (end, rest[0]) if moves else None


def fold_activations(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.calling(calls.linear):
        if not is_bare(fuser, node):
            continue
        x: Any = node.kwargs["x"]
        twins = [
            each
            for each in sorted(x.users)
            if each > node
            and is_bare(fuser, each)
            and traced.value(each).numel() == traced.value(node).numel()
        ]
        for parts in [*([node, twin] for twin in twins), [node]]:
            if _fold_activation(fuser, parts):
                break


def _fold_activation(fuser: Fuser, parts: list[Node]) -> bool:
    traced = fuser.traced

    def admits(node: Node, found: set[Node]) -> bool:
        return set(node.all_input_nodes) <= found and is_analytic(traced, node, ["relu"])

    cone, size = downstream(parts, admits), traced.value(parts[0]).numel()
    for end in reversed(cone):
        value = traced.tensor(end, torch.bfloat16)
        if value is None or traced.is_view(end) or value.numel() not in (size, size // 2):
            continue
        region = Region.of(traced, [end], set(cone).__contains__)
        if set(region.leaves) != set(parts):
            continue
        rows = rows_of(traced, parts[0])
        found = fuser.verdicts.of(region, parts, partial(_identify, region, parts, rows))
        if found is None:
            continue
        if not region.is_private([*parts, *region.nodes]):
            for each in region.nodes:
                traced.refuse(each, _SHARED)
            return False
        name, swapped = found
        arguments = joined(fuser, parts[::-1] if swapped else parts, end)
        if arguments is None or not region.can_wait_for(end) or any(map(traced.writers, parts)):
            return False
        return fuser.fuse(end, calls.linear, parts[0], activation=name, **arguments)
    return False


def _identify(region: Region, parts: list[Node], rows: int) -> tuple[str, bool] | None:
    """The activation's name, and whether the second product is the gate."""
    work = [name for node in region.nodes for name in region.traced.names(node)]
    # ReLU is not analytic, so in company it could hide a case.
    if "relu" in work and set(work) - {"_to_copy", "clone", "relu"}:
        return None
    candidates = {(name, swapped) for name in ACTIVATIONS for swapped in {False, len(parts) == 2}}
    for seed, (low, high) in enumerate(_DECADES):
        leaves = region.draw(seed)
        for part in parts:
            steps = torch.linspace(low, high, leaves[part].numel(), dtype=torch.float64)
            leaves[part] = leaves[part] * 10 ** steps.view(leaves[part].shape)
        if (values := region.run(leaves)) is None:
            return None
        given, found = [leaves[part].reshape(rows, -1) for part in parts], values[region.outputs[0]]
        candidates = {
            (name, swapped)
            for name, swapped in candidates
            if _computes(found, name, torch.cat(given[::-1] if swapped else given, 1))
            and (ACTIVATIONS[name].gated or len(parts) == 1)
        }
    return min(candidates, default=None)


def _computes(found: Tensor, name: str, products: Tensor) -> bool:
    activation = ACTIVATIONS[name]
    if products.shape[1] % activation.halves:
        return False
    scale = products.unflatten(1, (activation.halves, -1)).prod(1).abs()
    return agrees(found, activation(products), scale)
