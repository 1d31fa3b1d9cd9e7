"""A static KV cache: where a step writes one position of it, and reads all of it back."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend.traced import Traced


class MismatchError(Exception):
    """Why an attention is not the one that our op computes."""


@dataclass(frozen=True)
class Cache:
    root: Node
    shape: tuple[int, ...]
    """[rows, positions, kv heads, head size], which makes each row one page."""
    strides: tuple[int, ...]
    offset: int
    """From the root's own."""
    write: Node
    index: Node
    wraps: bool
    """Whether a negative index counts from the end."""
    new: Node
    """The keys or values that are written."""
    copy: Node | None
    """What repeats the kv heads for GQA."""


def cache_of(traced: Traced, operand: Node, attention: Node) -> Cache:
    """`operand` is attention's keys or values, [rows, heads, positions, head size]."""
    root, copy = traced.root(operand), None
    read = traced.value(operand)
    offsets = [
        torch.arange(n, device="cpu") * s for n, s in zip(read.shape, read.stride(), strict=True)
    ]
    if traced.names(root) == ["clone"] and len(root.all_input_nodes) == 1:
        (clone,) = traced.facts[root].work
        offsets, read = _before_copy(read, clone.result, clone.args[0]), clone.args[0]
        root, copy = traced.root(root.all_input_nodes[0]), root
    if root.op != "placeholder":
        raise MismatchError("its keys and values are not a static cache that the step is given")
    for write in reversed(traced.writers(root)):
        if write < (copy or attention) and _may_start_at(traced, write, read.storage_offset()):
            break
    else:
        raise MismatchError("the step does not write to its cache first")
    target, axis, index, new = _written(traced, write)
    batch, heads, size = (each for each in range(4) if each != axis)
    order = batch, axis, heads, size
    shape, strides = (tuple(each[i] for i in order) for each in (target.shape, target.stride()))
    _require_same_elements(offsets, shape, strides)
    offset = target.storage_offset() - traced.value(root).storage_offset()
    wraps = traced.names(write) == ["index_put"]
    return Cache(root, shape, strides, offset, write, index, wraps, new, copy)


def strided(root: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
    return root.as_strided(shape, strides, root.storage_offset() + offset)


def _may_start_at(traced: Traced, write: Node, offset: int) -> bool:
    targets = [call.args[0] for call in traced.facts[write].work[-1:]]
    return all(not torch.is_tensor(each) or each.storage_offset() == offset for each in targets)


def _before_copy(read: Tensor, copy: Tensor, source: Tensor) -> list[Tensor]:
    """Along each axis of `read`, a view of `copy`, the offsets of its elements in `source`."""
    axes = sorted(zip(copy.stride(), copy.shape, source.stride(), strict=True), reverse=True)
    offsets = []
    for size, stride in zip(read.shape, read.stride(), strict=True):
        own = [axis for axis in axes if axis[1] > 1 and stride <= axis[0] < stride * size]
        is_whole = math.prod(axis[1] for axis in own) == size and (not own or own[-1][0] == stride)
        if not is_whole or read.numel() != copy.numel() or read.storage_offset():
            raise MismatchError("it reads a rearranged copy of its cache")
        along = torch.zeros(1, dtype=torch.int64, device="cpu")
        for _, count, step in own:
            along = (along[:, None] + torch.arange(count, device="cpu") * step).flatten()
        offsets.append(along)
    return offsets


def _written(traced: Traced, write: Node) -> tuple[Tensor, int, Node, Node]:
    """The view that is written, its axis of positions, the position and the new values."""
    unusual = MismatchError("its cache is not written at one position that a tensor gives")
    names, work = traced.names(write), traced.facts[write].work
    if traced.facts[write].direct:
        raise MismatchError("an earlier attention has written its cache")
    if names == ["index_copy"]:
        target, axis, position, values = work[0].args
    elif names == ["index_put"] and not any(work[0].args[3:]) and not work[0].kwargs:
        target, indices, values = work[0].args[:3]
        axis, position = len(indices) - 1, indices[-1]
        if any(each is not None for each in indices[:-1]):
            raise unusual
    else:
        raise unusual
    others = [
        each
        for each in write.all_input_nodes
        if not traced.storages(each) & traced.facts[write].writes
    ]
    if target.dim() != 4 or len(others) != 2 or position.shape != (1,):
        raise unusual
    index, new = sorted(others, key=lambda each: traced.value(each).is_floating_point())
    is_whole = values.numel() == traced.value(new).numel() == target.numel() // target.shape[axis]
    if not is_whole or traced.value(index).dtype not in (torch.int32, torch.int64):
        raise unusual
    return target, axis % 4, index, new


def _require_same_elements(offsets: list[Tensor], shape: Any, strides: Any) -> None:
    """Each head must read all positions of its own kv head, in the cache as it was written."""
    rows, heads, positions, size = offsets
    group, rest = divmod(len(heads), shape[2])
    axes = (rows, positions, heads, size)
    for axis, (found, count, stride) in enumerate(zip(axes, shape, strides, strict=True)):
        expected = torch.arange(count, device="cpu") * stride
        if rest or not found.equal(expected.repeat_interleave(group if axis == 2 else 1)):
            raise MismatchError(
                "it does not read its cache whole, with each kv head's queries together"
            )
