"""`graphpdl check`"""

import textwrap
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.console import Console

from graphpdl.cli import common, job
from graphpdl.cli.terminal import as_line

_RACE_FOUND = 1

StrictOption = Annotated[
    bool, typer.Option("--strict", help="Also fail if a kernel could not be checked.")
]


def check(
    pipeline: common.StepArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    kv_cache: common.KvCacheOption = "auto",
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    strict: StrictOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Look for PDL races, in every bucket of a pipeline. Exits with 1 if there is one."""
    subject = common.open_step(pipeline, dim, weights, device, seed, precision, kv_cache)
    from graphpdl.measure.check import check as check_step

    target, cases = subject.pipeline or subject.step, _cases(subject)
    results = []
    with common.progress("Checking") as advance:
        for done, dims in enumerate(cases):
            advance(done, len(cases))
            results.append((dims, check_step(target, *subject.args, **(dims or subject.kwargs))))
    ok = all(report.ok and not (strict and report.unchecked) for _, report in results)
    if not (ok or job.is_first()):
        _print_reports(common.stderr, subject.name, results)
    ok = job.holds_on_all(ok)
    if as_json:
        runs = [{"dims": dims, **report.to_dict()} for dims, report in results]
        common.print_json({"name": subject.name, "ok": ok, "runs": runs})
    else:
        _print_reports(common.stdout, subject.name, results)
    if not ok and job.is_first():
        raise typer.Exit(_RACE_FOUND)


def _print_reports(console: Console, name: str, results: Sequence[tuple[dict, object]]) -> None:
    for dims, report in results:
        heading = " ".join([name, *(f"{dim}={size}" for dim, size in dims.items())])
        console.print(as_line(heading) + common.rank_in_words(), style="bold")
        console.print(textwrap.indent(str(report), "  "))


def _cases(subject: common.Subject) -> list[dict[str, Any]]:
    """Each bucket has kernels of its own. A step keeps the arguments that it came with."""
    dims = subject.pipeline.dims if subject.pipeline else {}
    buckets = {name: sizes for name, sizes in dims.items() if isinstance(sizes, list)}
    return [{name: size} for name, sizes in buckets.items() for size in sizes] or [{}]
