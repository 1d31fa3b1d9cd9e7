"""A graph as its user sees it: nodes, edges, and the reason for each edge's kind."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphpdl.graph.edges import Kind, Link, decide
from graphpdl.runtime.device import H100
from graphpdl.runtime.flag import get_pdl
from graphpdl.runtime.launches import Launch
from graphpdl.runtime.torch_private import demangle

_NOT_TEXT = ("Cc", "Cs", "Zl", "Zp")  # Controls, lone surrogates, and line and paragraph breaks.
_NOT_XML = "\ufffe\uffff"
_REORDERING = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


@dataclass(frozen=True)
class Node:
    index: int
    kind: str
    """One of "kernel", "memcpy", "memset", "event" and so on."""
    name: str
    label: str | None = None
    """The name of the pipeline step that launched it, or the source line of compiled code."""
    symbol: str | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    shared_bytes: int | None = None

    def __str__(self) -> str:
        return visible(_title(self))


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
    notes: tuple[str, ...] = ()
    """What `backend="graphpdl"` left to Inductor, where, and why."""

    def to_dict(self) -> dict[str, Any]:
        """The graph as JSON data, in which edges give their ends by index."""
        return {
            "planned": self.planned,
            "nodes": [dataclasses.asdict(node) for node in self.nodes],
            "edges": [
                {**vars(edge), "source": edge.source.index, "target": edge.target.index}
                for edge in self.edges
            ],
            **({"notes": list(self.notes)} if self.notes else {}),
        }

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with programmatic edges dashed."""
        lines = ["digraph step {", "  node [shape=box];"]
        if self.planned:
            lines.append('  label="planned for Hopper; nothing was captured";')
        elif self.notes:
            text = "\n".join(self.notes)
            lines.append(f"  label={_quoted(text)};")
        lines += [f"  n{node.index} [label={_quoted(_title(node))}];" for node in self.nodes]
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
        Node(index, launch.kind, launch.program.name, launch.label)
        for index, launch in enumerate(launches)
    )
    links = (
        Link(source.kind, target.kind, target.program.waits, not target.pdl)
        for source, target in itertools.pairwise(launches)
    )
    edges = tuple(
        Edge(source, target, *decide(link, flag, H100.capability))
        for (source, target), link in zip(itertools.pairwise(nodes), links, strict=True)
    )
    return GraphView(nodes, edges, planned=True)


def short_name(symbol: str) -> str:
    """A kernel's name without its namespaces, template arguments and parameters."""
    demangled = demangle(symbol) if symbol.startswith("_Z") else symbol
    name, removed = demangled.replace("(anonymous namespace)", ""), 1
    while removed:
        name, removed = re.subn(r"<[^<>]*>", "", name)
    return re.split(r"::| ", name.partition("(")[0])[-1] or symbol


def visible(text: str) -> str:
    return "".join(map(_visible, text))


def _title(node: Node) -> str:
    return node.name if node.label in (None, node.name) else f"{node.label} ({node.name})"


def _visible(character: str) -> str:
    """One that a terminal would obey, or a file could not hold, is spelt as Python spells it."""
    acts = (
        unicodedata.category(character) in _NOT_TEXT
        or unicodedata.bidirectional(character) in _REORDERING
        or character in _NOT_XML
    )
    return ascii(character)[1:-1] if acts else character


def _quoted(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities inside a quoted string."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\n"}
    spelt = (escapes.get(each) or _visible(each).replace("\\", "\\\\") for each in text)
    return f'"{"".join(spelt)}"'
