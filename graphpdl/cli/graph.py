"""`graphpdl graph`: a pipeline's nodes and edges, and the reason for each edge."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graphpdl as gp
from graphpdl.cli import common
from graphpdl.cli.common import many, stdout
from graphpdl.cli.terminal import as_line
from graphpdl.errors import ArgumentError

if TYPE_CHECKING:
    from graphpdl.graph.view import GraphView


def graph(
    pipeline: common.PipelineArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    kv_cache: common.KvCacheOption = "auto",
    dot: Annotated[bool, typer.Option("--dot", help="Print the graph for Graphviz.")] = False,
    pdl: common.PdlOption = True,
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    as_json: common.JsonOption = False,
) -> None:
    """Show a pipeline's nodes and edges, and why each edge is plain or programmatic."""
    if dot and as_json:
        raise ArgumentError("--dot and --json each fill stdout; choose one")
    pipe = common.open_pipeline(pipeline, dim, weights, device, seed, precision, kv_cache)
    with gp.pdl(pdl), common.progress("Building the graph"):
        view = pipe.graph()
    if dot:
        print(view.to_dot(), end="")
    elif as_json:
        common.print_json({**common.facts_of(pipe), "pdl": pdl, **view.to_dict()})
    else:
        stdout.print(common.title_of(pipe))
        stdout.print("\n".join(_lines(view)))
        print_summary(view)


def edge_counts(view: GraphView) -> list[dict[str, Any]]:
    counts = Counter((edge.kind, edge.reason) for edge in view.edges).most_common()
    return [{"kind": kind, "reason": reason, "count": count} for (kind, reason), count in counts]


def edge_lines(view: GraphView) -> list[str]:
    return ["  {count} {kind}: {reason}".format(**group) for group in edge_counts(view)]


def print_summary(view: GraphView) -> None:
    title = "Planned for Hopper, not captured" if view.planned else "Captured"
    stdout.print(f"{title}: {many(len(view.nodes), 'node')}, {many(len(view.edges), 'edge')}")
    for line in edge_lines(view):
        stdout.print(line)


def _lines(view: GraphView) -> list[str]:
    """A line for each edge, with its target; and one for each node that no edge enters."""
    entering: dict[int, list[str]] = {}
    for edge in view.edges:
        described = f"<- {edge.source.index:<4} {edge.kind}: {edge.reason}"
        entering.setdefault(edge.target.index, []).append(described)
    width = max((len(as_line(node)) for node in view.nodes), default=0)
    return [
        f"{node.index:>5}  {as_line(node):<{width}}  {described}".rstrip()
        for node in view.nodes
        for described in entering.get(node.index, [""])
    ]
