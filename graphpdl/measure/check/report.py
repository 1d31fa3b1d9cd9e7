"""What `check` found, and what it could not look at."""

from dataclasses import dataclass
from typing import Any, Literal

from graphpdl.graph.view import Edge, visible

Cause = Literal["early-read", "early-write", "hoisted-load", "skipped-wait", "replays-differ"]


@dataclass(frozen=True)
class Unchecked:
    """A kernel that may start early, and was shown to be neither safe nor racy."""

    kernel: str
    edge: Edge | None
    """The programmatic edge into it; None where this graph has none, as for its first kernel."""
    reason: str

    def __str__(self) -> str:
        return f"{_place(self.kernel, self.edge)}: {self.reason}"


@dataclass(frozen=True)
class Finding:
    kernel: str
    edge: Edge | None
    cause: Cause
    message: str
    """The evidence, the likely cause and the cure."""

    def __str__(self) -> str:
        return f"{_place(self.kernel, self.edge)}: {self.message}"


@dataclass(frozen=True)
class CheckReport:
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]
    passed: tuple[str, ...]
    """The kernel of each launch that was raced on the GPU and showed no fault."""
    notes: tuple[str, ...] = ()
    """As the graph's: what `backend="graphpdl"` left to Inductor."""

    @property
    def ok(self) -> bool:
        """Whether nothing was found. That says nothing of what is `unchecked`."""
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "findings": [_as_data(finding) for finding in self.findings],
            "unchecked": [_as_data(entry) for entry in self.unchecked],
            "passed": list(self.passed),
            **({"notes": list(self.notes)} if self.notes else {}),
        }

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        kernels_by_reason: dict[str, list[str]] = {}
        for entry in self.unchecked:
            kernels_by_reason.setdefault(entry.reason, []).append(entry.kernel)
        lines = [f"race: {finding}" for finding in self.findings]
        lines += [
            f"unchecked: {', '.join(dict.fromkeys(kernels))}: {reason}"
            for reason, kernels in kernels_by_reason.items()
        ]
        lines += [f"note: {visible(note)}" for note in self.notes]
        counts = len(self.passed), len(self.findings), len(self.unchecked)
        return "\n".join([*lines, "launches: {} passed, {} racy, {} unchecked".format(*counts)])


def _place(kernel: str, edge: Edge | None) -> str:
    if edge is None:
        return kernel
    source, target = edge.source, edge.target
    return f"{kernel}, on the edge #{source.index} {source} -> #{target.index} {target}"


def _as_data(entry: Finding | Unchecked) -> dict[str, Any]:
    edge = entry.edge
    ends = edge and {
        side: {"index": node.index, "name": node.name, "label": node.label}
        for side, node in (("source", edge.source), ("target", edge.target))
    }
    return {**vars(entry), "edge": ends}
