"""What the commands share: their options, their output, and opening what they work on."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from graphpdl.cli import job
from graphpdl.cli.inputs import watching_users_code
from graphpdl.cli.terminal import as_line
from graphpdl.cli.terminal import stderr as stderr
from graphpdl.cli.terminal import stdout as stdout
from graphpdl.errors import ArgumentError, PipelineError

if TYPE_CHECKING:
    from graphpdl.graph.wrap import Step
    from graphpdl.pipeline import Pipeline

PipelineArgument = Annotated[
    str, typer.Argument(metavar="PIPELINE", help="A YAML file, or a shipped pipeline's name.")
]
StepArgument = Annotated[
    str,
    typer.Argument(
        metavar="PIPELINE",
        help="A YAML file, a shipped pipeline's name, or module:function, "
        "which returns a wrapped step and its arguments.",
    ),
]
DimOption = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="Set a dim, as in tokens=4. Repeat for more."),
]
WeightsOption = Annotated[
    Path | None,
    typer.Option(
        "--weights", metavar="PATH", help="A safetensors file or folder. Default: seeded weights."
    ),
]
PrecisionOption = Annotated[
    str,
    typer.Option(
        "--precision",
        help="For `dtype: auto`: fp8, bf16, lossless, int4, mxfp4, or auto for the checkpoint's.",
    ),
]
KvCacheOption = Annotated[
    str, typer.Option("--kv-cache", help="The KV cache: bf16, fp8, or auto for the checkpoint's.")
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", help="cpu, cuda or cuda:N. Default: a GPU if there is one."),
]
SeedOption = Annotated[int, typer.Option("--seed", help="Seeds the weights and inputs not given.")]
PdlOption = Annotated[bool, typer.Option("--pdl/--no-pdl", help="Use programmatic edges.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def print_json(document: object) -> None:
    print(json_of(document))


def json_of(document: object) -> str:
    """Strict JSON, in which NaN and infinity are null."""
    return json.dumps(_finite(document), indent=2)


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show work on stderr, if that is a terminal. Yields `report(done, total)`."""
    if not (stderr.is_terminal and job.is_first()):
        yield lambda done, total: None
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def assignments(option: str, items: Sequence[str] | None, example: str) -> dict[str, str]:
    """The NAME=VALUE pairs of a repeated option."""
    found: dict[str, str] = {}
    for item in items or ():
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise ArgumentError(f"{option} is {item!r}; expected the form {option} {example}")
        if name in found:
            raise ArgumentError(f"{option} gives {name!r} twice; keep one")
        found[name] = value
    return found


def open_pipeline(
    pipeline: str,
    dim: Sequence[str] | None = None,
    weights: Path | None = None,
    device: str | None = None,
    seed: int = 0,
    precision: str = "auto",
    kv_cache: str = "auto",
) -> Pipeline:
    """Load a pipeline from the values of the shared options."""
    dims = parse_dims(dim)
    require_pipeline(pipeline, weights)
    from graphpdl.pipeline import load

    options: dict[str, Any] = {"precision": precision, "kv_cache": kv_cache, "seed": seed}
    group = job.join(device)
    with progress("Loading weights") as report:
        return load(pipeline, dims, weights, device=device, progress=report, group=group, **options)


def require_pipeline(pipeline: str, weights: Path | None) -> None:
    """Say what to type to those who name a model as `generate` takes it."""
    from graphpdl.pipeline.loader import locate

    path = locate(pipeline)[0]
    is_folder = os.path.isdir(path)
    folder = path if is_folder else path.parent
    tensors = "*.safetensors", "*.safetensors.index.json"
    of_tensors = any(any(path.glob(each)) if is_folder else path.match(each) for each in tensors)
    has_config = is_folder or path.name == "config.json"
    if of_tensors or (has_config and _config_in(folder).get("model_type")):
        checkpoint = shlex.quote(str(path if of_tensors else folder))
        raise ArgumentError(
            f"{pipeline}: is a checkpoint, not a pipeline; in its place pass "
            f"`{_pipeline_for(folder)} --weights {checkpoint}`"
        )
    if weights and not os.path.exists(weights):
        cure = "expected safetensors, or a checkpoint's folder"
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", str(weights)):
            cure = f"for a model on the hub, pass the folder that `hf download {weights}` prints"
        raise ArgumentError(f"--weights {weights}: no such file or folder; {cure}")


def _config_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(config := json.loads((folder / "config.json").read_bytes()), dict):
            return config
    return {}


def _pipeline_for(folder: Path) -> str:
    from graphpdl.models.files import pipeline_for

    with suppress(PipelineError):
        return pipeline_for(_config_in(folder)).stem
    return "PIPELINE"


def many(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def facts_of(pipe: Pipeline) -> dict[str, Any]:
    """How a JSON document about a pipeline begins."""
    return {
        "pipeline": pipe.name,
        "device": str(pipe.device),
        "ranks": job.size(),
        "dims": pipe.dims,
    }


def title_of(pipe: Pipeline) -> str:
    return f"{as_line(pipe.name)} on {pipe.device}{rank_in_words()}"


def rank_in_words() -> str:
    return f", rank {job.rank()} of {job.size()}" if job.size() > 1 else ""


def parse_dims(dim: Sequence[str] | None, option: str = "--dim") -> dict[str, int | list[int]]:
    dims: dict[str, int | list[int]] = {}
    for name, text in assignments(option, dim, "tokens=4").items():
        try:
            sizes = [int(size) for size in text.strip("[]").split(",")]
        except ValueError:
            raise ArgumentError(
                f"{option} {name} is {text!r}; expected a whole number, or several, as in 1,2,4"
            ) from None
        dims[name] = sizes if len(sizes) > 1 else sizes[0]
    return dims


@dataclass(frozen=True)
class Subject:
    """A wrapped step with the arguments to call it with, and its pipeline if it has one."""

    name: str
    step: Step
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    pipeline: Pipeline | None = None

    @property
    def dims(self) -> dict[str, int]:
        """The sizes that run: of several buckets, the smallest."""
        dims = {} if self.pipeline is None else self.pipeline.dims
        return {name: size if isinstance(size, int) else min(size) for name, size in dims.items()}

    @property
    def on_gpu(self) -> bool:
        import torch

        pipe = self.pipeline
        return torch.cuda.is_available() if pipe is None else pipe.device.type == "cuda"


def open_step(
    target: str,
    dim: Sequence[str] | None = None,
    weights: Path | None = None,
    device: str | None = None,
    seed: int = 0,
    precision: str = "auto",
    kv_cache: str = "auto",
) -> Subject:
    """Open a pipeline at its smallest bucket with seeded inputs, or call `module:function`."""
    module, _, function = target.partition(":")
    if os.path.isfile(target) or not all(
        name.isidentifier() for name in (*module.split("."), function)
    ):
        pipe = open_pipeline(target, dim, weights, device, seed, precision, kv_cache)
        return _subject_of(pipe, {})
    given = {"setting a dim": dim, "--weights": weights, "--device": device}
    chosen = {"--precision": precision != "auto", "--kv-cache": kv_cache != "auto"}
    for option, value in {**given, **chosen}.items():
        if value:
            raise ArgumentError(f"{option} applies to a pipeline file; set it inside {target}")
    job.join(None)
    make = _import(module, function)
    with watching_users_code():
        returned = make()
    return _subject_from(target, returned)


def _subject_of(pipe: Pipeline, inputs: dict[str, Any]) -> Subject:
    from graphpdl.pipeline import as_step

    return Subject(pipe.name, *as_step(pipe, **inputs), pipe)


def _subject_from(target: str, returned: object) -> Subject:
    """Accepts `step, (x, y)`, `step, x, y` and `step, {"x": x}`; a pipeline may be the step."""
    from graphpdl.graph.wrap import Step
    from graphpdl.pipeline import Pipeline

    step, *args = returned if isinstance(returned, tuple | list) and returned else (returned,)
    kwargs: dict[str, Any] = {}
    if len(args) == 1 and isinstance(args[0], tuple | list):
        args = list(args[0])
    elif len(args) == 1 and isinstance(args[0], dict):
        args, kwargs = [], args[0]
    if isinstance(step, Step):
        return Subject(target, step, tuple(args), kwargs)
    if isinstance(step, Pipeline) and not args:
        return _subject_of(step, kwargs)
    raise ArgumentError(
        f"{target} returned a {type(step).__name__} and {len(args)} positional arguments; expected "
        "`gp.wrap(function), (arguments, ...)`, or a pipeline alone or with a dict of its inputs"
    )


def import_users(module: str) -> ModuleType:
    if not all(name.isidentifier() for name in module.split(".")) or module.endswith(".py"):
        raise ArgumentError(f"cannot import {module!r}; expected a module's name, such as my_ops")
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does; an installed script does not.
    try:
        with watching_users_code():
            return import_module(module)
    except ImportError as error:
        raise ArgumentError(
            f"cannot import {module!r}: {error}; run the command from its folder"
        ) from error


def _import(module: str, function: str) -> Callable[[], object]:
    found = getattr(import_users(module), function, None)
    if not callable(found):
        raise ArgumentError(
            f"module {module!r} has no function {function!r}; expected MODULE:FUNCTION"
        )
    return found


def _finite(value: object) -> object:
    match value:
        case float() if not math.isfinite(value):
            return None
        case dict():
            return {key: _finite(item) for key, item in value.items()}
        case list() | tuple():
            return [_finite(item) for item in value]
    return value
