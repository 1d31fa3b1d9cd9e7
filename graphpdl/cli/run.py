"""`graphpdl run`: one step of a pipeline."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graphpdl as gp
from graphpdl.cli import common, job
from graphpdl.cli.common import stdout
from graphpdl.cli.graph import edge_counts, print_summary

if TYPE_CHECKING:
    import torch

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
    inputs: InputOption = None,
    output: OutputOption = None,
    pdl: common.PdlOption = True,
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    as_json: common.JsonOption = False,
) -> None:
    """Run one step of a pipeline, and describe its outputs and its edges."""
    files = common.assignments("--input", inputs, "x=x.npy")
    from graphpdl.pipeline import tensor_files
    from graphpdl.pipeline.pipeline import run_once

    given = {name: tensor_files.read_input(Path(file), name) for name, file in files.items()}
    pipe = common.open_pipeline(pipeline, dim, weights, device, seed, precision)
    output = output if job.is_first() else None
    if output is not None:
        tensor_files.check_output_path(output, pipe.outputs)
    for name in given.keys() & pipe.inputs.keys():
        converted = tensor_files.convert_input(given[name], name, pipe.inputs[name])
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
