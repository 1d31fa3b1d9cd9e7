"""`graphpdl check`"""

import textwrap
from typing import Annotated, Any

import typer

from graphpdl.cli import common, job

_RACE_FOUND = 1

StrictOption = Annotated[
    bool, typer.Option("--strict", help="Also fail if a kernel could not be checked.")
]


def check(
    pipeline: common.StepArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    strict: StrictOption = False,
    json: common.JsonOption = False,
) -> None:
    """Look for PDL races, in every bucket of a pipeline. Exits with 1 if there is one."""
    subject = common.open_step(pipeline, dim, weights, device, seed, precision)
    from graphpdl.measure.check import check as check_step

    target, cases = subject.pipeline or subject.step, _cases(subject)
    results = []
    with common.progress("Checking") as advance:
        for done, dims in enumerate(cases):
            advance(done, len(cases))
            results.append((dims, check_step(target, *subject.args, **(dims or subject.kwargs))))
    ok = all(report.ok and not (strict and report.unchecked) for _, report in results)
    if json and job.is_first():
        runs = [{"dims": dims, **report.to_dict()} for dims, report in results]
        common.print_json({"name": subject.name, "ok": ok, "runs": runs})
    elif job.is_first() or not ok:
        console = common.stdout if job.is_first() else common.stderr
        for dims, report in results:
            heading = " ".join([subject.name, *(f"{name}={size}" for name, size in dims.items())])
            console.print(heading + common.rank_in_words(), style="bold")
            console.print(textwrap.indent(str(report), "  "))
    if not ok:
        raise typer.Exit(_RACE_FOUND)


def _cases(subject: common.Subject) -> list[dict[str, Any]]:
    """Each bucket has kernels of its own. A step keeps the arguments that it came with."""
    dims = subject.pipeline.dims if subject.pipeline else {}
    buckets = {name: sizes for name, sizes in dims.items() if isinstance(sizes, list)}
    return [{name: size} for name, sizes in buckets.items() for size in sizes] or [{}]
