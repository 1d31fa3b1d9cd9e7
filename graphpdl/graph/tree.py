"""Nested arguments and results, as a flat list of leaves and a hashable outline."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch.utils import _pytree

Test = Callable[[Any], bool]


@dataclass(frozen=True)
class Branch:
    kind: type
    keys: str
    children: tuple["Branch | None", ...]
    """None stands for a leaf."""
    build: Callable[[list[Any]], Any] = field(compare=False)


def flatten(value: Any, leaves: list[Any], is_leaf: Test, is_record: Test) -> Branch | None:
    """Append the leaves of `value`, and return its outline.

    Containers are those that torch knows, dataclasses, and objects that pass `is_record`.
    """
    opened = None if is_leaf(value) else _open(value, is_record)
    if opened is None:
        leaves.append(value)
        return None
    children, keys, build = opened
    outlines = tuple(flatten(child, leaves, is_leaf, is_record) for child in children)
    return Branch(type(value), repr(keys), outlines, build)


def rebuild(outline: Branch | None, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    return outline.build([rebuild(child, leaves) for child in outline.children])


def _open(value: Any, is_record: Test) -> tuple[list[Any], Any, Callable[[list[Any]], Any]] | None:
    if node := _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value)):
        children, context = node.flatten_fn(value)
        return children, context, lambda items: node.unflatten_fn(items, context)
    if hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace) or is_record(value)):
        names = list(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
    else:
        return None
    kind: Any = type(value)

    def build(items: list[Any]) -> Any:
        record = kind.__new__(kind)
        for name, item in zip(names, items, strict=True):
            object.__setattr__(record, name, item)
        return record

    return [getattr(value, name) for name in names], names, build
