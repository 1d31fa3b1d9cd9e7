"""An expert block: two products with stacks of weights between a top-k and a weighted sum.

Sorting and gathering by expert are not analytic, so a probe sends tokens to every expert in turn,
and then all of them to the same few. The stacks are too large to probe with, and a random product
of low rank stands in for each.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.linear import matrix_of, traced_call
from graphpdl.integrations.backend.probe import (
    LOUD,
    Region,
    StandIn,
    Values,
    agrees,
    downstream,
    is_analytic,
    is_runnable,
)
from graphpdl.integrations.backend.traced import Traced, bound, layout_of, name_of
from graphpdl.ops.epilogue import ACTIVATIONS
from graphpdl.runtime.torch_private import tree_leaves

_RANK = 4
_BIASES = ("gate_up_bias", "down_bias")
_CLAMPING = {"swiglu_alpha": 1.0, "swiglu_beta": 0.0, "swiglu_limit": None}
_ADOPTED = ("x", "router", "gate_up", "down", "activation", "ids", "weights", *_BIASES, *_CLAMPING)
_BLANKS = frozenset({"empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"})
_PLACING = _BLANKS | frozenset(
    {"index", "index_select", "gather", "index_copy", "index_put", "index_add", "scatter"}
    | {"scatter_add", "masked_fill", "where", "clone", "_to_copy", "repeat", "histc"}
)
"""They move floats about by integers, and never look at a float's value."""
_UNUSUAL = "the block around it is not a top-k, two products of experts and a weighted sum"


@dataclass(frozen=True)
class _Product:
    """Each row of `x` times one matrix of `stack`, which is [experts, outputs, inputs]."""

    node: Node
    x: Node
    stack: Node
    choice: Node
    """Each row's expert, or with `grouped` the row at which each expert's end."""
    grouped: bool


class _Sketch:
    """A stack of random matrices of low rank."""

    def __init__(self, shape: torch.Size, seed: int) -> None:
        random = torch.Generator().manual_seed(seed)
        self._middle, self._left, self._right = (
            torch.randn(size, _RANK, dtype=torch.float64, generator=random) for size in shape
        )

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        inner = x.reshape(len(experts), -1) @ self._right / len(self._right) ** 0.5
        return (inner * self._middle[experts]) @ self._left.T


def find(fuser: Fuser) -> None:
    traced = fuser.traced
    products: list[_Product] = []
    for node in traced.nodes():
        if (given := traced_call(traced, node, "moe", _ADOPTED)) is not None:
            _adopt(fuser, node, given)
        elif (product := _product(traced, node)) is not None:
            traced.refuse(node, _UNUSUAL)
            products.append(product)
    for first, second in itertools.pairwise(products):
        if first.node in traced.facts and (now := _product(traced, first.node)) is not None:
            _match(fuser, now, second)


def _adopt(fuser: Fuser, node: Node, given: dict[str, Any]) -> None:
    traced = fuser.traced
    gate_up, down = (matrix_of(traced, given, name) for name in ("gate_up", "down"))
    biases = {key: given[key] for key in _BIASES if given.get(key) is not None}
    clamping = {key: given[key] for key, off in _CLAMPING.items() if given.get(key, off) != off}
    if gate_up and down and given["router"] is None and all(map(traced.is_stable, biases.values())):
        operands = {key: traced.origin(given[key]) for key in ("x", "ids", "weights")}
        stacks = {"gate_up": gate_up, "down": down, "activation": given["activation"]}
        fuser.fuse(node, calls.moe, **operands, **stacks, **biases, **clamping)


def _product(traced: Traced, node: Node) -> _Product | None:
    if traced.names(node) == ["_grouped_mm"]:
        return _grouped_product(traced, node)
    if traced.names(node) == ["bmm"] and name_of(node) in ("bmm", "matmul") and not node.kwargs:
        return _gathered_product(traced, node, False) or _gathered_product(traced, node, True)
    return None


def _grouped_product(traced: Traced, node: Node) -> _Product | None:
    given = bound(node, "input", "mat2", "offs", "bias")
    stack, x = _stack(traced, given.get("mat2"), transposed=True), traced.tensor(given.get("input"))
    if stack is None and _stack(traced, given.get("mat2"), transposed=False) is not None:
        traced.refuse(node, "its weights do not lie in memory as [experts, outputs, inputs]")
    if stack is None or x is None or x.dim() != 2 or given.get("bias") is not None:
        return None
    return _Product(node, given["input"], stack, given["offs"], True)


def _gathered_product(traced: Traced, node: Node, transposed: bool) -> _Product | None:
    """`stack[ids] @ columns`, or `rows @ stack[ids].mT`."""
    operands: Any = node.args[::-1] if transposed else node.args
    (weight, x), gather = operands, traced.root(operands[0])
    if name_of(gather) != "getitem" or traced.facts[gather].views or traced.writers(gather):
        return None
    source, ids = bound(gather, "source", "ids").values()
    stack, chosen = _stack(traced, source, False), traced.tensor(ids, torch.int64)
    if stack is None or chosen is None or chosen.dim() != 1 or traced.value(weight).dim() != 3:
        return None
    whole, matrix = traced.value(gather), traced.value(weight)
    if layout_of(matrix.mT if transposed else matrix) != layout_of(whole):
        return None
    is_one_each = traced.value(x).numel() == len(chosen) * whole.shape[2]
    return _Product(node, x, stack, ids, False) if is_one_each else None


def _stack(traced: Traced, node: Any, transposed: bool) -> Node | None:
    """The input that it is, or is the transpose of."""
    value = traced.tensor(node, torch.bfloat16)
    if value is None or value.dim() != 3 or not traced.is_stable(node):
        return None
    root, value = traced.root(node), value.mT if transposed else value
    whole = traced.value(root)
    is_same = (value.shape, value.dtype) == (whole.shape, whole.dtype)
    return root if is_same and value.is_contiguous() and whole.is_contiguous() else None


def _is_plumbing(traced: Traced, node: Node) -> bool:
    """Analytic in its floats, and anything in its integers."""
    if is_analytic(traced, node):
        return True
    met = tree_leaves([traced.value(each) for each in (node, *node.all_input_nodes)])
    floats = [each for each in met if torch.is_tensor(each) and each.is_floating_point()]
    if not is_runnable(traced, node) or any(
        each.dtype == torch.float16 or each.itemsize == 1 for each in floats
    ):
        return False
    names, result = set(traced.names(node)), traced.tensor(node)
    if not floats:
        return True
    if result is not None and result.is_floating_point():
        return names <= _PLACING
    # On a CPU the tokens of each expert are counted in floats.
    return "cumsum" in names and traced.names(node.all_input_nodes[0]) == ["histc"]


def _match(fuser: Fuser, first: _Product, second: _Product) -> None:
    traced = fuser.traced
    experts, _, hidden = traced.value(first.stack).shape
    if (ids := _chosen_ids(traced, first.choice, experts)) is None:
        return
    choices, steps = traced.value(ids).shape, {first.node: first, second.node: second}
    size = choices[:-1].numel() * hidden
    stacks = {n for p in steps.values() for n in p.node.all_input_nodes if n not in (p.x, p.choice)}

    def admits(node: Node, _: object) -> bool:
        return node in steps or _is_plumbing(traced, node)

    routed, results = set(downstream([ids], admits)), downstream([first.node], admits)

    def is_operand(node: Node) -> bool:
        """The block's input, or its routing weights."""
        value = traced.tensor(node)
        if value is None or not value.is_floating_point() or node in results:
            return False
        if traced.origin(node) is not node or _BLANKS.issuperset(traced.names(node) or ["view"]):
            return False
        return value.shape == choices or (value.numel() == size and node not in routed)

    def holds(node: Node) -> bool:
        is_leaf = node is ids or node in stacks or (node not in steps and is_operand(node))
        return not is_leaf and admits(node, None)

    for end in results:
        value = traced.tensor(end, torch.bfloat16)
        if end < second.node or value is None or value.numel() != size or traced.is_view(end):
            continue
        region = Region.of(traced, [end, first.choice, second.choice], holds)
        operands = [each for each in region.leaves if each is not ids and each not in stacks]
        if len(operands) != 2 or any(traced.tensor(each) is None for each in operands):
            continue
        x, weights = sorted(operands, key=lambda node: traced.value(node).shape == choices)
        if traced.value(x).numel() != size or traced.value(weights).shape != choices:
            continue
        block = _Block(region, x, ids, weights, first, second)
        activation = fuser.verdicts.of(region, [x, ids, weights, *steps], block.activation)
        inner = [first.node, *(each for each in region.nodes if each in results)]
        if activation and region.is_private(inner) and region.can_wait_for(end):
            matrices = {
                "gate_up": (first.stack, None, "bf16"),
                "down": (second.stack, None, "bf16"),
            }
            routing = {"ids": ids, "weights": weights, "activation": activation}
            if not fuser.fuse(end, calls.moe, first.node, x=x, **matrices, **routing):
                traced.refuse(first.node, traced.facts[end].refusal or _UNUSUAL)
            return


def _chosen_ids(traced: Traced, choice: Node, experts: int) -> Node | None:
    """The indices of the top-k that it follows from, which therefore name experts."""
    region = Region.of(traced, [choice], lambda node: _is_plumbing(traced, node))
    for top in map(traced.root, region.leaves):
        if traced.names(top) == ["topk"]:
            scores, _, *axis = traced.facts[top].work[0].args[:3]
            is_last = axis in ([], [-1], [scores.dim() - 1]) and scores.shape[-1] == experts
            found = [each for each in top.users if traced.tensor(each, torch.int64) is not None]
            return found[0] if is_last and len(found) == 1 else None
    return None


@dataclass(frozen=True)
class _Block:
    region: Region
    x: Node
    ids: Node
    weights: Node
    first: _Product
    second: _Product

    def activation(self) -> str | None:
        """The one with which `moe` computes the region, if there is one."""
        traced, steps = self.region.traced, (self.first, self.second)
        shapes = [traced.value(each.stack).shape for each in steps]
        gate_up, down = sketches = [_Sketch(shape, seed) for seed, shape in enumerate(shapes)]
        stand_ins = {p.node: _stand_in(traced, p, s) for p, s in zip(steps, sketches, strict=True)}
        names = [n for n, each in ACTIVATIONS.items() if shapes[0][1] == each.halves * shapes[1][2]]
        routings = list(_routings(traced.value(self.ids).shape, shapes[0][0]))
        trials = [*((ids, 1.0) for ids in routings), (routings[0], LOUD)]
        for seed, (ids, magnitude) in enumerate(trials):
            drawn = self.region.draw(seed, [self.x, self.weights])
            leaves = {leaf: each * magnitude for leaf, each in drawn.items()} | {self.ids: ids}
            if (values := self.region.run(leaves, stand_ins)) is None:
                return None
            top_k, experts = ids.shape[-1], ids.flatten()
            rows = leaves[self.x].reshape(-1, shapes[0][2]).repeat_interleave(top_k, 0)
            inner, weights = gate_up(rows, experts), leaves[self.weights].reshape(-1, 1)
            each = {name: down(ACTIVATIONS[name](inner), experts) * weights for name in names}
            found = values[self.region.outputs[0]]
            names = [n for n in names if agrees(found, each[n].unflatten(0, (-1, top_k)).sum(1))]
        return next(iter(names), None)


def _routings(shape: torch.Size, experts: int) -> Iterator[Tensor]:
    tokens, top_k = shape[:-1].numel(), shape[-1]
    order = torch.randperm(experts, generator=torch.Generator().manual_seed(0))
    for start in range(0, experts, shape.numel()):
        yield order[(start + torch.arange(shape.numel())) % experts].view(shape)
    yield order[:top_k].repeat(tokens).view(shape)


def _stand_in(traced: Traced, product: _Product, sketch: _Sketch) -> StandIn:
    def stand_in(values: Values) -> Tensor:
        x, experts = values[product.x], values[product.choice]
        if product.grouped:
            experts = torch.bucketize(torch.arange(len(x)), experts.long(), right=True)
        return sketch(x, experts).view(traced.value(product.node).shape)

    return stand_in
