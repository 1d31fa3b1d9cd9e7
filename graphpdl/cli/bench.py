"""`graphpdl bench`."""

import gc
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from graphpdl.cli import common, inputs, job
from graphpdl.cli.common import Subject, many, progress, stdout
from graphpdl.cli.graph import edge_lines
from graphpdl.cli.terminal import as_line
from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.measure import regression
from graphpdl.measure import sweep as sweeps
from graphpdl.runtime.files import PICTURES, require_writable, same_file, write_whole

_REGRESSED = 1

Report = tuple[dict[str, Any], str]
"""One point, for JSON and in words."""


def bench(
    pipeline: common.StepArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    kv_cache: common.KvCacheOption = "auto",
    sweep: Annotated[
        str | None, Option(metavar="NAME=SIZES", help="Measure each size, as in tokens=1,2,4.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the sweep as .png, .svg or .pdf.")
    ] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Save the result as .json.")] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Exit with 1 if slower than this saved result.")
    ] = None,
    tolerance: Annotated[
        float, Option(metavar="PERCENT", help="The slowdown that always passes.")
    ] = 2,
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    as_json: common.JsonOption = False,
) -> None:
    """Time replays with plain and with programmatic edges, against the GPU's read ceiling."""
    swept, cases = _cases(sweep, dim or [])
    needs_times = "--plot" if plot else "--save" if save else "--baseline" if baseline else None
    if not job.is_first():
        plot = save = baseline = None
    _check_options(swept, plot, save, tolerance)
    saved = regression.read_baseline(baseline) if baseline else None
    outputs = {"--plot": plot, "--save": save}
    read = inputs.of_pipeline(pipeline) + inputs.of_checkpoint(weights, plot, save)
    updating = bool(save and baseline and same_file(save, baseline))
    if baseline and not updating:
        read.append((baseline, "the baseline"))
    inputs.require_apart(outputs, read)
    if saved and updating and not _covers(saved, swept, cases):
        raise _losing_points(baseline)

    reports = []
    for dims in cases:
        gc.collect()  # So that the weights of two sizes are never held at once.
        subject = common.open_step(pipeline, dims, weights, device, seed, precision, kv_cache)
        inputs.require_apart(outputs, read)  # Only now is it known what a function reads.
        reports.append(_report(subject, needs_times))
        del subject
    points = [{**point, "precision": precision, "kv_cache": kv_cache} for point, _ in reports]
    document = {"sweep": swept, "points": points} if swept else points[0]
    text = "\n\n".join(words for _, words in reports)
    if swept and points[0]["replayed"]:
        text = (
            f"{as_line(points[0]['name'])} on {points[0]['gpu']}\n\n{sweeps.table(swept, points)}"
        )
    if not as_json:
        stdout.print(text)

    if plot and swept:
        write_whole(plot, sweeps.picture(swept, points, plot.suffix))
    changes = regression.compare(points, saved, tolerance / 100) if saved else []
    regressed = any(change.regressed for change in changes)
    if saved and updating and not regression.covers(points, saved):
        raise _losing_points(baseline)
    if save and not (regressed and updating):
        write_whole(save, f"{common.json_of(document)}\n".encode())
    if as_json:
        verdict = {"regressed": regressed, "changes": [asdict(change) for change in changes]}
        common.print_json(document | verdict if saved else document)
    elif saved:
        stdout.print(f"\nAgainst {baseline}:\n{_changes_in_words(swept, points, changes)}")
    if regressed:
        raise typer.Exit(_REGRESSED)


def _cases(sweep: str | None, dim: list[str]) -> tuple[str | None, list[list[str]]]:
    """The swept dim, and the `--dim` options of each point."""
    if sweep is None:
        return None, [dim]
    ((name, sizes),) = common.parse_dims([sweep], "--sweep").items()
    if name in common.parse_dims(dim):
        raise ArgumentError(f"both --sweep and --dim give {name!r}; keep one")
    distinct = sorted({*sizes} if isinstance(sizes, list) else {sizes})
    return name, [[*dim, f"{name}={size}"] for size in distinct]


def _check_options(
    swept: str | None, plot: Path | None, save: Path | None, tolerance: float
) -> None:
    if not 0 <= tolerance < math.inf:
        raise ArgumentError(f"--tolerance is {tolerance}; expected a percentage from 0 up")
    if plot and not swept:
        raise ArgumentError("--plot draws a sweep; add one, such as --sweep tokens=1,2,4")
    require_writable(plot, PICTURES)
    require_writable(save, [".json"])


def _covers(saved: Sequence[regression.Point], swept: str | None, cases: list[list[str]]) -> bool:
    """Whether each saved point may be among those measured, as far as the options tell."""
    if swept is None or len(saved) > len(cases):
        return len(saved) <= len(cases)
    sizes = [common.parse_dims(case)[swept] for case in cases]
    return all(point["dims"].get(swept) in sizes for point in saved)


def _losing_points(baseline: Path | None) -> ArgumentError:
    return ArgumentError(
        f"--save would replace the baseline {baseline}, and lose points that this run does not "
        "measure; repeat its options, or choose another name"
    )


def _report(subject: Subject, needs_times: str | None) -> Report:
    if subject.on_gpu:
        return _measure(subject)
    if needs_times:
        raise DeviceError(f"{needs_times} needs replay times, and a CPU has none; run on a GPU")
    return _plan(subject)


def _measure(subject: Subject) -> Report:
    from graphpdl.measure.latency import measure

    with progress(f"Compiling and measuring {_title(subject)}"):
        found = measure(subject.step, *subject.args, **subject.kwargs)
    point = {**_identity(subject), "replayed": True, **found.to_dict()}
    return point, f"{_title(subject)}\n\n{found}"


def _plan(subject: Subject) -> Report:
    """Without a GPU: run the references once, and show the edges that Hopper would get."""
    from graphpdl.runtime.flag import pdl

    kwargs = {name: value for name, value in subject.kwargs.items() if name != "reset"}
    with progress("Running the references"), pdl(True):
        subject.step(*subject.args, **kwargs)
        graph = None if subject.pipeline is None else subject.pipeline.graph()
    lines = [_title(subject), "", "The torch references ran once, on the CPU."]
    if graph is not None:
        size = f"{many(len(graph.nodes), 'kernel')}, {many(len(graph.edges), 'edge')}"
        lines.append(f"Planned for Hopper: {size}")
        lines += edge_lines(graph)
    lines.append("Nothing was replayed, so there is no latency to show. That takes a GPU.")
    planned = None if graph is None else graph.to_dict()
    return {**_identity(subject), "replayed": False, "graph": planned}, "\n".join(lines)


def _changes_in_words(
    swept: str | None, points: Sequence[regression.Point], changes: Sequence[regression.Change]
) -> str:
    lines = []
    for point in points:
        where = f"{swept}={point['dims'][swept]} " if swept else ""
        own = [f"  {where}{change}" for change in changes if change.dims == point["dims"]]
        lines += own or [f"  {where}is not in the baseline"]
    return "\n".join(lines)


def _identity(subject: Subject) -> dict[str, object]:
    return {"name": subject.name, "ranks": job.size(), "dims": subject.dims}


def _title(subject: Subject) -> str:
    sizes = (f"{name}={size}" for name, size in subject.dims.items())
    return " ".join([as_line(subject.name), *sizes]) + common.rank_in_words()
