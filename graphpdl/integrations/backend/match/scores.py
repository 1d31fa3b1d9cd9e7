"""Attention that is spelt out: two products, with a softmax between them.

That is how models write a soft cap and sinks, which `scaled_dot_product_attention` lacks.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.caches import MismatchError
from graphpdl.integrations.backend.probe import (
    LOUD,
    Region,
    Values,
    agrees,
    downstream,
    is_analytic,
    is_runnable,
    is_wide,
)
from graphpdl.integrations.backend.traced import Traced, call, name_of

_SOFTMAX = ("_softmax", "max", "amax")
"""A maximum is not analytic, but code takes it off the scores, where it cancels."""
_MASKING = frozenset(
    {"where", "masked_fill", "_to_copy"} | {"scalar_tensor", "lift_fresh", "zeros", "full"}
)
"""They choose by a boolean, which is a leaf, or make the constants that are chosen."""
_MAGNITUDES = (1.0, 30.0, LOUD)
_UNUSUAL = "its scores get more than a scale, a soft cap, one boolean mask, sinks and a softmax"


class _Form(NamedTuple):
    scale: float
    soft_cap: float | None
    hides: bool
    """Whether the mask is true for the keys to leave out."""


def spelt_out(fuser: Fuser, node: Node) -> tuple[Node, dict[str, Any]] | None:
    """If `node` is the product with the values: the one with the keys, and SDPA's arguments.

    Among those are `soft_cap` and `sinks`.
    """
    traced = fuser.traced
    if not _is_product(traced, node):
        return None
    shares, values = node.all_input_nodes
    region = Region.of(traced, [shares], partial(_is_between, traced))
    products = [leaf for leaf in region.leaves if _is_product(traced, leaf)]
    if len(products) != 1 or not any("_softmax" in traced.names(n) for n in region.nodes):
        return None
    (first,) = products
    shape = traced.value(first).shape
    masks = [leaf for leaf in region.leaves if traced.tensor(leaf, torch.bool) is not None]
    sinks = [
        leaf
        for leaf in region.leaves
        if traced.is_stable(leaf) and traced.value(leaf).shape == shape[1:2] and leaf not in masks
    ]
    if len(masks) > 1 or len(sinks) > 1 or len(region.leaves) != 1 + len(masks) + len(sinks):
        raise MismatchError(_UNUSUAL)
    own = downstream([first], lambda each, _: each in region.nodes)
    if not region.is_private([first, *own]) or set(shares.users) != {node}:
        raise MismatchError("its scores or their softmax are also used elsewhere")
    query, keys = first.all_input_nodes
    if not region.can_wait_for(node) or traced.is_written(query, first, node):
        raise MismatchError("the step changes its queries, scores or mask halfway")
    softmax = _Softmax(region, first, next(iter(masks), None), next(iter(sinks), None))
    form = fuser.verdicts.of(region, [first, softmax.mask, softmax.sinks], softmax.form)
    if form is None:
        raise MismatchError(_UNUSUAL)
    mask = softmax.mask
    return first, {
        "query": query,
        "key": traced.emit(first, torch.transpose, keys, -1, -2),
        "value": values,
        "attn_mask": traced.emit(node, torch.logical_not, mask) if form.hides else mask,
        "scale": form.scale,
        "soft_cap": form.soft_cap,
        "sinks": softmax.sinks,
    }


def _is_product(traced: Traced, node: Node) -> bool:
    """Of one row for each head."""
    if name_of(node) != "matmul" or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    a, b = map(traced.value, node.args)
    return a.dim() == b.dim() == 4 and a.shape[2] == 1 and a.shape[:2] == b.shape[:2]


def _is_between(traced: Traced, node: Node) -> bool:
    if traced.tensor(node, torch.bool) is not None or not is_runnable(traced, node):
        return False
    names = set(traced.names(node))
    if names & {"max"}:  # It gives indices too, and what reads those is a leaf.
        return names == {"max"} and isinstance(traced.value(node), tuple)
    if names <= _MASKING:
        return is_wide(traced.value(node))
    return is_analytic(traced, node, _SOFTMAX)


@dataclass(frozen=True)
class _Softmax:
    region: Region
    scores: Node
    mask: Node | None
    sinks: Node | None

    def form(self) -> _Form | None:
        for hides in (False, True) if self.mask is not None else (False,):
            guess = self._guess(hides)
            if guess and all(self._holds(guess, *trial) for trial in enumerate(_MAGNITUDES)):
                return guess
        return None

    def _guess(self, hides: bool) -> _Form | None:
        """Two shares' ratio gives what multiplies the scores, or their tanh if there is one."""
        leaves = self.region.draw()
        if self.mask is not None:
            leaves[self.mask] = torch.full(self.region.traced.value(self.mask).shape, not hides)
        if (values := self._run(leaves)) is None or leaves[self.scores].shape[-1] < 2:
            return None

        def slope(y: Tensor, x: Tensor) -> float:
            return (y.flatten()[:2].diff() / x.flatten()[:2].diff()).sum().item()

        logs, scores = values[self.region.outputs[0]].log(), leaves[self.scores]
        bends = [each for each in self.region.nodes if "tanh" in self.region.traced.names(each)]
        cap = slope(logs, values[bends[0]]) if bends else None
        scale = (
            cap * slope(values[bends[0].all_input_nodes[0]], scores) if cap else slope(logs, scores)
        )
        if not 0 < scale < math.inf:
            return None
        return _Form(float(f"{scale:.10g}"), cap and float(f"{cap:.10g}"), hides)

    def _holds(self, form: _Form, seed: int, magnitude: float) -> bool:
        drawn = self.region.draw(seed, [each for each in (self.scores, self.sinks) if each])
        leaves = {leaf: each * magnitude for leaf, each in drawn.items()}
        logits = leaves[self.scores] * form.scale
        if form.soft_cap is not None:
            logits = form.soft_cap * (logits / form.soft_cap).tanh()
        if self.mask is not None:
            shape, random = self.region.traced.value(self.mask).shape, torch.Generator()
            draws = torch.rand(shape, generator=random.manual_seed(seed))
            shown = draws >= draws.median(-1, keepdim=True).values  # Each row sees some key.
            leaves[self.mask] = shown ^ form.hides
            if shape[-1:] != logits.shape[-1:] or not _fits(shape, logits.shape):
                return False
            logits = logits.where(shown, -math.inf)
        expected = logits.softmax(-1)
        if self.sinks is not None:
            sinks = leaves[self.sinks].view(-1, 1, 1)
            expected = expected * (logits.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        if (values := self._run(leaves)) is None:
            return False
        found = values[self.region.outputs[0]]
        return found.shape == expected.shape and agrees(found, expected, torch.ones(()))

    def _run(self, leaves: Values) -> Values | None:
        constants = [node for node in self.region.nodes if not node.all_input_nodes]
        return self.region.run(leaves, {node: partial(_constant, node) for node in constants})


def _fits(shape: torch.Size, whole: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)


def _constant(node: Node, _: Values) -> Tensor:
    return call(node, node.args, {**node.kwargs, "device": "cpu"}).double()
