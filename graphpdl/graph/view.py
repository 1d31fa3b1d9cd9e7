"""A graph as its user sees it: nodes, edges, and the reason for each edge's kind."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphpdl.graph.edges import Kind, Link, decide
from graphpdl.runtime.device import H100
from graphpdl.runtime.flag import get_pdl
from graphpdl.runtime.launches import Launch


@dataclass(frozen=True)
class Node:
    index: int
    kind: str
    """One of "kernel", "memcpy", "memset", "event" and so on."""
    name: str
    label: str | None = None
    """The name of the pipeline step that launched it."""
    symbol: str | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    shared_bytes: int | None = None

    def __str__(self) -> str:
        return self.name if self.label in (None, self.name) else f"{self.label} ({self.name})"


@dataclass(frozen=True)
class Edge:
    source: Node
    target: Node
    kind: Kind
    reason: str


@dataclass(frozen=True)
class GraphView:
    """A snapshot: it does not follow later flips of the flag."""

    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    planned: bool
    """True if nothing was captured, and this is the graph that Hopper would get."""

    def to_dict(self) -> dict[str, Any]:
        """The graph as JSON data, in which edges give their ends by index."""
        return {
            "planned": self.planned,
            "nodes": [dataclasses.asdict(node) for node in self.nodes],
            "edges": [
                {**vars(edge), "source": edge.source.index, "target": edge.target.index}
                for edge in self.edges
            ],
        }

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with programmatic edges dashed."""
        lines = ["digraph step {", "  node [shape=box];"]
        if self.planned:
            lines.append('  label="planned for Hopper; nothing was captured";')
        lines += [f"  n{node.index} [label={_quoted(str(node))}];" for node in self.nodes]
        lines += [
            f"  n{edge.source.index} -> n{edge.target.index} "
            f"[label={_quoted(edge.kind)}, tooltip={_quoted(edge.reason)}, "
            f"style={'dashed' if edge.kind == 'programmatic' else 'solid'}];"
            for edge in self.edges
        ]
        return "\n".join([*lines, "}", ""])


def planned(launches: Sequence[Launch]) -> GraphView:
    """The chain that these launches would make on Hopper, under the current flag."""
    flag = get_pdl()
    nodes = tuple(
        Node(index, "kernel", launch.program.name, launch.label)
        for index, launch in enumerate(launches)
    )
    links = (Link("kernel", "kernel", each.program.waits, not each.pdl) for each in launches[1:])
    edges = tuple(
        Edge(source, target, *decide(link, flag, H100.capability))
        for (source, target), link in zip(itertools.pairwise(nodes), links, strict=True)
    )
    return GraphView(nodes, edges, planned=True)


def short_name(symbol: str) -> str:
    """A kernel's name without its namespaces, template arguments and parameters."""
    demangled = torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol
    name, removed = demangled.replace("(anonymous namespace)", ""), 1
    while removed:
        name, removed = re.subn(r"<[^<>]*>", "", name)
    return re.split(r"::| ", name.partition("(")[0])[-1] or symbol


def _quoted(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities inside a quoted string."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\n", "\0": ""}
    return '"' + "".join(escapes.get(character, character) for character in text) + '"'
