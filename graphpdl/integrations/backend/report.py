"""What the backend made of a graph, in the user's own source lines."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from graphpdl.graph.view import visible
from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.traced import Traced, name_of

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, calls.__file__.rpartition("integrations")[0])
)
_NO_OP = "no op of graphpdl's computes it"
_PARTS = {
    "gain": "norm",
    "q_norm": "q norm",
    "k_norm": "k norm",
    "v_norm": "v norm",
    "k_equals_v": "K = V",
    "rope_cos": "RoPE",
    "k_cache": "cache write",
    "mask": "mask",
    "soft_cap": "soft cap",
    "sinks": "sinks",
    "gated": "gate",
    "router": "router",
    "router_bias": "router bias",
}


@dataclass(frozen=True)
class Fused:
    """One call of an op of graphpdl's."""

    op: str
    parts: tuple[str, ...]
    """What it does besides, such as "norm", "3 weights", "swiglu" or "residual"."""
    source: str
    """The file and the line."""

    def __str__(self) -> str:
        parts = f" with {', '.join(self.parts)}" if self.parts else ""
        return f"{_short(self.source)}: {self.op}{parts}"


@dataclass(frozen=True)
class Left:
    """One torch op that was left to Inductor, or a whole graph."""

    op: str
    reason: str
    source: str


@dataclass
class Explanation:
    """Of each graph that ran, counted once."""

    fused: list[Fused] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    def notes(self) -> list[str]:
        """One line for each source line that was left, and each reason."""
        groups: dict[tuple[str, str], Counter[str]] = {}
        for each in sorted(self.left, key=lambda each: each.reason == _NO_OP):
            groups.setdefault((each.source, each.reason), Counter())[each.op] += 1
        return [
            f"{_short(source)}: {', '.join(_counted(*each) for each in ops.items())} "
            f"left to Inductor: {reason}"
            for (source, reason), ops in groups.items()
        ]

    def __str__(self) -> str:
        fused = [_counted(str(each), count) for each, count in Counter(self.fused).items()]
        total = f"{len(self.fused)} calls of graphpdl's ops; {len(self.left)} left to Inductor"
        return "\n".join(map(visible, [*fused, *self.notes(), total]))


_listeners: ContextVar[tuple[tuple[Explanation, dict[int, Explanation]], ...]] = ContextVar(
    "listeners", default=()
)


@contextmanager
def explain() -> Iterator[Explanation]:
    """Collect what `backend="graphpdl"` made of each graph that this thread runs in the block.

    A replay of a wrapped step runs no Python, so put its first call in the block.
    """
    explanation = Explanation()
    token = _listeners.set((*_listeners.get(), (explanation, {})))
    try:
        yield explanation
    finally:
        _listeners.reset(token)


def announce(graph: Explanation) -> None:
    for explanation, seen in _listeners.get():
        if id(graph) not in seen:
            seen[id(graph)] = graph
            explanation.fused += graph.fused
            explanation.left += graph.left


def describe(traced: Traced) -> Explanation:
    explanation = Explanation()
    for node in traced.nodes():
        facts, source = traced.facts[node], source_of(traced.facts[node].trace)
        if node.target in calls.ALL:
            explanation.fused.append(Fused(*_op_and_parts(node), source))
        elif facts.work and not facts.direct:
            op = facts.work[-1].name.lstrip("_")
            explanation.left.append(Left(op, facts.refusal or _NO_OP, source))
    return explanation


def label_of(traced: Traced, node: Node) -> str:
    return _short(source_of(traced.facts[node].trace))


def source_of(trace: str) -> str:
    """The innermost frame that is neither torch's nor ours."""
    frames = _FRAME.findall(trace)
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return ":".join((own or frames or [("unknown",)])[-1])


def _op_and_parts(node: Node) -> tuple[str, tuple[str, ...]]:
    given: dict[str, Any] = {key: each for key, each in node.kwargs.items() if each is not None}
    if node.target is calls.norm:
        return "layernorm" if given.get("centered") else "rmsnorm", ()
    parts = [part for key, part in _PARTS.items() if key in given]
    if len(given.get("matrices", ())) > 1:
        parts.append(f"{len(given['matrices'])} weights")
    biases = (*given.get("biases", ()), given.get("gate_up_bias"), given.get("down_bias"))
    if any(each is not None for each in biases):
        parts.append("bias")
    if "activation" in given:
        parts.append(("clamped " if "swiglu_limit" in given else "") + given["activation"])
    parts += ["residual"] if "residual" in given and node.target is not calls.add else []
    return name_of(node), tuple(parts)


def _counted(text: str, count: int) -> str:
    return text if count == 1 else f"{text} ({count}×)"


def _short(source: str) -> str:
    return os.path.basename(source)
