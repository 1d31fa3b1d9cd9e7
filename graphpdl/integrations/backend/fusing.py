"""Puts calls of our ops in the place of nodes, once the op itself has accepted them."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graphpdl.errors import ArgumentError
from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.probe import Verdicts
from graphpdl.integrations.backend.traced import Facts, Storage, Traced, layout_of
from graphpdl.ops.dispatch import steered, target_of
from graphpdl.runtime.device import H100
from graphpdl.runtime.launches import Launch, recording
from graphpdl.runtime.torch_private import assert_on_device

Call = Callable[..., Tensor]


class Fuser:
    def __init__(self, traced: Traced) -> None:
        self.traced, self.verdicts = traced, Verdicts()
        self._plans: dict[Hashable, list[Launch] | str] = {}
        self._assertion: Node | None = None

    def is_ours(self, node: Any, *targets: Call) -> bool:
        """Whether it is one of these calls, or with none named any call of ours."""
        return isinstance(node, Node) and node.target in (targets or calls.ALL)

    def fuse(self, old: Node, target: Call, like: Node | None = None, /, **arguments: Any) -> bool:
        """Replace `old` by a call, which has the source line of `like`. Says whether it could."""
        value, like = self.traced.value(old), like or old
        arguments["shape"] = tuple(value.shape)
        if not value.is_contiguous() or not value.numel():
            return self.refuse(old, "its result is empty, or not contiguous")
        if (reason := self.objection(target, arguments, value.device)) is not None:
            return self.refuse(old, reason)
        facts = Facts(value, direct=True, trace=self.traced.facts[like].trace)
        self.traced.replace(old, self.traced.place(old, facts, target, **arguments))
        return True

    def extend(self, node: Node, end: Node, **more: Any) -> bool:
        """Let a call of ours do more, so that it gives the value of `end`."""
        assert callable(node.target)
        return self.fuse(end, node.target, node, **{**node.kwargs, **more})

    def refuse(self, node: Node, reason: str) -> bool:
        self.traced.refuse(node, reason)
        return False

    def objection(self, target: Call, arguments: Any, device: torch.device) -> str | None:
        plan = self.plan(target, arguments, device)
        return plan if isinstance(plan, str) else None

    def plan(self, target: Any, arguments: Any, device: torch.device) -> list[Launch] | str:
        """The launches that a call would make, or else the op's error."""
        numbers: dict[Storage, int] = {}

        def likeness(node: Node) -> Any:
            value = self.traced.value(node)
            number = numbers.setdefault(value.untyped_storage(), len(numbers))
            return layout_of(value), value.storage_offset(), number

        key = target, repr(fx.map_arg(dict(arguments), likeness))
        if key not in self._plans:
            # In a context of its own, so that no record of the caller's sees it.
            self._plans[key] = contextvars.Context().run(self._rehearse, target, arguments, device)
        return self._plans[key]

    def require_range(self, before: Node, indices: Node, size: int) -> None:
        """Torch fails on an index out of range, where our kernels would skip it."""
        traced = self.traced
        condition = traced.emit(before, in_range, indices, size)
        if self._assertion is None:  # One for all of them, so that they share a kernel.
            self._assertion = traced.emit(traced.output, assert_all, condition)
            traced.facts[self._assertion].trace = traced.facts[before].trace
        else:
            self._assertion.args += (condition,)

    def _rehearse(self, target: Call, arguments: Any, device: torch.device) -> list[Launch] | str:
        memory: dict[Storage, Tensor] = {}

        def on_meta(node: Node) -> Tensor:
            value = self.traced.value(node)
            if value.device != device:
                raise ArgumentError(f"its operands are on both {value.device} and {device}")
            storage = value.untyped_storage()
            if storage not in memory:
                memory[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
            whole = memory[storage].view(value.dtype)
            return whole.as_strided(value.shape, value.stride(), value.storage_offset())

        try:
            with steered({}, target_of(device) or H100), recording() as launches:
                target(**fx.map_arg(dict(arguments), on_meta))
        except ArgumentError as error:
            return str(error)
        return launches


def in_range(indices: Tensor, size: int) -> Tensor:
    return ((indices >= 0) & (indices < size)).all()


def assert_all(*conditions: Tensor) -> None:
    every = functools.reduce(torch.logical_and, conditions)
    assert_on_device(every, "an index is out of range: a token id, or a position past the KV cache")
