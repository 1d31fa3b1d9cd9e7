"""`graphpdl run`: one step of a pipeline."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graphpdl as gp
from graphpdl.cli import common, job
from graphpdl.cli import inputs as read
from graphpdl.cli.common import stdout
from graphpdl.cli.graph import edge_counts, print_summary
from graphpdl.errors import ArgumentError
from graphpdl.runtime.files import expanded, is_stream, same_file

if TYPE_CHECKING:
    import torch

    from graphpdl.pipeline.plan import Plan

InputOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FILE",
        help="An input, from .safetensors, .npy, .npz or .pt. Default: seeded inputs.",
    ),
]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="Save the outputs, in any of those formats."),
]


def run(
    pipeline: common.PipelineArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    precision: common.PrecisionOption = "auto",
    kv_cache: common.KvCacheOption = "auto",
    inputs: InputOption = None,
    output: OutputOption = None,
    pdl: common.PdlOption = True,
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    as_json: common.JsonOption = False,
) -> None:
    """Run one step of a pipeline, and describe its outputs and its edges."""
    named = common.assignments("--input", inputs, "x=x.npy")
    files = {name: expanded(file) for name, file in named.items()}
    import torch

    from graphpdl.pipeline import tensor_files
    from graphpdl.pipeline.loader import locate, read_plan
    from graphpdl.pipeline.pipeline import plan_of, run_once
    from graphpdl.pipeline.sequences import STARTS

    output = output if job.is_first() else None
    common.require_pipeline(pipeline, weights)
    given = {name: tensor_files.read_input(file, name) for name, file in files.items()}
    read_once = is_stream(locate(pipeline)[0])
    if output is not None and not read_once:
        plan = read_plan(pipeline, common.parse_dims(dim), weights, None)[1]
        _check_output(output, plan, pipeline, weights, files)
    pipe = common.open_pipeline(pipeline, dim, weights, device, seed, precision, kv_cache)
    if output is not None and read_once:
        _check_output(output, plan_of(pipe), pipeline, weights, files)
    dtypes = {STARTS: torch.int64} | pipe.inputs
    for name in given.keys() & dtypes.keys():
        converted = tensor_files.convert_input(given[name], name, dtypes[name])
        given[name] = converted.to(pipe.device)
    with gp.pdl(pdl), common.progress("Running"):
        outputs, view = run_once(pipe, given)
    if output is not None:
        tensor_files.write_outputs(output, outputs)

    replayed = view is not None and not view.planned
    described = {name: _describe(tensor) for name, tensor in outputs.items()}
    if as_json:
        common.print_json(
            {
                **common.facts_of(pipe),
                "pdl": pdl,
                "replayed": replayed,
                "planned": view is not None and view.planned,
                "edges": [] if view is None else edge_counts(view),
                "outputs": described,
                "saved": output and str(output),
            }
        )
        return
    stdout.print(f"{common.title_of(pipe)}, with weights from {weights or f'seed {seed}'}")
    for name, facts in described.items():
        stdout.print(
            "  {}: {dtype} {shape}, mean {mean:.4g}, rms {rms:.4g}, "
            "from {min:.4g} to {max:.4g}".format(name, **facts)
        )
    if view is None:
        stdout.print("The inputs are past the largest bucket, so nothing was replayed.")
    else:
        print_summary(view)
        stdout.print(
            "The outputs come from one replay."
            if replayed
            else "The torch references ran on the CPU; nothing was replayed."
        )
    if output is not None:
        stdout.print(f"Saved the outputs to {output}")


def _check_output(
    output: Path, plan: Plan, pipeline: str, weights: Path | None, files: dict[str, Path]
) -> None:
    """A file that is read may be replaced if it holds just one input, or only earlier outputs."""
    from graphpdl.pipeline.tensor_files import check_output_path, contents_of

    names = plan.spec.outputs
    check_output_path(output, names)
    if is_stream(output):
        return
    stray = None
    if weights and output.suffix == ".safetensors" and (held := contents_of(output)):
        keys = {key for weight in plan.weights.values() for key in weight.keys + weight.other_keys}
        stray = output if {*held} <= {*names} - keys else None
    checkpoint = read.of_checkpoint(weights, output, stray=stray)
    read.require_apart({"--output": output}, read.of_pipeline(pipeline) + checkpoint)
    for name, file in files.items():
        held = contents_of(file) if same_file(file, output) else []
        if len(held) > 1 and (lost := [key for key in held if key not in names]):
            raise ArgumentError(
                f"--output {output} would replace the file of --input {name}, and lose its "
                f"{', '.join(map(repr, lost[:12]))}; choose another name"
            )


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.double() if tensor.numel() else tensor.double().new_full([1], float("nan"))
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "mean": values.mean().item(),
        "rms": values.square().mean().sqrt().item(),
        "min": values.min().item(),
        "max": values.max().item(),
    }
