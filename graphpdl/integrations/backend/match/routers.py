"""The router before an expert block: a product, a softmax or a sigmoid, and a top-k."""

import functools
import itertools
from typing import Any

import torch
from torch.fx import Node

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.linear import is_bare
from graphpdl.integrations.backend.probe import Region, agrees, is_analytic, is_runnable
from graphpdl.integrations.backend.traced import Traced
from graphpdl.ops.moe.routing import Rule, choose

_MAGNITUDES = (0.5, 1.0, 2.0, 6.0)  # Of the logits. Any larger, and sigmoids would tie at 1.


def fold(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.calling(calls.moe):
        given: dict[str, Any] = dict(node.kwargs)
        choices = [given.pop("ids"), given.pop("weights")]
        region = Region.of(traced, choices, functools.partial(_is_routing, traced))
        logits, *others = region.leaves
        if others or not is_bare(fuser, logits):
            continue
        router: Any = logits.kwargs["matrices"]
        experts, x = len(traced.value(given["gate_up"][0])), traced.origin(given["x"])
        if logits.kwargs["x"] is not x or traced.is_written(x, logits, node):
            continue
        users = {user for each in region.nodes for user in each.users}
        if not users <= {node, *region.nodes} or traced.writers(logits):
            continue
        rule = fuser.verdicts.of(region, [], functools.partial(_identify, region, experts))
        if rule is not None and router[0][1] is None:
            scoring = "sigmoid" if rule.sigmoid else "softmax"
            ranking = {"top_k": rule.top_k, "renormalize": rule.renormalize, "scoring": scoring}
            bias: Any = logits.kwargs["biases"]
            if bias != [None]:  # Widened at the step's start, and not between two of our kernels.
                given["router_bias"] = traced.emit(node, torch.Tensor.float, *bias)
            fuser.fuse(node, calls.moe, **given, router=router[0], **ranking)


def _is_routing(traced: Traced, node: Node) -> bool:
    if traced.names(node) == ["topk"] or (traced.is_view(node) and not _is_float(traced, node)):
        return is_runnable(traced, node)
    if traced.is_view(node) and traced.names(node.all_input_nodes[0]) == ["topk"]:
        return is_runnable(traced, node)
    return is_analytic(traced, node, ["_softmax"])


def _is_float(traced: Traced, node: Node) -> bool:
    value = traced.tensor(node)
    return value is not None and value.is_floating_point()


def _identify(region: Region, experts: int) -> Rule | None:
    (logits,), traced = region.leaves, region.traced
    if traced.value(logits).shape[-1] != experts:
        return None
    tokens = traced.value(logits).numel() // experts
    top_k = traced.value(region.outputs[0]).numel() // tokens
    rules = [Rule(top_k, *flags) for flags in itertools.product((False, True), repeat=2)]

    def spread(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        blank = torch.zeros(tokens, experts, dtype=torch.float64)
        return blank.scatter_add(1, ids.reshape(tokens, -1), weights.reshape(tokens, -1))

    for seed, magnitude in enumerate(_MAGNITUDES):
        leaves = {logits: region.draw(seed)[logits] * magnitude}
        if (values := region.run(leaves)) is None:
            return None
        found = spread(*(values[each] for each in region.outputs))
        chosen = {rule: choose(leaves[logits].reshape(tokens, -1), rule) for rule in rules}
        rules = [rule for rule, c in chosen.items() if agrees(found, spread(c.ids, c.weights))]
    return next(iter(rules), None)
