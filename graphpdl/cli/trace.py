"""`graphpdl trace`."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphpdl.cli import common, inputs, job
from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.runtime.files import PICTURES, expanded, is_stream, require_writable, same_file

if TYPE_CHECKING:
    from graphpdl.measure.trace.report import Trace

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="PIPELINE",
        help="A YAML file, a shipped pipeline's name, module:function, or a saved trace (.json).",
    ),
]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="The trace. Default: NAME.trace.json."),
]
PictureOption = Annotated[
    Path | None,
    typer.Option(
        "--picture", metavar="FILE", help="A .png, .svg or .pdf. Default: beside a new trace."
    ),
]
KernelsOption = Annotated[
    str | None,
    typer.Option("--kernels", metavar="FROM:TO", help="The kernels to draw, as a Python slice."),
]


def trace(
    pipeline: SourceArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    kv_cache: common.KvCacheOption = "auto",
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    output: OutputOption = None,
    picture: PictureOption = None,
    kernels: KernelsOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Show where kernels overlap and which steps lose time, for Perfetto and as a picture."""
    from graphpdl.measure.trace.report import Trace, holds_only

    window = _parse_window(kernels)
    if not job.is_first():
        if not pipeline.lower().endswith(".json"):
            _record(common.open_step(pipeline, dim, weights, device, seed, precision, kv_cache))
        return
    _check_outputs(output, picture, [])
    if pipeline.lower().endswith(".json"):
        given = {"--dim": dim, "--weights": weights, "--device": device}
        chosen = {"--precision": precision != "auto", "--kv-cache": kv_cache != "auto"}
        for option, value in {**given, **chosen}.items():
            if value:
                raise ArgumentError(f"{option} does not apply to a saved trace; leave it out")
        if kernels and not picture:
            raise ArgumentError("--kernels chooses what to draw; add --picture FILE")
        source = expanded(pipeline)
        if os.path.isfile(source):
            common.require_pipeline(pipeline, None)
        found = Trace.load(source)
        in_place = output and same_file(output, source) and holds_only(source, found)
        _check_outputs(output, picture, [] if in_place else [(source, "the trace being read")])
    else:
        picture = picture or _beside(output)
        read = inputs.of_pipeline(pipeline) + inputs.of_checkpoint(weights, output, picture)
        _check_outputs(output, picture, read)
        subject = common.open_step(pipeline, dim, weights, device, seed, precision, kv_cache)
        output = output or Path(re.sub(r"\W+", "_", subject.name) + ".trace.json")
        picture = picture or _beside(output)
        _check_outputs(output, picture, read)  # With the default names, and what a function read.
        found = _record(subject)
    if output:
        found.save(output)
    if picture:
        found.draw(picture, window)

    written = {"saved": output and str(output), "picture": picture and str(picture)}
    if as_json:
        common.print_json({**found.to_dict(), **written})
    else:
        files = [f"{name:<15}{path}" for name, path in written.items() if path]
        common.stdout.print("\n".join([str(found), *files]))


def _check_outputs(output: Path | None, picture: Path | None, read: inputs.Inputs) -> None:
    require_writable(output, [".json"])
    require_writable(picture, PICTURES)
    inputs.require_apart({"--output": output, "--picture": picture}, read)


def _beside(output: Path | None) -> Path | None:
    return None if output is None or is_stream(output) else output.with_suffix(".png")


def _record(subject: common.Subject) -> Trace:
    from graphpdl.measure.trace.record import trace as trace_step

    if not subject.on_gpu:
        raise DeviceError(
            "recording a trace takes a CUDA GPU. Without one, `graphpdl trace FILE.json` shows a "
            "saved trace, and `graphpdl graph` the planned edges"
        )
    with common.progress("Compiling and tracing"):
        found = trace_step(subject.step, *subject.args, **subject.kwargs)
    return dataclasses.replace(found, name=subject.name, dims=subject.dims)


def _parse_window(kernels: str | None) -> slice | None:
    if kernels is None:
        return None
    if not (ends := re.fullmatch(r"(-?\d{1,9})?:(-?\d{1,9})?", kernels.strip())):
        raise ArgumentError(f"--kernels is {kernels!r}; expected FROM:TO, as in 6:11")
    return slice(*(end and int(end) for end in ends.groups()))
