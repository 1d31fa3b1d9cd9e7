"""`graphpdl tune`: the fastest settings for a pipeline on this GPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphpdl.cli import common, inputs, job
from graphpdl.cli.common import stdout
from graphpdl.cli.terminal import as_line

if TYPE_CHECKING:
    from graphpdl.measure.tune import Result

OutputOption = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="The tuned pipeline. Default: NAME.tuned.yaml."),
]
BudgetOption = Annotated[
    float, typer.Option("--budget", metavar="SECONDS", help="How long to search each bucket.")
]


def tune(
    pipeline: common.PipelineArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    kv_cache: common.KvCacheOption = "auto",
    output: OutputOption = None,
    budget: BudgetOption = 30,
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    as_json: common.JsonOption = False,
) -> None:
    """Search for each step's fastest settings, and write a tuned pipeline."""
    asked = common.parse_dims(dim)
    from graphpdl.measure.tune import require_tunable, writer
    from graphpdl.measure.tune import tune as tune_bucket
    from graphpdl.pipeline.loader import locate
    from graphpdl.pipeline.pipeline import plan_of
    from graphpdl.pipeline.tuning import buckets_of
    from graphpdl.runtime.device import resolve

    common.require_pipeline(pipeline, weights)
    source, called = locate(pipeline)
    output = output or writer.default_output(source, shipped=called != pipeline)
    read = inputs.of_blocks(source) + inputs.of_checkpoint(weights, output)
    inputs.require_apart({"--output": output}, read)
    writer.require_output(source, output)
    job.join(device)
    require_tunable(resolve(device), budget)
    earlier = writer.tunings_in(output if output.exists() else source)
    pipe = common.open_pipeline(pipeline, dim, weights, device, seed, precision, kv_cache)
    plan = plan_of(pipe)
    buckets = buckets_of(plan) if plan.spec.dims.bucketed in asked else buckets_of(plan)[:1]

    results = []
    for bucket in buckets:
        with common.progress(f"Tuning bucket {bucket}") as report:
            result = tune_bucket(
                pipe, bucket, budget, earlier, lambda share: report(round(100 * share), 100)
            )
        if job.is_first():
            writer.save(source, output, result.tuning)
        results.append(result)
        if not as_json:
            stdout.print(f"{as_line(pipe.name)}, {result}\n")
    if as_json:
        found = [_facts(result) for result in results]
        common.print_json({**common.facts_of(pipe), "saved": str(output), "buckets": found})
    else:
        stdout.print(f"Saved {output}")


def _facts(result: Result) -> dict[str, Any]:
    tuning = result.tuning.to_dict()
    figures = {name: value for name, value in vars(result).items() if name != "tuning"}
    return {**{key: tuning[key] for key in ("bucket", "gpu", "steps")}, **figures}
