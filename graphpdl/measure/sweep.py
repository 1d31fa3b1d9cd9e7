"""A sweep of one dim, as a table and as a picture."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphpdl.measure.regression import MODES, Point
from graphpdl.measure.trace.timeline import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLES = {"plain": ("#7a7a7a", "s"), "programmatic": ("#0b6fb8", "o")}


def table(dim: str, points: Sequence[Point]) -> str:
    rows = [[dim, "plain µs", "programmatic µs", "speed-up", "of ceiling"]]
    for point in points:
        times = [f"{point[mode]['median_us']:.1f}" for mode in MODES]
        share = point["programmatic"]["ceiling_share"]
        rest = [f"{point['speedup']:.3f}×", "-" if share is None else f"{share:.1%}"]
        rows.append([str(point["dims"][dim]), *times, *rest])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)


def picture(dim: str, points: Sequence[Point], suffix: str) -> bytes:
    """The content of a file that ends in `suffix`."""
    from matplotlib import rc_context

    from graphpdl.measure.trace.picture import PLAIN_TEXT

    content = io.BytesIO()
    with rc_context(PLAIN_TEXT):
        draw(dim, points).savefig(content, format=suffix[1:].lower())
    return content.getvalue()


def draw(dim: str, points: Sequence[Point]) -> Figure:
    """Replay times above the least that memory allows, and beside them the speed-ups."""
    from matplotlib.figure import Figure

    points = sorted(points, key=lambda point: point["dims"][dim])
    sizes = [point["dims"][dim] for point in points]
    figure = Figure(figsize=(10, 4), dpi=150, layout="constrained")
    figure.suptitle(one_line(f"{points[0]['name']} on {points[0]['gpu']}"), parse_math=False)
    times, gains = figure.subplots(1, 2, width_ratios=(3, 2))

    for mode, (colour, marker) in _STYLES.items():
        medians = [point[mode]["median_us"] for point in points]
        times.plot(sizes, medians, color=colour, marker=marker, label=f"{mode} edges")
    floor = [_least_us(point) for point in points]
    if any(floor):
        times.plot(sizes, floor, "k:", label="bytes ÷ read ceiling")
    times.set_ylabel("median replay, µs")
    times.set_ylim(0, 1.05 * times.get_ylim()[1])
    times.legend(frameon=False)

    colour, marker = _STYLES["programmatic"]
    gains.plot(sizes, [point["speedup"] for point in points], color=colour, marker=marker)
    lows, highs = zip(*(point["speedup_interval"] for point in points), strict=True)
    gains.vlines(sizes, lows, highs, color=colour)
    gains.axhline(1, color=_STYLES["plain"][0])
    gains.set_ylabel("speed-up, with its 95% interval")

    for axes in (times, gains):
        if sizes[0] > 0 and sizes[-1] >= 8 * sizes[0]:
            axes.set_xscale("log", base=2)
            axes.minorticks_off()
        axes.set_xticks(sizes, [str(size) for size in sizes])
        axes.set_xlabel(dim)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _least_us(point: Point) -> float:
    nbytes = point["weight_bytes"] + point.get("cache_bytes", 0)
    return nbytes / point["ceiling_bytes_per_second"] * 1e6
