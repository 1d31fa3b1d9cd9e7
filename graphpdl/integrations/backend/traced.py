"""Dynamo's graph, with what each node computes, reads and writes.

The facts come from running each node on fake tensors and watching the ATen ops that it calls, so
they do not depend on how the user spelt it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from graphpdl.runtime.torch_private import (
    DispatchMode,
    fake_mode,
    tree_leaves,
    written_arguments,
)

Storage = torch.UntypedStorage


class UnsupportedError(Exception):
    """The graph holds something whose effects cannot be followed. The message says what."""


class AtenCall(NamedTuple):
    name: str
    """Without the underscore that ends an in-place op's."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Facts:
    value: Any
    work: list[AtenCall] = field(default_factory=list)
    """The ops that are not views."""
    views: set[str] = field(default_factory=set)
    writes: set[Storage] = field(default_factory=set)
    ordered: bool = False
    """It has an effect that no tensor shows, as a random draw and an assertion do."""
    direct: bool = False
    """It is called as it stands, and is not compiled."""
    trace: str = ""
    """The stack that it came from."""
    refusal: str | None = None
    """Why it was not fused."""


class Traced:
    def __init__(self, graph: fx.Graph, inputs: Iterable[Any]) -> None:
        self.graph, self.mode = graph, fake_mode()
        self.facts: dict[Node, Facts] = {}
        self.constants: dict[str, Tensor] = {}
        self._writers: dict[Storage, list[Node]] = defaultdict(list)
        given = iter(inputs)
        for node in graph.nodes:
            if node.op == "placeholder":
                value = next(given)
                self.facts[node] = Facts(self._fake(value) if torch.is_tensor(value) else value)
            elif node.op == "output":
                self.facts[node], self.output = Facts(None, ordered=True), node
            else:
                self._observe(node, node.meta.get("stack_trace") or "")

    def nodes(self) -> Iterator[Node]:
        """In order, without those that are erased on the way."""
        return (node for node in list(self.graph.nodes) if node in self.facts)

    def calling(self, *targets: object) -> Iterator[Node]:
        return (node for node in self.nodes() if node.target in targets)

    def value(self, node: Any) -> Any:
        return self.facts[node].value

    def tensor(self, node: Any, dtype: torch.dtype | None = None) -> Tensor | None:
        """An argument's fake value, if it is a tensor of that dtype."""
        value = self.value(node) if isinstance(node, Node) else None
        return value if isinstance(value, Tensor) and dtype in (None, value.dtype) else None

    def names(self, node: Node) -> list[str]:
        return [call.name for call in self.facts[node].work]

    def storages(self, node: Node) -> set[Storage]:
        return {each.untyped_storage() for each in _tensors(self.value(node))}

    def reads(self, node: Node) -> set[Storage]:
        """With what it writes. A view reads nothing."""
        inputs = () if self.is_view(node) else node.all_input_nodes
        return set().union(*map(self.storages, inputs))

    def is_view(self, node: Node) -> bool:
        facts = self.facts[node]
        return bool(node.all_input_nodes) and not (facts.work or facts.ordered or facts.direct)

    def is_pure(self, node: Node) -> bool:
        return not (self.facts[node].writes or self.facts[node].ordered)

    def writers(self, node: Node) -> list[Node]:
        """The nodes that write to its memory, in order."""
        return sorted({writer for key in self.storages(node) for writer in self._writers[key]})

    def is_written(self, node: Node, after: Node, before: Node) -> bool:
        return any(after < writer < before for writer in self.writers(node))

    def root(self, node: Node) -> Node:
        """What it is a view of."""
        while (base := self._base(node)) is not None:
            node = base
        return node

    def origin(self, node: Node) -> Node:
        """The first node that has the same elements in the same order, in any shape."""
        while (base := self._base(node)) is not None and self.is_view(node):
            if not is_reshaped(self.value(node), self.value(base)):
                break
            node = base
        return node

    def aliases(self, node: Node) -> list[Node]:
        """Its root, and every view of that."""
        own, found = self.storages(node), [self.root(node)]
        for each in found:
            found += [
                user for user in each.users if own & self.storages(user) and user not in found
            ]
        return found

    def is_returned(self, node: Node) -> bool:
        return self.output in self.consumers(self.root(node))

    def is_stable(self, node: Any) -> bool:
        """Whether it is an input of the graph, or a view of one, that no node writes."""
        if self.tensor(node) is None:
            return False
        return self.root(node).op == "placeholder" and not self.writers(node)

    def consumers(self, node: Node) -> set[Node]:
        """The users of it and of its views, other than those views."""
        found = (self.consumers(user) if self.is_view(user) else {user} for user in node.users)
        return set().union(*found)

    def emit(self, before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Add a node of torch code."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        self._observe(node, self.facts[before].trace)
        return node

    def place(self, before: Node, facts: Facts, target: Callable[..., Any], **kwargs: Any) -> Node:
        """Add a node whose facts are known."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, (), kwargs)
        self._note(node, facts)
        return node

    def constant(self, before: Node, name: str, make: Callable[[], Tensor]) -> Node:
        """A tensor that is made now. `name` says all that its values depend on."""
        if name not in self.constants:
            self.constants[name] = make()
        with self.graph.inserting_before(before):
            node = self.graph.create_node("get_attr", name)
        self._note(node, Facts(self._fake(self.constants[name])))
        return node

    def replace(self, old: Node, new: Node) -> None:
        self.redirect(old, new, [user for user in old.users if user is not new])
        self.erase(old)

    def redirect(self, old: Node, new: Node, users: list[Node]) -> None:
        """Give them `new` for `old`. Views among them, and writes, move to its memory."""
        for user in users:
            user.replace_input_with(old, new)
        moving = list(users) if self.storages(old) != self.storages(new) else []
        while moving:
            node = moving.pop()
            facts, before = self.facts[node], self.storages(node)
            if self.is_view(node) or (facts.writes and not facts.direct):
                self._forget_writes(node)
                self._observe(node, facts.trace)
                moving += node.users if self.storages(node) != before else []

    def erase(self, node: Node) -> None:
        """Remove it, and whatever was computed only for it."""
        doomed = [node]
        while doomed:
            node = doomed.pop()
            inputs = node.all_input_nodes
            self.graph.erase_node(node)
            self._forget_writes(node)
            del self.facts[node]
            doomed += [each for each in inputs if self.is_unused(each)]

    def is_unused(self, node: Node) -> bool:
        return not node.users and node.op != "placeholder" and self.is_pure(node)

    def refuse(self, node: Node, reason: str) -> None:
        self.facts[node].refusal = reason

    def _fake(self, tensor: Tensor) -> Tensor:
        return self.mode.from_tensor(tensor, static_shapes=True)

    def _base(self, node: Node) -> Node | None:
        own = self.storages(node)
        return next((each for each in node.all_input_nodes if own & self.storages(each)), None)

    def _note(self, node: Node, facts: Facts) -> None:
        self.facts[node] = facts
        for key in facts.writes:
            self._writers[key].append(node)

    def _forget_writes(self, node: Node) -> None:
        for key in self.facts[node].writes:
            self._writers[key].remove(node)

    def _observe(self, node: Node, trace: str) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
        facts = Facts(None, trace=trace)
        with self.mode, _watching(facts, _tensors((args, kwargs))):
            facts.value = call(node, args, kwargs)
        if not (facts.work or _tensors(facts.value)):
            raise UnsupportedError(f"it calls {name_of(node)}, whose effect is not on a tensor")
        self._note(node, facts)


def call(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def bound(node: Node, *names: str) -> dict[str, Any]:
    """Its arguments by name, given the names of the positional ones."""
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def is_reshaped(a: Any, b: Any) -> bool:
    """Whether two views of one storage have the same elements in the same order."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    if (a.dtype, a.numel(), a.storage_offset()) != (b.dtype, b.numel(), b.storage_offset()):
        return False
    return (a.is_contiguous() and b.is_contiguous()) or _steps(a) == _steps(b)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] != 1]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@contextmanager
def _watching(facts: Facts, inputs: list[Tensor]) -> Iterator[None]:
    with _Watcher(facts, inputs):
        yield
    facts.writes &= {each.untyped_storage() for each in inputs}


class _Watcher(DispatchMode):
    def __init__(self, facts: Facts, inputs: list[Tensor]) -> None:
        super().__init__()
        self._facts, self._inputs = facts, inputs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = kwargs or {}, self._facts
        if func.namespace == "prim":
            return func(*args, **kwargs)
        with self:  # In inference mode `linear`, `to` and their like come whole.
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result, name = func(*args, **kwargs), func.overloadpacket.__name__.removesuffix("_")
        if torch.Tag.inplace_view in func.tags:
            if any(args[0] is each for each in self._inputs):
                raise UnsupportedError(f"it changes a tensor's layout in place, with {name}_")
        elif (func.is_view and name != "lift_fresh") or name == "_unsafe_view":
            facts.views.add("bitcast" if func is torch.ops.aten.view.dtype else name)
        else:
            written = _tensors(written_arguments(func, args, kwargs))
            facts.work.append(AtenCall(name, args, kwargs, result))
            facts.writes |= {each.untyped_storage() for each in written}
            facts.ordered |= _has_hidden_effect(func, name, bool(written or _tensors(result)))
        return result


def _has_hidden_effect(func: Any, name: str, has_result: bool) -> bool:
    if func.namespace not in ("aten", "graphpdl") or not has_result:
        return True
    # A batch norm's schema does not say that it updates its statistics.
    return torch.Tag.nondeterministic_seeded in func.tags or "batch_norm" in name
