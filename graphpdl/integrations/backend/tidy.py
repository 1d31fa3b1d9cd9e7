"""Rewrites that change no value, and make a graph easier to match or cheaper to run."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend.traced import Facts, Traced, bound, layout_of, name_of
from graphpdl.runtime.torch_private import add_to_all


def tidy(traced: Traced) -> None:
    _write_to_copies(traced)
    for node in traced.nodes():
        if traced.is_unused(node):
            traced.erase(node)
        elif _changes_nothing(traced, node):
            traced.replace(node, node.all_input_nodes[0])
        elif _is_outer_product(traced, node):
            traced.replace(node, traced.emit(node, torch.mul, *node.args))
        elif node.target in (torch.rms_norm, F.rms_norm):
            _spell_epsilon(traced, node)
    _advance_counters_last(traced)
    merge_repeats(traced)


def merge_repeats(traced: Traced) -> None:
    """Compute once what every layer computes again, such as a mask."""
    seen: dict[Hashable, Node] = {}
    for node in traced.nodes():
        if node.op == "placeholder" or not traced.is_pure(node) or traced.facts[node].direct:
            continue
        if traced.is_returned(node) or not (traced.is_view(node) or _is_only_read(traced, node)):
            continue
        key = node.target, repr((node.args, node.kwargs))
        first = seen.get(key)
        inputs = () if traced.is_view(node) else node.all_input_nodes
        if first in traced.facts and not any(traced.is_written(x, first, node) for x in inputs):
            traced.replace(node, first)
        else:
            seen[key] = node


def _is_only_read(traced: Traced, node: Node) -> bool:
    """Whether nobody could tell if it shared its memory with an equal tensor."""
    return not traced.writers(node) and not traced.is_returned(node)


def _changes_nothing(traced: Traced, node: Node) -> bool:
    """As `contiguous` and `to` mostly do, and a dropout at inference."""
    source = next(iter(node.all_input_nodes), None)
    given, made = traced.tensor(source), traced.tensor(node)
    if source is None or given is None or made is None or layout_of(given) != layout_of(made):
        return False
    if traced.is_view(node):
        return given is made
    is_copy = traced.names(node) == ["clone"] and traced.facts[node].work[0].args[0] is given
    is_whole = is_copy and traced.facts[node].work[0].result is made
    return is_whole and not traced.writers(source) and _is_only_read(traced, node)


def _is_outer_product(traced: Traced, node: Node) -> bool:
    """Inductor would call cuBLAS for it, where a product fuses with its neighbours."""
    if traced.names(node) not in (["bmm"], ["mm"]) or len(node.args) != 2 or node.kwargs:
        return False
    a, b = (traced.tensor(each, torch.float32) for each in node.args)
    if a is None or b is None or min(a.dim(), b.dim()) < 2 or a.shape[-1] != 1:
        return False
    is_matmul = name_of(node) in ("matmul", "bmm", "mm")
    with traced.mode:
        return is_matmul and (a * b).is_contiguous() and traced.value(node).dtype == a.dtype


def _spell_epsilon(traced: Traced, node: Node) -> None:
    """The default follows the dtype, which a probe changes."""
    given = bound(node, "input", "normalized_shape", "weight", "eps")
    if given.get("eps") is None and traced.value(node).dtype in (torch.bfloat16, torch.float32):
        operands = given["input"], given["normalized_shape"], given.get("weight")
        traced.replace(
            node, traced.emit(node, torch.rms_norm, *operands, torch.finfo(torch.float32).eps)
        )


def on_copy(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The result of the in-place method `name`, with `tensor` left as it is."""
    copy = tensor.clone()
    getattr(copy, name)(*args, **kwargs)
    return copy


def _write_to_copies(traced: Traced) -> None:
    """Make `x += y` a new tensor, where no other name for `x` is used afterwards."""
    for node in traced.nodes():
        facts = traced.facts[node]
        if not facts.writes or facts.ordered or (method := _in_place_method(node)) is None:
            continue
        target: Any = node.args[0]
        value = traced.tensor(target)
        if value is None or not value.is_contiguous() or facts.writes != traced.storages(target):
            continue
        others = [each for each in traced.aliases(target) if each < node and each is not target]
        is_seen = any(user > node for each in others for user in each.users)
        if traced.root(target).op != "placeholder" and not is_seen:
            copy = traced.emit(node, on_copy, method, *node.args, **node.kwargs)
            traced.redirect(target, copy, [user for user in target.users if user > node])
            traced.replace(node, copy)


def _in_place_method(node: Node) -> str | None:
    if isinstance(node.target, str):
        return node.target if node.target.endswith("_") else None
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    return f"__{node.target.__name__}__" if is_operator else None


def advance(counters: list[Tensor], step: int) -> None:
    add_to_all(counters, step)


def _advance_counters_last(traced: Traced) -> None:
    """A cache may count its length in each layer. One launch at the end advances them all."""
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in traced.nodes():
        if traced.facts[node].writes and _is_last_increment(traced, node):
            counter = traced.value(node.args[0])
            groups[node.args[1], counter.dtype, counter.device].append(node)
    for increments in groups.values():
        counters: list[Any] = [each.args[0] for each in increments]
        first = traced.facts[increments[0]]
        writes = set().union(*map(traced.storages, counters))
        facts = Facts(None, first.work, writes=writes, direct=True, trace=first.trace)
        traced.place(traced.output, facts, advance, counters=counters, step=increments[0].args[1])
        for increment, counter in zip(increments, counters, strict=True):
            traced.erase(increment)
            _read_in_place(traced, counter)


def _is_last_increment(traced: Traced, node: Node) -> bool:
    if traced.names(node) != ["add"] or len(node.args) != 2 or node.kwargs or node.users:
        return False
    counter, step = node.args
    value = traced.tensor(counter)
    if value is None or value.numel() != 1 or value.is_floating_point() or type(step) is not int:
        return False
    assert isinstance(counter, Node)
    if counter.op != "placeholder" or traced.writers(counter) != [node]:
        return False
    key, inputs = value.untyped_storage(), traced.graph.find_nodes(op="placeholder")
    is_alone = sum(key in traced.storages(each) for each in inputs) == 1
    return is_alone and not any(each > node for each in traced.consumers(counter))


def _read_in_place(traced: Traced, counter: Node) -> None:
    """`arange(1) + counter` is the counter, now that nothing changes it before the end."""
    for node in list(counter.users):
        others = [each for each in node.all_input_nodes if each is not counter]
        if traced.names(node) != ["add"] or len(others) != 1 or node.kwargs:
            continue
        calls, value = traced.facts[others[0]].work, traced.tensor(node)
        is_zero = [(c.name, c.args) for c in calls] in ([("arange", (1,))], [("arange", (0, 1))])
        old = traced.value(counter)
        if not is_zero or value is None or (value.dtype, value.device) != (old.dtype, old.device):
            continue
        if _is_only_read(traced, node) and not traced.writers(others[0]):
            traced.replace(node, traced.emit(node, torch.reshape, counter, tuple(value.shape)))
