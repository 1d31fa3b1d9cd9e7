"""Finds out what a part of the graph computes, by running it on random float64 values.

A part may hold only analytic ops, so two that agree at random points agree everywhere. Agreeing
has a tolerance, so the points have several magnitudes. Whatever could hide a case that they miss,
such as a clamp, a comparison or a cast to float16, is not probed at all. Casts between bfloat16 and
wider floats count as rounding, and are left out.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from graphpdl.integrations.backend.traced import Traced, call, layout_of
from graphpdl.runtime.torch_private import DispatchMode, tree_leaves

T = TypeVar("T")
Values = dict[Node, Any]
StandIn = Callable[[Values], Tensor]

MOST_ELEMENTS = 1 << 21
"""Of a tensor that is probed: a few hundred rows of a large model."""

LOUD = 1e9
"""A magnitude at which any soft cap shows."""

REDUCTIONS = frozenset(
    {"mean", "sum", "var", "std", "var_mean", "linalg_vector_norm", "native_layer_norm"}
    | {"_fused_rms_norm"}
)
MOVES = frozenset({"_to_copy", "clone", "cat", "stack", "flip", "roll", "repeat", "complex"})
_ANALYTIC = REDUCTIONS | MOVES | frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal", "addcmul"}
    | {"exp", "erf", "tanh", "sigmoid", "silu", "gelu", "sin", "cos", "polar"}
)  # fmt: skip
_OPAQUE_VIEWS = frozenset({"bitcast", "as_strided"})
_WIDE = {
    **dict.fromkeys((torch.bfloat16, torch.float32, torch.float64), torch.float64),
    **dict.fromkeys((torch.complex64, torch.complex128), torch.complex128),
}
_TOLERANCE = 1e-6  # Code spells constants such as sqrt(2 / pi) to eight digits or so.


def is_analytic(traced: Traced, node: Node, also: Iterable[str] = ()) -> bool:
    """Whether it may be probed. `also` names more ops, which the caller answers for."""
    facts = traced.facts[node]
    if not is_runnable(traced, node) or not set(traced.names(node)) <= _ANALYTIC.union(also):
        return False
    if any(each.kwargs.get("rounding_mode") for each in facts.work):
        return False
    met = [facts.value, *map(traced.value, node.all_input_nodes), *(c.result for c in facts.work)]
    tensors = [each for each in tree_leaves(met) if isinstance(each, Tensor)]
    return bool(node.all_input_nodes) and all(each.dtype in _WIDE for each in tensors)


def is_wide(value: Any) -> bool:
    """Whether it is a tensor that a probe holds in float64."""
    return isinstance(value, Tensor) and value.dtype in _WIDE


def is_runnable(traced: Traced, node: Node) -> bool:
    """Whether it is pure torch code of a size that can be probed."""
    facts = traced.facts[node]
    if node.op not in ("call_function", "call_method") or facts.direct or not traced.is_pure(node):
        return False
    if facts.views & _OPAQUE_VIEWS or traced.writers(node):
        return False
    met = tree_leaves([facts.value, *map(traced.value, node.all_input_nodes)])
    return all(0 < each.numel() <= MOST_ELEMENTS for each in met if isinstance(each, Tensor))


def downstream(sources: Iterable[Node], admits: Callable[[Node, set[Node]], bool]) -> list[Node]:
    """In order, the nodes that follow from `sources`. `admits` is also given those found so far."""
    found = set(sources)
    waiting, result = {user for each in found for user in each.users}, []
    while waiting:
        node = min(waiting)
        waiting.remove(node)
        if node not in found and admits(node, found):
            found.add(node)
            result.append(node)
            waiting.update(node.users)
    return result


@dataclass(frozen=True, eq=False)
class Region:
    """The nodes that compute `outputs` from `leaves`."""

    traced: Traced
    outputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    leaves: tuple[Node, ...]

    @classmethod
    def of(cls, traced: Traced, outputs: Sequence[Node], holds: Callable[[Node], bool]) -> "Region":
        inside: set[Node] = set()
        leaves: dict[Node, None] = {}
        waiting = list(outputs)
        while waiting:
            node = waiting.pop()
            if node in inside or node in leaves:
                continue
            if holds(node):
                inside.add(node)
                waiting += node.all_input_nodes
            else:
                leaves[node] = None
        return cls(traced, tuple(outputs), tuple(sorted(inside)), tuple(leaves))

    def is_private(self, nodes: Iterable[Node]) -> bool:
        """Whether only the region uses these, its outputs apart."""
        inside = set(self.nodes)
        return all(node in self.outputs or set(node.users) <= inside for node in nodes)

    def can_wait_for(self, end: Node) -> bool:
        """Whether its leaves hold at `end` what its nodes read of them."""
        start = min(self.nodes, default=end)
        return not any(self.traced.is_written(leaf, start, end) for leaf in self.leaves)

    def signature(self) -> Hashable:
        """Equal for regions that do the same to their leaves, in the order of `leaves`."""
        number = {node: f"%{i}" for i, node in enumerate((*self.leaves, *self.nodes))}
        leaves = (repr(_layouts(self.traced.value(leaf))) for leaf in self.leaves)
        nodes = (
            (n.target, repr(fx.map_arg((n.args, n.kwargs), _named(number)))) for n in self.nodes
        )
        return (*leaves, *nodes, *(number[each] for each in self.outputs))

    def draw(self, seed: int = 0, leaves: Sequence[Node] = ()) -> Values:
        """Normal values for these leaves, or for all."""
        random = torch.Generator().manual_seed(seed)
        return {leaf: _noise(self.traced.value(leaf), random) for leaf in leaves or self.leaves}

    def run(self, leaves: Values, stand_ins: Mapping[Node, StandIn] = {}) -> Values | None:
        """Every node's value, or None if it cannot run in float64 on a CPU."""
        values = dict(leaves)
        try:
            for node in self.nodes:
                if node in stand_ins:
                    values[node] = stand_ins[node](values)
                    continue
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                with _Widening():
                    values[node] = call(node, args, kwargs)
        except (RuntimeError, LookupError, TypeError, AttributeError):
            return None
        return values


class Verdicts:
    """A model repeats its layers, so each kind of region is probed once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def of(self, region: Region, roles: Sequence[Node | None], find: Callable[[], T]) -> T:
        """`roles` are the nodes that `find` treats specially. Its result must name no node."""
        order = (*region.leaves, *region.nodes)
        places = tuple(order.index(each) if each in order else None for each in roles)
        key = region.signature(), places
        if key not in self._known:
            with torch.device("cpu"):
                self._known[key] = find()
        return self._known[key]


def agrees(found: Tensor, expected: Tensor, scale: Tensor | None = None) -> bool:
    """Element by element in order, relative to `scale` or else to the largest that is expected."""
    if found.numel() != expected.numel() or found.dtype != expected.dtype:
        return False
    scale = expected.abs().max() if scale is None else scale
    error = (found.reshape(expected.shape) - expected).abs()
    return bool(scale.isfinite().all() and (error <= _TOLERANCE * scale).all())


def _named(number: Mapping[Node, str]) -> Callable[[Node], Any]:
    return lambda node: number.get(node)


def _layouts(value: Any) -> list[Any]:
    return [layout_of(each) if isinstance(each, Tensor) else each for each in tree_leaves(value)]


def _noise(like: Any, random: torch.Generator) -> Any:
    if not isinstance(like, Tensor) or like.dtype not in _WIDE or like.numel() > MOST_ELEMENTS:
        return None
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    shape = [like.shape[axis] for axis in order]
    values = torch.randn(shape, dtype=_WIDE[like.dtype], generator=random, device="cpu")
    return values.permute([order.index(axis) for axis in range(like.dim())])


class _Widening(DispatchMode):
    """Keeps floats in float64 on the CPU, and fills with NaN what torch would leave unset."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [_widened(each) for each in args]
        if func is torch.ops.aten.histc.default:  # Only a GPU counts integers.
            return func(args[0].double(), *args[1:], **kwargs or {}).to(args[0].dtype)
        result = func(*args, **{key: _widened(each) for key, each in (kwargs or {}).items()})
        if "empty" in func.__name__:
            result.fill_(torch.nan if result.is_floating_point() else -(1 << 30))
        return result


def _widened(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    return _WIDE.get(argument, argument) if isinstance(argument, torch.dtype) else argument
